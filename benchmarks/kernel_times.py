"""Times each kernel of one training step on a GPU, as it runs among the others."""

import argparse
import csv
import json
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import SHAPES, ZEROTRAIN, Workload, measure, print_table

TRACER = ZEROTRAIN.with_name("libkernel_trace.so")


@dataclass(frozen=True, order=True)
class Launch:
    start: int  # in nanoseconds
    end: int
    blocks: int
    threads: int
    kernel: str


def trace(workload: Workload) -> list[Launch]:
    """Every launch of a run, start-up included. The last few may be missing."""
    if not TRACER.exists():
        raise SystemExit(f"error: {TRACER} is missing; build with CUDA and its CUPTI library")
    workload.describe()
    workload.path("config.json").write_text(json.dumps(workload.config(3)))
    flags = ["--config", workload.path("config.json"), "--model", workload.path("shape")]
    flags += ["--data", workload.path("data.jsonl"), "--output", workload.path("out")]
    flags += ["--from-scratch", "--no-export", "--device", "cuda", "--nproc", 1]
    flags += ["--seq-len", workload.length, *workload.flags.split()]
    env = {"CUDA_INJECTION64_PATH": str(TRACER), "KERNEL_TRACE_FOLDER": workload.folder}
    measure([ZEROTRAIN, "train", *flags], env)
    text = "".join(file.read_text() for file in Path(workload.folder).glob("*.tsv"))
    rows = (line.split("\t") for line in text.splitlines())
    whole = (row for row in rows if len(row) == 5)
    return sorted(Launch(int(a), int(b), int(c), int(d), name) for a, b, c, d, name in whole)


def one_step(launches: list[Launch]) -> list[Launch]:
    """The launches from the start of one update to the start of the next."""
    starts = []
    has_norm = False
    for index, launch in enumerate(launches):
        if "sum_squares" in launch.kernel:
            has_norm = True
        elif "update" in launch.kernel and has_norm:
            starts.append(index)
            has_norm = False
    if len(starts) < 2:
        raise SystemExit("error: the trace holds no whole step")
    return launches[starts[-2] : starts[-1]]


def idle_time(step: list[Launch]) -> int:
    """For how long nothing ran on any stream."""
    idle, busy_until = 0, step[0].start
    for launch in step:
        idle += max(launch.start - busy_until, 0)
        busy_until = max(busy_until, launch.end)
    return idle


def write_table(path: Path, step: list[Launch]) -> None:
    nanoseconds = defaultdict(list)
    for launch in step:
        nanoseconds[launch.kernel, launch.blocks, launch.threads].append(launch.end - launch.start)
    with path.open("w", newline="") as file:
        rows = csv.writer(file, delimiter="\t", lineterminator="\n")
        rows.writerow(["kernel", "blocks", "threads", "launches", "median_ns", "total_ns"])
        for launched, times in sorted(nanoseconds.items(), key=lambda entry: -sum(entry[1])):
            rows.writerow([*launched, len(times), round(statistics.median(times)), sum(times)])


def print_slowest(step: list[Launch]) -> None:
    totals = Counter({"(idle)": idle_time(step)})
    launches: Counter[str] = Counter()
    for launch in step:
        name = launch.kernel.removeprefix("void ").replace("zerotrain::cuda::", "")[:90]
        totals[name] += launch.end - launch.start
        launches[name] += 1
    whole = step[-1].end - step[0].start
    rows = [
        [name, str(launches[name]), f"{time / 1e6:.1f}", f"{time / whole:.1%}"]
        for name, time in totals.most_common(30)
    ]
    print_table(["kernel", "launches", "ms", f"share of {whole / 1e6:.1f} ms"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-1.5b")
    parser.add_argument("--micro-batch", type=int, default=4)
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--flags", default="", help="more of zerotrain's, as one argument")
    parser.add_argument(
        "--table", type=Path, help="a TSV file to write, with every kernel and grid"
    )
    options = vars(parser.parse_args())
    table = options.pop("table")
    with TemporaryDirectory() as folder:
        step = one_step(trace(Workload(folder, ranks=1, steps=5, state_bits=16, **options)))
    if table:
        write_table(table, step)
    print_slowest(step)


if __name__ == "__main__":
    main()
