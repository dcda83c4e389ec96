"""A real model's held-out loss and update time with 8-bit moments, beside fp32 and bitsandbytes."""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import bitsandbytes
import torch
import transformers
from harness import HERE, ZEROTRAIN, measure, print_table, read_metrics
from rollouts import MODEL, tokenizer, write_records

LENGTH, HELD_OUT, LEARNING_RATE = 96, 32, 1e-4


def samples_of_the_manual() -> list[list[int]]:
    text = "".join(page.read_text() for page in sorted((HERE.parent / "docs").rglob("*.md")))
    ids = tokenizer().encode(text).ids
    samples = [ids[at : at + LENGTH] for at in range(0, len(ids) - LENGTH, LENGTH)]
    random.Random(0).shuffle(samples)
    return samples


def load(model: str | Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def loss_of(model: Any, sample: list[int]) -> Any:
    ids = torch.tensor([sample])
    return model(input_ids=ids, labels=ids).loss


def train_with_zerotrain(samples: list[list[int]], bits: int) -> tuple[Any, float]:
    """Returns the trained model, and the median time of an update."""
    with tempfile.TemporaryDirectory() as name:
        data = write_records(Path(name, "data.jsonl"), [{"input_ids": ids} for ids in samples])
        output = Path(name, "out")
        command = [ZEROTRAIN, "train", "--model", MODEL, "--data", data, "--output", output]
        command += ["--device", "cpu", "--dtype", "fp32", "--export-dtype", "fp32", "--no-shuffle"]
        command += ["--micro-batch", 1, "--lr", LEARNING_RATE, "--optimizer-bits", bits]
        measure([*command, "--nproc", 1, "--epochs", 1, "--set", "wall_clock_breakdown=true"])
        seconds = statistics.median(step["optimizer_s"] for step in read_metrics(output))
        return load(output / "model"), seconds


def train_with_bitsandbytes(samples: list[list[int]]) -> tuple[Any, float]:
    model = load(MODEL)
    optimizers: Any = bitsandbytes.optim
    optimizer = optimizers.AdamW8bit(model.parameters(), LEARNING_RATE, weight_decay=0)
    seconds = []
    for sample in samples:
        loss_of(model, sample).backward()
        start = time.perf_counter()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        optimizer.zero_grad()
    return model, statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    samples = samples_of_the_manual()
    held_out, training = samples[:HELD_OUT], samples[HELD_OUT:][: parser.parse_args().steps]
    runs = {
        "fp32 moments": train_with_zerotrain(training, 32),
        "8-bit moments": train_with_zerotrain(training, 8),
        "bitsandbytes' AdamW8bit": train_with_bitsandbytes(training),
    }
    with torch.no_grad():
        losses = [
            torch.stack([loss_of(model, sample) for sample in held_out])
            for model, _ in runs.values()
        ]
    rows = [
        [
            name,
            f"{loss.mean():.4f}",
            f"{(loss - losses[0]).mean():+.4f}",
            f"{(loss - losses[0]).abs().mean():.4f}",
            f"{seconds * 1e3:.0f} ms",
        ]
        for loss, (name, (_, seconds)) in zip(losses, runs.items(), strict=True)
    ]
    print_table(["", "held-out loss", "from fp32", "a sample's, from fp32", "an update"], rows)


if __name__ == "__main__":
    main()
