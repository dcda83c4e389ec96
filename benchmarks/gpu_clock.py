"""The clock's error, on published training runs that set none of its prices.

zerotrain stands in for each system, with its own kernels taken at the memory's bandwidth, since
those systems have tuned kernels of their own. docs/development/gpu-clock.md gives the sources."""

import argparse
import statistics
import sys
from dataclasses import dataclass

from estimates import NOT_BUILT, SIMULATOR, Estimate, extrapolate_step, on_gpus
from harness import print_table

# As in runtime/pricing/hardware.cpp: bytes a second, and the least seconds of a kernel.
STREAMING = {
    "h100": (2770e9, 3.2e-6),
    "a100": (1631e9, 5.4e-6),
    "l40s": (684e9, 2.1e-6),
    "rtx4090": (920e9, 2.1e-6),
}


@dataclass(frozen=True)
class PublishedRun:
    system: str
    shape: str
    gpu: str
    micro_batch: int
    accumulation: int
    tokens_per_second: int
    length: int = 1024


# llmq's runs in bf16 on one GPU that are not known to offload or recompute, and one for the A100.
RUNS = [
    PublishedRun("llmq", "qwen2.5-0.5b", "h100", 32, 16, 149_000),
    PublishedRun("llmq", "qwen2.5-1.5b", "h100", 32, 16, 58_710),
    PublishedRun("llmq", "qwen2.5-3b", "h100", 16, 32, 30_958),
    PublishedRun("llmq", "qwen2.5-7b", "h100", 4, 128, 13_863),
    PublishedRun("llmq", "qwen2.5-0.5b", "l40s", 16, 32, 44_000),
    PublishedRun("llmq", "qwen2.5-1.5b", "l40s", 8, 64, 17_000),
    PublishedRun("llmq", "qwen2.5-3b", "l40s", 4, 128, 8_900),
    PublishedRun("llmq", "qwen2.5-0.5b", "rtx4090", 16, 32, 39_842),
    PublishedRun("llmq", "qwen2.5-1.5b", "rtx4090", 4, 128, 14_063),
    PublishedRun("torchtune, compiled", "llama-3.2-3b", "a100", 2, 1, 9_174, length=4096),
]


def seconds_with_tuned_kernels(step: Estimate, gpu: str) -> float:
    bandwidth, least = STREAMING[gpu]
    return step.seconds - sum(
        totals["estimated_seconds"] - totals["bytes"] / bandwidth - totals["launches"] * least
        for name, totals in step.kernels.items()
        if name.startswith("zerotrain::")
    )


def estimated_rate(run: PublishedRun) -> float:
    # zerotrain keeps the run's micro-batches, and is given the memory for them.
    flags = f"--attention cudnn --pass-tokens {run.micro_batch * run.length}"
    sizes = run.length, run.micro_batch, run.accumulation
    workload = on_gpus(run.shape, 1, *sizes, flags, state_bits=16)
    step = extrapolate_step(workload, f"--gpu {run.gpu} --memory 256GiB", depths=(1, 2))
    return workload.tokens_of_a_rank / seconds_with_tuned_kernels(step, run.gpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=STREAMING, default=list(STREAMING))
    gpus = parser.parse_args().only
    if not SIMULATOR.exists():
        sys.exit(f"error: {NOT_BUILT}")
    rows, errors = [], []
    for run in (run for run in RUNS if run.gpu in gpus):
        estimated = estimated_rate(run)
        errors.append(estimated / run.tokens_per_second - 1)
        rates = f"{run.tokens_per_second:,}", f"{estimated:,.0f}"
        rows.append([run.system, run.shape, run.gpu, *rates, f"{errors[-1]:+.1%}"])
    print_table(["system", "model", "GPU", "published tokens/s", "estimated", "error"], rows)
    print(f"\nThe mean absolute error is {statistics.mean(map(abs, errors)):.1%}.")


if __name__ == "__main__":
    main()
