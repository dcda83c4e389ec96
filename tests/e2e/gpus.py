"""Simulated GPUs, for the tests that choose their number and kind."""

import json
import platform
import subprocess

import product
import pytest

SIMULATOR = product.BIN / "simulated_gpu"
FAULT = 70  # the exit status
CAPABILITIES = [75, 80, 86, 89, 90, 100, 120]

_CAN_BE_BUILT = product.BUILT_WITH and product.BUILT_WITH["cuda"] and platform.machine() == "x86_64"
needed = pytest.mark.skipif(
    not SIMULATOR.exists(),
    reason="the simulator is not built"
    if _CAN_BE_BUILT
    else product.machine_limit("the simulator needs nvcc and x86-64"),
)
HAS_CUTLASS = (
    SIMULATOR.exists() and b"grouped_matmul_kernel" in (product.BIN / "zerotrain").read_bytes()
)
cutlass_needed = pytest.mark.skipif(
    SIMULATOR.exists() and not HAS_CUTLASS, reason="this build has no CUTLASS"
)


def prefix(gpus=1, capability=80, memory="80GiB", values=True, report=None, gpu=None):
    """With `gpu`, which sets the capability and the memory, the report has estimated times."""
    line = [SIMULATOR, "--gpus", gpus]
    line += ["--gpu", gpu] if gpu else ["--capability", capability, "--memory", memory]
    line += [] if values else ["--no-values"]
    line += ["--report", report] if report else []
    return [str(word) for word in (*line, "--")]


def flags(gpus=1, **machine):
    """The arguments with which `product.run` puts one rank on each simulated GPU."""
    return {"prefix": prefix(gpus, **machine), "device": "cuda", "nproc": gpus}


def run(*command, status=0, **machine):
    line = [*prefix(**machine), *map(str, command)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=product.TIMEOUT_S)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def counts(report):
    return json.loads(report.read_text())
