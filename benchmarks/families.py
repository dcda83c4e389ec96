"""Tokens a second of an MoE or a hybrid model, on the ragged and the dense workload."""

import argparse
import tempfile
from dataclasses import replace

from harness import Workload
from ragged import SAMPLES, print_rates, rate_and_memory

PEERS = ["deepspeed-3", "deepspeed-3-cpu-adam", "fsdp2"]


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=["mixture", "hybrid", "mamba"], default="mixture")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=Workload.device)
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default=Workload.dtype)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument(
        "--workloads", nargs="+", choices=["ragged", "dense"], default=["ragged", "dense"]
    )
    parser.add_argument(
        "--experts",
        nargs="+",
        choices=["grouped_mm", "eager", "batched_mm"],
        default=["grouped_mm", "eager"],
        help="transformers' implementations that the peers try",
    )
    return parser.parse_args()


def compare(title: str, workload: Workload, peers: list[str], experts: list[str | None]) -> None:
    workload.prepare()
    warm_up = workload.steps // 2
    results = {"zerotrain-3": rate_and_memory("zerotrain-3", workload, warm_up)}
    for kind in experts:
        for peer in peers:
            results[f"{peer}, {kind}" if kind else peer] = rate_and_memory(
                peer, replace(workload, experts=kind), warm_up
            )
    print_rates(title, results, list(results)[1:])


def main() -> None:
    options = vars(read_options())
    peers, kinds, experts = (options.pop(key) for key in ("peers", "workloads", "experts"))
    options["backend"] = "gloo" if options["device"] == "cpu" else "auto"
    for kind in kinds:
        with tempfile.TemporaryDirectory() as folder:
            workload = Workload(folder, steps=6, **options)
            if kind == "ragged":
                workload = replace(
                    workload, micro_batch=1, accumulation=SAMPLES, median=55, steps=3
                )
            compare(kind, workload, peers, experts if workload.shape == "mixture" else [None])


if __name__ == "__main__":
    main()
