"""A reward function with TRL's signature."""

from typing import Any


def brevity(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Takes a hundredth off for each token of an answer."""
    return [-len(ids) / 100 for ids in completion_ids]
