"""Times each command and interface with default settings, beside what a user would take instead."""

import argparse
import json
import random
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
from harness import (
    GIB,
    HERE,
    ZEROTRAIN,
    Usage,
    Workload,
    measure,
    peer_environment,
    print_table,
)
from survey_peer import NEW_TOKENS

PEER = [sys.executable, HERE / "survey_peer.py"]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARMED_BYTES = 8 * GIB


@dataclass(frozen=True)
class Job:
    ours: list[Any]
    theirs: list[Any] | None = None
    stdin: Path | None = None


class Jobs:
    """Each public method makes the inputs of one job of a given size, and returns its commands."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.out = folder / "out"

    @cached_property
    def _model(self) -> str:
        return huggingface_hub.snapshot_download(
            MODEL, allow_patterns=["*.safetensors", "*config.json", "tokenizer.json"]
        )

    @cached_property
    def _sentences(self) -> list[str]:
        text = (HERE.parent / "docs/architecture.md").read_text()
        return re.findall(r"[A-Z][^.|`#]{20,}\.", " ".join(text.split()))

    def _chats(self, count: int) -> Path:
        rng = random.Random(count)

        def turn(role: str, most: int) -> dict[str, str]:
            text = " ".join(rng.choices(self._sentences, k=rng.randint(1, most)))
            return {"role": role, "content": text}

        chats = ({"messages": [turn("user", 2), turn("assistant", 6)]} for _ in range(count))
        file = self.folder / "chats.jsonl"
        with file.open("w") as lines:
            lines.writelines(json.dumps(chat) + "\n" for chat in chats)
        return file

    def _workload(self, shape: str) -> Workload:
        return Workload(str(self.folder / shape), shape, length=16, steps=1)

    def _shape(self, shape: str) -> Path:
        workload = self._workload(shape)
        workload.describe()
        return workload.path("shape")

    def _after_a_step(self, shape: str, *flags: Any) -> Path:
        workload = self._workload(shape)
        workload.prepare()
        inputs = ["--model", workload.path("start/model"), "--data", workload.path("data.jsonl")]
        output = workload.path("trained")
        measure([ZEROTRAIN, "train", *inputs, "--output", output, "--max-steps", 1, *flags])
        return output

    def train(self, chats: int) -> Job:
        arguments = ["--model_name_or_path", self._model, "--dataset_name", self._chats(chats)]
        arguments += ["--output_dir", self.out, "--num_train_epochs", 1, "--use_cpu"]
        return Job([ZEROTRAIN, "train", *arguments], [*PEER, "train", *arguments])

    def initialize(self, shape: str) -> Job:
        folder = self._shape(shape)
        flags = ["--model", folder, "--data", folder.parent / "data.jsonl", "--output", self.out]
        flags += ["--from-scratch", "--max-steps", 0, "--dtype", "bf16"]
        return Job([ZEROTRAIN, "train", *flags], [*PEER, "initialize", folder, self.out])

    def eval(self, chats: int) -> Job:
        file = self._chats(chats)
        flags = ["--model", self._model, "--data", file]
        return Job([ZEROTRAIN, "eval", *flags], [*PEER, "evaluate", self._model, file])

    def generate(self, chats: int) -> Job:
        file = self._chats(chats)
        flags = ["--model", self._model, "--data", file, "--max-new-tokens", NEW_TOKENS]
        flags += ["--output", self.out / "answers.jsonl"]
        return Job([ZEROTRAIN, "generate", *flags], [*PEER, "generate", self._model, file])

    def chat(self, turns: int) -> Job:
        lines = self.folder / "lines.txt"
        lines.write_text("".join(f"Explain this: {text}\n" for text in self._sentences[:turns]))
        flags = ["--model", self._model, "--max-new-tokens", NEW_TOKENS]
        return Job([ZEROTRAIN, "chat", *flags], [*PEER, "chat", self._model], stdin=lines)

    def data(self, chats: int) -> Job:
        file = self._chats(chats)
        return Job(
            [ZEROTRAIN, "data", file, "--model", self._model], [*PEER, "data", self._model, file]
        )

    def plan(self, shape: str) -> Job:
        folder = self._shape(shape)
        flags = ["--model", folder, "--gpu", "h100", "--nproc", 8, "--dtype", "bf16", "--auto-fit"]
        return Job([ZEROTRAIN, "plan", *flags], [*PEER, "plan", folder])

    def consolidate(self, shape: str) -> Job:
        adapter = self._after_a_step(shape, "--lora-rank", 16) / "adapter"
        return Job(
            [ZEROTRAIN, "consolidate", adapter, self.out], [*PEER, "merge", adapter, self.out]
        )

    def inspect(self, shape: str) -> Job:
        saved = self._after_a_step(shape, "--save-steps", 1, "--no-export") / "checkpoints/step-1"
        return Job([ZEROTRAIN, "inspect", saved, "--verify"], [*PEER, "inspect", saved])

    def bench(self, shape: str) -> Job:
        return Job([ZEROTRAIN, "bench", "--shape", self._shape(shape), "--seq-len", 64])

    def doctor(self, _: str) -> Job:
        return Job([ZEROTRAIN, "doctor"], [sys.executable, "-m", "deepspeed.env_report"])

    def keys(self, _: str) -> Job:
        return Job([ZEROTRAIN, "keys"])

    def python(self, chats: int) -> Job:
        """Hands the module a list of records, which is the only work that it adds to a command."""
        script = (
            "import json, sys, zerotrain\n"
            "zerotrain.data([json.loads(line) for line in open(sys.argv[2])], model=sys.argv[1])"
        )
        inputs = [self._model, self._chats(chats)]
        return Job([sys.executable, "-c", script, *inputs], [*PEER, "data", *inputs])

    def api(self, shape: str) -> Job:
        workload = self._workload(shape)
        workload.prepare()
        model, data = workload.path("start/model"), workload.path("data.jsonl")
        flags = ["--model", model, "--data", data, "--output", self.out]
        return Job(
            [ZEROTRAIN.with_name("example_finetune"), model, data, self.out],
            [ZEROTRAIN, "train", *flags, "--nproc", 2, "--max-steps", 10],
        )


# A method of Jobs: (what a user would take instead, the sizes). A number is one of chats or turns.
SURVEY: dict[Callable[[Jobs, Any], Job], tuple[str, list[Any]]] = {
    Jobs.train: ("TRL", [8, 128]),
    Jobs.initialize: ("transformers", ["50m", "qwen2.5-0.5b"]),
    Jobs.eval: ("transformers", [8, 256]),
    Jobs.generate: ("transformers", [1, 128]),
    Jobs.chat: ("transformers", [1, 12]),
    Jobs.data: ("datasets", [100, 100_000]),
    Jobs.plan: ("DeepSpeed's estimator", ["smollm2-135m", "qwen3-30b-a3b"]),
    Jobs.consolidate: ("PEFT", ["50m", "qwen2.5-0.5b"]),
    Jobs.inspect: ("safetensors", ["50m", "smollm2-135m"]),
    Jobs.bench: ("", ["50m"]),
    Jobs.doctor: ("ds_report", [""]),
    Jobs.keys: ("", [""]),
    Jobs.python: ("datasets", [100, 100_000]),
    Jobs.api: ("the command", ["50m", "smollm2-135m"]),
}


def measure_warm(command: list[Any], env: dict[str, str], stdin: Path | None) -> Usage:
    """A VM may have to fetch fresh memory from its host, which would slow whoever runs first."""
    measure([sys.executable, "-c", f"b'1' * {WARMED_BYTES}"])
    return measure(command, env, stdin=stdin)


def time_both(make: Callable[[Jobs, Any], Job], size: Any) -> list[Usage]:
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs(Path(folder))
        job = make(jobs, size)
        ours = {"PYTHONPATH": str(ZEROTRAIN.parents[1] / "python")}
        theirs = peer_environment(Workload(folder, ranks=1)) | {"HF_DATASETS_CACHE": folder}
        usages = [measure_warm(job.ours, ours, job.stdin)]
        shutil.rmtree(jobs.out, ignore_errors=True)
        if job.theirs:
            environment = ours if job.theirs[0] == ZEROTRAIN else theirs
            usages.append(measure_warm(job.theirs, environment, job.stdin))
        return usages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [make.__name__ for make in SURVEY]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    only = parser.parse_args().only
    rows = []
    for make, (peer, sizes) in SURVEY.items():
        for size in sizes if make.__name__ in only else []:
            ours, *theirs = usages = time_both(make, size)
            cells = [f"{one.seconds:.2f} s, {one.peak_rss / GIB:.2f} GiB" for one in usages]
            ratio = [f"{one.seconds / ours.seconds:.1f}×" for one in theirs]
            rows.append([make.__name__, str(size), *cells, peer, *ratio])
            print(*rows[-1], file=sys.stderr, flush=True)
    print_table(["Job", "Size", "zerotrain", "Peer", "The peer is", "Ratio"], rows)


if __name__ == "__main__":
    main()
