"""Tokens a second on each GPU, for seven workloads: estimated on simulated GPUs, beside published
figures, and measured where this machine's GPUs allow. See docs/development/gpu-clock.md."""

import argparse
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace

from estimates import NOT_BUILT, SIMULATOR, Estimate, estimate_step, extrapolate_step, on_gpus
from harness import CommandFailed, Workload, print_table, run
from weights import write_weights

PEERS = ["fsdp2", "deepspeed-3"]
WARM_UP_STEPS = 3  # of a measurement; DeepSpeed needs two before it prefetches
MEASURED_STEPS = 5


@dataclass(frozen=True)
class Row:
    workload: Workload
    target: str  # for the estimate
    gpu: str = "h100"
    # The kernel that start-up's timed trial would choose. The trial itself reads the host's clock.
    attention: str = "cudnn"
    depths: tuple[int, int] | None = None  # to extrapolate from, if the model is slow to simulate
    published: str = ""
    has_peers: bool = False


ROWS = {
    "dense-1.5b": Row(
        on_gpus("qwen2.5-1.5b", 1, 1024, 16, 32, state_bits=16),
        target="59.3k",
        published="llmq 58.7k",
    ),
    "dense-1.5b-fp8": Row(
        on_gpus("qwen2.5-1.5b", 1, 1024, 16, 32, "--fp8", state_bits=16),
        target="73.4k",
        published="llmq 72.8k",
    ),
    "dense-1.7b": Row(on_gpus("qwen3-1.7b", 2, 2048, 4, 2), target="2.03x", has_peers=True),
    "dense-8b": Row(
        on_gpus("llama-3.1-8b", 8, 4096, 2, 4),
        target="13.4k",
        depths=(2, 4),
        published="torchtitan 6.7k, on slower H100s",
    ),
    "moe": Row(
        on_gpus("qwen3-30b-a3b", 8, 4096, 4, 4, "--recompute", state_bits=16),
        target="14.0k",
        depths=(2, 4),
        published="NeMo Automodel 12.0k",
    ),
    "moe-4090": Row(
        on_gpus("qwen3-30b-a3b", 1, 2048, 1, 2, "--recompute --lora-rank 4 --quantize-base nf4"),
        target="4.36k",
        gpu="rtx4090",
        attention="flash",
        depths=(2, 4),
    ),
    "hybrid": Row(
        on_gpus("qwen3.5-27b", 1, 2048, 4, 1, "--recompute --lora-rank 16"),
        target="3.38k",
        attention="flash",
        depths=(4, 8),
    ),
}


def estimate(contestant: str, row: Row) -> Estimate:
    machine = f"--gpu {row.gpu}"
    if contestant in PEERS:
        return estimate_step(contestant, replace(row.workload, steps=WARM_UP_STEPS), machine)
    workload = replace(row.workload, flags=f"{row.workload.flags} --attention {row.attention}")
    if row.depths:
        return extrapolate_step(workload, machine, row.depths)
    return estimate_step(contestant, workload, machine)


def real_gpus() -> list[str]:
    """The names of this machine's GPUs."""
    if shutil.which("nvidia-smi") is None:
        return []
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True)
    names = done.stdout.splitlines() if done.returncode == 0 else []
    return [name for name in names if not name.startswith("Simulated")]


def measured_seconds(contestant: str, workload: Workload) -> float | None:
    """The median step on real GPUs, or None if the workload does not suit them."""
    with tempfile.TemporaryDirectory() as folder:
        workload = replace(workload, folder=folder, steps=WARM_UP_STEPS + MEASURED_STEPS)
        write_weights(workload.describe_start())
        try:
            steps = run(contestant, workload).steps[WARM_UP_STEPS:]
        except CommandFailed as failure:
            if failure.out_of_memory or re.search("will not fit|has no FP8", str(failure)):
                return None
            raise
    return statistics.median(step["step_time_s"] for step in steps)


def rate(workload: Workload, seconds: float) -> str:
    return f"{workload.tokens_of_a_rank / seconds / 1e3:#.3g}k"


def print_kernels(title: str, step: Estimate, count: int) -> None:
    """Streams overlap, so the shares need not add up to 100%."""
    slowest = sorted(step.kernels.items(), key=lambda entry: -entry[1]["estimated_seconds"])
    rows = [
        [
            name,
            f"{totals['launches']:.0f}",
            f"{seconds / step.seconds:.1%}",
            f"{totals['flops'] / seconds / 1e12:.0f}" if totals["flops"] else "",
            f"{totals['bytes'] / seconds / 1e9:.0f}",
        ]
        for name, totals in slowest[:count]
        if (seconds := totals["estimated_seconds"]) > 1e-9
    ]
    print_table([title, "launches", "estimated share of a step", "TFLOP/s", "GB/s"], rows)
    print(flush=True)


def estimated_cells(name: str, contestants: list[str], kernels: int) -> list[str]:
    row = ROWS[name]
    if not SIMULATOR.exists():
        return [""] * len(contestants)
    steps = {}
    for contestant in contestants:
        print(f"estimating {name} with {contestant}", file=sys.stderr, flush=True)
        steps[contestant] = estimate(contestant, row)
        if kernels:
            print_kernels(f"{name}, {contestant}", steps[contestant], kernels)
    cells = [rate(row.workload, step.seconds) for step in steps.values()]
    ours, *peers = (step.seconds for step in steps.values())
    if peers:
        cells[0] += f", {min(peers) / ours:.2f}x the best peer"
    if row.depths:
        cells[0] += f", extrapolated from {row.depths[0]} and {row.depths[1]} layers"
    return cells


def measured_cell(workload: Workload, contestant: str, gpus: list[str]) -> str:
    if len(gpus) < workload.ranks:
        return ""
    seconds = measured_seconds(contestant, workload)
    return f"{rate(workload, seconds) if seconds else 'does not fit'} on {gpus[0]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--kernels", type=int, default=0, help="list this many of the slowest")
    options = parser.parse_args()
    gpus = real_gpus()
    if not gpus and not SIMULATOR.exists():
        sys.exit(f"error: there is no GPU, and {NOT_BUILT}")
    lines = []
    for name in options.only:
        row = ROWS[name]
        contestants = ["zerotrain-3", *options.peers * row.has_peers]
        estimated = estimated_cells(name, contestants, options.kernels)
        for contestant, cell in zip(contestants, estimated, strict=True):
            figures = [cell, measured_cell(row.workload, contestant, gpus)]
            if contestant in PEERS:
                lines.append([f"{name}, eager {contestant}", "", *figures])
            else:
                machine = f"{row.workload.ranks} x {row.gpu}"
                lines.append([name, machine, *figures, row.published, row.target])
    print_table(["tokens/s a GPU", "GPUs", "estimated", "measured", "published", "target"], lines)


if __name__ == "__main__":
    main()
