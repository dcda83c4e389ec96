"""The wheel and pip's own builds, in new environments outside the clone."""

import json
import os
import re
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import gpus
import product
import pytest
from api.test_package import BUILD, build_and_train, cached, call

datasets = pytest.importorskip("datasets")

pytestmark = pytest.mark.xdist_group("wheel")

SYSTEMS = r"ld-linux|lib(c|m|dl|rt|util|pthread|resolv|z|gcc_s|stdc\+\+)\."
NOT_BUNDLED = SYSTEMS + r"|lib(torch\w*|c10\w*|gomp|arrow|parquet|cu(?!rl)\w+|nccl)\."


def new_environment(folder):
    call(sys.executable, "-m", "venv", folder)
    return folder / "bin"


def check_bundles_the_rest(wheel):
    shown = json.loads(call(sys.executable, "-m", "auditwheel", "show", "--json", wheel))
    assert shown["external_libs"] and all(
        re.match(NOT_BUNDLED, name) for name in shown["external_libs"]
    ), shown


def simulator_for(programs, folder):
    """Builds the simulator for that environment's torch, since it works with only one release."""
    torch = next(programs.parent.glob("lib/python*/site-packages/torch"))
    env = os.environ | {"TORCH_ROOT": str(torch), "ZEROTRAIN_BUILD_DIR": str(folder)}
    call(product.ROOT / "scripts/simulated-gpu", "--gpus", 1, "--", "true", env=env)
    return folder / "bin" / gpus.SIMULATOR.name


def check_trains(programs, harness, folder, simulator=gpus.SIMULATOR):
    """Trains with the installed command and module, with nothing but that environment on PATH."""
    options = {"env": {"PATH": str(programs), "HOME": str(folder)}, "cwd": folder}
    datasets.Dataset.from_list(
        [{"labels": s["input_ids"]} | s for s in harness.samples]
    ).to_parquet(folder / "d.parquet")
    flags = {
        "model": str(harness.model()),
        "data": "d.parquet",
        "nproc": 2,
        "max_steps": 3,
        "dtype": "fp32",
        "device": "cpu",
    }
    expected = product.train(folder / "built", **flags | {"data": harness.data}).column("loss")
    call("zerotrain", *product.command_line("train", output="command", **flags)[1:], **options)
    call(
        "python", "-c", f"import zerotrain; zerotrain.train(output='module', **{flags})", **options
    )
    outputs = ["command", "module"]
    if simulator:
        on_gpus = product.command_line("train", output="gpus", **flags | {"device": "cuda"})[1:]
        call(simulator, "--gpus", 2, "--capability", 120, "--", "zerotrain", *on_gpus, **options)
        outputs.append("gpus")
    for name in outputs:
        assert product.Run(folder / name, "").column("loss") == pytest.approx(expected, rel=1e-4)

    package = next(programs.parent.glob("lib/python*/site-packages/zerotrain"))
    loaded = call("ldd", package / "bin/zerotrain", *package.glob("lib/libzerotrain*.so"))
    outside = [
        name
        for name, path in re.findall(r"(\S+) => (\S+)", loaded)
        if not path.startswith(str(programs.parent))
    ]
    assert all(re.match(SYSTEMS, name) for name in outside), outside
    return package


def check_bundled_libraries(package):
    """Only small libraries are bundled, each with its licence. The project has none of its own."""
    bundled = {file.name.split(".")[0] for file in package.glob("lib/*.so*")}
    bundled = {name for name in bundled if not name.startswith("libzerotrain")}
    assert bundled <= {"libpcre2-8", "libutf8proc", "libzstd", "libyaml-cpp"}
    texts = {
        folder.name: "".join(file.read_text() for file in folder.iterdir())
        for folder in (package / "third-party-licenses").iterdir()
    }
    for name in bundled:
        (text,) = (text for owner, text in texts.items() if name[3:].split("-")[0] in owner)
        assert "copyright" in text.lower() and "warrant" in text.lower()
    assert not list(package.glob("LICEN*"))
    return texts


def test_the_step_that_bundles_libraries(tmp_path):
    script = product.ROOT / "cmake/CarryLibraries.cmake"
    settings = [f"-Dprogram={product.BIN / 'zerotrain'}", f"-DCMAKE_INSTALL_PREFIX={tmp_path}"]
    downloaded = tmp_path / "some_library-src"
    downloaded.mkdir()
    (downloaded / "COPYING").write_text("Its terms")
    call("cmake", *settings, f"-Ddownloads={downloaded}", "-P", script)
    assert check_bundled_libraries(tmp_path)["some_library"] == "Its terms"


def wheel_from_cached_objects(folder):
    """Builds the wheel with the settings of the build under test, so that ccache has every object.
    The paths in the compiler's commands are relative, so the two build folders must be siblings."""
    if not cached("CMAKE_CXX_COMPILER_LAUNCHER").endswith("ccache"):
        pytest.skip("without ccache, the wheel would compile every source again")
    names = ["TORCH_ROOT", "ARROW_ROOT", "CMAKE_CXX_COMPILER", "CMAKE_EXE_LINKER_FLAGS"]
    names += ["CMAKE_CXX_COMPILER_LAUNCHER", "CMAKE_CUDA_COMPILER_LAUNCHER"]
    names += ["ZEROTRAIN_CUDA", "ZEROTRAIN_WERROR", "ZEROTRAIN_UNITY"]
    build = BUILD.with_name(f"{BUILD.name}-test-wheel")
    settings = [f"build-dir={build}", *(f"cmake.define.{cached(name)[2:]}" for name in names)]
    # A released wheel has kernels for more GPUs. The last architecture also gets PTX.
    commands = (BUILD / "compile_commands.json").read_text()
    architectures = "-real;".join(dict.fromkeys(re.findall(r"arch=compute_(\d+)", commands)))
    env = os.environ | {"CCACHE_BASEDIR": str(product.ROOT), "CUDAARCHS": architectures}
    line = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index"]
    line += [f"--config-settings={setting}" for setting in settings]
    try:
        call(*line, "--wheel-dir", folder, product.ROOT, env=env)
    finally:
        shutil.rmtree(build, ignore_errors=True)
    (wheel,) = folder.glob("zerotrain-*-py3-none-*.whl")
    return wheel


@product.needs_package
def test_the_wheel_installs_and_trains(harness, tmp_path):
    """The new environment links to this one's torch and pyarrow, which are slow to install."""
    wheel = wheel_from_cached_objects(tmp_path / "dist")
    programs = tmp_path / "env/bin"
    call(sys.executable, "-m", "venv", "--without-pip", programs.parent)
    (site,) = programs.parent.glob("lib/python*/site-packages")
    for name in ("torch", "nvidia", "pyarrow", "tqdm"):
        (site / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    call(*pip, "install", "--no-deps", "--no-index", wheel)
    simulator = gpus.SIMULATOR if gpus.SIMULATOR.exists() else None
    check_bundled_libraries(check_trains(programs, harness, tmp_path, simulator))


@pytest.mark.full
@gpus.needed
def test_the_released_wheel(harness, tmp_path):
    call(product.ROOT / "scripts/release", tmp_path / "dist")
    shutil.rmtree(product.ROOT / "build-wheel")
    (wheel,) = (tmp_path / "dist").glob("zerotrain-*-py3-none-*.whl")
    check_bundles_the_rest(wheel)
    programs = new_environment(tmp_path / "env")
    call(programs / "pip", "install", "--no-compile", wheel)
    package = check_trains(programs, harness, tmp_path)
    owners = " ".join(check_bundled_libraries(package))
    assert all(name in owners for name in ("nlohmann", "cli11", "xxhash"))
    # ptxas notes its options in each cubin.
    built_for = re.findall(rb"-arch sm_(\d+)", (package / "bin/zerotrain").read_bytes())
    assert set(map(int, built_for)) == {75, 80, 90, 100, 120}
    assert "zerotrain/share/zerotrain/configs/zero3.json" in zipfile.ZipFile(wheel).namelist()

    project = tmp_path / "project"
    project.mkdir()
    build_and_train(
        harness,
        project,
        "find_package(zerotrain REQUIRED)",
        f"-DCMAKE_PREFIX_PATH={package}",
        "-DTORCH_ROOT=",
    )
    shutil.rmtree(programs.parent)


@pytest.mark.full
@gpus.needed
@pytest.mark.parametrize("own_torch", [None, "2.11"])
def test_from_git(harness, tmp_path, own_torch):
    programs = new_environment(tmp_path / "env")
    options = []
    if own_torch:
        call(
            programs / "pip",
            "install",
            "--no-compile",
            f"torch=={own_torch}.*",
            "scikit-build-core",
            "pyarrow==27.*",
        )
        options = ["--no-build-isolation"]
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in ("TORCH_ROOT", "ARROW_ROOT")
    }
    call(
        programs / "pip", "install", "--no-compile", *options, f"git+file://{product.ROOT}", env=env
    )
    simulator = simulator_for(programs, tmp_path / "simulator") if own_torch else gpus.SIMULATOR
    check_trains(programs, harness, tmp_path, simulator)
    assert f"LibTorch {own_torch or '2.13'}" in call(programs / "zerotrain", "--version")
    shutil.rmtree(programs.parent)
