"""DPO on ragged pairs, beside TRL's DPOTrainer under DeepSpeed's stage 3."""

import argparse
import tempfile

from harness import GIB, SHAPES, Workload, print_table, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default=Workload.shape)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=Workload.device)
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default=Workload.dtype)
    for name, default in (("micro-batch", 1), ("accumulation", 8), ("median", 55), ("steps", 3)):
        parser.add_argument("--" + name, type=int, default=default)
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(
            folder, pairs=True, backend="gloo" if options["device"] == "cpu" else "auto", **options
        )
        workload.prepare()
        ours, theirs = run("zerotrain-3", workload), run("trl", workload)

    # Our reference scores the pairs before step 1, so all of our launch is held against us.
    seconds = [ours.usage.seconds, sum(step["step_time_s"] for step in theirs.steps)]
    pairs = sum(map(len, workload.lengths()))
    print_table(
        ["", "pairs/s", "against TRL", "peak RSS of a rank"],
        [
            [
                name,
                f"{pairs / time:.2f}",
                f"{seconds[1] / time:.2f}x",
                f"{result.usage.peak_rss / GIB:.2f} GiB",
            ]
            for name, result, time in zip(
                ("zerotrain, launch to exit", "TRL, its steps alone"),
                (ours, theirs),
                seconds,
                strict=True,
            )
        ],
    )


if __name__ == "__main__":
    main()
