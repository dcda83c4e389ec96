"""Run under torchrun: the Trainer and real DeepSpeed do a whole run for each case in cases.json.

Beside each run's output_dir go the figures of its steps and its last master weights.
"""

import json
import sys
from pathlib import Path

import deepspeed
import lion_pytorch
import peft
import torch
import transformers
from accelerate import DistributedType, PartialState
from deepspeed.utils import safe_get_full_fp32_param
from safetensors.torch import save_file
from torch.nn.utils.rnn import pad_sequence


def collate(samples):
    return {
        key: pad_sequence([torch.tensor(s[key]) for s in samples], True, filler)
        for key, filler in (("input_ids", 0), ("labels", -100))
    }


class Recorder(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_step_begin(self, args, state, control, optimizer, **_):
        zero = optimizer.optimizer
        scale = getattr(zero, "loss_scale", 1)
        self.steps.append({"lr": zero.param_groups[0]["lr"], "loss_scale": scale})

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.steps[-1] |= {"loss": logs["loss"], "grad_norm": logs.get("grad_norm")}


def train(folder, model, config, arguments, frozen=None, lora=None, overflows=()):
    model = transformers.AutoModelForCausalLM.from_pretrained(model, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not (frozen and frozen in name))
    if lora:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    recorder = Recorder()

    def overflow(module, inputs, output):
        output.register_hook(lambda g: g * torch.inf if len(recorder.steps) in overflows else g)

    if overflows:
        model.get_input_embeddings().register_forward_hook(overflow)
    arguments = transformers.TrainingArguments(
        folder,
        deepspeed=config,
        train_sampling_strategy="sequential",
        logging_steps=1,
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **arguments,
    )
    trainer = transformers.Trainer(model, arguments, collate, samples, callbacks=[recorder])
    trainer.train()
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    weights = {name: safe_get_full_fp32_param(p).clone() for name, p in trained}
    if torch.distributed.get_rank() == 0:
        save_file(weights, folder.with_suffix(".safetensors"))
        folder.with_suffix(".json").write_text(json.dumps(recorder.steps))
    trainer.deepspeed.destroy()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()


root = Path(sys.argv[1])
samples = [json.loads(line) for line in (root / "data.jsonl").read_text().splitlines()]
# DeepSpeed would spend a minute compiling this all-reduce, which only its inference uses.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# DeepSpeed's own Lion needs a GPU.
deepspeed.ops.lion.FusedLion = lion_pytorch.Lion
# DeepSpeed asks for fp16 instructions, but PyTorch computes in fp16 without them too.
deepspeed.get_accelerator().is_fp16_supported = lambda: True
transformers.training_args.is_torch_bf16_gpu_available = lambda: True
# Under DeepSpeed, Accelerate knows no backend for CPUs, and would take each rank for the only one.
PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
deepspeed.init_distributed("gloo")
for label, case in json.loads((root / "cases.json").read_text()).items():
    train(root / label, **case)
torch.distributed.barrier()
