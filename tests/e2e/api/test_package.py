"""The archive, and projects outside the tree that use it."""

import re
import shutil
import subprocess
import tarfile

import product
import pytest

pytestmark = pytest.mark.xdist_group("package")

BUILD = product.BIN.parent
PROJECT = """cmake_minimum_required(VERSION 3.25)
project(mine CXX)
{}
add_executable(mine finetune.cpp)
target_link_libraries(mine PRIVATE zerotrain::zerotrain)
"""


def call(*line, **options):
    done = subprocess.run([str(word) for word in line], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def cached(name):
    found = re.search(f"^{name}:\\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)
    return f"-D{name}={found[1] if found else ''}"


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    call("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder)
    (archive,) = folder.glob("*.tar.gz")
    with tarfile.open(archive) as contents:
        contents.extractall(folder / "unpacked", filter="data")
    (prefix,) = (folder / "unpacked").iterdir()
    return prefix


def build_and_train(harness, folder, finding, *options):
    (folder / "CMakeLists.txt").write_text(PROJECT.format(finding))
    shutil.copy(product.ROOT / "examples" / "finetune.cpp", folder)
    call(
        "cmake", "-S", folder, "-B", folder / "build", "-G", "Ninja", cached("TORCH_ROOT"), *options
    )
    call("cmake", "--build", folder / "build", "--target", "mine")
    call(folder / "build" / "mine", harness.model(), harness.data, folder / "out")
    assert [line["samples"] for line in product.read_metrics(folder / "out")] == [2] * 10


def test_the_installed_binary_needs_no_clone_python_or_compiler(harness, unpacked, out):
    program = unpacked / "bin" / "zerotrain"
    loaded = call("ldd", program, *unpacked.glob("lib*/libzerotrain.so"))
    assert (
        str(BUILD) not in loaded and str(product.ROOT) not in loaded and "libpython" not in loaded
    )
    config = unpacked / "share" / "zerotrain" / "configs" / "zero3.json"
    line = product.command_line(
        "train", **harness.flags(config=config, output=out, nproc=2, max_steps=2)
    )
    call(program, *line[1:], env={"PATH": "/nowhere"}, cwd=out.parent)
    assert product.read_weights(out / "model")


def test_find_package(harness, unpacked, tmp_path):
    build_and_train(
        harness,
        tmp_path,
        "find_package(zerotrain 0.1 REQUIRED)",
        f"-DCMAKE_PREFIX_PATH={unpacked}",
    )


@pytest.mark.full
def test_fetch_content(harness, tmp_path):
    commit = call("git", "-C", product.ROOT, "rev-parse", "HEAD").strip()
    finding = f"""include(FetchContent)
FetchContent_Declare(zerotrain GIT_REPOSITORY file://{product.ROOT} GIT_TAG {commit})
FetchContent_MakeAvailable(zerotrain)"""
    build_and_train(harness, tmp_path, finding)
