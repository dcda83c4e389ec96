"""Held-out data, the best checkpoint, stopping early, data mixing and the Trainer's schedules."""

import collections
import shutil

import oracle
import product
import pytest
import tiny
import torch
import transformers


@pytest.mark.parametrize(("name", "warmup"), [("cosine", 3), ("linear", None), ("constant", 3)])
def test_the_trainers_schedules(harness, out, name, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.01)
    theirs = "constant_with_warmup" if name == "constant" else name
    schedule = transformers.get_scheduler(theirs, optimizer, warmup or 0, 9)
    expected = [0.01 * schedule.lr_lambdas[0](step) for step in range(9)]
    config = (
        {"scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 1e-3}}} if warmup else None
    )
    run = product.train(
        out,
        config,
        **harness.flags(scheduler=name, warmup_steps=warmup, lr=0.01, max_steps=9, micro_batch=8),
    )
    assert run.column("lr") == pytest.approx(expected, abs=1e-12)
    again = product.train(out.with_name("again"), out / "config.json")
    assert again.column("lr") == run.column("lr")


@pytest.mark.gpu
@pytest.mark.parametrize("parts", [1, 3])
def test_token_accuracy(harness, out, parts):
    settings = {product.TP: parts, "tensor_parallel.tp_grain_size": 1}
    run = harness.train(out, eval_data=harness.data, nproc=3, settings=settings, head_rows=50)
    for folder, line, prefix in [
        (harness.model(), run.metrics[0], "initial_"),
        (out / "model", run.metrics[-1], ""),
    ]:
        model, hits = oracle.load(folder), []
        for sample in harness.samples:
            labels = torch.tensor(sample.get("labels", sample["input_ids"]))[1:]
            argmax = model(torch.tensor([sample["input_ids"]])).logits[0, :-1].argmax(1)
            hits += (argmax == labels)[labels != -100].tolist()
        assert line[prefix + "eval_token_accuracy"] == pytest.approx(sum(hits) / len(hits))
        assert line[prefix + "eval_loss"] == pytest.approx(
            oracle.mean_loss(model, harness.samples).item(), rel=1e-4
        )
    assert sum(hits) > 0 and "Token accuracy" in (out / "report.html").read_text()


def told_apart(count, length):
    """Each record has other tokens, and as many targets as its source's `length`."""
    return [{"input_ids": [n % 100, n // 100, *[1] * (length - 1)]} for n in range(count)]


def test_a_split_keeps_duplicates_together_in_any_order(harness, tmp_path):
    records = told_apart(400, 3)

    def split(name, records):
        data = product.write_jsonl(tmp_path / f"{name}.jsonl", records)
        run = product.train(
            tmp_path / name,
            **harness.flags(data=data, eval_split=0.25, micro_batch=2000, dtype="fp32"),
        )
        return run.metrics[0]

    once = split("once", records)
    thrice = split("thrice", [{"id": n, **record} for n, record in enumerate(records[::-1] * 3)])
    assert 270 < once["samples"] < 330 and thrice["samples"] == 3 * once["samples"]
    assert thrice["initial_eval_loss"] == pytest.approx(once["initial_eval_loss"], rel=1e-5)
    whole = oracle.mean_loss(oracle.load(harness.model()), records).item()
    share = once["samples"] / len(records)
    assert share * once["loss"] + (1 - share) * once["initial_eval_loss"] == pytest.approx(
        whole, rel=1e-5
    )


def test_mixed_data_has_its_proportions_on_any_ranks_and_resumes(harness, tmp_path):
    sources = [
        product.write_jsonl(tmp_path / f"{n}.jsonl", told_apart(count, n))
        for n, count in ((2, 10), (5, 70))
    ]
    flags = harness.flags(
        data=sources, data_weights=[3, 1], set="train_batch_size=4", dtype="fp32", save_steps=13
    )
    whole = product.train(tmp_path / "whole", epochs=2, **flags)
    targets = collections.Counter()
    for line in whole.metrics:
        targets[line["epoch"]] += line["target_tokens"]
    assert targets == dict.fromkeys([0, 1], 60 * 2 + 20 * 5)
    product.train(tmp_path / "parts", max_steps=13, nproc=2, **flags)
    parts = product.train(tmp_path / "parts", epochs=2, resume="auto", **flags)
    assert parts.column("loss") == pytest.approx(whole.column("loss"), rel=1e-4)
    assert "for each of the 2 names" in product.refusal(
        "train", output=tmp_path / "bad", **flags | {"data_weights": 1}
    )


@pytest.fixture
def overfitting(harness, tmp_path):
    """The held-out loss falls while the model learns which tokens occur, and rises after that."""
    samples = [
        {"input_ids": [n % 30 for n in sample["input_ids"]]} for sample in tiny.make_samples()
    ]
    data, held_out = (
        product.write_jsonl(tmp_path / f"{n}.jsonl", part)
        for n, part in enumerate((samples[:8], samples[8:]))
    )
    return harness.flags(
        data=data,
        eval_data=held_out,
        eval_steps=2,
        micro_batch=4,
        nproc=2,
        lr=5e-3,
        dtype="fp32",
        max_steps=40,
    )


def held_out_losses(run):
    return {line["step"]: line["eval_loss"] for line in run.metrics if "eval_loss" in line}


def saved_steps(output):
    folders = (path for path in (output / "checkpoints").iterdir() if path.is_dir())
    return sorted(int(folder.name[5:]) for folder in folders)


def loss_of_export(run, flags):
    return product.run_json(
        "eval", model=run.output / "model", data=flags["eval_data"], dtype="fp32"
    )["loss"]


@pytest.mark.gpu
def test_the_best_is_kept_and_exported_across_a_resume(overfitting, out):
    flags = overfitting | {"keep_best": True, "save_steps": 5, "keep_last": 2}
    product.train(out, **flags | {"max_steps": 30})
    run = product.train(out, resume="auto", **flags)
    losses = held_out_losses(run)
    best = min(losses, key=losses.get)
    assert 2 < best < 30 and run.metrics[-1]["best_step"] == best
    assert saved_steps(out) == [best, 35, 40]
    assert loss_of_export(run, flags) == pytest.approx(losses[best], rel=1e-5)
    assert f"lowest after step {best}" in (out / "report.html").read_text()

    shutil.rmtree(out / "model")
    assert loss_of_export(product.train(out, resume="auto", **flags), flags) == pytest.approx(
        losses[best], rel=1e-5
    )


def test_patience_counts_on_across_a_resume(overfitting, tmp_path):
    flags = overfitting | {"patience": 3, "keep_best": True}
    whole = product.train(tmp_path / "whole", **flags)
    losses = held_out_losses(whole)
    best = min(losses, key=losses.get)
    assert max(losses) == best + 6 < 40 and saved_steps(whole.output) == [best, best + 6]
    assert "is finished" in product.train(whole.output, resume="auto", **flags).log

    product.train(tmp_path / "parts", **flags | {"max_steps": best + 4})
    assert held_out_losses(product.train(tmp_path / "parts", resume="auto", **flags)) == losses
    more = product.train(whole.output, resume="auto", **flags | {"patience": 4})
    assert max(held_out_losses(more)) == best + 8


def test_no_resume_loses_the_best(overfitting, tmp_path, out):
    first = product.train(tmp_path / "first", keep_best=True, **overfitting | {"max_steps": 20})
    best, lowest = (first.metrics[-1][key] for key in ("best_step", "best_eval_loss"))
    product.train(out, resume=first.output, **overfitting | {"max_steps": 22})
    flags = overfitting | {"resume": "auto", "save_steps": 2, "keep_last": 1, "max_steps": 24}
    assert loss_of_export(product.train(out, **flags), flags) == pytest.approx(lowest, rel=1e-5)

    run = product.train(first.output, **flags | {"eval_data": flags["data"]})
    assert (
        run.metrics[-1]["best_step"] == 24 and f"step-{best}, but this run will export" in run.log
    )
    assert saved_steps(first.output) == [best, 24]


@pytest.mark.parametrize("flags", [{"keep_best": True}, {"patience": 2}, {"eval_steps": 2}])
def test_flags_that_need_held_out_data(harness, out, flags):
    assert "--eval-data or --eval-split" in product.refusal(
        "train", output=out, **harness.flags(**flags)
    )
