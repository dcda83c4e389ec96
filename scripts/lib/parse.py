"""Parses a build's sources that do not use LibTorch with another compiler. They are quick to
parse, and no large header makes up for an include that they lack.

Usage: parse.py COMPILER BUILD_DIR
"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from includes import names_in, with_includes

# It takes most of a source's time, so it is precompiled for the sources that include it anyway.
SLOW_HEADER = "nlohmann/json.hpp"


def headers_of(file: str) -> set[str]:
    return {name for part in with_includes(Path(file), set()) for name in names_in(part)}


def is_quick(file: str) -> bool:
    return not any(name.startswith(("ATen/", "c10/", "torch/")) for name in headers_of(file))


def main(compiler: str, build: str) -> int:
    header = Path(build, "slow_header.h").resolve()

    def compiles(entry: dict[str, str], *arguments: str) -> bool:
        words = shlex.split(entry["command"])
        line = [*shlex.split(compiler), *words[1 : words.index("-o")], *arguments]
        return subprocess.run(line, cwd=entry["directory"]).returncode == 0

    def parses(entry: dict[str, str]) -> bool:
        precompiled = ["-include", str(header)] * (SLOW_HEADER in headers_of(entry["file"]))
        return compiles(entry, *precompiled, "-fsyntax-only", entry["file"])

    entries = {
        entry["file"]: entry
        for entry in json.loads(Path(build, "compile_commands.json").read_text())
        if entry["file"].endswith(".cpp")
        and not Path(entry["file"]).is_relative_to(Path(build).resolve())
        and is_quick(entry["file"])
    }
    header.write_text(f"#include <{SLOW_HEADER}>\n")
    first = next(entry for file, entry in entries.items() if SLOW_HEADER in headers_of(file))
    if not compiles(first, "-x", "c++-header", str(header), "-o", f"{header}.gch"):
        return 1
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(parses, entries.values()))
    print(f"{results.count(True)} of {len(results)} sources parse")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
