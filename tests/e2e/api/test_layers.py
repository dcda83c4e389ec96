"""The build lets a folder use only those below it, and some knowledge stays in one folder."""

import collections
import json
import re
import shlex
import subprocess

import product
import pytest

BUILD = product.BIN.parent
needs_build = pytest.mark.skipif(
    not (BUILD / "compile_commands.json").exists(), reason="it needs the build"
)


def table_of_folders():
    page = (product.ROOT / "docs" / "architecture.md").read_text()
    return re.findall(r"^\| `([a-z/]+)/`", page, re.MULTILINE)


def found_among(folder, headers):
    """Those of the headers that the folder's sources could include."""
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    command = next(e["command"] for e in entries if f" -o {folder}/CMakeFiles/" in e["command"])
    line = [*shlex.split(command.split(" -o ")[0]), "-E", "-P", "-x", "c++", "-"]
    source = "".join(f'#if __has_include("{name}")\n"{name}"\n#endif\n' for name in headers)
    found = subprocess.check_output(line, input=source, cwd=BUILD, text=True)
    return {name.strip('"') for name in found.split()}


def header_in(folder):
    return str(min((product.ROOT / folder).rglob("*.h")).relative_to(product.ROOT))


def files_that_mention(pattern):
    return {
        str(file.relative_to(product.ROOT))
        for folder in table_of_folders()
        for file in (product.ROOT / folder).rglob("*")
        if file.suffix in (".h", ".cpp") and re.search(pattern, file.read_text())
    }


@needs_build
def test_no_folder_can_include_one_above_it():
    folders = table_of_folders()
    assert folders[0] == "cli" and folders[-1] == "core"
    for place, folder in enumerate(folders[1:], 1):
        above = map(header_in, folders[:place])
        own = header_in(folder)
        assert found_among(folder, [own, *above]) == {own}, folder
    assert not found_among("cli", ["core/text.h"])


@needs_build
def test_models_know_no_zero_and_text_no_libtorch():
    assert not found_among("models", ["zero/layout.h", "engine/engine_core.h"])
    assert not found_among("text", ["ATen/core/Tensor.h", "c10/util/Logging.h"])
    needed = subprocess.check_output(["ldd", product.BIN / "print_token_ids"], text=True)
    assert "libc.so" in needed and not re.search("libtorch|libc10", needed)


def test_only_the_settings_folder_sees_the_document():
    found = files_that_mention(r"\bDocument\b")
    assert found and all(name.startswith("runtime/config/") for name in found)


def test_only_the_objectives_ask_which_one_it_is():
    found = files_that_mention(r"ObjectiveKind::|objectives/(sft|preference)\.h")
    assert found and all(name.startswith("objectives/") for name in found)


def test_only_families_and_its_own_files_name_a_kind_of_sublayer():
    lists = {"models/spec/layer_spec.h", "models/sublayers/sublayer.h"}
    text = (product.ROOT / "models/spec/layer_spec.h").read_text()
    kinds = re.findall(r"\w+Spec", re.search(r"SublayerKind = ([^;]+);", text)[1])
    assert "AttentionSpec" in kinds
    for name in files_that_mention(rf"\b({'|'.join(kinds)})\b") - lists:
        assert re.fullmatch(r"models/(families/.*|sublayers/.*|spec/\w+_spec\.h)", name)


def test_no_two_headers_define_the_same_type():
    """The linker would silently keep only one type's std::vector."""
    headers = (product.ROOT / name for name in files_that_mention("#pragma once"))
    names = collections.Counter(
        name
        for text in (header.read_text() for header in headers)
        if "namespace zerotrain {" in text
        for name in re.findall(r"^(?:struct|class|enum class) (\w+)[^;<\n]*\{", text, re.MULTILINE)
    )
    assert len(names) > 100 and max(names.values()) == 1, names.most_common(3)
