"""What a save costs a run, and what consolidating it costs afterwards, beside the peers."""

import argparse
import shutil
import statistics
import sys
import tempfile

from harness import SHAPES, ZEROTRAIN, Result, Workload, measure, peer_environment, print_table, run

MIB = 2**20


def save_costs(result: Result, period: int) -> tuple[float, float]:
    """The stall of a save, and all the time that it adds: the stall, and what the steps after it
    lose to work in the background. Steps just before saves are the yardstick."""
    times = [step["step_time_s"] for step in result.steps]
    saves = range(period, len(times), period)  # each has had `period` steps to finish
    undisturbed = statistics.median(times[period - 1 :: period])
    stalls = [result.steps[save]["save_stall_s"] for save in saves]
    lost = [sum(times[save : save + period]) - period * undisturbed for save in saves]
    return statistics.mean(stalls), statistics.mean(stalls) + statistics.mean(lost)


def compare_saves(folder: str) -> None:
    workload = Workload(folder, steps=9, save_steps=3)
    workload.prepare()
    rows = []
    for name in ("zerotrain-3", "deepspeed-3", "fsdp2"):
        print(f"saving with {name}", file=sys.stderr, flush=True)
        stall, added = save_costs(run(name, workload), workload.save_steps)
        rows.append([name, f"{stall:.3f} s", f"{added:.2f} s"])
        shutil.rmtree(workload.path(name))
    print_table(["", "stall of a save", "wall time that it adds"], rows)


def compare_consolidation(workload: Workload) -> list[list[str]]:
    workload.prepare()
    for name in ("zerotrain-3", "deepspeed-3"):
        print(f"training {workload.shape} with {name}", file=sys.stderr, flush=True)
        run(name, workload)
    theirs, out = workload.path("deepspeed-3/step-1"), workload.path("merged")
    ours = [ZEROTRAIN, "consolidate", "--dtype", "fp32", "--model", workload.path("start/model")]
    commands = {
        # Its safetensors mode refuses tied weights, so it writes its default format.
        "zero_to_fp32": [sys.executable, theirs / "zero_to_fp32.py", theirs, out],
        "consolidate, our checkpoint": [*ours, workload.path("zerotrain-3"), out],
        "consolidate, DeepSpeed's": [*ours, theirs, out],
    }
    usages = {name: list[tuple[float, int]]() for name in commands}
    for name in list(commands) * 3:
        env = peer_environment(workload) if name == "zero_to_fp32" else None
        usage = measure(commands[name], env)
        usages[name].append((usage.seconds, usage.peak_rss))
        shutil.rmtree(out)

    idle = measure([ZEROTRAIN, "--version"]).peak_rss
    seconds = {name: statistics.median(s for s, _ in runs) for name, runs in usages.items()}
    return [
        [
            workload.shape,
            name,
            f"{seconds[name]:.2f} s",
            f"{seconds['zero_to_fp32'] / seconds[name]:.1f}x",
            f"{(max(rss for _, rss in usages[name]) - idle) / MIB:.0f} MiB",
        ]
        for name in commands
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["saves", "consolidation"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["50m", "qwen2.5-0.5b"])
    options = parser.parse_args()
    if options.only != "consolidation":
        with tempfile.TemporaryDirectory() as folder:
            compare_saves(folder)
    if options.only != "saves":
        rows = []
        for shape in options.shapes:
            with tempfile.TemporaryDirectory() as folder:
                workload = Workload(folder, shape, micro_batch=1, length=16, steps=1, save_steps=1)
                rows += compare_consolidation(workload)
        print_table(["model", "", "time", "speed", "peak RSS above an idle zerotrain"], rows)


if __name__ == "__main__":
    main()
