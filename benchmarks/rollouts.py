"""What the benchmarks of GRPO and distillation share: published models, and the two contestants."""

import argparse
import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import (
    GIB,
    HERE,
    ZEROTRAIN,
    CommandFailed,
    Workload,
    measure,
    peer_environment,
    read_metrics,
)

MODEL = "HuggingFaceTB/SmolLM2-135M"


def parser_for(description: str | None) -> argparse.ArgumentParser:
    has_bf16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default="bf16" if has_bf16 else "fp32")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--steps", type=int, default=3)
    return parser


def stretches(count: int, length: int) -> list[list[int]]:
    """Parts of the demo's text, as token ids."""
    lines = (HERE.parent / "examples/demo/train.jsonl").read_text().splitlines()
    ids = tokenizer().encode(" ".join(json.loads(line)["text"] for line in lines)).ids
    stride = (len(ids) - length) // count
    return [ids[i * stride :][:length] for i in range(count)]


def tokenizer() -> Any:
    import tokenizers  # and not transformers, whose memory would count as the contestants'

    return tokenizers.Tokenizer.from_pretrained(MODEL)


def write_records(file: Path, records: list[dict[str, Any]]) -> Path:
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def write_prompts(file: Path, count: int, length: int) -> Path:
    texts = tokenizer().decode_batch(stretches(count, length))
    return write_records(file, [{"prompt": text} for text in texts])


@dataclass(frozen=True)
class Timing:
    name: str
    steps: list[dict[str, float]]  # after the first
    memory: int  # the largest rank's peak RSS, times the ranks

    def median(self, metric: str = "step_time_s") -> float:
        return statistics.median(step[metric] for step in self.steps)

    def row(self, best_peer: "Timing") -> list[str]:
        length = self.steps[0].get("mean_completion_length")
        return [
            self.name,
            f"{self.median():.2f} s",
            f"{best_peer.median() / self.median():.2f}×",
            f"{self.median('mean_completion_length'):.0f}" if length else "",
            f"{self.memory / GIB:.2f} GiB",
        ]


HEADER = ["", "A step", "Against TRL's fastest", "Tokens in an answer", "Peak RSS of all ranks"]


def time_zerotrain(folder: Path, ranks: int, batch: int, flags: list[Any]) -> Timing:
    output = folder / "zerotrain"
    command = [
        ZEROTRAIN,
        "train",
        "--model",
        MODEL,
        "--output",
        output,
        "--overwrite",
        "--no-export",
    ]
    command += ["--device", "cpu", "--nproc", ranks, "--set", f"train_batch_size={batch}"]
    usage = measure([*command, "--micro-batch", 1, "--no-shuffle", "--lr", 1e-6, *flags])
    return Timing(
        f"zerotrain, {ranks} rank{'s' * (ranks > 1)}",
        read_metrics(output)[1:],
        ranks * usage.peak_rss,
    )


def time_trl(
    kind: str, folder: Path, ranks: int, batch: int, job: dict[str, Any], note: str = ""
) -> Timing | None:
    """`batch` counts sequences. Several ranks use DDP. A failure is only printed."""
    output = folder / "trl"
    (output / "metrics.jsonl").unlink(missing_ok=True)
    arguments = {
        "output_dir": str(output),
        "per_device_train_batch_size": batch // ranks,
        "learning_rate": 1e-6,
    }
    job = job | {"model": MODEL, "arguments": arguments | job["arguments"]}
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    workload = Workload(str(folder), ranks=ranks)
    command = [
        *(launch if ranks > 1 else launch[:1]),
        HERE / "trl_generating_peer.py",
        kind,
        json.dumps(job),
    ]
    name = f"TRL, {ranks} rank{'s' * (ranks > 1)}{note}"
    try:
        usage = measure(command, peer_environment(workload))
    except CommandFailed as failure:
        print(f"{name}: {failure}", file=sys.stderr)
        return None
    return Timing(name, read_metrics(output)[1:], ranks * usage.peak_rss)


def rows_of(ours: list[Timing], peers: list[Timing | None]) -> list[list[str]]:
    ran = [peer for peer in peers if peer]
    return [timing.row(min(ran, key=Timing.median)) for timing in ours + ran]
