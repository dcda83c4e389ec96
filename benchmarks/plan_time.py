"""The step time that `plan` estimates for this machine's CPU ranks, beside the measured one."""

import json
import statistics
import subprocess
import tempfile
from dataclasses import replace
from typing import Any

from harness import ZEROTRAIN, Workload, print_table, run

BASE = Workload("", steps=5)
WORKLOADS = [
    BASE,
    replace(BASE, ranks=1, micro_batch=1, length=2048, flags="--recompute"),
    replace(BASE, shape="50m", dtype="fp32", micro_batch=4, length=128, accumulation=2),
    replace(BASE, shape="qwen2.5-0.5b", micro_batch=1, flags="--lora-rank 16 --quantize-base nf4"),
    replace(BASE, shape="mixture"),
    replace(BASE, shape="hybrid", micro_batch=1),
    replace(BASE, shape="50m", length=1024, flags="--set sequence_parallel_size=2"),
]


def planned_seconds(workload: Workload) -> float:
    config = workload.path("plan.json")
    config.write_text(json.dumps(workload.config(3)))
    flags: list[Any] = ["--config", config, "--model", workload.path("start/model")]
    flags += ["--device", "cpu", "--nproc", workload.ranks, "--seq-len", workload.length]
    command = [ZEROTRAIN, "plan", "--json", *flags, *workload.flags.split()]
    done = subprocess.run(list(map(str, command)), capture_output=True, check=True)
    return float(json.loads(done.stdout)["step"]["seconds"])


def main() -> None:
    rows = []
    for workload in WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            placed = replace(workload, folder=folder)
            placed.prepare()
            planned = planned_seconds(placed)
            steps = run("zerotrain-3", placed).steps[2:]
        measured = statistics.median(step["step_time_s"] for step in steps)
        name = f"{workload.shape}, {workload.dtype}, {workload.ranks} ranks {workload.flags}"
        rows.append(
            [name, f"{measured:.2f} s", f"{planned:.2f} s", f"{planned / measured - 1:+.0%}"]
        )
    print_table(["", "measured", "planned", "error"], rows)


if __name__ == "__main__":
    main()
