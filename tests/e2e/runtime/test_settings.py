"""What the user sets is used or refused, and only what is used is recorded."""

import json
import random

import product
import pytest


@pytest.fixture
def plan(harness, tmp_path):
    """Reads the settings as `train` does."""

    def run(config=None, *words, status=0, **flags):
        file = config is not None and product.write_json(tmp_path / "ds.json", config)
        flags = {"model": harness.model(), "gpu_memory": "8GiB"} | flags
        return product.run("plan", *words, config=file, status=status, **flags)

    return run


@pytest.mark.parametrize(
    ("assignment", "words"),
    [
        ("optimizer.lr=1e-6", "unknown key: optimizer.lr (did you mean optimizer.params.lr?)"),
        ("zerotrain.lora_rnak=8", "did you mean zerotrain.lora_rank?"),
        ("lora_rank=8", "did you mean zerotrain.lora_rank?"),
        ("anything.at.all=1", "--set has 1 unknown key: anything."),
        ('activation_checkpointing={"nothing": 1}', "activation_checkpointing.nothing."),
    ],
)
def test_an_unknown_key_in_set_is_refused(plan, assignment, words):
    assert words in product.the_error(plan(set=assignment, status=2).stderr)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"zerotrain": {"colour": 1}}, "zerotrain.colour"),
        ({"bf16": {"enable": True}}, "did you mean bf16.enabled?"),
        ({"zero_optimization": {"offload_param": {"where": "cpu"}}}, "offload_param.where"),
        ({"tensor_parallel": {"size": 2}}, "tensor_parallel.size"),
        ({"wandb": {"name": "a"}}, "wandb.name"),
        ({"Optimizer": {"type": "SGD"}}, "did you mean optimizer?"),
        ({"zero_optimisation": {"stage": 3}}, "did you mean zero_optimization?"),
        ({"scheduler": {"warmup_num_steps": 5}}, "scheduler.params.warmup_num_steps?"),
        ({"optimizer.params.lr": 1}, "nested sections in place of the dots"),
        ({"training": {"num_train_epochs": 3}}, "training.num_train_epochs"),
        ({"seed": 1, "train_batch_size": 1}, "did you mean zerotrain.seed?"),
    ],
)
def test_a_key_that_was_meant_to_count_is_refused(plan, config, words):
    assert words in product.the_error(plan(config, status=2).stderr)


def test_a_trainers_arguments_in_a_deepspeed_config_are_all_named_in_one_error(plan):
    arguments = {
        "bf16": {"enabled": True},
        "learning_rate": 1e-6,
        "lora_r": 8,
        "max_grad_norm": 0.3,
    }
    error = product.the_error(plan(arguments | {"logging_steps": 1}, status=2).stderr)
    for ours in ("optimizer.params.lr", "zerotrain.lora_rank", "gradient_clipping"):
        assert f"did you mean {ours}?" in error
    assert "logging_steps" not in error


def test_any_slip_in_a_key_that_changes_results_is_refused(plan):
    draw = random.Random(0)
    names = ["gradient_clipping", "train_batch_size", "gradient_accumulation_steps", "scheduler"]
    for name in [*names, "optimizer", "learning_rate", "num_train_epochs"] * 2:
        at = draw.randrange(1, len(name) - 1)
        slips = [name[at + 1], name[at] * 2 + name[at + 1], name[at + 1] + name[at], "q" + name[at]]
        slip = name[:at] + draw.choice(slips) + name[at + 2 :]
        if slip != name:
            assert f"unknown key: {slip} (" in plan({slip: 2}, status=2).stderr


def test_other_stray_keys_draw_a_warning_and_set_can_remove_any(plan):
    strays = {
        "gradient_accumulation_dtype": "bf16",
        "gradient_checkpointing": True,
        "zero_force_ds_cpu_optimization": False,
        "monitor_config": {"enabled": True, "type": "csv"},
        "reduce_bucket_size": 5e8,
        "meta": {"date": "today"},
    }
    config = strays | {"activation_checkpointing": {"enabled": True}, "bf16": {"enable": True}}
    log = plan(config, set=["bf16.enable=null", "monitor_config.type=null"]).stderr
    for key in [*strays, "activation_checkpointing.enabled"]:
        assert f"the key {key} is unknown and is ignored" in log


def test_a_second_input_is_refused_and_a_second_number_counts(harness, plan):
    flags = {"model": harness.model(), "prompt": "b"}
    assert "--prompt is given more than once" in product.refusal("generate", "--prompt=a", **flags)
    done = plan(None, "--nproc=2", nproc=3)
    assert "3 ranks" in done.stdout and "3 replaces 2" in done.stderr
    assert "more than once" not in plan(None, "--nproc=3", nproc=3).stderr


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("--lora-rnak", "did you mean --lora-rank?"),
        ("--warmup", "did you mean --warmup-steps?"),
        ("--tp", "see zerotrain plan --help"),
        ("--offload", "see zerotrain plan --help"),
        ("--bf17", "see zerotrain plan --help"),
        ("--log-steps", "see zerotrain plan --help"),
    ],
)
def test_only_a_near_flag_is_suggested(plan, typed, advice):
    assert product.the_error(plan(None, typed, status=2).stderr).endswith(advice)


def test_memory_in_gb_is_as_it_is_sold(plan):
    def planned(gpu, host):
        return plan(gpu_memory=gpu, host_memory=host, json=True).stdout

    assert planned("24GB", "1 tb") == planned("24GiB", "1TiB") != planned("23GiB", "1TiB")


def test_a_secret_reaches_no_output(harness, tmp_path, out):
    config = {
        "comet": {"enabled": False, "api_key": "hush-1"},
        "upload": {"password": "hush-2"},
        "_token": "hush-3",
        "optimizer": {"type": "AdamW", "key": "hush-4"},
        "steps_per_print": 7,
    }
    flags = harness.flags(max_steps=2, save_steps=1, set="comet.workspace=hush-5")
    run = product.train(out, config, **flags)
    files = [file for file in out.rglob("*") if file.is_file()]
    assert {"config.json", "report.html", "manifest.json"} <= {file.name for file in files}
    assert [file for file in files if b"hush" in file.read_bytes()] == [] and "hush" not in run.log
    assert json.loads((out / "config.json").read_text())["steps_per_print"] == 7
    again = product.train(tmp_path / "again", out / "config.json", **product.DEVICE_FLAGS)
    assert again.column("loss") == run.column("loss") and "unknown" not in again.log
