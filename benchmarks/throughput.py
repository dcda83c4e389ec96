"""Tokens a second of zerotrain, DeepSpeed and FSDP2, in turn, on the same model and data."""

import argparse
import statistics
import sys
import tempfile

from harness import SHAPES, Result, Workload, print_table, run

CONTESTANTS = ["zerotrain-2", "zerotrain-3", "deepspeed-2", "deepspeed-3", "deepspeed-3-cpu-adam"]
CONTESTANTS += ["fsdp2", "fsdp2-compiled"]
WARM_UP_STEPS = 3  # compilation, tracing and first touches of memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default=Workload.shape)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=Workload.device)
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default=Workload.dtype)
    for name in ("ranks", "micro_batch", "length", "steps"):
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=int, default=getattr(Workload, name))
    parser.add_argument("--rounds", type=int, default=1, help="how often all take their turn")
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=CONTESTANTS)
    options = vars(parser.parse_args())
    rounds, names = options.pop("rounds"), options.pop("only")

    results: dict[str, list[Result]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(folder, **options)
        workload.prepare()
        for name in names * rounds:
            print(f"running {name}", file=sys.stderr, flush=True)
            results[name].append(run(name, workload))

    def rate(name: str) -> float:
        times = [s["step_time_s"] for result in results[name] for s in result.steps[WARM_UP_STEPS:]]
        return workload.tokens_per_step / statistics.median(times)

    best_peer = max([rate(name) for name in names if not name.startswith("zerotrain")], default=0)
    print_table(
        ["", "tokens/s", "against the best peer", "peak RSS of a rank", "last loss"],
        [
            [
                name,
                f"{rate(name):.0f}",
                f"{rate(name) / best_peer:.2f}x" if best_peer else "",
                f"{max(result.usage.peak_rss for result in results[name]) / 2**30:.2f} GiB",
                f"{results[name][-1].steps[-1]['loss']:.3f}",
            ]
            for name in names
        ],
    )


if __name__ == "__main__":
    main()
