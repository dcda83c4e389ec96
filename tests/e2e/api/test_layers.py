"""The build lets a folder include only those that the architecture's table has below it."""

import json
import re
import shlex
import subprocess

import product
import pytest

BUILD = product.BIN.parent


def includes(folder, header):
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    command = next(e["command"] for e in entries if f" -o {folder}/CMakeFiles/" in e["command"])
    line = [*shlex.split(command.split(" -o ")[0]), "-E", "-P", "-x", "c++", "-"]
    source = f'#if __has_include("{header}")\nfound\n#endif\n'
    return "found" in subprocess.check_output(line, input=source, cwd=BUILD, text=True)


def header_in(folder):
    return min((product.ROOT / folder).glob("*.h")).relative_to(product.ROOT)


@pytest.mark.skipif(not (BUILD / "compile_commands.json").exists(), reason="it needs the build")
def test_no_folder_can_include_one_above_it():
    page = (product.ROOT / "docs" / "architecture.md").read_text()
    folders = re.findall(r"^\| `([a-z/]+)/`", page, re.MULTILINE)
    assert folders[0] == "cli" and folders[-1] == "core"
    for place, folder in enumerate(folders[1:], 1):
        assert includes(folder, "core/text.h")
        for above in folders[:place]:
            assert not includes(folder, header_in(above)), (folder, above)
    assert not includes("cli", "core/text.h")


def test_only_the_settings_folder_sees_the_document():
    sources = [*product.ROOT.glob("runtime/*/*.*"), *product.ROOT.glob("api/*.*")]
    assert {
        file.parent.name for file in sources if re.search(r"\bDocument\b", file.read_text())
    } == {"config"}
