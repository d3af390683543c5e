"""Which draft to use: comparisons of one target side by side, and a recommendation."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from batchspec.decoder import Decoder, assembly_of
from batchspec.draft_names import NGRAM, SELF
from batchspec.drafters.self_draft import why_not_self
from batchspec.tools.compare import Comparer, Comparison, agreement

_WORTH_A_DRAFT = 1.05  # a smaller gain is within the noise of one run


def drafts_without_a_model(decoder: Decoder) -> list[str]:
    """Names the drafts that a decoder's target can have with no other model."""
    parts = assembly_of(decoder)
    return [NGRAM] if why_not_self(parts.target.module, parts.options.draft_quantization) else [NGRAM, SELF]


@dataclass
class Ranking(Comparer):
    """Measures one target with several drafts, and recommends one."""

    found: dict[str | None, Comparison] = field(default_factory=dict)  # by draft; None must be among them

    def add(self, draft: str | None, decoder: Decoder, prompts: Iterable[object]) -> None:
        self.found[draft] = self.measure(decoder, prompts)

    @property
    def recommended(self) -> str | None:
        """The fastest draft, if it beats no draft and its accepted tokens can account for that."""
        least = _WORTH_A_DRAFT * self.found[None].tokens_per_second
        speeds = {
            draft: found.tokens_per_second
            for draft, found in self.found.items()
            if _can_gain(found) and found.tokens_per_second >= least
        }
        return max(speeds, key=speeds.__getitem__, default=None)

    def recommendation(self) -> str:
        """Gives the advice, and the reason for passing over each draft that the table shows as faster."""
        plain, sentences = self.found[None], [self._advice()]
        for draft, found in self.found.items():
            faster = found.tokens_per_second > self.found[self.recommended].tokens_per_second
            gain = found.tokens_per_second / plain.tokens_per_second
            if faster and gain >= _WORTH_A_DRAFT:
                accepted = found.stats["num_accepted_draft_tokens"]
                cause = f"only {accepted:,} of its tokens" if accepted else "none of its tokens"
                sentences.append(
                    f"{draft} seems {gain:.2f}x as fast as no draft, but the target accepted {cause}, "
                    "so that is noise in the timing; --repeats lessens it."
                )
        return " ".join(sentences)

    def _advice(self) -> str:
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
        """Writes all as JSON, with the fields of the fastest draft, if any was given, at the top."""
        rows = [{"draft": draft, **found.to_dict()} for draft, found in self.found.items()]
        top = max(rows, key=lambda row: (row["draft"] is not None, row["tokens_per_second"]))
        advice = {"recommended_draft": self.recommended, "recommendation": self.recommendation()}
        return json.dumps(top | {"decoders": rows} | advice, indent=2)


def _can_gain(found: Comparison) -> bool:
    """Says whether enough tokens were accepted for a gain, given that each saves at most one step."""
    accepted, generated = found.stats["num_accepted_draft_tokens"], found.stats["num_generated_tokens"]
    return bool(accepted and generated >= _WORTH_A_DRAFT * (generated - accepted))
