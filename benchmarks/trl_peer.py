"""One rank of TRL's DPOTrainer under DeepSpeed's stage 3. harness.py starts it."""

import json
import sys
import time
from typing import Any

import datasets
import tokenizers
import torch
import transformers
import trl
from harness import SHAPES, Workload


class Timer(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, file: Any) -> None:
        self.file = file

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_log(self, arguments: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        if state.is_world_process_zero and "loss" in logs:
            line = {"loss": logs["loss"], "step_time_s": time.perf_counter() - self.start}
            with self.file.open("a") as file:
                print(json.dumps(line), file=file)


def numbers_as_words(workload: Workload) -> tuple[Any, Any]:
    """The workload's ids as text, and a tokenizer for it. TRL ends each answer with the token 0."""
    words = {str(number): number for number in range(SHAPES[workload.shape][1])}
    words["<end>"] = words.pop("0")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    records = []
    for line in workload.path("data.jsonl").read_text().splitlines():
        ids = {name.removesuffix("_ids"): part for name, part in json.loads(line).items()}
        ids["chosen"][-1] = ids["rejected"][-1] = 0
        records.append(
            {name: "".join(f" {n or '<end>'}" for n in part) for name, part in ids.items()}
        )
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>"
    )
    return datasets.Dataset.from_list(records), wrapped


def main(name: str, workload: Workload) -> None:
    config = workload.config(3)
    config["zero_optimization"] |= {"reduce_bucket_size": 5e7, "allgather_bucket_size": 5e7}
    arguments = trl.DPOConfig(
        workload.path(name),
        deepspeed=config,
        per_device_train_batch_size=workload.micro_batch,
        gradient_accumulation_steps=workload.accumulation,
        learning_rate=config["optimizer"]["params"]["lr"],
        weight_decay=config["optimizer"]["params"]["weight_decay"],
        lr_scheduler_type="constant",
        num_train_epochs=1,
        bf16=workload.dtype == "bf16",
        use_cpu=workload.device == "cpu",
        gradient_checkpointing=False,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    dtype = torch.bfloat16 if workload.dtype == "bf16" else torch.float32
    models = [
        transformers.AutoModelForCausalLM.from_pretrained(workload.path("start/model"), dtype=dtype)
        for _ in range(2)
    ]
    dataset, tokenizer = numbers_as_words(workload)
    timer = Timer(workload.path(name) / "metrics.jsonl")
    trainer = trl.DPOTrainer(
        *models, arguments, train_dataset=dataset, processing_class=tokenizer, callbacks=[timer]
    )
    trainer.train()
    assert trainer.model_wrapped.zero_optimization_stage() == 3


if __name__ == "__main__":
    main(sys.argv[1], Workload(**json.loads(sys.argv[2])))
