"""Makes the wheel depend on the release of torch that it was built with."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    major, minor, *_ = version("torch").split(".")
    return {"dependencies": [f"torch=={major}.{minor}.*"]}
