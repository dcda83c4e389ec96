"""Times each kernel of one training step on a GPU, with Nsight Compute."""

import argparse
import csv
import json
import statistics
from collections import Counter, defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import SHAPES, ZEROTRAIN, Workload, measure, print_table

ONCE_A_PASS = "embedding_backward_kernel"
Launch = dict[str, str]


def profile(workload: Workload) -> list[Launch]:
    """Every launch of a run, start-up included."""
    workload.describe()
    workload.path("config.json").write_text(json.dumps(workload.config(3)))
    log = workload.path("kernels.csv")
    options = ["--target-processes=all", "--clock-control=none", "--cache-control=none"]
    options += [
        "--metrics=gpu__time_duration.sum",
        "--print-units=base",
        "--csv",
        f"--log-file={log}",
    ]
    flags = ["--config", workload.path("config.json"), "--model", workload.path("shape")]
    flags += ["--data", workload.path("data.jsonl"), "--output", workload.path("out")]
    flags += ["--from-scratch", "--no-export", "--device", "cuda", "--nproc", 1]
    flags += ["--seq-len", workload.length, "--peak-tflops", 1]
    measure(["ncu", *options, ZEROTRAIN, "train", *flags])
    # The profiler's own messages are in the same file.
    return list(
        csv.DictReader(line for line in log.read_text().splitlines() if line.startswith('"'))
    )


def one_step(launches: list[Launch]) -> list[Launch]:
    """The launches from the end of one backward to the end of the next."""
    ends = [i for i, launch in enumerate(launches) if ONCE_A_PASS in launch["Kernel Name"]]
    if len(ends) < 2:
        raise SystemExit("error: Nsight Compute saw no whole step")
    return launches[ends[-2] : ends[-1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5-1.5b")
    parser.add_argument("--micro-batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument(
        "--table", type=Path, help="a TSV file to write, with every kernel and grid"
    )
    options = vars(parser.parse_args())
    table = options.pop("table")
    with TemporaryDirectory() as folder:
        step = one_step(profile(Workload(folder, ranks=1, steps=2, state_bits=16, **options)))

    nanoseconds: dict[tuple[str, ...], list[float]] = defaultdict(list)
    for launch in step:
        key = launch["Kernel Name"], launch["Grid Size"], launch["Block Size"]
        nanoseconds[key].append(float(launch["Metric Value"].replace(",", "")))
    if table:
        with table.open("w", newline="") as file:
            rows = csv.writer(file, delimiter="\t", lineterminator="\n")
            rows.writerow(["kernel", "grid", "block", "launches", "median_ns", "total_ns"])
            for launched, times in sorted(nanoseconds.items(), key=lambda entry: -sum(entry[1])):
                rows.writerow(
                    [*launched, len(times), round(statistics.median(times)), round(sum(times))]
                )

    totals: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for (kernel, *_), times in nanoseconds.items():
        name = kernel.split("(")[0][:90]
        totals[name] += round(sum(times))
        launches[name] += len(times)
    print_table(
        ["kernel", "launches", "ms", "share"],
        [
            [name, str(launches[name]), f"{time / 1e6:.1f}", f"{time / totals.total():.1%}"]
            for name, time in totals.most_common(30)
        ],
    )


if __name__ == "__main__":
    main()
