"""The Trainer's and TRL's arguments: one command line, run by TRL's scripts and by zerotrain."""

import dataclasses
import importlib
import json
import random
from pathlib import Path

import letters
import product
import pytest
import transformers
from safetensors.torch import load_file

trl = pytest.importorskip("trl")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore")

WORDS = ["tide", "ebb", "neap", "moon", "shore", "gull", "kelp", "sand", "reef"]
USUAL = ["--bf16", "false", "--use_cpu", "--train_sampling_strategy", "sequential"]
USUAL += ["--logging_steps", "1", "--save_strategy", "epoch"]


def phrase(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(2, 9)))


def turns(rng, *roles):
    return [{"role": role, "content": phrase(rng)} for role in roles]


RECORDS = {
    "texts": lambda rng: {"story": phrase(rng)},
    "chats": lambda rng: {"messages": turns(rng, "user", "assistant", "user", "assistant")},
    "completions": lambda rng: {
        "prompt": turns(rng, "user"),
        "completion": turns(rng, "assistant"),
    },
    "pairs": lambda rng: {
        "prompt": turns(rng, "user"),
        "chosen": turns(rng, "assistant"),
        "rejected": turns(rng, "assistant"),
    },
    "prompts": lambda rng: {"prompt": turns(rng, "user")},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its template writes a line break after each end token, as ChatML does."""
    folder = letters.save(tmp_path_factory.mktemp("model"), weights=True)
    (folder / "chat_template.jinja").write_text(letters.template().replace("<end>", "<end>\n"))
    return folder


def dataset(folder, kind):
    rng = random.Random(0)
    (folder / kind).mkdir()
    for split, count in (("train", 22), ("test", 4)):
        records = [RECORDS[kind](rng) for _ in range(count)]
        product.write_jsonl(folder / kind / f"{split}.jsonl", records)
    return folder / kind


def ours(out, *words, **flags):
    return product.Run(out, product.run("train", *words, "--output_dir", out, **flags).stderr)


def trls_log(script, out, *words):
    module = importlib.import_module(f"trl.scripts.{script}")
    line = [str(word) for word in (*words, "--output_dir", out)]
    module.main(*module.make_parser().parse_args_and_config(line))
    last = transformers.trainer_utils.get_last_checkpoint(out)
    return json.loads(Path(last, "trainer_state.json").read_text())["log_history"]


def assert_same_run(run, log):
    steps = [line for line in log if "loss" in line]
    for own, theirs in (("lr", "learning_rate"), ("loss", "loss"), ("grad_norm", "grad_norm")):
        assert run.column(own) == pytest.approx([line[theirs] for line in steps], rel=2e-4), own


SAME_COMMANDS = {
    "defaults on chats": ("sft", "chats", ""),
    "truncated texts": (
        "sft",
        "texts",
        "--dataset_text_field story --max_length 24 --learning_rate 3e-3 --weight_decay 0.1 "
        "--per_device_train_batch_size 3 --gradient_accumulation_steps 2 --num_train_epochs 2 "
        '--lr_scheduler_type cosine_with_min_lr --lr_scheduler_kwargs {"min_lr_rate":0.1} '
        "--warmup_steps 0.2 --adam_beta2 0.95 --adam_epsilon 1e-6 --max_grad_norm 0.2 "
        "--eos_token <end> --gradient_checkpointing false",
    ),
    "completions": (
        "sft",
        "completions",
        "--learning_rate 1e-3 --lr_scheduler_type constant --warmup_steps 2 --max_steps 6",
    ),
    "whole completions": ("sft", "completions", "--completion_only_loss False --max_steps 3"),
    "DPO": ("dpo", "pairs", "--beta 0.2 --learning_rate 1e-3 --num_train_epochs 2"),
    "APO": ("dpo", "pairs", "--loss_type apo_zero --learning_rate 1e-3 --num_train_epochs 1"),
}


@pytest.mark.parametrize("name", SAME_COMMANDS)
def test_the_same_command_gives_trls_run(model, tmp_path, out, name):
    script, kind, more = SAME_COMMANDS[name]
    words = ["--model_name_or_path", model, "--dataset_name", dataset(tmp_path, kind), *USUAL]
    words += more.split()
    run = ours(out, *words)
    assert_same_run(run, trls_log(script, tmp_path / "trl", *words))
    saved = [folder.name.split("-")[-1] for folder in (out / "checkpoints").glob("step-*")]
    theirs = [folder.name.split("-")[-1] for folder in (tmp_path / "trl").glob("checkpoint-*")]
    assert sorted(map(int, saved)) == sorted(map(int, theirs))
    ends = [
        transformers.AutoTokenizer.from_pretrained(folder).eos_token
        for folder in (out / "model", tmp_path / "trl")
    ]
    assert ends[0] == ends[1]


@pytest.mark.parametrize("more", [[], ["--lora_target_modules", "all-linear", "--use_rslora"]])
def test_the_same_command_gives_trls_lora(model, tmp_path, out, monkeypatch, more):
    """TRL starts from our random matrices, which it can take only if the targets are the same."""
    words = ["--model_name_or_path", model, "--dataset_name", dataset(tmp_path, "chats"), *USUAL]
    words += ["--use_peft", "--lora_r", "4", "--lora_dropout", "0", *more]
    start = ours(tmp_path / "start", *words, "--learning_rate", "0", "--max_steps", "1").weights
    train = trl.SFTTrainer.train

    def train_from_our_start(trainer, **options):
        assert peft.get_peft_model_state_dict(trainer.model).keys() == start.keys()
        peft.set_peft_model_state_dict(trainer.model, start)
        return train(trainer, **options)

    monkeypatch.setattr(trl.SFTTrainer, "train", train_from_our_start)
    words += ["--learning_rate", "3e-3"]
    run = ours(out, *words)
    assert_same_run(run, trls_log("sft", tmp_path / "trl", *words))
    assert "--trainable-tokens 258,259" in run.log
    assert load_file(tmp_path / "trl/adapter_model.safetensors").keys() == run.weights.keys()


def test_every_argument_of_trl_is_known_and_accepted_at_its_default(model, tmp_path):
    from trl.scripts.grpo import GRPOScriptArguments

    classes = [trl.ModelConfig, GRPOScriptArguments, trl.DatasetMixtureConfig]
    for config in (trl.SFTConfig, trl.DPOConfig, trl.GRPOConfig, trl.DistillationConfig):
        values = {
            field.name: field.default_factory()
            if callable(field.default_factory)
            else field.default
            for kind in (config, *classes)
            for field in dataclasses.fields(kind)
        }
        values |= {"model_name_or_path": str(model), "max_completion_length": None}
        values |= {"teacher_model_name_or_path": str(model)} if "Distill" in str(config) else {}
        values |= {"reward_funcs": ["think_format_reward"]} if "GRPO" in str(config) else {}
        file = product.write_json(tmp_path / "arguments.json", values)
        assert product.run_json("plan", config=file, device="cpu", seq_len=64)["parameters"] > 0


RECIPE = """\
# A recipe as TRL's users write them.
model_name_or_path: somebody/else
model_revision: it-SFT
dataset_name: somebody/else
dataset_config: all
chat_template: "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}\\
  {% if add_generation_prompt %}[assistant]{% endif %}"
deepspeed: DEEPSPEED
eval_strategy: epoch
gradient_checkpointing_kwargs:
  use_reentrant: false
hub_token: hf_secret
learning_rate: 4.0e-05
max_steps: -1
num_train_epochs: 2
overwrite_output_dir: true
per_device_train_batch_size: 4
report_to:
- tensorboard
save_steps: 0.5
save_strategy: steps
warmup_ratio: 0.25
"""


def test_a_yaml_file_with_a_deepspeed_config_and_flags_on_top(model, tmp_path, out):
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "weight_decay": "auto"}}
    deepspeed = {"optimizer": optimizer, "zero_optimization": {"stage": 2}}
    deepspeed |= {"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto"}
    file = tmp_path / "recipe.yaml"
    file.write_text(
        RECIPE.replace("DEEPSPEED", str(product.write_json(tmp_path / "ds.json", deepspeed)))
    )
    words = ["--config", file, "--model_name_or_path", model, "--packing", "false"]
    words += ["--dataset_name", dataset(tmp_path, "chats")]
    run = ours(out, *words, nproc=2)
    assert "ZeRO stage 2" in run.log and "lr_scheduler_type linear" in run.log
    assert (
        "no effect in this run: dataset_config, gradient_checkpointing_kwargs, hub_token" in run.log
    )
    assert run.column("lr") == pytest.approx([0, 2e-5, 4e-5, 3e-5, 2e-5, 1e-5])
    assert [line["step"] for line in run.metrics if "eval_loss" in line] == [3, 6]
    assert len(list((out / "checkpoints").glob("step-*"))) == 2
    assert (out / "model/chat_template.jinja").read_text().startswith("{% for m in messages %}[")
    assert "hf_secret" not in run.log + (out / "config.json").read_text()
    assert list((out / "tensorboard").rglob("events*"))

    # The same command must not replace the run, whatever overwrite_output_dir says.
    assert "--resume" in product.refusal("train", *words, "--output_dir", out)
    longer = ours(out, *words, "--resume_from_checkpoint", "true", "--num_train_epochs", "3")
    assert len(longer.metrics) == 9


def test_a_resume_keeps_the_checkpoints_settings_over_trls_defaults(harness, out):
    product.train(out, **harness.flags(max_steps=2, save_steps=2, lr=1e-3))
    run = ours(out, "--resume_from_checkpoint", "true", "--max_steps", "4")
    assert run.column("lr") == [1e-3] * 4


def test_grpos_batch_counts_answers(model, tmp_path, out):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/rewards.py").write_text(
        "def length(completions, **_):\n    return [len(c[0]['content']) for c in completions]\n"
    )
    words = ["--model_name_or_path", model, "--dataset_name", dataset(tmp_path, "prompts")]
    words += ["--reward_funcs", "mine.rewards.length", "think_format_reward", "--max_steps", "2"]
    words += ["--max_completion_length", "6", "--num_generations", "4", "--log_completions"]
    in_folder = {"prefix": ["env", "-C", tmp_path], "nproc": 2}
    run = ours(out, *words, "--per_device_train_batch_size", "6", **in_folder)
    assert "2 steps of 3 prompts" in run.log
    assert len((out / "completions.jsonl").read_text().splitlines()) == 2 * 12
    words += ["--per_device_train_batch_size", "3", "--output_dir", tmp_path / "other"]
    assert "6 answers" in product.refusal("train", *words, **in_folder)


def test_yaml_as_people_type_it(model, tmp_path):
    (tmp_path / "file.yml").write_bytes(b"max_length: 1_024\rper_device_train_batch_size: 2\r")
    plan = product.run_json("plan", config=tmp_path / "file.yml", model=model, device="cpu")
    assert "2 x 1024 tokens" in plan["run"]


def test_a_files_reward_weights_outlast_other_rewards(model, tmp_path, out):
    file = product.write_json(tmp_path / "grpo.json", {"reward_weights": [1, 2]})
    words = ["--config", file, "--model_name_or_path", model, "--output_dir", out]
    words += ["--dataset_name", dataset(tmp_path, "prompts")]
    assert "reward_weights" in product.refusal(
        "train", *words, "--reward_funcs", "think_format_reward"
    )


def test_every_refusal_is_in_one_message(model, out):
    words = ["--model_name_or_path", model, "--output_dir", out, "--dataset_name", "x"]
    words += ["--neftune_noise_alpha", "5", "--lr_scheduler_type", "polynomial", "--use_dora"]
    words += ["--learning_rat", "1e-5", "--max_grad_norm", "high", "--optim", "adafactor"]
    log = product.run("train", *words, status=2).stderr
    assert "6 arguments are refused" in product.the_error(log)
    for word in (
        "neftune_noise_alpha",
        "polynomial",
        "use_dora",
        "learning_rate?",
        "high",
        "adafa",
    ):
        assert word in log
    assert not out.exists()


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("base_model: x\nsequence_len: 2048\nlearning_rate: 1e-4\n", "axolotl"),
        ("model_name_or_path: x\nstage: sft\nfinetuning_type: lora\n", "LLaMA-Factory"),
        ("compute_environment: LOCAL_MACHINE\n", "Accelerate"),
        ("learning_rate: 1e-4\nlearning_rate: 1e-5\n", "line 2"),
        ("learning_rate: [1e-4\n", "line 2"),
        ("- learning_rate\n", "must map"),
        ('{"learning_rate": 1e-4},\n', "comma"),
        (",seed: 1\n", "comma"),
        ("seed: 1\nmax_steps:\xa02\npacking: true\n", "no-break"),
    ],
)
def test_a_yaml_file_that_cannot_be_used_is_named(tmp_path, out, text, named):
    (tmp_path / "file.yml").write_text(text)
    refusal = product.refusal("train", config=tmp_path / "file.yml", output=out)
    assert named in refusal and "file.yml" in refusal
