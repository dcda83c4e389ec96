"""Runs clang-tidy on every source file, but not again on contents that have passed.

Usage: tidy.py CLANG_TIDY BUILD_DIR CACHE_DIR FILE...

Headers are checked through the files that include them, and CUDA code through the host shim.
"""

import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from includes import ROOT, with_includes


def fingerprint(file: Path, context: str) -> str:
    digest = hashlib.sha256(context.replace(str(ROOT), "").encode())
    settings = [folder / ".clang-tidy" for folder in file.parents if folder.is_relative_to(ROOT)]
    for part in [*filter(Path.exists, settings), *sorted(with_includes(file, set()))]:
        digest.update(str(part.relative_to(ROOT)).encode() + part.read_bytes())
    return digest.hexdigest()


def main(tidy: str, build: str, cache: str, *names: str) -> int:
    version = subprocess.check_output([tidy, "--version"], text=True)
    commands: dict[Path, str] = {}
    for entry in json.loads(Path(build, "compile_commands.json").read_text()):
        commands[Path(entry["file"])] = commands.get(Path(entry["file"]), "") + entry["command"]
    Path(cache).mkdir(parents=True, exist_ok=True)

    def passes(file: Path) -> bool:
        # For a file that this build leaves out, clang-tidy borrows a neighbour's command.
        passed = Path(cache, fingerprint(file, version + commands.get(file, "")))
        if not passed.exists():
            line = [tidy, "--quiet", "-p", build, "--extra-arg=-Wno-error", str(file)]
            line += [] if file in commands else [f"--extra-arg=-I{ROOT / 'include'}"]
            done = subprocess.run(line, capture_output=True, text=True)
            if done.returncode != 0:
                print(done.stdout or done.stderr, flush=True)
                return False
            passed.touch()
        return True

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(passes, [ROOT / name for name in names if name.endswith(".cpp")]))
    print(f"clang-tidy: {results.count(False)} of {len(results)} files have findings")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
