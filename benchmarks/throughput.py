"""Tokens a second of zerotrain, DeepSpeed and FSDP2, in turn, on the same model and data."""

import argparse
import importlib.util
import math
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from chart import write_bar_chart
from harness import GIB, SHAPES, Result, Workload, attempt, deadlines, print_table

CONTESTANTS = ["zerotrain-2", "zerotrain-3", "deepspeed-2", "deepspeed-3", "deepspeed-3-cpu-adam"]
CONTESTANTS += ["fsdp2", "fsdp2-compiled"]
WARM_UP_STEPS = 3  # compilation, tracing and first touches of memory
# The gradient is read twice, fp32 state is read and written, and the weights are written.
UPDATE_BYTES_A_PARAMETER = {"bf16": 30, "fp16": 30, "fp32": 32}
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def copy_bandwidth(threads: int) -> float:
    """Bytes read and written a second, by plain copies on that many threads at once."""
    import numpy

    pairs = [(numpy.ones(1 << 26), numpy.ones(1 << 26)) for _ in range(threads)]
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(lambda pair: numpy.copyto(*pair), pairs))
            times.append(time.perf_counter() - start)
    return 2 * threads * 8 * (1 << 26) / statistics.median(times)


def read_options() -> argparse.Namespace:
    installed = [
        c for c in CONTESTANTS if "deepspeed" not in c or importlib.util.find_spec("deepspeed")
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default=Workload.shape)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=Workload.device)
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default=Workload.dtype)
    for name in ("ranks", "micro_batch", "accumulation", "length", "steps"):
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=int, default=getattr(Workload, name))
    parser.add_argument("--state-bits", type=int, choices=[16, 32], default=Workload.state_bits)
    parser.add_argument("--time-limit", type=float, default=math.inf, help="in seconds, for all")
    parser.add_argument("--rounds", type=int, default=1, help="how often all take their turn")
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS)
    parser.add_argument("--avx2", action="store_true", help="hold all to AVX2")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args()
    # An optimizer on the host only slows a GPU down.
    suited = [c for c in installed if options.device == "cpu" or not c.endswith("cpu-adam")]
    options.only = options.only or suited
    return options


def main() -> None:
    options = vars(read_options())
    rounds, names, chart = options.pop("rounds"), options.pop("only"), options.pop("chart")
    if options.pop("avx2"):
        os.environ.update(AVX2)
    end = time.perf_counter() + options.pop("time_limit")

    results: dict[str, list[Result]] = {}
    failed = set()
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(folder, **options)
        workload.prepare()
        for name, deadline in zip(names * rounds, deadlines(len(names) * rounds, end), strict=True):
            if (result := attempt(name, workload, deadline)) is None:
                failed.add(name)
                continue
            results.setdefault(name, []).append(result)
            times = ", ".join(f"{step['step_time_s']:.3f}" for step in result.steps)
            print(f"{name}: steps of {times} s", file=sys.stderr, flush=True)

    def median(name: str, key: str) -> float:
        warm_up = min(WARM_UP_STEPS, workload.steps // 2)
        return statistics.median(s[key] for r in results[name] for s in r.steps[warm_up:])

    tokens = sum(workload.lengths()[0])
    rates = {name: tokens / median(name, "step_time_s") for name in results}
    best_peer = max([rates[name] for name in rates if not name.startswith("zerotrain")], default=0)

    def columns(name: str) -> list[str]:
        if name not in results:
            return ["failed"]
        return [
            f"{rates[name]:.0f}",
            f"{rates[name] / best_peer:.2f}x" if best_peer else "",
            str(results[name][-1].micro_batch),
            f"{max(result.usage.peak_rss for result in results[name]) / GIB:.2f} GiB",
            f"{min(result.seconds_to_first_step for result in results[name]):.1f} s",
            f"{1e3 * median(name, 'optimizer_s'):.0f} ms",
            f"{results[name][-1].steps[-1]['loss']:.3f}",
        ]

    header = ["", "tokens/s", "against the best peer", "micro-batch", "peak RSS of a rank"]
    header += ["to step 1", "update", "last loss"]
    print_table(header, [[name, *columns(name)] for name in names])
    if failed:
        sys.exit(f"error: {', '.join(sorted(failed))} failed")
    if chart:
        write_bar_chart(chart, f"Tokens a second: {workload.shape}, {workload.dtype}", rates)
    if workload.device == "cpu" and "zerotrain-3" in names and workload.state_bits == 32:
        moved = workload.parameters * UPDATE_BYTES_A_PARAMETER[workload.dtype]
        rate, copies = moved / median("zerotrain-3", "optimizer_s"), copy_bandwidth(workload.ranks)
        print(
            f"\nOur update moves {rate / 1e9:.0f} GB/s, and plain copies {copies / 1e9:.0f} GB/s."
        )


if __name__ == "__main__":
    main()
