"""Runs that are large for a small machine: LoRA on a 6B model, and a full fine-tune from disk."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from typing import Any

import psutil
from harness import GIB, ZEROTRAIN, Workload, print_table, read_metrics
from weights import write_weights


def watch(command: list[Any]) -> tuple[int, int]:
    """Runs a job. Returns the highest PSS of one process, and of all of them together."""
    one = together = 0
    with subprocess.Popen(list(map(str, command))) as job:
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                launcher = psutil.Process(job.pid)
                sizes = [p.memory_full_info().pss for p in (launcher, *launcher.children())]
                one, together = max(one, *sizes), max(together, sum(sizes))
            time.sleep(0.2)
    if job.returncode != 0:
        sys.exit("the run failed")
    return one, together


def train(workload: Workload, flags: list[Any]) -> list[str]:
    workload.describe()
    size = write_weights(workload.path("shape"))
    flags = [*flags, "--model", workload.path("shape"), "--data", workload.path("data.jsonl")]
    flags += ["--output", workload.path("out"), "--nproc", workload.ranks, "--recompute"]
    flags += ["--device", "cpu", "--dtype", "bf16", "--seq-len", workload.length]
    plan = subprocess.run([ZEROTRAIN, "plan", "--json", *map(str, flags)], capture_output=True)
    one, together = watch([ZEROTRAIN, "train", *flags])
    steps = read_metrics(workload.path("out"))
    return [
        f"{size / 2e9:.2f}B",
        f"{json.loads(plan.stdout)['disk_bytes'] / GIB:.1f} GiB",
        f"{one / GIB:.2f} GiB",
        f"{together / GIB:.2f} GiB",
        f"{steps[-1]['step_time_s']:.0f} s",
        ", ".join(f"{step['loss']:.3f}" for step in steps),
    ]


def main() -> None:
    runs: dict[str, tuple[str, int, list[Any]]] = {
        "lora": ("6b", 4, ["--lora-rank", 16]),
        "nvme": ("qwen2.5-0.5b", 2, ["--set", "zero_optimization.offload_optimizer.device=nvme"]),
    }
    runs["nvme"][2].append("zero_optimization.offload_param.device=nvme")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=runs, default=list(runs))
    parser.add_argument("--folder", help="on a disk with 15 GB free; by default the temporary one")
    options = parser.parse_args()
    rows = []
    for name in options.only:
        shape, ranks, flags = runs[name]
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            workload = Workload(folder, shape, ranks=ranks, micro_batch=1, length=256, steps=2)
            rows.append([name, *train(workload, flags)])
    header = [
        "",
        "parameters",
        "state on disk",
        "peak PSS of a rank",
        "of the job",
        "a step",
        "losses",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
