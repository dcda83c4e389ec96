"""One rank of DeepSpeed or FSDP2 on a workload, under torchrun. harness.py starts it."""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from harness import Workload


@dataclass
class Trainer:
    backward: Callable[[Any], Any]  # with forward, from token ids to the loss
    update: Callable[[], Any]
    save: Callable[[Path], Any]


def load_model(workload: Workload, dtype: Any) -> Any:
    folder = workload.path("start/model")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).train()


def deepspeed_trainer(name: str, workload: Workload, dtype: Any) -> Trainer:
    import deepspeed

    config = workload.config(int(name.split("-")[1]))
    # The default buckets of 5e8 elements are several times this model, and only slow it down.
    config["zero_optimization"] |= {"reduce_bucket_size": 5e7, "allgather_bucket_size": 5e7}
    if name.endswith("cpu-adam"):
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
    engine = deepspeed.initialize(model=load_model(workload, dtype), config=config)[0]

    def backward(ids: Any) -> Any:
        loss = engine(input_ids=ids, labels=ids, use_cache=False).loss
        engine.backward(loss)
        return loss

    return Trainer(backward, engine.step, engine.save_checkpoint)


def fsdp2_trainer(name: str, workload: Workload, dtype: Any) -> Trainer:
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = load_model(workload, torch.float32)
    options = {
        "mesh": dist.init_device_mesh(workload.device, (workload.ranks,)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=dtype),
    }
    for layer in model.model.layers:
        if name.endswith("compiled"):
            layer.compile()
        fully_shard(layer, **options)
    fully_shard(model, **options)
    settings = workload.config(3)["optimizer"]["params"]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **settings)

    def backward(ids: Any) -> Any:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        return loss

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def save(folder: Path) -> None:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        checkpoint.save(state, checkpoint_id=folder)

    return Trainer(backward, update, save)


def main(name: str, workload: Workload) -> None:
    if workload.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if workload.device == "cuda" else "gloo")
    dtype = torch.bfloat16 if workload.dtype == "bf16" else torch.float32
    make_trainer = deepspeed_trainer if name.startswith("deepspeed") else fsdp2_trainer
    trainer = make_trainer(name, workload, dtype)

    lines = workload.path("data.jsonl").read_text().splitlines()
    samples = torch.tensor([json.loads(line)["input_ids"] for line in lines])
    batches = samples.view(workload.steps, workload.ranks, workload.micro_batch, -1)
    workload.path(name).mkdir(exist_ok=True)
    stall: dict[str, float] = {}
    for step, ids in enumerate(batches[:, dist.get_rank()].to(workload.device), 1):
        start = time.perf_counter()
        loss = trainer.backward(ids).detach().float()
        update_start = time.perf_counter()
        trainer.update()
        dist.all_reduce(loss)
        metrics = {"loss": loss.item() / workload.ranks} | stall
        metrics["optimizer_s"] = time.perf_counter() - update_start
        metrics["step_time_s"] = time.perf_counter() - start
        if dist.get_rank() == 0:
            with (workload.path(name) / "metrics.jsonl").open("a") as file:
                print(json.dumps(metrics), file=file)
        stall = {}
        if workload.save_steps and step % workload.save_steps == 0:
            start = time.perf_counter()
            trainer.save(workload.path(name) / f"step-{step}")
            dist.barrier()
            stall = {"save_stall_s": time.perf_counter() - start}
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Workload(**json.loads(sys.argv[2])))
