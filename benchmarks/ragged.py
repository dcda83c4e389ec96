"""Tokens a second on what many configs ask for: one ragged sample at a time, many times over."""

import argparse
import importlib.util
import math
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from chart import write_bar_chart
from harness import GIB, SHAPES, Workload, attempt, deadlines, print_table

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
    parser.add_argument("--time-limit", type=float, default=math.inf, help="in seconds, for all")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    return parser.parse_args()


def rate_and_memory(
    name: str, workload: Workload, warm_up: int = WARM_UP_STEPS, deadline: float = math.inf
) -> tuple[float, int] | None:
    if (result := attempt(name, workload, deadline)) is None:
        return None
    times = [step["step_time_s"] for step in result.steps]
    print(f"{name}: steps of {', '.join(f'{t:.2f}' for t in times)} s", file=sys.stderr, flush=True)
    tokens = sum(map(sum, workload.lengths()[warm_up:]))
    return tokens / sum(times[warm_up:]), result.usage.peak_rss


def print_rates(title: str, results: dict[str, tuple[float, int] | None], peers: list[str]) -> None:
    """Ends the benchmark afterwards if a contestant has failed."""
    finished = {name: result for name, result in results.items() if result}
    best = max((finished[name][0] for name in peers if name in finished), default=0)
    rows = {
        name: [f"{rate:.0f}", f"{rate / best:.2f}x" if best else "", f"{rss / GIB:.2f} GiB"]
        for name, (rate, rss) in finished.items()
    }
    header = [title, "tokens/s", "against the best peer", "peak RSS of a rank"]
    print_table(header, [[name, *rows.get(name, ["failed"])] for name in results])
    if failed := results.keys() - finished.keys():
        sys.exit(f"error: {', '.join(sorted(failed))} failed")


def main() -> None:
    options = vars(read_options())
    names, retuned, chart = options.pop("only"), options.pop("retuned"), options.pop("chart")
    end = time.perf_counter() + options.pop("time_limit")
    peers = [name for name in names if not name.startswith("zerotrain")]
    backend = "gloo" if options["device"] == "cpu" else "auto"
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as other:
        ragged = Workload(folder, micro_batch=1, accumulation=SAMPLES, backend=backend, **options)
        dense = replace(ragged, folder=other, micro_batch=2, accumulation=1, median=0)
        ragged.prepare()
        dense.prepare()
        turns = {"zerotrain-3, dense": ("zerotrain-3", dense)}
        turns |= {name: (name, ragged) for name in names}
        for size in retuned:
            larger = replace(ragged, micro_batch=size, accumulation=SAMPLES // size)
            turns |= {f"{name}, {size} at once": (name, larger) for name in peers}
        results = {
            title: rate_and_memory(*turns[title], deadline=deadline)
            for title, deadline in zip(turns, deadlines(len(turns), end), strict=True)
        }

    print_rates("", results, peers)
    if chart:
        rates = {name: result[0] for name, result in results.items() if result}
        write_bar_chart(chart, f"Tokens a second, ragged: {ragged.shape}, {ragged.dtype}", rates)


if __name__ == "__main__":
    main()
