"""A resume goes on with the checkpoint's settings, and takes only what the user gives anew."""

import csv
import itertools
import json
import random
import shutil

import oracle
import product
import pytest
import torch
import transformers
from checkpoint.test_precision import precision_in
from objectives.test_preference import PAIRS, Objective, make_pairs
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def as_if_killed_after(step, run, out):
    """A copy of a finished run, with nothing later than that step's checkpoint but its metrics."""
    shutil.copytree(run.output, out, ignore=shutil.ignore_patterns("report.html"))
    for folder in [out / "model", out / "adapter", *out.glob("checkpoints/*")]:
        if folder.exists() and folder.name != f"step-{step}":
            shutil.rmtree(folder)
    return out


def assert_same_run(run, unbroken):
    for exact in ("step", "lr", "samples", "tokens", "epoch"):
        assert run.column(exact) == unbroken.column(exact), exact
    for ours, theirs in zip(run.metrics, unbroken.metrics, strict=True):
        for name in {"loss", "grad_norm", "eval_loss", "best_step"} & {*ours, *theirs}:
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3), (name, ours["step"])
    torch.testing.assert_close(run.weights, unbroken.weights, rtol=0, atol=2e-5)


def random_flags(rng, harness, folder):
    pairs = rng.random() < 0.3
    data = product.write_jsonl(folder / "data.jsonl", PAIRS if pairs else harness.samples[:25])
    groups = [
        [{"max_steps": 7}, {"epochs": 2}],
        [{"micro_batch": 2}, {"micro_batch": 2, "grad_accum": 2}, {"grad_accum": 3}],
        [{"lr": 1e-3}, {"lr": 3e-4, "weight_decay": 0.5}],
        [{}, {"scheduler": "cosine", "warmup_steps": 0.3}, {"scheduler": "linear"}],
        [{}, {"warmup_steps": 3}],
        [{}, {"seed": 3}, {"no_shuffle": True}],
        [{}, {"seq_len": 20, "too_long": "cut"}],
        [{}, {"freeze": "norm"}, {"lora_rank": 2, "lora_alpha": 9, "quantize_base": "nf4"}],
        [{}, {"eval_split": 0.2}, {"eval_data": data, "eval_steps": 2, "patience": 9}],
        [{"objective": "dpo", "beta": 0.5}, {"objective": "simpo"}] if pairs else [{}],
    ]
    flags = {"model": harness.model(), "data": data, "dtype": "fp32"}
    for group in groups:
        flags |= rng.choice(group)
    # With a smaller epsilon, Adam would make a step of a gradient that is only rounding.
    flags["set"] = ["optimizer.params.eps=1e-4", f"gradient_clipping={rng.choice([0, 0.2])}"]
    if rng.random() < 0.5:  # a config whose values the flags replace
        config = {"optimizer": {"params": {"lr": 0.1}}, "bf16": {"enabled": True}}
        flags["config"] = product.write_json(folder / "ds.json", config)
    return flags


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 6)) for seed in range(40)]
)
def test_a_resume_with_flags_left_out_on_other_ranks(harness, tmp_path, out, seed):
    rng = random.Random(seed)
    flags = random_flags(rng, harness, tmp_path)
    ranks, other_ranks = rng.sample([1, 2, 3], 2)
    unbroken = product.train(tmp_path / "unbroken", nproc=ranks, save_steps=1, **flags)
    as_if_killed_after(rng.randrange(1, len(unbroken.metrics)), unbroken, out)
    kept = {name: value for name, value in flags.items() if rng.random() < 0.5}
    run = product.train(out, resume="auto", nproc=other_ranks, stage=rng.randrange(4), **kept)
    assert_same_run(run, unbroken)


def cosine_rates(warmup, steps):
    schedule = transformers.get_scheduler(
        "cosine", torch.optim.SGD([torch.zeros(1)], 1), warmup, steps
    )
    return [0.01 * schedule.lr_lambdas[0](step) for step in range(steps)]


def test_the_schedule_follows_a_longer_run(harness, tmp_path, out):
    flags = harness.flags(scheduler="cosine", warmup_steps=0.25, lr=0.01, micro_batch=20)
    assert product.train(out, save_steps=4, **flags).column("lr") == pytest.approx(
        cosine_rates(1, 4)
    )
    longer = cosine_rates(3, 12)
    afresh = product.train(tmp_path / "afresh", out / "config.json", epochs=3)
    assert afresh.column("lr") == pytest.approx(longer)
    for name, config in (("by-config", out / "config.json"), ("by-checkpoint", None)):
        run = product.train(tmp_path / name, config, resume=out, epochs=3)
        assert run.column("lr") == pytest.approx(longer[4:])


def test_steps_at_a_learning_rate_of_0_are_refused(harness, out):
    flags = harness.flags(scheduler="linear", set="scheduler.params.total_num_steps=3")
    assert "total_num_steps=auto" in product.refusal("train", output=out, max_steps=8, **flags)


def test_what_is_given_anew_wins(harness, tmp_path):
    config = product.write_json(tmp_path / "ds.json", {"optimizer": {"params": {"lr": 0.1}}})
    flags = harness.flags(lr=0.01, warmup_steps=100, micro_batch=2, grad_accum=3, max_steps=1)
    first = product.train(tmp_path / "first", config, save_steps=1, **flags).output

    def next_step(name, **flags):
        run = product.train(tmp_path / name, config, resume=first, max_steps=2, **flags)
        return run.metrics[0]["lr"], run.metrics[0]["samples"], run.log

    rate, samples, log = next_step("flags", set="scheduler=null", micro_batch=4)
    assert (rate, samples) == (0.01, 12) and "--lr 0.01" in log
    product.write_json(config, {"optimizer": {"params": {"lr": 0.2}}, "train_batch_size": 8})
    assert next_step("file", warmup_steps=0)[:2] == (0.2, 8)


def test_the_default_batch_and_the_monitors_on_fewer_ranks(harness, out):
    flags = {"set": ["tensorboard.enabled=true", "csv_monitor.enabled=true"], "save_steps": 2}
    product.train(out, **harness.flags(nproc=2, max_steps=2), **flags)
    product.train(out, resume="auto", nproc=1, max_steps=4, **flags)
    flags["set"] += ["train_batch_size=1"]
    run = product.train(out, resume="auto", nproc=1, max_steps=6, **flags)
    assert run.column("samples") == [2, 2, 2, 2, 1, 1]
    axis = [2, 4, 6, 8, 9, 10]
    with next(out.glob("csv_monitor/*/*train_loss.csv")).open() as table:
        assert [int(row["step"]) for row in csv.DictReader(table)] == axis
    events = EventAccumulator(str(next(out.glob("tensorboard/*")))).Reload()
    assert [scalar.step for scalar in events.Scalars("Train/Samples/train_loss")] == axis


def test_a_recorded_file_that_is_gone_is_named(harness, tmp_path, out):
    held_out = shutil.copy(harness.data, tmp_path / "held-out.jsonl")
    product.train(out, **harness.flags(eval_data=held_out, keep_best=True, max_steps=1))
    held_out.unlink()
    log = product.run("train", status=2, output=out, resume="auto", max_steps=2).stderr
    assert str(held_out) in log and "--eval-data" in product.the_error(log)


def test_dpo_from_an_sft_checkpoint_measures_against_that(harness, tmp_path, out):
    sft = product.train(out, **harness.flags(lr=0.01, max_steps=2, save_steps=2, dtype="fp32"))
    reference = oracle.load(shutil.copytree(out / "model", tmp_path / "sft"))
    recipe = oracle.Recipe(batch=4, lr=1e-3)
    data = product.write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    flags = {"recipe": recipe, "data": data, "objective": "dpo", "resume": "auto"}
    flags |= {"save_steps": 1, "keep_last": 1}
    run = harness.train(out, restart_data=True, max_steps=3, **flags)
    assert run.metrics[2]["reward_margin"] == pytest.approx(0, abs=1e-6)

    # These pairs have not been scored yet, so --keep-last must have spared the reference.
    expected = Objective("dpo", reference)(oracle.load(sft.output / "model"), PAIRS[4:8]).item()
    assert harness.train(out, max_steps=4, **flags).metrics[3]["loss"] == pytest.approx(expected)


def test_dpo_from_scratch_can_be_extended(harness, tmp_path, out):
    model = tmp_path / "shape"
    model.mkdir()
    shutil.copy(harness.model() / "config.json", model)
    flags = {"model": model, "data": product.write_jsonl(tmp_path / "d.jsonl", make_pairs(12))}
    flags |= {"objective": "dpo", "from_scratch": True, "seed": 3, "lr": 1e-3, "dtype": "fp32"}
    unbroken = product.train(tmp_path / "unbroken", max_steps=4, **flags)
    product.train(out, max_steps=2, save_steps=2, **flags)
    assert_same_run(product.train(out, resume="auto", max_steps=4, **flags), unbroken)


def test_the_best_checkpoint_needs_no_moments(harness, out):
    """At this learning rate the first step is the best."""
    flags = harness.flags(eval_data=harness.data, keep_best=True, eval_steps=1, dtype="fp32")
    first = product.train(out, max_steps=1, **flags).weights
    product.train(out, resume="auto", max_steps=2, lr=1, **flags)
    for file in out.glob("checkpoints/step-1/*moment*"):
        file.unlink()
    run = product.train(out, resume="auto", max_steps=3, lr=1, **flags)
    assert run.metrics[-1]["best_step"] == 1
    torch.testing.assert_close(run.weights, first, rtol=0, atol=0)


def test_a_checkpoint_without_settings_takes_the_given_ones(tmp_path, out):
    fixtures = product.ROOT / "tests" / "fixtures"
    inputs, saved = fixtures / "checkpoint-v1-inputs", fixtures / "checkpoint-v1-lora"
    assert "settings" not in json.loads((saved / "manifest.json").read_text())
    flags = {"model": inputs, "data": inputs / "data.jsonl", "lora_rank": 2, "max_steps": 5}
    flags |= {"lr": 0.01, "scheduler": "cosine", "dtype": "fp32", "set": "train_batch_size=2"}
    unbroken = product.train(tmp_path / "unbroken", **flags)
    run = product.train(out, resume=saved, **flags)
    assert "warning" not in run.log
    assert run.column("loss") == pytest.approx(unbroken.column("loss")[2:], rel=1e-5)
    torch.testing.assert_close(run.weights, unbroken.weights, rtol=0, atol=1e-4)


def test_a_finished_run_without_a_checkpoint_says_so_to_a_bare_resume(harness, out):
    product.train(out, **harness.flags(max_steps=2))
    assert "this run is finished" in product.train(out, resume="auto", nproc=2).log
    assert "--model" in product.refusal("train", output=out, resume="auto", max_steps=3)


def test_an_export_is_not_replaced_from_an_older_checkpoint(harness, tmp_path, out):
    product.train(out, **harness.flags(max_steps=1, save_steps=1))
    product.train(out, resume="auto", max_steps=3)
    assert "is from step 3" in product.run("consolidate", out, tmp_path / "older").stderr
    assert "checkpoint of step 1" in product.refusal(
        "train", output=out, resume="auto", max_steps=4
    )
    assert product.train(out, resume="auto", max_steps=4, overwrite=True).column("step") == [
        1,
        2,
        3,
        4,
    ]


def test_a_run_that_is_cut_short_at_an_automatic_checkpoint_keeps_it(harness, out):
    product.train(out, **harness.flags(max_steps=3, save_interval="0.001s", no_export=True))
    for _ in range(2):
        product.train(out, resume="auto", max_steps=1)
        assert (out / "checkpoints/step-2").exists()


def test_pairs_do_not_start_at_the_end_of_the_sft_schedule(harness, tmp_path, out):
    product.train(out, **harness.flags(max_steps=2, save_steps=2))
    flags = {"data": product.write_jsonl(tmp_path / "pairs.jsonl", PAIRS), "objective": "dpo"}
    flags |= {"output": out, "resume": "auto", "restart_data": True, "scheduler": "cosine"}
    assert "earlier objective" in product.refusal("train", **flags)


def test_a_best_checkpoint_in_the_parent_run_is_kept(harness, tmp_path, out):
    flags = harness.flags(eval_data=harness.data, keep_best=True, eval_steps=1, dtype="fp32")
    best = product.train(out, max_steps=1, **flags).weights
    product.train(tmp_path / "fork", resume=out, max_steps=2, lr=1)
    product.train(out, resume="auto", max_steps=2, lr=1e-3)
    fork = product.train(tmp_path / "fork", resume="auto", max_steps=3)
    torch.testing.assert_close(fork.weights, best, rtol=0, atol=0)


def test_autocast_is_inherited_and_replaced_like_any_precision(harness, tmp_path, out):
    config = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
    steps = itertools.count(1)

    def precision(config, **flags):
        flags |= {"max_steps": next(steps), "save_steps": 1, "resume": "auto"}
        return precision_in(product.train(out, config, **harness.flags(**flags)).log)

    assert precision(config) == precision(None) == "bf16"
    assert precision(config, set=["torch_autocast.dtype=float16", "fp16.loss_scale=1"]) == "fp16"
    assert precision(config, set="torch_autocast.enabled=false") == precision(config) == "fp32"


def test_the_stage_has_a_flag(harness, out):
    run = product.train(
        out, {"zero_optimization": {"stage": 1}}, stage=2, **harness.flags(max_steps=1)
    )
    assert "ZeRO stage 2" in run.log
    assert json.loads((out / "config.json").read_text())["zero_optimization"]["stage"] == 2
    assert "--stage is 4" in product.refusal("eval", stage=4, **harness.flags())
