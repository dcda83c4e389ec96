"""From keywords to a command line."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .errors import InputError

# These take several files, each of which may be given as its records.
DATA = ("data", "eval_data")


def is_name(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def as_json(value: object) -> str:
    def plain(part: Any) -> Any:
        if isinstance(part, os.PathLike):
            return os.fspath(part)
        if hasattr(part, "tolist"):  # NumPy's and torch's
            return part.tolist()
        if isinstance(part, Mapping):
            return dict(part)
        raise InputError(f"a {type(part).__name__} cannot be written as JSON; convert it first")

    return json.dumps(value, default=plain)


def saved(source: Any, stem: Path) -> Any:
    """A name for the program to read the source by."""
    if is_name(source):
        return source
    if isinstance(source, Mapping):
        raise InputError(
            f"the data is a dictionary of {list(source)}; give one split, or a list of records"
        )
    if hasattr(source, "to_parquet"):
        source.to_parquet(stem.with_suffix(".parquet"))
        return stem.with_suffix(".parquet")
    with stem.with_suffix(".jsonl").open("w") as file:
        file.writelines(as_json(record) + "\n" for record in source)
    return stem.with_suffix(".jsonl")


def sources_in(data: Any) -> list[Any]:
    if isinstance(data, Mapping) or is_name(data) or hasattr(data, "to_parquet"):
        return [data]
    parts = list(data)
    if not parts:
        raise InputError("the data is empty")
    return [parts] if isinstance(parts[0], Mapping) else parts


def words_of(name: str, value: Any) -> list[Any]:
    if name == "set" and isinstance(value, Mapping):
        return [f"{key}={as_json(part)}" for key, part in value.items()]
    if name == "columns" and isinstance(value, Mapping):
        return [f"{field}={column}" for field, column in value.items()]
    if isinstance(value, Mapping):
        return [as_json(value)]
    return list(value) if isinstance(value, Iterable) and not is_name(value) else [value]


def arguments(keywords: Mapping[str, Any], scratch: Path) -> list[str]:
    """What exists only in memory goes to files in `scratch`."""
    keywords = {
        name: value for name, value in keywords.items() if value is not None and value is not False
    }
    if isinstance(keywords.get("config"), Mapping):
        (scratch / "config.json").write_text(as_json(keywords["config"]))
        keywords["config"] = scratch / "config.json"
    for name in keywords.keys() & DATA:
        sources = sources_in(keywords[name])
        keywords[name] = [
            saved(source, scratch / f"{name}-{i + 1}") for i, source in enumerate(sources)
        ]
        if not all(map(is_name, sources)):
            keywords.setdefault("data_cache", scratch)  # no later run would find it again

    line = []
    for name, value in keywords.items():
        flag = "--" + name.replace("_", "-")
        for word in words_of(name, value):
            # Joined, a value that starts with a dash is no flag.
            line += [flag] if word is True else [flag, ""] if word == "" else [f"{flag}={word}"]
    return line
