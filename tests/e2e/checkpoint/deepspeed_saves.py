"""Run under torchrun: real DeepSpeed trains a step and saves, once for each case in cases.json.

Beside each checkpoint go the master weights of every tensor-parallel rank, as DeepSpeed's own API
reports them.
"""

import json
import sys
from pathlib import Path

import deepspeed
import torch
import transformers
from deepspeed.utils import groups, safe_get_full_fp32_param
from safetensors.torch import save_file


def save(folder, model, stage, dtype, tp=1, frozen=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=getattr(torch, dtype), experts_implementation="eager"
    )
    expected = {}
    for name, parameter in model.named_parameters():
        if frozen and frozen in name:
            expected[name] = parameter.requires_grad_(False).float().clone()
    trained = [p for p in model.parameters() if p.requires_grad]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": dtype == "bfloat16"},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}},
        "zero_optimization": {"stage": stage, "sub_group_size": 20000, "reduce_bucket_size": 1e6},
    }
    by_decay = [
        {"params": [p for p in trained if (p.dim() == 1) == vector]} for vector in (False, True)
    ]
    if tp > 1:
        config["tensor_parallel"] = {"autotp_size": tp}
        by_decay = None  # AutoTP replaces the parameters
        # With uneven parts the ranks would make different numbers of sub-groups, and hang.
        del config["zero_optimization"]["sub_group_size"]
    engine = deepspeed.initialize(model=model, model_parameters=by_decay, config=config)[0]
    ids = torch.arange(20)[None]
    engine.backward(engine(input_ids=ids, labels=ids).loss)
    engine.step()
    engine.save_checkpoint(folder, client_state={"anything": [Path("a"), {1.5, 2**70}, b"b"]})

    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            expected[name] = safe_get_full_fp32_param(parameter).clone()
    rank = groups.get_tensor_model_parallel_rank() if tp > 1 else 0
    if torch.distributed.get_rank() < tp:
        save_file(expected, folder / f"expected-{rank}.safetensors")


root = Path(sys.argv[1])
# DeepSpeed would spend a minute compiling this all-reduce, which only its inference uses.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
for label, case in json.loads((root / "cases.json").read_text()).items():
    save(root / label, **case)
torch.distributed.barrier()
