"""Prints zerotrain/flags.py, from the program's table of settings.

Usage: write_flags.py PROGRAM
"""

import json
import re
import subprocess
import sys
import textwrap

OPENING = '''"""Each command's keywords, as python/write_flags.py writes them."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

Name = str | os.PathLike[str]
# Names, records, a datasets.Dataset or a pandas.DataFrame; or a list of such sources.
Data = Name | Iterable[Any]
# A built-in's name, "FILE.py:FUNCTION", or a function with TRL's signature.
Reward = str | Callable[..., Any]'''

SPECIAL = {
    "config": "Name | Mapping[str, Any]",
    "set": "str | Sequence[str] | Mapping[str, Any]",
    "columns": "str | Sequence[str] | Mapping[str, str]",
    "chat_template_kwargs": "str | Mapping[str, Any]",
    "prompt": "str | Sequence[Any]",
    "reward": "Reward | Sequence[Reward]",
    "data": "Data",
    "eval_data": "Data",
    "save_steps": "float | str",
    "eval_steps": "float | str",
}
BY_VALUE = {"DIR|FILE|PATH": "Name", "SIZE|TIME": "str | float", "WEIGHT|ID|N,N": "str | float"}
BY_TYPE = {"switch": "bool", "integer": "int", "number": "float"}


def annotation(name: str, option: dict[str, str]) -> str:
    if name in SPECIAL or option["type"] in BY_TYPE:
        return SPECIAL.get(name) or BY_TYPE[option["type"]]
    value = option["value"]
    one = next(
        (kind for words, kind in BY_VALUE.items() if re.search(rf"\b({words})\b", value)), "str"
    )
    return f"{one} | Sequence[{one}]" if value.endswith("...") else one


def table(command: str, options: list[dict[str, str]], base: str = "TypedDict") -> str:
    named = {
        option["name"][2:].replace("-", "_"): option
        for option in options
        if option["name"].startswith("--") and option["name"] != "--json"
    }
    lines = [f"class {command.title()}({base}, total=False):", '    """Keywords:', ""]
    for name, option in named.items():
        lines += textwrap.wrap(
            f"{name}: {option['help']}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
    lines += ['    """', ""]
    lines += [f"    {name}: {annotation(name, option)} | None" for name, option in named.items()]
    return "\n".join(lines)


def main(program: str) -> None:
    commands = json.loads(subprocess.check_output([program, "keys", "--json"]))
    names = ("train", "eval", "generate", "consolidate", "inspect")
    tables = [table(name, commands[name]) for name in names]
    tables.append(table("preview", commands["data"]))
    of_train = {option["name"] for option in commands["train"]}
    of_plan = [option for option in commands["plan"] if option["name"] not in of_train]
    tables.append(table("plan", of_plan, base="Train"))
    print(OPENING, *tables, sep="\n\n\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
