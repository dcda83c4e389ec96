"""Whether step time and memory stay flat over 2,000 steps, with checkpoints and monitors on."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

from harness import HERE, ZEROTRAIN, measure, print_table, read_metrics

DEMO = HERE.parent / "examples" / "demo"


def main() -> None:
    flags: list[Any] = [
        "--model",
        DEMO / "tiny-model",
        "--from-scratch",
        "--data",
        DEMO / "train.jsonl",
    ]
    flags += ["--max-steps", 2000, "--nproc", 2, "--save-steps", 100, "--keep-last", 1]
    flags += ["--set", "tensorboard.enabled=true", "csv_monitor.enabled=true"]
    with tempfile.TemporaryDirectory() as folder:
        measure([ZEROTRAIN, "train", *flags, "--output", folder])
        steps = read_metrics(Path(folder))
    quarters = [steps[at : at + 500] for at in range(0, 2000, 500)]
    times = [statistics.median(step["step_time_s"] for step in part) for part in quarters]
    print_table(
        ["Steps", "Median step, against the first 500", "Peak memory of a rank"],
        [
            [
                f"to {part[-1]['step']}",
                f"{time / times[0]:.2f}",
                f"{part[-1]['peak_reserved_bytes'] / 2**20:.1f} MiB",
            ]
            for part, time in zip(quarters, times, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
