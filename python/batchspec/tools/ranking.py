"""Which draft to use: comparisons of one target side by side, and a recommendation."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from batchspec.decoder import Decoder
from batchspec.tools.compare import Comparer, Comparison, agreement

_WORTH_A_DRAFT = 1.05  # a smaller gain is within the noise of one run


@dataclass
class Ranking(Comparer):
    found: dict[str | None, Comparison] = field(default_factory=dict)  # by draft; None must be among them

    def add(self, draft: str | None, decoder: Decoder, prompts: Iterable[Any]) -> None:
        self.found[draft] = self.measure(decoder, prompts)

    @property
    def recommended(self) -> str | None:
        """The fastest draft, if it beats no draft. One that had no token accepted can only seem to."""
        least = _WORTH_A_DRAFT * self.found[None].tokens_per_second
        speeds = {
            draft: found.tokens_per_second
            for draft, found in self.found.items()
            if found.stats["num_accepted_draft_tokens"] and found.tokens_per_second >= least
        }
        return max(speeds, key=speeds.__getitem__, default=None)

    def recommendation(self) -> str:
        best, plain = self.found[self.recommended], self.found[None]
        if best.speedup * _WORTH_A_DRAFT < 1:
            return f"Use generate: on these prompts batchspec reaches only {best.speedup:.2f}x its speed."
        if self.recommended:
            gain = best.tokens_per_second / plain.tokens_per_second
            return f"Use --draft {self.recommended}: it is {gain:.2f}x as fast as no draft."
        if len(self.found) == 1:
            return "No draft was measured. Try --draft ngram, or a smaller model of the same family."
        return f"Use no draft: none gains {_WORTH_A_DRAFT - 1:.0%} on these prompts at this batch size."

    def report(self) -> str:
        plain, named = self.found[None], {draft or "no draft": found for draft, found in self.found.items()}
        rows = [
            ("", "tok/s", "speed-up", "acceptance", "tokens a draft"),
            ("generate", f"{plain.plain_tokens_per_second:.1f}", "1.00x", "-", "-"),
        ]
        for name, found in named.items():
            rate, length = found.stats["draft_acceptance_rate"], found.stats["mean_acceptance_length"]
            drafts = ("-", "-") if rate is None else (f"{rate:.1%}", f"{length:.2f}")
            rows.append((name, f"{found.tokens_per_second:.1f}", f"{found.speedup:.2f}x", *drafts))
        width = max(len(row[0]) for row in rows)
        table = ["{:<{}} {:>8} {:>9} {:>11} {:>15}".format(row[0], width, *row[1:]) for row in rows]
        return "\n".join([plain.heading, "", *table, "", *agreement(named), "", self.recommendation()])

    def to_json(self) -> str:
        """The fields at the top are those of the fastest draft, or of no draft if none was given."""
        rows = [{"draft": draft, **found.to_dict()} for draft, found in self.found.items()]
        top = max(rows, key=lambda row: (row["draft"] is not None, row["tokens_per_second"]))
        advice = {"recommended_draft": self.recommended, "recommendation": self.recommendation()}
        return json.dumps(top | {"decoders": rows} | advice, indent=2)
