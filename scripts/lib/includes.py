"""What a source includes, read from its text."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = [
    ROOT / name for name in ("", "include", "tests/kernels/shim", "tests/simulator/own_kernels")
]


def names_in(file: Path) -> list[str]:
    return re.findall(r'^#include ["<](.+)[">]', file.read_text(), re.MULTILINE)


def with_includes(file: Path, found: set[Path]) -> set[Path]:
    """The file, and all the files of ours that it includes."""
    found.add(file)
    for name in names_in(file):
        for included in (folder / name for folder in (file.parent, *FOLDERS)):
            if included.is_file() and included not in found:
                with_includes(included, found)
    return found
