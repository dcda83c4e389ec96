"""GRPO, against a replay of its answers in plain PyTorch, and against TRL."""

import html
import json
import re
import signal
from dataclasses import replace

import gpus
import jobs
import letters
import matrix
import oracle
import product
import pytest
import rollouts
import tiny
import torch
import transformers
from dummy_weights import write_dummy_model
from rollouts import ANSWERS, PolicyLoss, batches_of, grpo_flags

datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")

RECIPE = oracle.Recipe(steps=4, batch=6, lr=1e-3)
LAYOUTS = {
    "one rank": {"stage": 1, "nproc": 1, "head_rows": 5},
    "stage 0": {"stage": 0, "nproc": 2, "pass_tokens": 0, "micro_batch": 3},
    "stage 2": {"stage": 2, "nproc": 3, "pass_tokens": 40},
    "offload": {
        "nproc": 2,
        "recompute": True,
        "tile_tokens": 30,
        "settings": product.offloaded("cpu", "cpu"),
    },
    "sequence": {"nproc": 2, "settings": {product.SP: 2}},
    "tensor": {
        "nproc": 3,
        "head_rows": 16,
        "settings": {product.TP: 3, "tensor_parallel.tp_grain_size": 1},
    },
    "gpus": gpus.flags(2),
}
VARIANTS = {
    "plain": {},
    "kl": {"beta": 0.3, "temperature": 0.7},
    "iterations": {"beta": 0.1, "num_iterations": 3},
}


def with_adapter(folder, base):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(oracle.load(base), config).save_pretrained(folder)
    return peft.PeftModel.from_pretrained(oracle.load(base), folder, is_trainable=True).eval()


@pytest.mark.gpu
@matrix.most_pairs(layout=list(LAYOUTS), variant=list(VARIANTS), lora=[False, True])
def test_each_variant_on_each_layout_and_resumed_on_another(
    harness, tmp_path, out, layout, variant, lora
):
    base, options = harness.model(), VARIANTS[variant]
    model = with_adapter(tmp_path / "sft", base) if lora else oracle.load(base)
    flags = grpo_flags(tmp_path, adapter=lora and tmp_path / "sft", save_steps=2, **options)
    harness.train(out, recipe=replace(RECIPE, steps=2), **flags, **LAYOUTS[layout])
    run = harness.train(out, recipe=RECIPE, resume="auto", nproc=2, **flags)

    loss = PolicyLoss(oracle.load(base), options.get("beta", 0), options.get("temperature", 1))
    expected = rollouts.replay(model, out, RECIPE, loss, options.get("num_iterations", 1))
    rollouts.assert_follows(run, expected)
    assert ("the reference is" in run.log) == ("beta" in options and not lora)
    if "beta" in options:
        assert run.column("kl") == pytest.approx(loss.divergences, rel=1e-3, abs=1e-6)
    if variant == "iterations":
        assert [batch[0]["step"] for batch in batches_of(out)] == [1, 4]
        assert run.column("clip_ratio")[0] == 0 < run.column("clip_ratio")[2]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    matrix.quick_ones_of(list(tiny.MODELS), quick=["gemma2", "gpt-oss", "qwen3.5", "gemma4"]),
)
def test_each_family(harness, tmp_path, out, name):
    recipe = replace(RECIPE, steps=2)
    run = harness.train(out, name, recipe, nproc=2, **grpo_flags(tmp_path))
    rollouts.assert_follows(
        run, rollouts.replay(oracle.load(harness.model(name)), out, recipe, PolicyLoss())
    )


@pytest.mark.gpu
def test_expert_parallelism(harness, tmp_path, out):
    recipe, model = replace(RECIPE, steps=3), harness.model("qwen3-moe")
    flags = grpo_flags(tmp_path, beta=0.1, settings=product.expert_parallel(2))
    run = harness.train(out, "qwen3-moe", recipe, nproc=2, **flags)
    loss = PolicyLoss(oracle.load(model), beta=0.1)
    rollouts.assert_follows(run, rollouts.replay(oracle.load(model), out, recipe, loss))


@gpus.needed
@pytest.mark.parametrize(
    "name", matrix.quick_ones_of(["llama-64", "mistral", "gemma2"], quick=["llama-64"])
)
def test_shared_prefixes_in_16_bits_on_gpus(harness, tmp_path, name):
    """One step on the same answers, through flash attention, against its fp32 gradient."""
    recipe = oracle.Recipe(steps=1, batch=13, dtype="bf16", optimizer="SGD", lr=1, weight_decay=0)
    flags = grpo_flags(tmp_path, export_dtype="fp32", **gpus.flags(1))
    run = harness.train(tmp_path / "out", name, recipe, **flags)
    pytorch, exact = (
        rollouts.replay(
            oracle.load(harness.model(name)),
            run.output,
            replace(recipe, dtype=dtype),
            PolicyLoss(check_logprobs=False),
        )
        for dtype in ("bf16", "fp32")
    )
    errors = [oracle.errors(one, exact)["weights"] for one in (oracle.trajectory_of(run), pytorch)]
    assert errors[0] < 3 * errors[1]


def test_shared_and_unshared_prefixes_agree(harness, tmp_path):
    shared, unshared = (
        harness.train(
            tmp_path / str(off),
            recipe=RECIPE,
            **grpo_flags(tmp_path, no_shared_prefixes=off, pass_tokens=100),
        )
        for off in (False, True)
    )
    assert shared.column("grad_norm") == pytest.approx(unshared.column("grad_norm"), rel=1e-4)
    assert shared.column("reward") == unshared.column("reward")
    assert sum(shared.column("passes")) < sum(unshared.column("passes"))


def test_the_lines_and_the_metrics(harness, tmp_path, out):
    run = harness.train(out, recipe=RECIPE, nproc=2, **grpo_flags(tmp_path))
    prompts = [record["prompt_ids"] for record in rollouts.PROMPTS]
    logged = [line["prompt_ids"] for line in rollouts.read_completions(out)]
    assert logged == [prompt for prompt in prompts + prompts[:6] for _ in range(ANSWERS)]
    assert run.column("samples") == [6, 6, 1, 6]
    for lines, metrics in zip(batches_of(out), run.metrics, strict=True):
        rewards = rollouts.expected_rewards(lines)
        given = rewards[rewards.isfinite()]
        advantages = rollouts.expected_advantages(lines)
        assert [line["reward"] for line in lines if line["reward"] is not None] == pytest.approx(
            given.tolist(), abs=1e-6
        )
        assert [line["advantage"] for line in lines] == pytest.approx(advantages.tolist(), abs=1e-3)
        logprobs = [one for line in lines for one in line["logprobs"]]
        expected = {
            "reward": given.mean().item(),
            "reward_std": given.std().item(),
            "frac_reward_zero_std": (advantages.view(-1, ANSWERS).abs().amax(1) < 1e-3)
            .double()
            .mean()
            .item(),
            "frac_cut_off": sum(not line["ended"] for line in lines) / len(lines),
            "mean_completion_length": len(logprobs) / len(lines),
            "entropy": -sum(logprobs) / len(logprobs),
        }
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-5)
        phases = sum(
            metrics[f"{name}_s"] for name in ("generation", "reward", "logprobs", "training")
        )
        assert 0 < phases <= metrics["step_time_s"]
    assert 0 < run.metrics[0]["frac_cut_off"] < 1 and run.metrics[0]["rewards/short"] < 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "mask_truncated_completions": True},
        {"loss_type": "grpo", "scale_rewards": "batch", "beta": 0.2, "temperature": 0.8},
        {
            "num_iterations": 2,
            "epsilon": 0.05,
            "epsilon_high": 0.1,
            "beta": 0.1,
            "mask_truncated_completions": True,
        },
    ],
    ids=["defaults", "dr_grpo", "grpo", "iterations"],
)
def test_against_trl(harness, tmp_path, out, options):
    records = [
        {"prompt": f"Say {n}", "kind": kind}
        for n, kind in enumerate(["both", "partial", "level", "both"] * 4)
    ]
    flags = grpo_flags(
        tmp_path,
        data=product.write_jsonl(tmp_path / "d.jsonl", records),
        stop=None,
        max_new_tokens=50,
    )
    run = product.train(
        out,
        model=harness.model(),
        micro_batch=4,
        max_steps=4,
        lr=1e-3,
        scheduler="linear",
        no_shuffle=True,
        dtype="fp32",
        **flags,
        **options,
    )
    batches = iter(batches_of(out))

    def our_answers(prompts, trainer):
        lines = next(batches)
        assert prompts == [line["prompt"] for line in lines]
        return {
            key: [line[key] for line in lines]
            for key in ("prompt_ids", "completion_ids", "logprobs")
        }

    functions = {}
    exec(rollouts.REWARDS, functions)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(harness.model() / "tokenizer.json")
    )
    tokenizer.eos_token = tokenizer.pad_token = tokenizer.convert_ids_to_tokens(2)
    arguments = trl.GRPOConfig(
        tmp_path / "trl",
        per_device_train_batch_size=4 * ANSWERS,
        num_generations=ANSWERS,
        max_completion_length=50,
        reward_weights=rollouts.WEIGHTS,
        max_steps=4,
        learning_rate=1e-3,
        shuffle_dataset=False,
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    trainer = trl.GRPOTrainer(
        oracle.load(harness.model()),
        [functions["spread"], functions["short"]],
        arguments,
        datasets.Dataset.from_list(records),
        processing_class=tokenizer,
        rollout_func=our_answers,
    )
    trainer.train()
    theirs = trainer.state.log_history[:4]
    for name in ("loss", "grad_norm", *["kl"] * ("beta" in options)):
        assert run.column(name) == pytest.approx(
            [line[name] for line in theirs], rel=1e-4, abs=1e-6
        )
    assert run.metrics[0]["reward"] == pytest.approx(theirs[0]["reward"])
    assert run.metrics[0]["rewards/short"] == pytest.approx(theirs[0]["rewards/short/mean"])


@pytest.mark.gpu
def test_a_killed_run_resumes_to_the_bit(harness, tmp_path, out):
    flags = harness.flags(**grpo_flags(tmp_path, num_iterations=2, beta=0.1))
    flags |= {"nproc": 2, "max_steps": 12, "save_steps": 3, "lr": 1e-3, "dtype": "bf16"}
    whole = product.train(tmp_path / "whole", **flags)
    # The reward holds step 5 up, so the last checkpoint is from between two updates on one batch.
    rollouts.reward_file(
        tmp_path,
        rollouts.REWARDS + "\n_spread = spread\n"
        "def spread(trainer_state, **k):\n"
        "    __import__('time').sleep(999 * (trainer_state.global_step > 3))\n"
        "    return _spread(**k)\n",
    )
    with jobs.Background(out, **flags) as job:
        jobs.wait_until((out / "checkpoints/step-3").exists)
        job.wait_for_step(4)
        helper = job.ranks()[0].children()[0]
        for process in [*job.ranks(), job.process]:
            process.send_signal(signal.SIGKILL)
        jobs.wait_until(lambda: not jobs.is_alive(helper))
    rollouts.reward_file(tmp_path)
    resumed = product.train(out, resume="auto", nproc=2)
    assert resumed.column("grad_norm") == whole.column("grad_norm")
    assert rollouts.read_completions(out) == rollouts.read_completions(whole.output)
    assert all(torch.equal(tensor, resumed.weights[name]) for name, tensor in whole.weights.items())


def test_with_no_other_flag_on_chats(tmp_path, out):
    model = letters.save(tmp_path / "model", weights=True)
    product.write_json(
        model / "generation_config.json", {"do_sample": True, "top_k": 1, "eos_token_id": 257}
    )
    question = "<script>alert(1)</script>"
    data = product.write_jsonl(
        tmp_path / "d.jsonl", [{"prompt": [{"role": "user", "content": question}]}]
    )
    run = product.train(
        out, model=model, data=data, objective="grpo", reward="regex:[xy]", log_completions=True
    )
    lines, defaults = rollouts.read_completions(out), trl.GRPOConfig
    assert len({line["completion"] for line in lines}) == defaults.num_generations
    assert run.column("lr") == [defaults.learning_rate]
    assert (
        json.loads((out / "config.json").read_text())["zerotrain"]["max_new_tokens"]
        == defaults.max_completion_length
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for line in lines:
        assert tokenizer.decode(line["prompt_ids"]) == f"<go>user:{question}<end><go>assistant:"
        assert line["ended"] == (line["completion_ids"][-1] in (257, 259))
        assert line["completion"] == tokenizer.decode(
            line["completion_ids"], skip_special_tokens=True
        )
        assert line["reward"] == bool(re.search("[xy]", line["completion"]))
    report = (out / "report.html").read_text()
    assert "<script>" not in report and question in html.unescape(report) and "Entropy" in report


def test_held_out_rewards_choose_the_best_step(harness, tmp_path, out):
    file = rollouts.reward_file(
        tmp_path,
        """
        def by_step(completion_ids, kind, trainer_state, **_):
            level = [0, 1, 5, 2, 3, 9][trainer_state.global_step]
            return [level if k == "held out" else ids[0] for ids, k in zip(completion_ids, kind)]
        """,
        "steps.py",
    )
    held_out = product.write_jsonl(
        tmp_path / "h.jsonl", [{"prompt_ids": [5] * 50, "kind": "held out"}] * 3
    )
    flags = harness.flags(**grpo_flags(tmp_path, reward=f"{file}:by_step", reward_weights=None))
    run = product.train(
        out,
        eval_data=held_out,
        eval_steps=1,
        keep_best=True,
        patience=2,
        max_steps=5,
        lr=1e-2,
        nproc=2,
        **flags,
    )
    assert run.column("eval_reward") == [1, 5, 2, 3] and run.metrics[0]["initial_eval_reward"] == 0
    assert (run.metrics[-1]["best_step"], run.metrics[-1]["best_eval_reward"]) == (2, 5)
    assert "step 2 has the highest held-out reward, 5.0000" in run.log
    second = product.train(tmp_path / "second", max_steps=2, lr=1e-2, nproc=2, **flags)
    assert all(torch.equal(tensor, second.weights[name]) for name, tensor in run.weights.items())


def test_a_run_without_a_signal_says_so_early_and_fails(harness, tmp_path, out):
    flags = harness.flags(
        **grpo_flags(tmp_path, reward="regex:never said", reward_weights=None, save_steps=13)
    )
    log = product.run("train", output=out, status=1, set="steps_per_print=1", **flags).stderr
    assert log.index("warning: the last 8 prompts gave no signal") < log.index("step 8/13")
    assert "no prompt ever gave a signal" in product.the_error(log)
    assert "no prompt ever gave a signal" in product.refusal(
        "train", output=out, resume="auto", status=1
    )
    assert not (out / "model").exists()


def test_epochs_count_each_update_on_a_batch(harness, tmp_path, out):
    run = product.train(
        out, **harness.flags(**grpo_flags(tmp_path, num_iterations=2, micro_batch=7))
    )
    assert run.column("samples") == [7, 7, 6, 6]


def test_a_file_of_the_users_is_not_taken_for_completions(harness, tmp_path, out):
    out.mkdir()
    own = product.write_jsonl(out / "completions.jsonl", [{"prompt": "Mine"}])
    flags = harness.flags(**grpo_flags(tmp_path, max_steps=1, micro_batch=4))
    assert "that no run wrote" in product.refusal("train", output=out, **flags)
    product.train(out, **flags | {"log_completions": False})
    assert json.loads(own.read_text()) == {"prompt": "Mine"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"reward": None, "reward_weights": None}, "needs --reward"),
        ({"reward_weights": [1]}, "a number for each entry of --reward"),
        ({"num_generations": 1}, "at least 2"),
        ({"temperature": 0}, "above 0"),
        ({"reference": "x"}, "Add --beta"),
        ({"too_long": "cut"}, "cannot be truncated"),
        ({"seq_len": 8}, "--too-long drop"),
        ({"cache_tokens": 16}, "prompts.jsonl, line"),
        ({"reward": "number", "reward_weights": None}, "no answer to score against"),
        ({"objective": "sft"}, "it needs --objective grpo"),
        ({"teacher": "x"}, "it needs --objective distill"),
    ],
)
def test_flags_that_do_not_go_together(harness, tmp_path, out, flags, cause):
    assert (
        cause
        in product.run(
            "train", output=out, status=2, **harness.flags(**grpo_flags(tmp_path, **flags))
        ).stderr
    )


def published_size(tmp_path, name, ranks, prompt):
    """Flags for one step without arithmetic. Every answer then runs to its limit."""
    model = write_dummy_model(tmp_path / "model", name, eos_token_id=9)
    file = rollouts.reward_file(tmp_path, "def each(prompts): return range(len(prompts))")
    data = product.write_jsonl(
        tmp_path / "d.jsonl", [{"prompt_ids": [5 + i] * prompt} for i in range(ranks)]
    )
    return {
        "model": model,
        "objective": "grpo",
        "reward": f"{file}:each",
        "data": data,
        "max_new_tokens": 16,
        "nproc": ranks,
    }


@gpus.needed
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(
    "more",
    matrix.quick_ones_of(
        [{"beta": 0.1}, {"lora_rank": 16, "recompute": True}, {"stage": 2}], quick=[{"beta": 0.1}]
    ),
    ids=str,
)
def test_a_run_fits_the_gpus_that_its_plan_asks_for(tmp_path, out, more):
    flags = published_size(tmp_path, "0.5b", 2, 2048) | more
    planned = {key: value for key, value in flags.items() if key != "data"}
    least = product.run_json("plan", seq_len=2048, gpu_memory="1GiB", status=3, **planned)[
        "device_bytes"
    ]
    memory = f"{least // product.MIB + 64}MiB"
    product.train(
        out, no_export=True, **flags | gpus.flags(2, capability=90, memory=memory, values=False)
    )


@gpus.needed
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("ranks", matrix.quick_ones_of([1, 2, 4], quick=[2]))
def test_the_peak_memory_is_near_that_of_sft(tmp_path, ranks):
    machine = gpus.flags(ranks, capability=90, values=False) | {"no_export": True, "epochs": 2}
    flags = published_size(tmp_path, "0.5b", ranks, 48) | machine
    grpo = product.train(tmp_path / "grpo", cache_tokens=64, no_shared_prefixes=True, **flags)
    data = product.write_jsonl(
        tmp_path / "sft.jsonl",
        [{"input_ids": [5] * 64, "labels": [-100] * 48 + [5] * 16}] * 8 * ranks,
    )
    sft = product.train(tmp_path / "sft", model=flags["model"], data=data, micro_batch=8, **machine)
    assert grpo.column("tokens") == sft.column("tokens")
    ratio = max(grpo.column("peak_reserved_bytes")) / max(sft.column("peak_reserved_bytes"))
    print(f"{ranks} ranks: {ratio:.3f} times SFT's peak")
    assert ratio <= 1.15
