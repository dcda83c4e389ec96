"""Estimates a steady step's time on simulated GPUs; see docs/development/gpu-clock.md."""

import json
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from harness import SHAPES, ZEROTRAIN, CommandFailed, Workload, command_of, measure
from weights import write_weights

SIMULATOR = ZEROTRAIN.with_name("simulated_gpu")
NOT_BUILT = "the simulator is not built; run scripts/simulated-gpu --gpus 1 -- true"


@dataclass(frozen=True)
class Estimate:
    seconds: float
    # For each kernel: its "launches", "estimated_seconds", "flops" and "bytes".
    kernels: dict[str, dict[str, float]]


def on_gpus(
    shape: str,
    ranks: int,
    length: int,
    micro_batch: int,
    accumulation: int,
    flags: str = "",
    state_bits: int = 32,
) -> Workload:
    """A workload in bf16 whose second step is estimated. It has no folder yet."""
    workload = Workload("", shape, "cuda", ranks=ranks, length=length, steps=2, flags=flags)
    return replace(
        workload, micro_batch=micro_batch, accumulation=accumulation, state_bits=state_bits
    )


def weighted_sum(*terms: tuple[float, Estimate]) -> Estimate:
    kernels: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for weight, estimate in terms:
        for name, totals in estimate.kernels.items():
            for field, value in totals.items():
                kernels[name][field] += weight * value
    return Estimate(sum(weight * estimate.seconds for weight, estimate in terms), kernels)


def simulator(workload: Workload, machine: str) -> list[Any]:
    """`machine` holds the simulator's options, such as "--gpu h100"."""
    return [SIMULATOR, "--gpus", workload.ranks, *machine.split(), "--no-values"]


def estimate_run(contestant: str, workload: Workload, machine: str) -> Estimate:
    """The first GPU's estimate for a whole run, start-up included."""
    with tempfile.TemporaryDirectory() as folder:
        workload = replace(workload, folder=folder)
        write_weights(workload.describe_start(), dummy=True)
        command, env = command_of(contestant, workload)
        env["TORCH_DISABLE_NATIVE_JIT"] = "1"  # or PyTorch runs some operators through Triton
        report = workload.path("report.json")
        measure([*simulator(workload, machine), "--report", report, "--", *command], env)
        first = json.loads(report.read_text())[0]
    return Estimate(first["estimated_seconds"], first["kernels"])


def estimate_step(contestant: str, workload: Workload, machine: str) -> Estimate:
    """The workload's last step: the run, less a run with one step fewer."""
    fewer = estimate_run(contestant, replace(workload, steps=workload.steps - 1), machine)
    return weighted_sum((1, estimate_run(contestant, workload, machine)), (-1, fewer))


def planned_bounds(workload: Workload, machine: str) -> str:
    """The flags that hold a shallower model, which has memory to spare, to this one's passes."""
    with tempfile.TemporaryDirectory() as folder:
        workload = replace(workload, folder=folder)
        workload.describe()
        workload.path("config.json").write_text(json.dumps(workload.config(3)))
        flags: list[Any] = ["--config", workload.path("config.json")]
        flags += ["--model", workload.path("shape")]
        flags += ["--nproc", workload.ranks, "--seq-len", workload.length, *workload.flags.split()]
        command = [*simulator(workload, machine), "--", ZEROTRAIN, "plan", "--json", *flags]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode != 0:
        raise CommandFailed(command, done.stdout + done.stderr)
    plan = json.loads(done.stdout)
    keys = ["pass_tokens", "head_rows"] + ["tile_tokens"] * ("--recompute" in workload.flags)
    bounds = {"--" + key.replace("_", "-"): plan[key] for key in keys}
    return " ".join(f"{flag} {size}" for flag, size in bounds.items() if flag not in workload.flags)


def extrapolate_step(workload: Workload, machine: str, depths: tuple[int, int]) -> Estimate:
    """zerotrain's step at the model's own depth, on the line through two smaller depths."""
    flags = f"{workload.flags} {planned_bounds(replace(workload, steps=0), machine)}"
    shallow, deep = (
        estimate_step("zerotrain-3", replace(workload, layers=depth, flags=flags), machine)
        for depth in depths
    )
    ratio = (SHAPES[workload.shape][4] - depths[0]) / (depths[1] - depths[0])
    return weighted_sum((1 - ratio, shallow), (ratio, deep))
