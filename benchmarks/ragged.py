"""Tokens a second on what many configs ask for: one ragged sample at a time, many times over."""

import argparse
import importlib.util
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from chart import write_bar_chart
from harness import GIB, SHAPES, Workload, print_table, run

CONTESTANTS = ["zerotrain-3", "zerotrain-3-offload", "deepspeed-3", "deepspeed-3-cpu-adam", "fsdp2"]
SAMPLES = 16  # of a rank, in a step
WARM_UP_STEPS = 1


def read_options() -> argparse.Namespace:
    installed = [
        c for c in CONTESTANTS if "deepspeed" not in c or importlib.util.find_spec("deepspeed")
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default=Workload.shape)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=Workload.device)
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default=Workload.dtype)
    for name, default in (("ranks", 2), ("median", 55), ("length", 512), ("steps", 4)):
        parser.add_argument("--" + name, type=int, default=default)
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=installed)
    parser.add_argument(
        "--retuned",
        nargs="*",
        type=int,
        choices=[2, 4, 8, 16],
        default=[4],
        help="larger micro-batches that the peers also try",
    )
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    return parser.parse_args()


def rate_and_memory(
    name: str, workload: Workload, warm_up: int = WARM_UP_STEPS
) -> tuple[float, int]:
    result = run(name, workload)
    times = [step["step_time_s"] for step in result.steps]
    print(f"{name}: steps of {', '.join(f'{t:.2f}' for t in times)} s", file=sys.stderr, flush=True)
    tokens = sum(map(sum, workload.lengths()[warm_up:]))
    return tokens / sum(times[warm_up:]), result.usage.peak_rss


def main() -> None:
    options = vars(read_options())
    names, retuned, chart = options.pop("only"), options.pop("retuned"), options.pop("chart")
    peers = [name for name in names if not name.startswith("zerotrain")]
    backend = "gloo" if options["device"] == "cpu" else "auto"
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as other:
        ragged = Workload(folder, micro_batch=1, accumulation=SAMPLES, backend=backend, **options)
        dense = replace(ragged, folder=other, micro_batch=2, accumulation=1, median=0)
        ragged.prepare()
        dense.prepare()
        results = {"zerotrain-3, dense": rate_and_memory("zerotrain-3", dense)}
        results |= {name: rate_and_memory(name, ragged) for name in names}
        for size in retuned:
            larger = replace(ragged, micro_batch=size, accumulation=SAMPLES // size)
            results |= {f"{name}, {size} at once": rate_and_memory(name, larger) for name in peers}

    best_peer = max((results[name][0] for name in peers), default=0)
    print_table(
        ["", "tokens/s", "against the best peer", "peak RSS of a rank"],
        [
            [
                name,
                f"{rate:.0f}",
                f"{rate / best_peer:.2f}x" if peers else "",
                f"{rss / GIB:.2f} GiB",
            ]
            for name, (rate, rss) in results.items()
        ],
    )
    if chart:
        rates = {name: rate for name, (rate, _) in results.items()}
        write_bar_chart(chart, f"Tokens a second, ragged: {ragged.shape}, {ragged.dtype}", rates)


if __name__ == "__main__":
    main()
