"""Turns keyword arguments into a command line."""

import difflib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from .errors import InputError

# The keywords that take several data sources, each of which may be records in memory.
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
        if type(part).__name__ in ("NAType", "NaTType"):  # pandas' missing values
            return None
        if hasattr(part, "as_py"):  # pyarrow's scalars
            return part.as_py()
        if isinstance(part, bytes):
            return {"bytes": True}  # as the table reader gives it, so a text field refuses it
        return str(part)  # such as a date, in a column that training does not read

    # pandas uses NaN for missing values, which become null.
    return json.dumps(json.loads(json.dumps(value, default=plain), parse_constant=lambda _: None))


def is_table(source: Any) -> bool:
    """Whether the source is a table of datasets, pandas, polars or pyarrow."""
    kind = type(source)
    return any(hasattr(kind, name) for name in ("to_parquet", "sink_parquet", "schema"))


def has_own_rows(source: Any) -> bool:
    """Whether the source is a datasets.Dataset with a transform, which to_parquet would skip."""
    style = getattr(source, "format", None)
    return isinstance(style, dict) and style.get("type") == "custom"


def has_nested_objects(source: Any) -> bool:
    """Whether a pandas table has nested cells, which Arrow would coerce, such as 1 to 1.0."""
    if not hasattr(source, "select_dtypes"):
        return False
    columns = (cells for _, cells in source.items() if cells.dtype == object)
    return any(isinstance(cell, list | dict) for cells in columns for cell in cells)


def save_table(table: Any, file: Path) -> None:
    if hasattr(table, "to_parquet"):
        style = getattr(table, "format", None)
        if isinstance(style, dict) and style.get("columns") and not style["output_all_columns"]:
            table = table.select_columns(style["columns"])
        table.to_parquet(str(file))
    elif hasattr(table, "lazy"):  # polars
        table.lazy().sink_parquet(file)
    else:
        import pyarrow.dataset
        import pyarrow.parquet

        is_dataset = isinstance(table, pyarrow.dataset.Dataset)
        pyarrow.parquet.write_table(table.to_table() if is_dataset else pyarrow.table(table), file)


def saved(source: Any, stem: Path) -> Any:
    """Returns a name that the program can read, after saving in-memory data to a file."""
    if is_name(source):
        return Path(source).expanduser() if str(source).startswith("~") else source
    if isinstance(source, Mapping):
        raise InputError(
            f"the data is a dictionary of {list(source)}; give one split, or a list of records"
        )
    if has_nested_objects(source):
        source = source.to_dict("records")
    if is_table(source) and not has_own_rows(source):
        try:
            save_table(source, stem.with_suffix(".parquet"))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"a column of the data mixes types; drop or convert it: {error}"
            ) from None
        return stem.with_suffix(".parquet")
    with stem.with_suffix(".jsonl").open("w") as file:
        file.writelines(as_json(record) + "\n" for record in source)
    return stem.with_suffix(".jsonl")


def sources_in(data: Any) -> list[Any]:
    if isinstance(data, Mapping) or is_name(data) or is_table(data):
        return [data]
    parts = list(data)
    if not parts:
        raise InputError("the data is empty")
    return [parts] if isinstance(parts[0], Mapping) else parts


def saved_sources(data: Any, stem: Path) -> list[Any]:
    return [saved(source, Path(f"{stem}-{i + 1}")) for i, source in enumerate(sources_in(data))]


def words_of(name: str, value: Any) -> list[Any]:
    if name == "set" and isinstance(value, Mapping):
        return [f"{key}={as_json(part)}" for key, part in value.items()]
    if name == "columns" and isinstance(value, Mapping):
        return [f"{field}={column}" for field, column in value.items()]
    if isinstance(value, Mapping):
        return [as_json(value)]
    return list(value) if isinstance(value, Iterable) and not is_name(value) else [value]


def checked(name: str, value: Any, table: type) -> Any:
    """Checks a keyword's name and its number of values.

    The program would take the last of several values, and the next flag for a missing one.
    """
    if name not in table.__annotations__:
        nearest = difflib.get_close_matches(name, table.__annotations__, n=1, cutoff=0.8)
        raise InputError(
            f"there is no keyword {name}" + "".join(f"; did you mean {n}?" for n in nearest)
        )
    kinds = {get_origin(kind) or kind for kind in get_args(table.__annotations__[name])}
    if value is True and bool not in kinds:
        raise InputError(
            f"{name} takes a value, not True" + ', as in resume="auto"' * (name == "resume")
        )
    if not kinds & {Sequence, Iterable} and len(words_of(name, value)) != 1:
        raise InputError(f"{name} takes one value, not a list")
    is_at_home = os.PathLike in kinds and is_name(value) and str(value).startswith("~")
    return Path(value).expanduser() if is_at_home else value


def arguments(given: Mapping[str, Any], table: type, scratch: Path) -> list[str]:
    """Builds the flags. `table` is a class of flags.py. In-memory data is saved in `scratch`."""
    keywords = {name: checked(name, value, table) for name, value in given.items()}
    keywords = {
        name: value for name, value in keywords.items() if value is not None and value is not False
    }
    if isinstance(keywords.get("config"), Mapping):
        (scratch / "config.json").write_text(as_json(keywords["config"]))
        keywords["config"] = scratch / "config.json"
    for name in keywords.keys() & DATA:
        keywords[name] = saved_sources(keywords[name], scratch / name)
        is_temporary = any(Path(source).parent == scratch for source in keywords[name])
        if is_temporary and "data_cache" in table.__annotations__:
            keywords.setdefault("data_cache", scratch)  # no later run would find it again

    line = []
    for name, value in keywords.items():
        flag = "--" + name.replace("_", "-")
        for word in words_of(name, value):
            # With "=", a value that starts with a dash is not taken for a flag.
            line += [flag] if word is True else [flag, ""] if word == "" else [f"{flag}={word}"]
    return line
