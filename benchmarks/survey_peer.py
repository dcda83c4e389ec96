"""The scripts that a user would write in place of zerotrain's commands: survey_peer.py NAME ARG...

Each imports only what it needs, since the survey times whole processes.
"""

import json
import sys
from pathlib import Path
from typing import Any

BATCH = 8
NEW_TOKENS = 32


def read(file: str) -> list[Any]:
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def load(folder: str) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def batch_of(tokenizer: Any, chats: list[Any], **options: bool) -> Any:
    return tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt", **options)


def train(*arguments: str) -> None:
    import datasets
    import trl

    parser: Any = trl.TrlParser((trl.ScriptArguments, trl.SFTConfig, trl.ModelConfig))
    script, config, model = parser.parse_args_and_config(list(arguments))
    chats = datasets.load_dataset("json", data_files=script.dataset_name, split="train")
    trainer = trl.SFTTrainer(model.model_name_or_path, config, train_dataset=chats)
    trainer.train()
    trainer.save_model()


def initialize(shape: str, output: str) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_config(
        AutoConfig.from_pretrained(shape), dtype="bfloat16"
    )
    model.save_pretrained(output)


def evaluate(folder: str, file: str) -> None:
    model, tokenizer = load(folder)
    model.requires_grad_(False)
    chats = sorted((record["messages"] for record in read(file)), key=lambda chat: len(str(chat)))
    for first in range(0, len(chats), BATCH):
        batch = batch_of(tokenizer, chats[first : first + BATCH])
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        print(model(**batch, labels=labels, use_cache=False).loss.item())


def generate(folder: str, file: str) -> None:
    model, tokenizer = load(folder)
    tokenizer.padding_side = "left"
    prompts = [record["messages"][:-1] for record in read(file)]
    batch = batch_of(tokenizer, prompts, add_generation_prompt=True)
    print(tokenizer.batch_decode(model.generate(**batch, max_new_tokens=NEW_TOKENS)))


def chat(folder: str) -> None:
    import transformers

    answer: Any = transformers.pipeline("text-generation", folder)
    turns: list[Any] = []
    for line in sys.stdin:
        turns.append({"role": "user", "content": line.strip()})
        turns = answer(turns, max_new_tokens=NEW_TOKENS, do_sample=False)[0]["generated_text"]


def data(folder: str, file: str) -> None:
    import datasets
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    chats = datasets.load_dataset("json", data_files=file, split="train")
    print(chats.map(lambda some: tokenizer.apply_chat_template(some["messages"]), batched=True))


def plan(shape: str) -> None:
    import torch
    from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs_all_live
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(shape))
    estimate_zero3_model_states_mem_needs_all_live(model, num_gpus_per_node=8)


def merge(adapter: str, output: str) -> None:
    import peft

    peft.AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload().save_pretrained(
        output
    )


def inspect(checkpoint: str) -> None:
    import safetensors.torch

    for file in Path(checkpoint).glob("*.safetensors"):
        print(sum(tensor.sum() for tensor in safetensors.torch.load_file(file).values()))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
