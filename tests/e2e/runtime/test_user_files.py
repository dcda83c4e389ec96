"""A command replaces only what a run of ours wrote, and nothing that it reads."""

import json
import os
import random
import re
import shutil
import stat
import subprocess

import oracle
import product
import pytest
import tiny
import torch
from jobs import Background, wait_until
from matrix import each_value
from safetensors import safe_open

MONITORS = ["tensorboard.enabled=true", "csv_monitor.enabled=true"]


def contents(folder):
    """The bytes of every file under the folder, and the target of every link."""
    return {
        str(path.relative_to(folder)): path.readlink() if path.is_symlink() else path.read_bytes()
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def train(harness, out, **flags):
    return product.train(out, **harness.flags(max_steps=2, micro_batch=4) | flags)


def refusal(harness, out, **flags):
    """The error of a refused run, which must change nothing in the output or beside it."""
    before = contents(out.parent)
    error = product.refusal(
        "train", output=out, **harness.flags(max_steps=2, micro_batch=4) | flags
    )
    assert contents(out.parent) == before
    return error


THEIRS = {"README.md": b"mine", ".git/HEAD": b"ref", "q4.gguf": b"GGUF", "tokenizer.model": b"spm"}


def test_an_export_keeps_the_folder_and_all_else_in_it(harness, tmp_path, out):
    elsewhere = tmp_path / "elsewhere"
    put(elsewhere, THEIRS)
    elsewhere.chmod(0o750)
    put(
        out,
        {"model.partial/notes": b"a", "model.replaced/notes": b"b", "config.json.partial": b"c"},
    )
    (out / "model").symlink_to(elsewhere)
    before = contents(tmp_path)
    first = train(harness, out, save_steps=2).weights
    for flags in ({"resume": "auto", "max_steps": 3}, {"overwrite": True, "lr": 0.1, "nproc": 2}):
        weights = train(harness, out, **flags).weights
        assert not torch.equal(weights["model.norm.weight"], first["model.norm.weight"])
        assert before.items() <= contents(tmp_path).items()
    assert stat.S_IMODE(elsewhere.stat().st_mode) == 0o750
    train(harness, out, overwrite=True, lora_rank=2)
    assert contents(elsewhere) == THEIRS and (out / "model").is_symlink()


@pytest.mark.parametrize(
    "name",
    [
        "report.html",
        "config.json",
        "metrics.jsonl",
        "model/config.json",
        "model/model.safetensors",
        "checkpoints",
    ],
)
def test_a_file_in_the_way_is_named_before_step_1(harness, out, name):
    put(out, {name: b'{"step": 1}\n'})
    assert name.split("/")[-1] in refusal(harness, out, overwrite=True)


def test_a_model_that_another_program_wrote_is_not_replaced(harness, tmp_path, out):
    shutil.copytree(harness.model(), out / "model")
    assert "not part of a model that zerotrain wrote" in refusal(harness, out, overwrite=True)
    train(harness, tmp_path / "run", save_steps=2)
    assert "model.safetensors" in product.refusal(
        "consolidate", tmp_path / "run", out / "model", overwrite=True
    )
    assert contents(out / "model") == contents(harness.model())


def test_weights_that_do_not_list_their_files_are_not_ours(harness, out):
    train(harness, out)
    file = out / "model" / "model.safetensors"
    with safe_open(file, "pt") as opened:
        listed = f',"zerotrain":"{opened.metadata()["zerotrain"]}"'.encode()
    file.write_bytes(file.read_bytes().replace(listed, b" " * len(listed)))
    before = contents(out / "model")
    assert "not part of a model" in refusal(harness, out, overwrite=True)
    assert contents(out / "model") == before


def test_a_file_that_comes_in_the_way_later_costs_no_work(harness, out):
    held_out = out.with_name("held-out.jsonl")
    os.mkfifo(held_out)
    with Background(out, **harness.flags(max_steps=300, micro_batch=4, eval_data=held_out)) as job:
        held_out.write_bytes(harness.data.read_bytes())
        job.wait_for_step(1)
        job.process.send_signal(19)
        put(out, {"model/config.json": b"mine"})
        job.process.send_signal(18)
        status, log = job.finish()
    assert status == 2 and "config.json" in product.the_error(log)
    (out / "model" / "config.json").unlink()
    assert "is finished" in train(harness, out, max_steps=300, resume="auto").log
    oracle.load(out / "model")


# For each way to train: the part of an earlier run that it starts from, and its flags.
STARTS = {
    "all weights": ("model", {}),
    "lora": ("model", {"lora_rank": 2}),
    "frozen": ("checkpoints/step-2", {"freeze": "norm"}),
}


@each_value(path=["out", "link", "out/../out"], start=list(STARTS))
def test_a_run_does_not_replace_its_model(harness, tmp_path, out, path, start):
    part, flags = STARTS[start]
    train(harness, out, save_steps=2)
    (tmp_path / "link").symlink_to(out)
    assert "reads" in refusal(harness, out, model=tmp_path / path / part, overwrite=True, **flags)


def test_consolidate_does_not_replace_its_inputs(harness, tmp_path, out):
    base = train(harness, tmp_path / "first", save_steps=2).output / "model"
    adapter = train(harness, out, model=base, lora_rank=2).output / "adapter"
    checkpoint = tmp_path / "first" / "checkpoints" / "step-2"
    (tmp_path / "link").symlink_to(base)
    before = contents(tmp_path)
    for pair in [
        (adapter, adapter),
        (adapter, tmp_path / "link"),
        (checkpoint, checkpoint / "model"),
        (checkpoint, checkpoint),
    ]:
        product.refusal("consolidate", *pair, overwrite=True)
    assert contents(tmp_path) == before


def test_a_trace_replaces_only_a_trace(harness, tmp_path, out):
    data = shutil.copy(harness.data, tmp_path / "data.jsonl")
    os.link(data, tmp_path / "same.jsonl")
    (tmp_path / "notes.json").write_text("[\n1]")
    for trace in (tmp_path / "same.jsonl", tmp_path / "notes.json", out / "config.json"):
        assert "--trace" in refusal(harness, out, data=data, trace=trace)
    for _ in range(2):
        train(harness, out, trace=out / "trace.json", overwrite=True)


def test_a_config_that_the_run_reads_stays(harness, out):
    train(harness, out, save_steps=2)
    before = (out / "config.json").read_bytes()
    product.train(out, out / "config.json", resume="auto", max_steps=4)
    assert (out / "config.json").read_bytes() == before
    assert json.loads((out / "config.resolved.json").read_text())["zerotrain"]["max_steps"] == 4


def test_the_output_is_locked_while_the_data_is_read(harness, tmp_path, out):
    os.mkfifo(tmp_path / "slow.jsonl")
    with Background(out, **harness.flags(data=tmp_path / "slow.jsonl", max_steps=1)) as slow:
        with (tmp_path / "slow.jsonl").open("wb") as pipe:
            assert "another job" in product.refusal("train", **harness.flags(output=out))
            pipe.write(harness.data.read_bytes())
        wait_until(lambda: slow.process.poll() is not None)
        assert slow.finish()[0] == 0


def test_overwriting_starts_the_monitors_afresh(harness, out):
    train(harness, out, max_steps=3, set=MONITORS)
    train(harness, out, overwrite=True, set=MONITORS)
    (table,) = out.glob("csv_monitor/*/*train_loss.csv")
    assert [line.split(",")[0] for line in table.read_text().splitlines()] == ["step", "4", "8"]
    assert len(list(out.glob("tensorboard/*/events*"))) == 1


def test_a_checkpoint_that_holds_a_users_file_is_not_deleted(harness, out):
    train(harness, out, save_steps=1)
    put(out, {"checkpoints/step-1/notes.txt": b"the good one"})
    train(harness, out, save_steps=1, keep_last=1, resume="auto", max_steps=4)
    assert sorted(path.name for path in out.glob("checkpoints/*")) == ["step-1", "step-4"]


def test_other_weights_do_not_resume(harness, tmp_path, out):
    train(harness, out, save_steps=2)
    tiny.make_model("llama", seed=1).save_pretrained(tmp_path / "other")
    assert str(harness.model()) in refusal(
        harness, out, model=tmp_path / "other", resume="auto", max_steps=3
    )
    train(
        harness,
        out,
        model=out / "checkpoints" / "step-2",
        resume="auto",
        max_steps=3,
        save_steps=3,
    )
    assert product.run_json("inspect", out)["base_model"] == str(harness.model())


def test_a_finished_run_stays_as_it_is(harness, tmp_path, out):
    flags = {"save_steps": 2, "lr": 1e-3, "resume": "auto"}
    train(harness, out, **flags)
    before, written = contents(out), (out / "model" / "model.safetensors").stat().st_mtime_ns
    assert "is finished" in train(harness, out, nproc=2, **flags).log
    assert (out / "model" / "model.safetensors").stat().st_mtime_ns == written
    for change in ({"lr": 1e-2}, {"warmup_steps": 1}, {"micro_batch": 2}, {"export_dtype": "bf16"}):
        assert "no effect" in refusal(harness, out, **flags | change)
    other = product.write_jsonl(tmp_path / "other.jsonl", harness.samples[:9])
    assert "--max-steps" in refusal(harness, out, data=other, restart_data=True, **flags)
    shutil.rmtree(out / "model")
    train(harness, out, **flags)
    assert contents(out) == before
    assert train(harness, out, max_steps=3, **flags | {"lr": 1e-2}).column("lr")[-1] == 1e-2


def test_an_export_from_before_the_last_step_is_written_again(harness, out):
    stale = train(harness, out, save_steps=2).weights
    train(harness, out, max_steps=4, save_steps=2, resume="auto", no_export=True)
    weights = train(harness, out, max_steps=4, resume="auto").weights
    assert not torch.equal(weights["model.norm.weight"], stale["model.norm.weight"])


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_a_run_is_finished_though_its_last_step_has_no_checkpoint(harness, out, has_checkpoint):
    if has_checkpoint:
        train(harness, out, save_steps=2)
    train(harness, out, max_steps=6, resume="auto")
    (out / "model" / "generation_config.json").write_text('{"temperature": 0.5}')
    (out / "metrics.jsonl").touch()
    before = contents(out)
    assert "after 6 steps" in train(harness, out, max_steps=6, resume="auto").log
    assert contents(out) == before
    assert "no effect" in refusal(harness, out, max_steps=6, resume="auto", lr=0.1)
    assert "from step 6" in refusal(harness, out, max_steps=4, resume="auto")
    if not has_checkpoint:
        assert "no effect" in refusal(harness, out, max_steps=6, resume="auto", seed=1)
        assert "no checkpoint" in refusal(harness, out, max_steps=8, resume="auto")


def test_the_export_of_a_run_that_was_replaced_is_not_taken_for_the_new_ones(harness, out):
    stale = train(harness, out).weights
    shutil.move(out / "model", out.with_name("kept"))
    train(harness, out, overwrite=True, lr=0.1, save_steps=2, no_export=True)
    shutil.copytree(out.with_name("kept"), out / "model", copy_function=shutil.copy)
    weights = train(harness, out, lr=0.1, resume="auto").weights
    assert not torch.equal(weights["model.norm.weight"], stale["model.norm.weight"])


def test_weights_that_were_deleted_are_written_again(harness, out):
    train(harness, out, save_steps=2)
    before = contents(out)
    (out / "model" / "model.safetensors").unlink()
    train(harness, out, save_steps=2, resume="auto")
    assert contents(out) == before


def test_a_backup_of_hard_links_stays_as_it_is(harness, tmp_path, out):
    flags = {"set": MONITORS, "trace": out / "trace.json", "save_steps": 2}
    train(harness, out, **flags)
    backup = shutil.copytree(out, tmp_path / "backup", copy_function=os.link)
    before = contents(backup)
    train(harness, out, resume="auto", max_steps=3, **flags)
    train(harness, out, overwrite=True, lr=0.1, **flags)
    assert contents(backup) == before


def test_overwriting_leaves_other_runs_rows_and_none_of_its_own(harness, tmp_path, out):
    shared = ["csv_monitor.enabled=true", f"csv_monitor.output_path={tmp_path}/logs"]
    train(harness, out, set=MONITORS)
    train(harness, tmp_path / "other", set=shared)
    (table,) = tmp_path.glob("logs/*/*train_loss.csv")
    theirs = table.read_text()
    train(harness, out, overwrite=True, set=shared)
    assert table.read_text().startswith(theirs)
    assert not [*out.glob("csv_monitor/*/*"), *out.glob("tensorboard/*/*")]


def test_a_users_own_config_may_lie_in_the_output(harness, out):
    put(out, {"config.json": b"{} // mine"})
    train(harness, out, config=out / "config.json")
    assert (out / "config.json").read_bytes() == b"{} // mine"
    assert (out / "config.resolved.json").exists()


def test_consolidate_keeps_out_of_a_runs_places(harness, tmp_path, out):
    train(harness, tmp_path / "done", save_steps=2)
    beside = tmp_path / "done" / "checkpoints" / "step-9"
    assert "checkpoint" in product.refusal("consolidate", tmp_path / "done", beside)
    with Background(out, **harness.flags(max_steps=10**6)) as job:
        job.wait_for_step(1)
        assert "another job" in product.refusal("consolidate", tmp_path / "done", out / "model")


def random_command(rng, harness, root):
    """Returns a command line, and the folders that it reads."""
    run = root / rng.choice(["a", "b", "link-to-a"])
    places = [root / "merged"]
    for pattern in ("model", "adapter", "checkpoints/step-?"):
        places += sorted(root.glob(f"[ab]/{pattern}"))
    overwrite = rng.random() < 0.7
    if rng.random() < 0.3:
        source, target = rng.choice(places), rng.choice([*places, root / "merged"])
        return product.command_line("consolidate", source, target, overwrite=overwrite), [source]
    model = rng.choice(places) if rng.random() < 0.25 else harness.model()
    flags = {"model": model, "output": run, "max_steps": rng.randint(1, 3), "overwrite": overwrite}
    flags |= {"resume": rng.choice([None, "auto"]), "save_steps": rng.choice([None, 1, 1])}
    flags |= {"keep_last": rng.choice([None, 1])} | rng.choice(
        [{}, {"lora_rank": 2}, {"freeze": "norm"}]
    )
    own = flags["resume"] and model.parents[1] == run.resolve()
    return product.command_line("train", **harness.flags(**flags)), [] if own else [model]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.full) for s in range(1, 6))]
)
def test_random_commands_harm_no_foreign_file_and_no_input(harness, tmp_path, seed):
    rng = random.Random(seed)
    foreign = {
        f"{folder}/{name}": name.encode()
        for folder in ("a", "a/model", "b/adapter", "merged")
        for name in ("README.md", ".git/HEAD")
    }
    put(tmp_path, foreign)
    (tmp_path / "link-to-a").symlink_to("a")
    (tmp_path / "a" / "model" / "data").symlink_to(harness.data)
    foreign = contents(tmp_path)
    statuses = []
    for _ in range(25):
        line, inputs = random_command(rng, harness, tmp_path)
        before = [contents(folder) for folder in (*inputs, harness.model())]
        done = subprocess.run(line, capture_output=True, text=True)
        statuses.append(done.returncode)
        assert done.returncode in (0, 2), done.stderr
        assert [contents(folder) for folder in (*inputs, harness.model())] == before, line
        assert foreign.items() <= contents(tmp_path).items(), line
    assert statuses.count(0) > 8
    left = [
        *tmp_path.glob("[ab]/checkpoints/*/"),
        *(f.parent for f in tmp_path.glob("[ab]/adapter/*_config.json")),
    ]
    for folder in set(left):
        line = product.command_line("eval", model=folder, data=harness.data, micro_batch=100)
        done = subprocess.run(line, capture_output=True, text=True)
        # A run that is told to delete its checkpoints cannot know that another started from one.
        other = tmp_path / ("b" if folder.is_relative_to(tmp_path / "a") else "a")
        gone = f'base model "{re.escape(str(other))}/checkpoints/step-." is not there'
        assert done.returncode == 0 or re.search(gone, done.stderr), done.stderr
