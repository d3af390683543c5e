"""From continuations and labels to the tokens that are scored, and from their scores to an answer."""

import functools
import math
import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from batchspec.cache.pages import common_length
from batchspec.messages import Request, Score, ScoreRequest, as_request
from batchspec.model.facts import ModelFacts
from batchspec.requests.prompts import check_ids, check_text, too_long
from batchspec.requests.responses import decode
from batchspec.sampling.continuations import Continuation, Scoring
from batchspec.sampling.sequence import Sequence

_SETTINGS = ("tools", "chat_template_kwargs", "continue_final_message", "images_kwargs")  # of a score
_TAIL = 16  # of a prompt's tokens, which are read again with the text that follows them


def by_prompt(pairs: Iterable[object], settings: Mapping[str, object]) -> list[ScoreRequest]:
    """One request for each distinct prompt among the pairs."""
    requests: dict[Hashable, ScoreRequest] = {}
    for index, pair in enumerate(list(pairs)):  # the list keeps alive what is told apart by identity
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"pair {index}: expected (prompt, continuation), not {pair!r:.60}")
        request = as_request(pair[0], settings)
        if others := [name for name in request.settings if name not in _SETTINGS]:
            raise TypeError(f"score takes the settings {', '.join(_SETTINGS)}, and not {others[0]}")
        if (key := _key(request)) not in requests:
            requests[key] = ScoreRequest(request.prompt, **request.settings)
        requests[key].continuations[index] = pair[1]
    return list(requests.values())


def _key(value: object) -> Hashable:
    """Something equal for equal prompts. An object such as an image equals only itself."""
    if isinstance(value, Request):
        prompt = value.prompt.tolist() if hasattr(value.prompt, "tolist") else value.prompt
        return _key(prompt), _key(value.settings)
    if isinstance(value, Mapping):
        return dict, *((name, _key(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(value) if set(map(type, value)) == {int} else (list, *map(_key, value))
    return type(value).__name__, value if isinstance(value, str | int) else id(value)


def scores_of(requests: list[ScoreRequest], rows: list[Sequence]) -> list[Score]:
    """The scores of finished rows, in the order of the pairs."""
    scores = {}
    for request, row in zip(requests, rows, strict=True):
        assert row.scoring
        for index, each in zip(request.continuations, row.scoring.continuations, strict=False):
            scores[index] = Score(each.tokens, each.logprobs, each.tokens == each.greedy)
    return [scores[index] for index in range(len(scores))]


class ContinuationReader(NamedTuple):
    """Gives rows, which hold only their prompts, what they are to score."""

    tokenizer: PreTrainedTokenizerBase | None
    facts: ModelFacts

    def add_continuations(self, row: Sequence, given: Mapping[int, object]) -> None:
        self._add(row, self._read(row, [(f"continuation {index}", given[index]) for index in given]))

    def add_labels(self, row: Sequence, labels: tuple[str, ...]) -> None:
        """The labels are compared from the first token of the prompt that any of them changes."""
        own = self._read(row, [(f"the label {label!r:.40}", label) for label in labels])
        first = min(each.start for each in own)
        scored = [Continuation(first, row.tokens[first : each.start] + each.tokens) for each in own]
        names: dict[tuple[int, ...], str] = {}
        for label, each in zip(labels, scored, strict=True):
            if (other := names.setdefault(tuple(each.tokens), label)) != label:
                raise ValueError(f"the labels {other!r:.40} and {label!r:.40} have the same tokens")
        prompt = [Continuation(1, row.tokens[1:])] if row.awaits_prompt_logprobs else []
        self._add(row, scored + prompt)
        row.conclude = functools.partial(_choose_label, labels, [len(each.tokens) for each in own])

    def _add(self, row: Sequence, continuations: list[Continuation]) -> None:
        row.scoring = Scoring(row.tokens, continuations)
        row.max_length = max(row.num_prompt_tokens + 1, *(each.end for each in continuations))

    def _read(self, row: Sequence, given: Iterable[tuple[str, object]]) -> list[Continuation]:
        """Checks continuations, each of which comes with its name in an error's message."""
        tail, found = None, []
        for name, value in given:
            if isinstance(value, str):
                if self.tokenizer is None:
                    raise ValueError(f"{name} is text, and the decoder has no tokenizer")
                check_text(self.tokenizer, value, self.facts)
                tail = tail or _Tail(self.tokenizer, row.tokens)
                each = tail.continued(value)
            else:
                each = Continuation(row.num_prompt_tokens, _ids(name, value))
            if not each.tokens:
                raise ValueError(f"{name} is empty")
            check_ids(name, each.tokens, self.facts)
            if each.end > self.facts.max_length:
                raise too_long(f"its {each.start} tokens and the {len(each.tokens)} of {name}", self.facts)
            found.append(each)
        return found


def _ids(name: str, value: object) -> list[int]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not (isinstance(value, list | tuple) and all(hasattr(token, "__index__") for token in value)):
        raise TypeError(f"{name} must be a string or a list of token ids, not {value!r:.40}")
    return list(map(operator.index, value))


class _Tail:
    """The end of a prompt, as text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: list[int]) -> None:
        self._encode = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
        self._prompt, self._text = prompt, decode(tokenizer, prompt[-_TAIL:])
        self._alone = self._encode(self._text)

    def continued(self, text: str) -> Continuation:
        """The tokens that the tokenizer would write for a text after the prompt.

        They take the place of the prompt's last ones where a token spans the two, as after a trailing space.
        Where the tokenizer would not have written the prompt's end as it stands, the text is encoded alone.
        """
        prompt, alone, joined = self._prompt, self._alone, self._encode(self._text + text)
        kept = common_length(tuple(alone), tuple(joined))
        replaced = len(alone) - kept
        if replaced < len(prompt) and alone[-max(replaced, 1) :] == prompt[-max(replaced, 1) :]:
            return Continuation(len(prompt) - replaced, joined[kept:])
        return Continuation(len(prompt), self._encode(text))


def _choose_label(labels: tuple[str, ...], lengths: list[int], row: Sequence) -> None:
    """Makes the likeliest label the row's answer. `lengths` count the tokens that hold each one's text."""
    assert row.scoring
    scored, prompt = row.scoring.continuations[: len(labels)], row.scoring.continuations[len(labels) :]
    if prompt:
        row.set_prompt_logprobs(prompt[0].logprobs)
    weights = _exclusive_logprobs(scored)
    if any(map(math.isnan, weights)) or (most := max(weights)) == -math.inf:
        return row.fail("no label can be chosen: the scores are NaN, or none has any probability")
    total = sum(shares := [math.exp(weight - most) for weight in weights])
    row.label_probs = {label: share / total for label, share in zip(labels, shares, strict=True)}
    best, length = scored[place := labels.index(str(row.label))], lengths[place]
    row.tokens += best.tokens[-length:]
    if row.logprobs is not None:
        row.logprobs += best.logprobs[-length:]
    if row.top_logprobs is not None:
        row.top_logprobs += [
            dict([*top.items()][: row.num_top_logprobs]) for top in best.top_logprobs[-length:]
        ]


def _exclusive_logprobs(labels: list[Continuation]) -> list[float]:
    """The log-probability that the text begins with each label, and with no longer one."""
    places = {tuple(label.tokens): place for place, label in enumerate(labels)}
    left = [1.0] * len(labels)
    for tokens, label in zip(places, labels, strict=True):
        # Only the longest label that begins it gives way: a shorter one has already lost all of that one.
        if length := next((n for n in range(len(tokens) - 1, 0, -1) if tokens[:n] in places), 0):
            left[places[tokens[:length]]] -= math.exp(sum(label.logprobs[length:]))
    logs = [-math.inf if share <= 0 else math.log(share) for share in left]
    return [sum(label.logprobs) + log for label, log in zip(labels, logs, strict=True)]
