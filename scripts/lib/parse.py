"""Parses a build's sources that do not use LibTorch with another compiler. They are the quick ones,
and the ones that no large header hands what they forgot to include.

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


def is_quick(file: Path) -> bool:
    names = (name for part in with_includes(file, set()) for name in names_in(part))
    return not any(name.startswith(("ATen/", "c10/", "torch/")) for name in names)


def main(compiler: str, build: str) -> int:
    def parses(entry: dict[str, str]) -> bool:
        words = shlex.split(entry["command"])
        flags = words[1 : words.index("-o")]
        line = [*shlex.split(compiler), *flags, "-fsyntax-only", entry["file"]]
        return subprocess.run(line, cwd=entry["directory"]).returncode == 0

    entries = {
        entry["file"]: entry
        for entry in json.loads(Path(build, "compile_commands.json").read_text())
        if entry["file"].endswith(".cpp")
        and not Path(entry["file"]).is_relative_to(Path(build).resolve())
        and is_quick(Path(entry["file"]))
    }
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(parses, entries.values()))
    print(f"{results.count(True)} of {len(results)} sources parse")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
