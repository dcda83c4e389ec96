"""A real model's loss curve with 16-bit and 8-bit optimizer state, beside fp32 state."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

from harness import GIB, HERE, ZEROTRAIN, measure, print_table, read_metrics

DEMO = HERE.parent / "examples" / "demo"
SIXTEEN_BITS = ["bf16.bf16_optimizer_states=true", "bf16.bf16_master_weights_and_grads=true"]
RUNS = {
    "all in fp32": ["--dtype=fp32"],
    "bf16, with fp32 state": ["--dtype=bf16"],
    "bf16, with 16-bit state": ["--dtype=bf16", "--set", *SIXTEEN_BITS],
    "bf16, with 8-bit moments": ["--dtype=bf16", "--optimizer-bits=8"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", default=DEMO / "train.jsonl")
    parser.add_argument("--eval-data", default=DEMO / "held-out.jsonl")
    # This learning rate is so low that rounding to the nearest bf16 value would lose most updates.
    parser.add_argument("--lr", default="2e-5")
    options = parser.parse_args()
    flags: list[Any] = [f"--{k.replace('_', '-')}={v}" for k, v in vars(options).items()]
    flags += ["--max-steps", 60, "--eval-steps", 20, "--micro-batch", 2, "--nproc", 2]
    rows = []
    for name, more in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            measure([ZEROTRAIN, "train", *flags, "--no-export", "--output", folder, *more])
            steps = read_metrics(Path(folder))
        losses = [
            statistics.mean(s["loss"] for s in steps[at : at + 10]) for at in range(0, 60, 10)
        ]
        held_out = [step["eval_loss"] for step in steps if "eval_loss" in step]
        curves = (", ".join(f"{loss:.3f}" for loss in curve) for curve in (losses, held_out))
        rows.append([name, *curves, f"{steps[-1]['peak_memory_bytes'] / GIB:.2f} GiB"])
    print_table(["", "mean loss of each 10 steps", "held-out, every 20", "state of a rank"], rows)


if __name__ == "__main__":
    main()
