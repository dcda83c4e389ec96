"""`train --resume` goes on with runs that the Trainer and real DeepSpeed began, on two ranks."""

import copy
import functools
import json
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import gpus
import oracle
import product
import pytest
import real_deepspeed
import torch
import transformers
from safetensors.torch import load_file

pytestmark = pytest.mark.xdist_group("deepspeed-resume")

# An epoch has three steps, so step 4 ends in the middle of the second.
SAMPLES, SAVED = 36, 4
RECIPE = oracle.Recipe(steps=8, batch=12)
ARGUMENTS = {
    "per_device_train_batch_size": 3,
    "gradient_accumulation_steps": 2,
    "max_steps": RECIPE.steps,
    "learning_rate": RECIPE.lr,
    "weight_decay": RECIPE.weight_decay,
    "adam_epsilon": RECIPE.eps,
    "max_grad_norm": RECIPE.clip,
    "warmup_steps": 2,
    "optim": "adamw_torch",
}
FLAGS = {"micro_batch": 3, "grad_accum": 2, "max_steps": RECIPE.steps, "no_shuffle": True}
ADAMW = {"type": "AdamW", "params": RECIPE.optimizer_parameters | {"torch_adam": True}}
DECAY = {"warmup_num_steps": 2, "total_num_steps": RECIPE.steps, "warmup_max_lr": RECIPE.lr}
LORA = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj", "down_proj"]}
LORA_AND_HEAD = {"lora": LORA | {"modules_to_save": ["lm_head"]}}
LORA_FLAGS = {"lora_rank": 4, "lora_alpha": 12, "lora_targets": LORA["target_modules"]}


@dataclass
class Case:
    """Without an optimizer in the config, the Trainer makes two groups: with decay, and without."""

    stage: int
    model: str = "llama"  # with a tied head
    sections: dict = field(default_factory=dict)
    zero: dict = field(default_factory=dict)
    dtype: str = "fp32"
    script: dict = field(default_factory=dict)  # what the training script does to the model
    flags: dict = field(default_factory=dict)
    save_steps: int = SAVED
    unbroken: str = ""  # another case, whose run is the one to compare with

    @property
    def config(self):
        return copy.deepcopy(self.sections) | {
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "gradient_clipping": RECIPE.clip,
            "zero_optimization": {"stage": self.stage, "reduce_bucket_size": 50000} | self.zero,
        }


SUB_GROUPS = {"sub_group_size": 10000}
FROZEN = {"script": {"frozen": "layers.1."}, "flags": {"freeze": r"layers\.1\."}}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 3}}
SGD = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}
LION = {"type": "Lion", "params": {"lr": 3e-4, "betas": [0.9, 0.999]}}
LION["params"]["weight_decay"] = RECIPE.weight_decay
UNTESTED = {"zero_allow_untested_optimizer": True}
QUICK = {
    "stage2": Case(2, save_steps=2),
    "stage3-frozen": Case(
        3,
        sections={"optimizer": ADAMW, "scheduler": {"type": "WarmupDecayLR", "params": DECAY}},
        zero=SUB_GROUPS,
        **FROZEN,
    ),
    "fp16": Case(2, sections=FP16, dtype="fp16", script={"overflows": [2, 3]}),
    "lora": Case(2, script={"lora": LORA}),
}
FULL = {
    "stage1-frozen": Case(1, "llama-untied-biased", **FROZEN),
    "stage3": Case(3, "llama-untied-biased", zero=SUB_GROUPS),
    "elastic": Case(2, zero={"elastic_checkpoint": True}),
    "moe": Case(2, "glm4-moe"),
    "sgd": Case(2, sections={"optimizer": SGD} | UNTESTED),
    "lion": Case(2, sections={"optimizer": LION} | UNTESTED),
    "offload": Case(2, zero=OFFLOAD),
    "offload-stage3": Case(3, zero=OFFLOAD | SUB_GROUPS),
    "bf16": Case(3, sections=BF16, dtype="bf16"),
    "bf16-optimizer": Case(
        1, sections=BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}, dtype="bf16"
    ),
    "lora-head": Case(2, "llama-untied-biased", script=LORA_AND_HEAD),
    # After it has saved an adapter at stage 3, DeepSpeed on CPUs sometimes computes a wrong loss.
    "lora-stage3": Case(3, "llama-untied-biased", script=LORA_AND_HEAD, unbroken="lora-head"),
    "adagrad": Case(2, sections={"optimizer": {"type": "Adagrad", "params": {}}} | UNTESTED),
}
CASES = QUICK | FULL


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


class TrainerRuns:
    def __init__(self, harness, root):
        self.harness, self.root = harness, root
        self.samples = harness.samples[:SAMPLES]
        self.data = product.write_jsonl(root / "data.jsonl", self.samples)

    def output(self, label):
        """The Trainer's output_dir. One launch does all the quick runs, and one all the others."""
        if not (self.root / label).exists():
            cases = {k: self.job(c) for k, c in (QUICK if label in QUICK else FULL).items()}
            real_deepspeed.run(Path(__file__).with_name("deepspeed_trains.py"), self.root, cases, 2)
        return self.root / label

    def job(self, case):
        arguments = ARGUMENTS | ({case.dtype: True} if case.dtype != "fp32" else {})
        arguments |= {"save_steps": case.save_steps}
        if "optimizer" in case.sections:
            own = case.sections["optimizer"]["params"]
            arguments |= {"learning_rate": own.get("lr", 0.01)}
        model = str(self.harness.model(case.model))
        return {"model": model, "config": case.config, "arguments": arguments} | case.script

    def saved(self, label):
        return self.output(label) / f"checkpoint-{SAVED}"

    def interrupted(self, label, folder):
        """A copy of the output_dir as it was after the step SAVED."""
        later = shutil.ignore_patterns("checkpoint-6", "checkpoint-8")
        return shutil.copytree(self.output(label), folder, ignore=later)

    def steps(self, label):
        return json.loads(self.output(label).with_suffix(".json").read_text())

    def flags(self, label, **flags):
        case = CASES[label]
        config = {"optimizer": ADAMW} | case.config
        own = {"model": self.harness.model(case.model), "data": self.data, "dtype": case.dtype}
        own["config"] = product.write_json(self.root / f"{label}-config.json", config)
        own["spare_biases_and_norms"] = "optimizer" not in case.sections
        if "scheduler" not in case.sections:
            own |= {"scheduler": "linear", "warmup_steps": 2}
        return FLAGS | own | case.flags | {"resume": self.saved(label)} | flags

    def resume(self, label, output, **flags):
        return product.train(output, **self.flags(label, **flags))

    def refusal(self, label, output, **flags):
        return product.refusal("train", output=output, **self.flags(label, **flags))

    def unbroken(self, label):
        """DeepSpeed's own run from the checkpoint on."""
        label = CASES[label].unbroken or label
        steps = self.steps(label)[SAVED:]
        start = weights_of(self.saved(label), self.harness.model(CASES[label].model))
        weights = load_file(self.output(label).with_suffix(".safetensors"))
        weights = {
            name.replace(".modules_to_save", "").replace(".default", ""): tensor
            for name, tensor in weights.items()
        }
        losses, norms = ([step[key] for step in steps] for key in ("loss", "grad_norm"))
        return oracle.Trajectory(losses, norms, start, weights)

    def assert_goes_on(self, label, run):
        ours, unbroken = oracle.trajectory_of(run), self.unbroken(label)
        ours.weights = {name: ours.weights[name] for name in unbroken.weights}
        steps = self.steps(label)
        assert run.column("step") == list(range(SAVED + 1, RECIPE.steps + 1))
        assert run.column("lr") == pytest.approx([step["lr"] for step in steps[SAVED:]])
        case = CASES[label]
        if case.dtype == "fp32":
            return oracle.assert_matches(ours, unbroken)
        recipe = replace(
            RECIPE,
            rates=tuple(step["lr"] for step in steps),
            no_decay_of_vectors=True,
            skipped=tuple(case.script.get("overflows", ())),
        )
        exact = oracle.train(oracle.load(self.harness.model(case.model)), self.samples, recipe)
        left = RECIPE.steps - SAVED
        exact.losses, exact.norms = exact.losses[-left:], exact.norms[-left:]
        oracle.assert_as_accurate(ours, unbroken, exact)


def weights_of(checkpoint, model):
    """An adapter's weights at the checkpoint, or else the model's at the start."""
    if (checkpoint / "adapter_model.safetensors").exists():
        return load_file(checkpoint / "adapter_model.safetensors")
    return {name: p.detach() for name, p in oracle.load(model).named_parameters()}


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def flip_a_bit_of_a_moment(checkpoint):
    shard = sorted(checkpoint.glob("*/*optim_states.pt"))[-1]
    state = torch.load(shard, weights_only=False)["optimizer_state_dict"]["base_optimizer_state"]
    data = bytearray(shard.read_bytes())
    data[data.index(state["state"][0]["exp_avg_sq"][:64].numpy().tobytes())] ^= 1
    shard.write_bytes(data)
    return shard


@pytest.fixture(scope="module")
def runs(harness, tmp_path_factory):
    return TrainerRuns(harness, tmp_path_factory.mktemp("trainer"))


@pytest.mark.parametrize(
    ("label", "layout"),
    [
        ("stage2", {"nproc": 3, "set": "zero_optimization.stage=3"}),
        ("stage3-frozen", {"nproc": 1}),
        ("lora", {"nproc": 1}),
        pytest.param("stage3-frozen", gpus.flags(3), marks=gpus.needed),
        full("lora", {"nproc": 3} | LORA_FLAGS),
        full("stage2", {"nproc": 3, "set": f"{product.TP}=3"}),
        *(full(label, {"nproc": 3}) for label in FULL if label != "adagrad"),
    ],
)
def test_the_run_goes_on_as_deepspeed_did_on_another_number_of_ranks(runs, out, label, layout):
    run = runs.resume(label, out, **layout)
    runs.assert_goes_on(label, run)
    assert "sample 13 of epoch 2" in run.log and "warning" not in run.log


def test_the_loss_scale_and_the_skipped_steps_carry_over(runs, out):
    run = runs.resume("fp16", out, nproc=1)
    scales = [step["loss_scale"] for step in runs.steps("fp16")]
    assert scales == [256, 256, 256, 128, 128, 128, 128, 256]
    assert run.column("loss_scale") == scales[SAVED:]
    runs.assert_goes_on("fp16", run)


@pytest.mark.parametrize("resume", ["auto", full("")])
def test_the_trainers_folder_serves_as_the_output_and_keeps_its_files(runs, out, resume):
    before = contents(runs.interrupted("stage2", out))
    schedule = f"scheduler.params.total_num_steps={RECIPE.steps}"
    saving = {"save_steps": 1, "keep_last": 1, "set": schedule}
    first = runs.resume("stage2", out, resume=resume or out, max_steps=6, **saving)
    assert f"checkpoint-{SAVED}" in first.log
    run = product.train(out, resume=resume or out, max_steps=RECIPE.steps, **saving)
    assert "step-6" in run.log
    runs.assert_goes_on("stage2", run)
    assert before.items() <= contents(out).items()


def test_the_same_command_goes_on_from_what_it_has_saved(runs, out):
    runs.resume("stage2", out, save_steps=2)
    shutil.rmtree(out / "model")
    shutil.rmtree(out / "checkpoints" / "step-8")
    run = runs.resume("stage2", out, save_steps=2)
    assert "step-6" in run.log
    runs.assert_goes_on("stage2", run)
    error = runs.refusal("stage2", out, resume=runs.output("stage2") / "checkpoint-2")
    assert "did not begin at" in error


@pytest.mark.full
def test_the_same_command_leaves_a_finished_run_alone(runs, out):
    runs.resume("stage2", out)
    before = contents(out)
    assert "this run is finished" in runs.resume("stage2", out).log
    error = runs.refusal("stage2", out, resume=runs.output("stage2") / "checkpoint-2")
    assert "did not begin at" in error and contents(out) == before
    # This is how a run that was killed before its first checkpoint leaves the folder.
    shutil.rmtree(out / "model")
    runs.assert_goes_on("stage2", runs.resume("stage2", out))


@pytest.mark.full
def test_overwrite_starts_from_deepspeed_again_and_moves_the_checkpoints_aside(runs, out):
    runs.resume("stage2", out, save_steps=8, resume=runs.output("stage2") / "checkpoint-2")
    runs.assert_goes_on("stage2", runs.resume("stage2", out, overwrite=True))
    assert (out / "checkpoints" / "step-8.superseded").exists()


@pytest.mark.full
def test_deepspeeds_rows_stay_in_the_monitors_table_when_the_run_starts_again(runs, tmp_path, out):
    table = tmp_path / "job" / "Train_Samples_lr.csv"
    table.parent.mkdir()
    table.write_text("step,lr\n48,0.002\n")
    monitor = {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}
    for _ in range(2):
        runs.resume("stage2", out, set=product.assignments({"csv_monitor": monitor}))
        shutil.rmtree(out / "model")
    samples = [row.split(",")[0] for row in table.read_text().split()]
    assert samples == ["step", "48", "60", "72", "84", "96"]


def test_other_settings_and_the_shuffle_are_named(runs, out):
    changes = {"scheduler": "constant", "grad_accum": 1, "spare_biases_and_norms": False}
    run = runs.resume("stage2", out, nproc=1, max_steps=5, no_shuffle=False, **changes)
    for words in (
        "learning rate is 0.002 there and 0.003 here",
        "the batch size is 12 there and 3 here",
        "the last step is 8 there and 5 here",
        "spares some parameters only there",
        "shuffle differs from the Trainer's",
    ):
        assert words in run.log


@pytest.mark.full
def test_another_model_config_and_lora_dropout_are_named(runs, harness, tmp_path):
    log = runs.resume("lora", tmp_path / "a", lora_dropout=0.1).log
    assert "lora_dropout is 0 there and 0.1 here" in log
    model = shutil.copytree(harness.model(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    product.write_json(model / "config.json", config | {"rms_norm_eps": 0.5})
    assert "and 0.5 here" in runs.resume("stage2", tmp_path / "b", model=model).log


@pytest.mark.full
def test_other_data_goes_on_at_the_trainers_epoch_or_from_its_beginning(runs, tmp_path):
    data = product.write_jsonl(tmp_path / "data.jsonl", runs.samples * 2)
    log = runs.resume("stage2", tmp_path / "a", data=data).log
    assert "Its data was different" in log and "sample 25 of epoch 2" in log
    log = runs.resume("stage2", tmp_path / "b", data=data, restart_data=True).log
    assert "sample 1 of epoch 1" in log


@pytest.mark.full
def test_the_reference_of_dpo_is_the_model_that_the_run_started_from(runs, harness, tmp_path):
    pairs = [{"prompt": f"{i} is", "chosen": " one", "rejected": " none"} for i in range(12)]
    flags = {"objective": "dpo", "data": product.write_jsonl(tmp_path / "pairs.jsonl", pairs)}
    resumed = runs.resume("stage2", tmp_path / "a", nproc=2, **flags)
    trained = shutil.copytree(runs.saved("stage2"), tmp_path / "trained")
    shutil.copy(harness.model() / "tokenizer.json", trained)
    saved = {"model": trained, "reference": harness.model(), "resume": None}
    fresh = runs.resume("stage2", tmp_path / "b", nproc=2, **saved, **flags)
    assert resumed.column("loss")[0] == pytest.approx(fresh.column("loss")[0], rel=1e-4)


def test_a_damaged_shard_is_named_and_the_checkpoint_before_it_serves(runs, tmp_path, out):
    folder = runs.interrupted("stage2", tmp_path / "trainer")
    shard = flip_a_bit_of_a_moment(folder / f"checkpoint-{SAVED}")
    error = runs.refusal("stage2", out, resume=shard.parent, nproc=2)
    assert shard.name in error and "CRC" in error and not out.exists()
    run = runs.resume("stage2", out, resume=folder, max_steps=3)
    assert "CRC" in run.log and run.column("step") == [3]


def test_a_shard_of_another_step_and_missing_shards_are_refused(runs, tmp_path, out):
    folder = shutil.copytree(runs.saved("stage2"), tmp_path / "copy")
    shards = sorted(folder.glob("*/*optim_states.pt"))
    shutil.copy(runs.output("stage2") / "checkpoint-2/global_step2" / shards[1].name, shards[1])
    refusal = functools.partial(runs.refusal, "stage2", out, resume=folder)
    assert f"{shards[1].name} is from another step" in refusal()
    shards[1].unlink()
    assert shards[1].name in refusal()
    shards[0].unlink()
    assert "no optimizer state" in refusal()
    shutil.rmtree(shards[0].parent)
    (folder / "latest").unlink()
    assert f"--model {folder}" in refusal()


@pytest.mark.parametrize(
    ("label", "flags", "words"),
    [
        ("stage2", {"model": None}, "Give the --model"),
        ("stage2", {"max_steps": SAVED}, "none is left"),
        ("stage2", {"set": 'optimizer={"type":"Lion"}'}, "state of Adam, and this run uses Lion"),
        ("stage3-frozen", {"freeze": None}, "it froze model.layers.1."),
        ("lora", LORA_FLAGS | {"lora_alpha": 8}, "the scale 3, and this one 4 and 2"),
        full("stage2", {"freeze": "mlp"}, "it trained model.layers.0.mlp"),
        full("stage2", {"lora_rank": 4}, "no LoRA adapter"),
        full("stage2", {"objective": "grpo", "reward": "exact"}, "which prompts"),
        full("lora", LORA_FLAGS | {"lora_targets": "q_proj"}, "and this run does not"),
        full("stage1-frozen", {"freeze": None}, "it froze model.layers.1."),
        full("adagrad", {"config": None}, "the state of Adagrad"),
    ],
)
def test_a_run_that_cannot_go_on_is_refused(runs, out, label, flags, words):
    assert words in runs.refusal(label, out, **flags)
    assert not out.exists()


def test_frozen_weights_must_be_those_of_the_model(runs, out):
    error = runs.refusal("stage3-frozen", out, model=runs.saved("stage2"))
    assert "other values" in error and "model.layers.1." in error


@pytest.mark.full
def test_the_trainers_folder_without_deepspeed_is_refused(harness, out):
    arguments = transformers.TrainingArguments(
        out, max_steps=1, per_device_train_batch_size=1, use_cpu=True, disable_tqdm=True
    )
    model = oracle.load(harness.model())
    transformers.Trainer(model, arguments, train_dataset=harness.samples[:1]).train()
    error = product.refusal("train", output=out, resume="auto", **harness.flags())
    assert "without DeepSpeed" in error and f"--model {out / 'checkpoint-1'}" in error
