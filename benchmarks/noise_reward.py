"""The reward that the GRPO benchmark gives both contestants."""

from typing import Any


def noise(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Every prompt gives a signal, so no answer can be skipped."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]
