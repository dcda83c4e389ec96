"""ZeRO-sharded training of language models. These functions run the `zerotrain` program."""

from ._commands import consolidate, data, evaluate, generate, inspect, plan, train
from ._installation import BUILT_WITH, PACKAGE
from .errors import CapacityError, InputError, ZerotrainError
from .results import Consolidation, Evaluation, Generation, Metrics, Plan, Training

__version__ = BUILT_WITH["zerotrain"]

# The folder with bin/, lib/, include/ and share/zerotrain/configs/; usable as CMAKE_PREFIX_PATH.
prefix = PACKAGE

__all__ = [
    "CapacityError",
    "Consolidation",
    "Evaluation",
    "Generation",
    "InputError",
    "Metrics",
    "Plan",
    "Training",
    "ZerotrainError",
    "consolidate",
    "data",
    "evaluate",
    "generate",
    "inspect",
    "plan",
    "prefix",
    "train",
]
