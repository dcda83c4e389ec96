"""Generation for ragged prompts on a CPU, beside transformers and llama.cpp."""

import argparse
import json
import math
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from harness import HERE, ZEROTRAIN, measure, print_table

MODEL = "HuggingFaceTB/SmolLM2-135M"
MEDIAN_PROMPT = 24
NEW_TOKENS = 32
SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.95}
MOST_SEQUENCES_OF_LLAMA_CPP = 256
LEAST_PROMPTS_OF_A_LONG_RUN = 256


def ragged_prompts(model: Path, count: int) -> list[list[int]]:
    """Stretches of the demo's text, with log-normal lengths."""
    records = map(json.loads, (HERE.parent / "examples/demo/train.jsonl").read_text().splitlines())
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
    ids = [token for record in records for token in tokenizer.encode(record["text"])]
    rng = random.Random(0)
    lengths = (
        min(math.ceil(rng.lognormvariate(math.log(MEDIAN_PROMPT), 0.6)), 96) for _ in range(count)
    )
    return [ids[(start := rng.randrange(len(ids) - length)) : start + length] for length in lengths]


def zerotrain_speed(
    model: Path, dtype: str, prompts: list[list[int]], sampling: dict[str, float]
) -> float:
    """New tokens a second of the whole command, which includes loading the model."""
    with tempfile.TemporaryDirectory() as folder:
        data, output = Path(folder, "prompts.jsonl"), Path(folder, "answers.jsonl")
        data.write_text("".join(json.dumps({"prompt_ids": ids}) + "\n" for ids in prompts))
        command = [ZEROTRAIN, "generate", "--model", model, "--data", data, "--output", output]
        command += ["--device", "cpu", "--dtype", dtype, "--max-new-tokens", NEW_TOKENS]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in sampling.items()]
        seconds = measure(command).seconds
        lines = map(json.loads, output.read_text().splitlines())
        return sum(len(line["completion_ids"]) for line in lines) / seconds


def transformers_speed(model: Any, prompts: list[list[int]], sampling: dict[str, float]) -> float:
    """Of the generate call alone. Every row counts as if it never ended."""
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(one)) + one for one in prompts])
    mask = torch.tensor([[0] * (longest - len(one)) + [1] * len(one) for one in prompts])
    start = time.perf_counter()
    out = model.generate(
        ids,
        attention_mask=mask,
        max_new_tokens=NEW_TOKENS,
        do_sample=bool(sampling),
        pad_token_id=0,
        **sampling,
    )
    return float(out[:, longest:].numel() / (time.perf_counter() - start))


def llama_cpp_speed(gguf: Path, prompts: list[list[int]]) -> float:
    """Of llama-batched-bench, on prompts of the mean length. It counts no loading or sampling."""
    count = min(len(prompts), MOST_SEQUENCES_OF_LLAMA_CPP)
    length = round(statistics.mean(map(len, prompts)))
    command = ["llama-batched-bench", "-m", gguf, "-npp", length, "-ntg", NEW_TOKENS, "-npl", count]
    command += ["-c", count * 256, "-t", len(os.sched_getaffinity(0)), "--output-format", "jsonl"]
    printed = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True
    ).stdout
    return count * NEW_TOKENS / float(json.loads(re.findall(r"\{.*\}", printed)[-1])["t"])


def median_of(rounds: int, speed: Callable[..., float], *arguments: Any) -> float:
    return statistics.median(speed(*arguments) for _ in range(rounds))


def main() -> None:
    has_bf16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["bf16", "fp32"], default="bf16" if has_bf16 else "fp32")
    parser.add_argument("--prompts", type=int, nargs="+", default=[1, 64, 512])
    options = parser.parse_args()
    os.environ.pop("LD_PRELOAD", None)
    folder = Path(
        huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    )
    dtype = torch.bfloat16 if options.dtype == "bf16" else torch.float32
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        gguf = Path(scratch, "model.gguf")
        converter = [sys.executable, os.environ["LLAMA_CPP_CONVERTER"], folder, "--outfile", gguf]
        measure([*converter, "--outtype", options.dtype.replace("fp", "f")])
        for count in options.prompts:
            prompts = ragged_prompts(folder, count)
            # A single short run is at the mercy of the machine's other work.
            rounds = 3 if count < LEAST_PROMPTS_OF_A_LONG_RUN else 1
            of_llama_cpp = median_of(rounds, llama_cpp_speed, gguf, prompts)
            for name, sampling in [("sampling", SAMPLING), ("greedy", {})]:
                ours = median_of(rounds, zerotrain_speed, folder, options.dtype, prompts, sampling)
                theirs = [
                    median_of(rounds, transformers_speed, peer, prompts, sampling),
                    of_llama_cpp,
                ]
                rows.append([f"{count}, {name}", f"{ours:.0f}"])
                rows[-1] += [f"{speed:.0f} ({ours / speed:.2f}×)" for speed in theirs]
                print(*rows[-1], file=sys.stderr, flush=True)
    print_table(["prompts", "zerotrain", "transformers", "llama.cpp"], rows)


if __name__ == "__main__":
    main()
