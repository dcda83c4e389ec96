"""Each kind of stream wait is taken out of zerotrain in turn, and a simulated GPU must notice."""

import json
import shlex
import subprocess

import gpus
import product
import pytest
from product import offloaded

pytestmark = gpus.needed

BUILD = product.BIN.parent
# name: (file, the wait, what is left of it)
WAITS = {
    "read after write": (
        "device/stream.cpp",
        "follow(buffer.uses_->write);\n  }\n  for",
        "}\n  for",
    ),
    "write after write": (
        "device/stream.cpp",
        "follow(buffer.uses_->write);\n    std::ranges",
        "std::ranges",
    ),
    "write after read": (
        "device/stream.cpp",
        "std::ranges::for_each(buffer.uses_->reads, follow);",
        "",
    ),
    "a stream for a stream": (
        "device/cuda_streams.cpp",
        "cudaStreamWaitEvent(stream_, on_gpu->handle(), 0)",
        "cudaSuccess",
    ),
    "a stream for a worker": ("device/cuda_streams.cpp", "return event.wait();", "return;"),
    "a worker for its inputs": ("device/host_streams.cpp", "{ event.wait(); }", "{}"),
    "a worker for its copy": ("device/cuda_streams.cpp", "Mark(stream).wait(*cancellation);", ""),
    "the host for a write": ("device/buffer.cpp", "if (uses_->write) uses_->write->wait();", ""),
    "the host for reads": ("device/buffer.cpp", "read->wait();", ";"),
    "new memory for its zeros": (
        "device/cuda_device.cpp",
        "cudaStreamSynchronize(stream)",
        "cudaSuccess",
    ),
}
# These layouts use every stream between them. On most layouts some kinds of wait are
# implied by others.
LAYOUTS = [
    (3, offloaded("cpu", "cpu") | {"activation_checkpointing.cpu_checkpointing": True}),
    (3, {}),
    (1, offloaded("nvme")),
]


def build_mutant(folder, file, wait, rest):
    """Links the program with a changed copy of device/, which takes the place of the library's."""
    text = (product.ROOT / file).read_text()
    assert text.count(wait) == 1
    others = {*product.ROOT.glob("device/*.cpp")} - {*product.ROOT.glob("device/no_*")}
    includes = [f'#include "{other}"\n' for other in sorted(others - {product.ROOT / file})]
    (folder / "mutant.cpp").write_text(text.replace(wait, rest) + "".join(includes))
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    command = next(e["command"] for e in entries if "zerotrain_device.dir" in e["command"])
    compiler = shlex.split(command.split(" -o ")[0])
    subprocess.run([*compiler, "-w", "-O0", "-c", "mutant.cpp"], cwd=folder, check=True)
    commands = subprocess.check_output(
        ["ninja", "-t", "commands", "zerotrain"], cwd=BUILD, text=True
    )
    link = commands.splitlines()[-1].replace(
        "-o bin/zerotrain", f"{folder}/mutant.o -o {folder}/zerotrain"
    )
    subprocess.run(link, shell=True, cwd=BUILD, check=True)


def train_on_each_layout(harness, folder):
    for i, (stage, settings) in enumerate(LAYOUTS):
        options = {"stage": stage, "settings": settings, "grad_accum": 3, "save_steps": 1}
        harness.check(folder / str(i), **options, **gpus.flags(2))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.full] * (i != 2)) for i, name in enumerate(WAITS)],
)
def test_without_the_wait(harness, tmp_path, monkeypatch, name):
    build_mutant(tmp_path, *WAITS[name])
    monkeypatch.setattr(product, "BIN", tmp_path)
    # Only loading reuses what a worker reads. That race is the host's own, and spoils the weights.
    fault = (
        None if name == "the host for reads" else "simulated-gpu: a (race|host access to pinned)"
    )
    with pytest.raises(AssertionError, match=fault):
        train_on_each_layout(harness, tmp_path)


@pytest.mark.full
def test_with_every_wait(harness, tmp_path):
    train_on_each_layout(harness, tmp_path)
