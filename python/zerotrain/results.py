"""What the commands return. `details` is all that the command prints with --json."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# A line of metrics.jsonl.
Metrics = dict[str, Any]


@dataclass(frozen=True)
class Training:
    output: Path
    model: Path | None  # or the adapter; None under `no_export`
    metrics: list[Metrics] = field(repr=False)  # of every step, those before a resume too

    @property
    def report(self) -> Path:
        return self.output / "report.html"


@dataclass(frozen=True)
class Plan:
    fits: bool
    run: str
    explanation: str  # why the run does not fit, and which settings would
    device_bytes: int
    host_bytes: int
    details: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Evaluation:
    loss: float | None  # None if it is not finite
    samples: int
    target_tokens: int | None
    # SFT gives perplexity and token accuracy; preference pairs give the two reward metrics.
    perplexity: float | None
    token_accuracy: float | None
    reward_margin: float | None
    reward_accuracy: float | None
    # With `metric` there are only these two and `samples`: the share of the answers that are right,
    # and the share of the prompts with a right answer.
    accuracy: float | None
    pass_at_n: float | None
    details: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Generation:
    text: str
    ended: bool  # False if generation stopped at `max_new_tokens`
    token_ids: list[int] = field(repr=False)
    logprobs: list[float] = field(repr=False)
    details: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class Consolidation:
    model: Path
