"""The manual's recipe for GRPO and distillation, as it stands there, judged by transformers."""

import json
import math
import os
import re
import subprocess
import sys

import product
import pytest
import torch
import transformers
from api.test_manual import commands_in, fenced

PAGE = product.ROOT / "docs/start/grpo-recipe.md"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("published")]


def run_in(folder, commands):
    (folder / "examples").symlink_to(product.ROOT / "examples")
    env = os.environ | {"PATH": f"{product.BIN}:{os.environ['PATH']}"}
    for command in commands:
        subprocess.run(command, shell=True, cwd=folder, env=env, check=True)


def records_in(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def prompt_ids(tokenizer, record):
    chat = [{"role": "user", "content": record["prompt"]}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def shares_right(folder):
    """For each held-out prompt, the share of 8 sampled answers whose last number is right."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    records = records_in(product.ROOT / "examples/recipe/sums-held-out.jsonl")
    batch = tokenizer.pad(
        {"input_ids": [prompt_ids(tokenizer, one) for one in records]}, return_tensors="pt"
    )
    torch.manual_seed(0)
    ids = model.generate(
        **batch, do_sample=True, top_k=0, max_new_tokens=24, num_return_sequences=8
    )
    texts = tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    right = [
        re.findall(r"\d+", text)[-1:] == [records[i // 8]["answer"]] for i, text in enumerate(texts)
    ]
    return torch.tensor(right).view(-1, 8).double().mean(1)


def test_grpo_raises_the_held_out_reward(tmp_path):
    run_in(tmp_path, commands_in(PAGE)[:1])
    metrics = product.read_metrics(tmp_path / "out/grpo")
    before, after = shares_right(MODEL), shares_right(tmp_path / "out/grpo/model")
    noise = (after - before).std() / math.sqrt(len(before))
    ours = metrics[0]["initial_eval_reward"], metrics[-1]["eval_reward"]
    print(f"ours {ours}; in transformers {before.mean():.3f} and {after.mean():.3f} ± {noise:.3f}")
    assert min(ours[1] - ours[0], (after - before).mean()) > 5 * noise


@torch.no_grad()
def held_out_losses(folder, records):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    losses = []
    for record in records:
        prompt, answer = prompt_ids(tokenizer, record), record["completion_ids"]
        labels = torch.tensor([[-100] * len(prompt) + answer])
        losses.append(model(input_ids=torch.tensor([prompt + answer]), labels=labels).loss)
    return torch.stack(losses)


def test_distillation_beats_fine_tuning(tmp_path):
    subprocess.run([sys.executable, "-c", fenced(PAGE, "python")[0]], cwd=tmp_path, check=True)
    run_in(tmp_path, commands_in(PAGE)[1:])
    records = records_in(tmp_path / "out/held-out.jsonl")
    sft, distilled = (
        held_out_losses(tmp_path / f"out/{name}/model", records) for name in ("sft", "distilled")
    )
    noise = (sft - distilled).std() / math.sqrt(len(records))
    print(
        f"transformers: {sft.mean():.3f} after SFT, {distilled.mean():.3f} distilled ± {noise:.3f}"
    )
    assert (sft - distilled).mean() > 3 * noise
