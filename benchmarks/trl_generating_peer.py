"""One rank of TRL's trainers for GRPO and distillation. rollouts.py starts it."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl
from noise_reward import noise


class Timer(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, file: Path) -> None:
        self.file = file

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_log(self, arguments: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        if state.is_world_process_zero and "loss" in logs:
            line = {"step_time_s": time.perf_counter() - self.start}
            line["mean_completion_length"] = logs.get("completions/mean_length")
            with self.file.open("a") as file:
                print(json.dumps(line), file=file)


def trainer_for(kind: str, job: dict[str, Any]) -> Any:
    """The weights and the optimizer's state are in the compute dtype, which is TRL's fastest."""

    def load(name: str) -> Any:
        dtype = torch.bfloat16 if job["dtype"] == "bf16" else torch.float32
        return transformers.AutoModelForCausalLM.from_pretrained(job[name], dtype=dtype)

    arguments = job["arguments"] | {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    arguments |= {"logging_steps": 1, "save_strategy": "no", "report_to": []}
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(job["model"])
    tokenizer.pad_token = tokenizer.eos_token
    records = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    common = {"train_dataset": datasets.Dataset.from_list(records), "processing_class": tokenizer}
    if kind == "grpo":
        return trl.GRPOTrainer(load("model"), noise, trl.GRPOConfig(**arguments), **common)
    models = load("model"), load("teacher")
    if kind == "on-policy":
        return trl.DistillationTrainer(*models, trl.DistillationConfig(**arguments), **common)
    from trl.experimental import gkd

    def as_given(batch: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        ids = torch.tensor([record["input_ids"] for record in batch])
        return {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "labels": ids,
            "prompts": ids[:, :1],
        }

    config = gkd.GKDConfig(**arguments, lmbda=0, beta=0, temperature=1)
    return gkd.GKDTrainer(*models, config, data_collator=as_given, **common)


def main(kind: str, job: dict[str, Any]) -> None:
    trainer = trainer_for(kind, job)
    trainer.add_callback(Timer(Path(job["arguments"]["output_dir"], "metrics.jsonl")))
    trainer.train()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
