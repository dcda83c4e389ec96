"""Runs clang-tidy on every source file, but not again on contents that have passed.

Usage: tidy.py CLANG_TIDY BUILD_DIR CACHE_DIR FILE...

Headers are checked through the files that include them, and CUDA code through the host shim. Most
of the time goes to LibTorch's headers, so sources that the build compiles together are checked
together too.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import NamedTemporaryFile

from includes import ROOT, with_includes

UNITY_GROUP = 8  # as in cmake/Layers.cmake


def fingerprint(file: Path, context: str) -> str:
    digest = hashlib.sha256(context.replace(str(ROOT), "").encode())
    settings = [folder / ".clang-tidy" for folder in file.parents if folder.is_relative_to(ROOT)]
    for part in [*filter(Path.exists, settings), *sorted(with_includes(file, set()))]:
        digest.update(str(part.relative_to(ROOT)).encode() + part.read_bytes())
    return digest.hexdigest()


def unity_groups(commands: dict[Path, str]) -> list[list[Path]]:
    """The groups in which the build compiles the layers. No names clash within one."""
    layers = defaultdict(list)
    for file, command in commands.items():
        targets = re.findall(r"CMakeFiles/(zerotrain_\w+)\.dir", command)
        if len(targets) == 1:
            layers[targets[0]].append(file)
    return [
        files[first : first + UNITY_GROUP]
        for files in layers.values()
        for first in range(0, len(files), UNITY_GROUP)
    ]


def joined(files: list[Path]) -> tuple[str, list[str]]:
    """One text, since some checks see only the main file; and where each of its lines is from."""
    lines, origins = [], []
    included: set[str] = set()
    for file in files:
        own = file.read_text().splitlines()
        lines += ["" if line in included else line for line in own]
        origins += [f"{file}:{number}" for number in range(1, len(own) + 1)]
        included |= {line for line in own if line.startswith("#include")}
    return "\n".join(lines) + "\n", origins


def main(tidy: str, build: str, cache: str, *names: str) -> int:
    version = subprocess.check_output([tidy, "--version"], text=True)
    commands: dict[Path, str] = defaultdict(str)
    for entry in json.loads(Path(build, "compile_commands.json").read_text()):
        commands[Path(entry["file"])] += entry["command"]
    Path(cache).mkdir(parents=True, exist_ok=True)

    def findings_in(*arguments: str) -> str:
        line = [tidy, "--quiet", "--extra-arg=-Wno-error", *arguments]
        done = subprocess.run(line, capture_output=True, text=True)
        return "" if done.returncode == 0 else done.stdout or done.stderr or "clang-tidy failed"

    def findings_alone(file: Path) -> str:
        # For a file that this build leaves out, clang-tidy borrows a neighbour's command.
        more = [] if file in commands else [f"--extra-arg=-I{ROOT / 'include'}"]
        return findings_in("-p", build, *more, str(file))

    def findings_together(files: list[Path]) -> str:
        text, origins = joined(files)
        words = shlex.split(commands[files[0]])
        flags = words[1 : words.index("-o")]
        # A source may have definitions of its own.
        flags += {w for file in files for w in shlex.split(commands[file]) if w.startswith("-D")}
        with NamedTemporaryFile("w", suffix=".cpp", dir=build) as whole:
            print(text, end="", file=whole, flush=True)
            found = findings_in(f"--config-file={ROOT / '.clang-tidy'}", whole.name, "--", *flags)
        return re.sub(rf"{re.escape(whole.name)}:(\d+)", lambda m: origins[int(m[1]) - 1], found)

    sources = [ROOT / name for name in names if name.endswith(".cpp")]
    marks = {f: Path(cache, fingerprint(f, version + commands.get(f, ""))) for f in sources}
    unchecked = {file for file in sources if not marks[file].exists()}
    groups = [[file for file in group if file in unchecked] for group in unity_groups(commands)]
    groups += [[file] for file in sorted(unchecked.difference(*groups))]

    def passes(files: list[Path]) -> bool:
        found = findings_together(files) if len(files) > 1 else findings_alone(files[0])
        if found:
            print(found, flush=True)
            return False
        for file in files:
            marks[file].touch()
        return True

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(passes, filter(None, groups)))
    print(f"clang-tidy: {len(sources)} files; {results.count(False)} of its runs have findings")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
