"""Runs clang-tidy on every source file, but not again on contents that have passed.

Usage: tidy.py CLANG_TIDY BUILD_DIR CACHE_DIR FILE...

Headers are checked through the files that include them, and CUDA code through the host shim. Most
of the time goes to LibTorch's headers, so related sources are joined and checked as one.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from includes import ROOT, with_includes

MAIN = re.compile(r"^int main\(", re.MULTILINE)
# A file that ends with its unnamed namespace, as tests do, uses none of those names outside it.
ENDS_UNNAMED = re.compile(r"\}  // namespace\n\}  // namespace \S+\n\Z")


def settings_of(file: Path) -> list[Path]:
    """The .clang-tidy files that apply to a source, nearest first."""
    folders = (folder for folder in file.parents if folder.is_relative_to(ROOT))
    return [found for folder in folders if (found := folder / ".clang-tidy").exists()]


def fingerprint(file: Path, context: str) -> str:
    digest = hashlib.sha256(context.replace(str(ROOT), "").encode())
    for part in [*settings_of(file), *sorted(with_includes(file, set()))]:
        digest.update(str(part.relative_to(ROOT)).encode() + part.read_bytes())
    return digest.hexdigest()


def related(files: list[Path], commands: dict[Path, str]) -> list[list[Path]]:
    """Groups the sources by CMake target. The unit tests form one group, and so do the other
    programs of a single source in each top-level folder."""
    targets = {f: re.findall(r"CMakeFiles/(\w+)\.dir", c) for f, c in commands.items()}
    sizes = Counter(target for found in targets.values() for target in found)
    groups = defaultdict(list)
    for file in files:
        found = targets.get(file, [])
        if len(found) != 1:
            name = str(file)
        elif sizes[found[0]] == 1 and MAIN.search(file.read_text()):
            name = f"programs in {file.relative_to(ROOT).parts[0]}"
        else:
            name = "unit tests" if found[0].endswith("_test") else found[0]
        groups[name, settings_of(file)[0]].append(file)
    return list(groups.values())


def joined(files: list[Path]) -> tuple[str, list[str]]:
    """One text, since some checks see only the main file; and where each of its lines is from.
    Each file's `main` and unnamed namespaces are set apart, so that their names do not clash."""
    lines, origins = [], []
    included: set[str] = set()
    for index, file in enumerate(files):
        text = MAIN.sub(f"int main_{index}(", file.read_text())
        own = text.splitlines()
        inline = "" if ENDS_UNNAMED.search(text) else "inline "
        replaced = dict.fromkeys(included, "")
        replaced["namespace {"] = f"{inline}namespace file_{index} {{ namespace {{"
        replaced["}  // namespace"] = "}}"
        lines += [replaced.get(line, line) for line in own]
        origins += [f"{file}:{number}" for number in range(1, len(own) + 1)]
        included |= {line for line in own if line.startswith("#include")}
    return "\n".join(lines) + "\n", origins


def flags_for(files: list[Path], commands: dict[Path, str]) -> list[str]:
    """The first source's flags, with the definitions and include paths of them all."""
    words = shlex.split(commands[files[0]])
    more = []
    for file in files:
        own = shlex.split(commands[file].replace(" -isystem ", " -isystem"))
        more += [word for word in own if word.startswith(("-D", "-I", "-isystem"))]
        more.append(f"-iquote{file.parent}")
    return [*words[1 : words.index("-o")], *dict.fromkeys(more)]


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
        with TemporaryDirectory() as folder:
            source, settings = Path(folder, "joined.cpp"), settings_of(files[0])[0]
            source.write_text(text)
            shutil.copy(ROOT / ".clang-tidy", folder)  # for settings that inherit from it
            flags = [*flags_for(files, commands), "-Wno-return-type"]  # for each renamed main
            found = findings_in(f"--config-file={settings}", str(source), "--", *flags)
        return re.sub(rf"{re.escape(str(source))}:(\d+)", lambda m: origins[int(m[1]) - 1], found)

    sources = [ROOT / name for name in names if name.endswith(".cpp")]
    marks = {f: Path(cache, fingerprint(f, version + commands.get(f, ""))) for f in sources}
    groups = related([file for file in sources if not marks[file].exists()], commands)
    groups.sort(key=len, reverse=True)  # so that no long run starts last

    def passes(files: list[Path]) -> bool:
        found = findings_together(files) if len(files) > 1 else findings_alone(files[0])
        if len(files) > 1 and (error := re.search(r".*:\d+: .*\[clang-diagnostic-error\]", found)):
            print(f"checking {len(files)} joined sources in halves, after {error[0]}", flush=True)
            return passes(files[: len(files) // 2]) & passes(files[len(files) // 2 :])
        if found:
            print(found, flush=True)
            return False
        for file in files:
            marks[file].touch()
        return True

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(passes, groups))
    print(f"clang-tidy: {len(sources)} files; {results.count(False)} of its runs have findings")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
