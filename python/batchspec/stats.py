"""Counters of one call."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Stats:
    rounds: int = 0
    num_grouped_rounds: int = 0
    num_generated_tokens: int = 0
    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_draft_tokens: int = 0
    kv_bytes_moved: int = 0
    peak_kv_bytes: int = 0
    seconds: float = 0.0
    stage_seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("prefill", "draft", "verify", "realign"), 0.0)
    )
    num_prompt_tokens: int = 0
    num_cached_prompt_tokens: int = 0  # of those, taken from other rows and not fed to the target

    @property
    def draft_acceptance_rate(self) -> float:
        return self.num_accepted_draft_tokens / max(self.num_draft_tokens, 1)

    @property
    def mean_acceptance_length(self) -> float:
        """Tokens gained per draft, the target's own included."""
        return 1 + self.num_accepted_draft_tokens / max(self.num_drafts, 1)

    @property
    def grouping_rate(self) -> float:
        """The share of rounds whose rows all had one length."""
        return self.num_grouped_rounds / max(self.rounds, 1)

    def to_dict(self) -> dict[str, Any]:
        rates = ("draft_acceptance_rate", "mean_acceptance_length", "grouping_rate")
        return asdict(self) | {name: getattr(self, name) for name in rates}
