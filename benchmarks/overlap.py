"""How much of the gradients' copies to the host is hidden behind backward.

On a CPU the copies are throttled until they take half as long as backward. On a GPU they run as
they are, to pinned and to pageable memory."""

import argparse
import collections
import json
import statistics
import tempfile
from dataclasses import dataclass
from typing import Any

from harness import ZEROTRAIN, Workload, measure, print_table

WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Step:
    computing: float  # in the blocks' backward
    copying: float
    # The time from the start of backward until all gradients are on the host, less `computing`.
    exposed: float


def steps_of(trace: list[dict[str, Any]]) -> list[Step]:
    streams = {e["tid"]: e["args"]["name"] for e in trace if e["name"] == "thread_name"}
    spans = sorted((e for e in trace if e["ph"] == "X"), key=lambda span: span["ts"])
    starts = [span["ts"] for span in spans if span["name"] == "forward 0"]
    by_step: dict[int, list[dict[str, Any]]] = collections.defaultdict(list)
    for span in spans:
        by_step[sum(start <= span["ts"] for start in starts)].append(span)
    steps = []
    for step in list(by_step.values())[WARM_UP_STEPS:]:
        backward = [span for span in step if span["name"].startswith("backward")]
        copies = [span for span in step if streams[span["tid"]] == "download"]
        computing = sum(span["dur"] for span in backward)
        elapsed = copies[-1]["ts"] + copies[-1]["dur"] - backward[0]["ts"]
        copying = sum(span["dur"] for span in copies)
        steps.append(Step(computing / 1e6, copying / 1e6, (elapsed - computing) / 1e6))
    return steps


def run(workload: Workload, flags: list[Any]) -> Step:
    """Trains, and returns the medians over the steps."""
    trace = workload.path("trace.json")
    flags = [*flags, "--model", workload.path("shape"), "--from-scratch", "--no-export"]
    flags += [
        "--data",
        workload.path("data.jsonl"),
        "--output",
        workload.path("out"),
        "--overwrite",
    ]
    flags += [
        "--device",
        workload.device,
        "--nproc",
        1,
        "--dtype",
        workload.dtype,
        "--trace",
        trace,
    ]
    flags += ["--micro-batch", workload.micro_batch, "--set", "zero_optimization.stage=2"]
    measure([ZEROTRAIN, "train", *flags, "zero_optimization.offload_optimizer.device=cpu"])
    steps = steps_of(json.loads(trace.read_text()))
    fields = ("computing", "copying", "exposed")
    return Step(*(statistics.median(getattr(step, field) for step in steps) for field in fields))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    with tempfile.TemporaryDirectory() as folder:
        on_gpu = device == "cuda"
        shape, samples = ("untied-1b", 16) if on_gpu else ("untied-100m", 2)
        workload = Workload(folder, shape, device, "fp16" if on_gpu else "bf16", 1, samples)
        workload.describe()
        cases: dict[str, list[Any]]
        if on_gpu:
            pageable = ["--set", "zero_optimization.offload_optimizer.pin_memory=false"]
            cases = {"pinned": [], "pageable": pageable}
        else:
            one_thread: list[Any] = ["--threads", 1]  # a GPU's copies need no core either
            free = run(workload, one_thread)
            rate = 2 * workload.parameters / (free.computing / 2 - free.copying)
            cases = {"throttled": [*one_thread, "--throttle-copies", round(rate)]}
        rows = []
        for name, flags in cases.items():
            for mode, more in (("overlapped", []), ("blocking", ["--blocking-copies"])):
                step = run(workload, flags + more)
                times = (f"{1e3 * t:.0f} ms" for t in (step.computing, step.copying, step.exposed))
                rows.append([f"{name}, {mode}", *times, f"{1 - step.exposed / step.copying:.0%}"])
    print_table(["", "backward", "copies", "added to backward", "hidden"], rows)


if __name__ == "__main__":
    main()
