"""Finds stop strings in text that arrives in pieces."""


class StopMatcher:
    """Follows one stop string by Knuth, Morris and Pratt's method, in time linear in the text alone."""

    def __init__(self, stop: str) -> None:
        self._stop = stop
        self._borders = [0, 0]  # by n: the longest start of `stop[:n]` that is also its end. Grown on demand.
        self.matched = 0  # how many of the stop string's characters end the text so far, short of all

    def feed(self, text: str) -> bool:
        """Reads more text, and returns whether the stop string ends anywhere in it."""
        stop, borders, found = self._stop, self._borders, False
        if not self.matched and stop[0] not in text:
            return False
        for character in text:
            self.matched = self._advance(self.matched, character)
            if self.matched == len(borders):
                borders.append(self._advance(borders[-1], character))
            if self.matched == len(stop):
                found, self.matched = True, borders[-1]
        return found

    def _advance(self, matched: int, character: str) -> int:
        while matched and self._stop[matched] != character:
            matched = self._borders[matched]
        return matched + (self._stop[matched] == character)


def first_stop(text: str, num_old: int, stops: tuple[str, ...]) -> int | None:
    """Where the first stop string begins, of those that end past the first `num_old` characters."""
    starts = (text.find(stop, max(num_old - len(stop) + 1, 0)) for stop in stops)
    return min((start for start in starts if start >= 0), default=None)


def reach(stops: tuple[str, ...]) -> int:
    """The most tokens, and so characters, that a stop string spans."""
    return max((len(stop.encode()) for stop in stops), default=0)
