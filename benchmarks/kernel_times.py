"""Runs a command under Nsight Compute, and lists the GPU's kernels by their share of its time."""

import argparse
import csv
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from harness import print_table


def profile(command: list[str], launches: int) -> list[dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "kernels.csv")
        options = ["--target-processes=all", "--clock-control=none", "--cache-control=none"]
        options += ["--metrics=gpu__time_duration.sum", "--print-units=base", "--csv"]
        options += [f"--launch-count={launches}", f"--log-file={log}"]
        subprocess.run(["ncu", *options, *command], check=True)
        # Its own messages are in the same file.
        lines = [line for line in log.read_text().splitlines() if line.startswith('"')]
    return list(csv.DictReader(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=8000, help="how many to time")
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    nanoseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for row in profile(arguments.command, arguments.launches):
        name = row["Kernel Name"].split("(")[0][:90]
        nanoseconds[name] += round(float(row["Metric Value"].replace(",", "")))
        launches[name] += 1
    if not launches:
        raise SystemExit("error: Nsight Compute saw no kernel")
    print_table(
        ["kernel", "launches", "ms", "share"],
        [
            [name, str(launches[name]), f"{time / 1e6:.1f}", f"{time / nanoseconds.total():.1%}"]
            for name, time in nanoseconds.most_common(30)
        ],
    )


if __name__ == "__main__":
    main()
