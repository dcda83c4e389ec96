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
    backward: Callable[[Any], Any]  # with forward, from a micro-batch to the loss
    between_micro_batches: Callable[[], Any]
    update: Callable[[], Any]
    save: Callable[[Path], Any]


def load_model(workload: Workload, dtype: Any) -> Any:
    folder = workload.path("start/model")
    options = {"dtype": dtype, "experts_implementation": workload.experts}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).train()


def deepspeed_trainer(name: str, workload: Workload, dtype: Any) -> Trainer:
    import deepspeed

    config = workload.config(int(name.split("-")[1]))
    # The default buckets of 5e8 elements are several times this model, and only slow it down.
    config["zero_optimization"] |= {"reduce_bucket_size": 5e7, "allgather_bucket_size": 5e7}
    if name.endswith("cpu-adam"):
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
    if workload.device == "cuda" and torch.cuda.get_device_name().startswith("Simulated"):
        # DeepSpeed's own Adam kernel is not simulated. PyTorch's fused one moves the same bytes.
        config["optimizer"]["params"] |= {"torch_adam": True, "fused": True}
    if workload.experts:  # gathered as one, whichever experts a rank's tokens choose
        config["zero_optimization"]["leaf_module"] = {"name_suffixes": ["mlp"]}
    engine = deepspeed.initialize(model=load_model(workload, dtype), config=config)[0]

    def backward(batch: Any) -> Any:
        loss = engine(**batch, use_cache=False).loss
        engine.backward(loss)
        return loss

    return Trainer(backward, engine.step, engine.step, engine.save_checkpoint)


def fsdp2_trainer(name: str, workload: Workload, dtype: Any) -> Trainer:
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = load_model(workload, dtype if workload.state_bits == 16 else torch.float32)
    options = {
        "mesh": dist.init_device_mesh(workload.device, (workload.ranks,)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=dtype),
    }
    for layer in model.model.layers:
        if name.endswith("compiled"):
            layer.compile()
        fully_shard(layer, **options)
    fully_shard(model, **options)
    if name.endswith("compiled") and workload.device == "cuda":  # so that no fp32 logits are stored
        model.loss_function = torch.compile(model.loss_function)
    settings = workload.config(3)["optimizer"]["params"]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **settings)

    def backward(batch: Any) -> Any:
        loss = model(**batch, use_cache=False).loss
        (loss / workload.accumulation).backward()
        return loss

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def save(folder: Path) -> None:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        checkpoint.save(state, checkpoint_id=folder)

    return Trainer(backward, lambda: None, update, save)


def batch_of(samples: list[list[int]], device: str) -> dict[str, Any]:
    """Pads the samples on the right, where causal attention needs no mask."""
    rows = [torch.tensor(ids) for ids in samples]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100).to(device)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def own_steps(workload: Workload) -> list[tuple[dict[str, Any], ...]]:
    lines = workload.path("data.jsonl").read_text().splitlines()
    samples = [json.loads(line)["input_ids"] for line in lines]
    size, count = workload.micro_batch, workload.accumulation
    starts = range(dist.get_rank() * size, len(samples), workload.ranks * size)
    batches = [batch_of(samples[start : start + size], workload.device) for start in starts]
    return [tuple(batches[i : i + count]) for i in range(0, len(batches), count)]


def stopwatch(device: str) -> Callable[[], float]:
    """Counts seconds from now on, or on a GPU from the end of the work that is already queued."""
    if device != "cuda":
        began = time.perf_counter()
        return lambda: time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()

    def read() -> float:
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return read


def main(name: str, workload: Workload) -> None:
    if workload.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if workload.device == "cuda" else "gloo")
    dtype = torch.bfloat16 if workload.dtype == "bf16" else torch.float32
    make_trainer = deepspeed_trainer if name.startswith("deepspeed") else fsdp2_trainer
    trainer = make_trainer(name, workload, dtype)

    workload.path(name).mkdir(exist_ok=True)
    stall: dict[str, float] = {}
    for step, (first, *rest) in enumerate(own_steps(workload), 1):
        start = time.perf_counter()
        loss = trainer.backward(first).detach().float()
        for batch in rest:
            trainer.between_micro_batches()
            loss += trainer.backward(batch).detach()
        update_clock = stopwatch(workload.device)
        trainer.update()
        dist.all_reduce(loss)
        metrics = {"loss": loss.item() / workload.ranks / workload.accumulation} | stall
        metrics["optimizer_s"] = update_clock()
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
