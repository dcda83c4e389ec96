"""A rank that dies, stops or lags in each phase; restarts; and numbers that are not finite."""

import os
import re
import shutil
import signal
import socket
import time
from pathlib import Path

import gpus
import oracle
import product
import psutil
import pytest
import tiny
import torch
from jobs import Background, is_alive, unlaunched_ranks, wait_until
from matrix import each_value
from safetensors.torch import save_file


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A model that is large enough for a test to interrupt each phase of its run."""
    folder = tmp_path_factory.mktemp("large")
    sizes = {"hidden_size": 576, "intermediate_size": 2048, "num_hidden_layers": 6}
    tiny.make_model("llama", **sizes).save_pretrained(folder)
    return folder


def wait_for_phase(job, rank, phase):
    if phase == "load":
        while not job.process.stderr.readline().startswith("training llama"):
            assert job.process.poll() is None
    elif phase == "step":
        job.wait_for_step(1)
    else:
        # The folder alone could be the work of a rank that is ahead of this one.
        folder = "/.model.zerotrain-partial/" if phase == "export" else "/checkpoints/"
        wait_until(lambda: any(folder in file.path for file in rank.open_files()))


@each_value(axis=["sequence", "experts"], device=["cpu", "gloo", "gpus"])
def test_a_killed_rank_ends_an_exchange_of_tokens(harness, out, axis, device):
    settings = {product.SP: 2} if axis == "sequence" else product.expert_parallel(2)
    flags = (
        gpus.flags(2)
        if device == "gpus"
        else {"nproc": 2, "backend": device.replace("cpu", "auto")}
    )
    flags |= {"set": product.assignments(settings), "max_steps": 10**6, "dtype": "fp32"}
    with Background(out, **harness.flags("mixtral", **flags)) as job:
        job.wait_for_step(2)
        everyone = psutil.Process(job.process.pid).children(recursive=True)
        next(process for process in everyone if process.environ().get("RANK") == "1").kill()
        status, stderr = job.finish()
        assert status != 0 and "rank 1" in product.the_error(stderr)
        wait_until(lambda: not any(map(is_alive, everyone)), seconds=10)


@pytest.mark.xdist_group("phases")
@each_value(phase=["load", "step", "save", "export"], event=["kill", "stop", "lag"], victim=[0, 1])
def test_a_rank_in_each_phase(harness, large, out, phase, event, victim):
    shared_memory = set(Path("/dev/shm").iterdir())
    flags = {"model": large, "nproc": 2, "max_steps": 6 if phase == "step" else 1, "dtype": "fp32"}
    flags |= {
        "save_steps": 1 if phase == "save" else None,
        "timeout": "4s" if event == "stop" else "30s",
    }
    with Background(out, **harness.flags(**flags)) as job:
        wait_until(lambda: sum("RANK" in child.environ() for child in job.children()) == 2)
        ranks = job.ranks()
        wait_for_phase(job, ranks[victim], phase)
        ranks[victim].send_signal(signal.SIGKILL if event == "kill" else signal.SIGSTOP)
        if event == "lag":
            time.sleep(2)
            ranks[victim].resume()
        if event == "kill":
            wait_until(lambda: job.process.poll() is not None, seconds=10)
        status, log = job.finish()
    assert not any(map(is_alive, ranks))
    assert not [f for f in set(Path("/dev/shm").iterdir()) - shared_memory if "zerotrain" in f.name]
    assert (out / "model").exists() == (event == "lag") and status == (event != "lag"), log
    if event != "lag":
        how = r"was killed by signal 9 \(Killed\)" if event == "kill" else "is stuck"
        cause = "OOM killer" if event == "kill" else "--timeout.*stopped"
        expected = f"error: rank {victim} on {socket.gethostname()} {how} [a-z ]*{phase}.*{cause}"
        assert re.match(expected, log.splitlines()[-1]), log
    shutil.rmtree(out, ignore_errors=True)


@pytest.mark.gpu
def test_the_peer_of_a_killed_rank_ends_by_itself(harness, out):
    """No launcher kills the survivor. On a GPU, its collectives are stuck on two communicators."""
    flags = harness.flags(max_steps=10**6, set="zero_optimization.stage=3", nproc=2)
    with unlaunched_ranks(2, out, **flags) as (survivor, victim):
        survivor.wait_for_step(2)
        victim.process.kill()
        status, log = survivor.finish()
    assert status == 1 and "rank 1" in product.the_error(log), log


def test_a_job_that_is_suspended_as_a_whole_goes_on(harness, out):
    with Background(out, **harness.flags(nproc=2, max_steps=200, timeout="2s")) as job:
        job.wait_for_step(1)
        os.killpg(job.process.pid, signal.SIGSTOP)
        time.sleep(4)
        os.killpg(job.process.pid, signal.SIGCONT)
        assert job.finish()[0] == 0


def test_a_bus_error_points_to_shared_memory(harness, out):
    with Background(out, **harness.flags(nproc=2, max_steps=10**6)) as job:
        job.wait_for_step(1)
        job.ranks()[1].rlimit(psutil.RLIMIT_CORE, (0, 0))
        job.ranks()[1].send_signal(signal.SIGBUS)
        assert "/dev/shm" in product.the_error(job.finish()[1])


def test_slow_data_is_waited_for_while_it_flows(harness, tmp_path, out):
    os.mkfifo(tmp_path / "slow.jsonl")
    flags = harness.flags(data=tmp_path / "slow.jsonl", nproc=2, max_steps=1, timeout="2s")
    with Background(out, **flags) as job:
        with (tmp_path / "slow.jsonl").open("w") as pipe:
            for _ in range(15):
                pipe.write('{"input_ids": [1, 2, 3]}\n' * 3000)
                time.sleep(0.3)
        assert job.finish()[0] == 0


def test_a_rank_that_is_alive_but_stuck_is_named(harness, tmp_path, out):
    os.mkfifo(tmp_path / "never.jsonl")
    flags = harness.flags(data=tmp_path / "never.jsonl", nproc=2, output=out, timeout="2s")
    error = product.refusal("train", status=1, **flags)
    assert re.search("rank 0 .* is stuck while the data was read.*alive", error)


@pytest.mark.parametrize("save_steps", [5, None])
def test_a_restart_ends_as_an_undisturbed_run(harness, tmp_path, out, save_steps):
    flags = harness.flags(nproc=2, max_steps=150, save_steps=save_steps, keep_last=1)
    with Background(out, max_restarts=1, **flags) as job:
        job.wait_for_step(12)
        job.ranks()[1].kill()
        status, log = job.finish()
    assert status == 0 and "Restart 1 of 1" in log and ("resuming" in log) == bool(save_steps), log
    undisturbed = product.train(tmp_path / "undisturbed", **flags)
    assert product.Run(out, log).column("loss") == undisturbed.column("loss")


def test_bad_input_is_not_tried_again(harness, out):
    flags = harness.flags(output=out, data="absent.jsonl", max_restarts=3)
    assert "Restart" not in product.run("train", status=2, **flags).stderr


def with_weight(harness, tmp_path, name, index, value):
    folder = shutil.copytree(harness.model("qwen2"), tmp_path / "model")
    weights = {name: tensor.clone() for name, tensor in product.read_weights(folder).items()}
    weights[name][index] = value
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(("steps", "dtype"), [(3, "fp32"), (50, "fp32"), (50, "fp16")])
def test_broken_weights_are_never_a_success(harness, tmp_path, out, steps, dtype):
    model = with_weight(harness, tmp_path, "model.norm.weight", 0, torch.nan)
    flags = harness.flags(model=model, output=out, nproc=2, max_steps=steps, dtype=dtype)
    log = product.run("train", status=1, **flags).stderr
    assert re.search(r"step 1 is skipped.*the gradient of \S+\.weight", log)
    assert "learning rate" in product.the_error(log) and not (out / "model").exists()
    assert len(product.read_metrics(out)) < 30


def test_a_weight_that_no_step_saw_is_caught_at_export(harness, tmp_path, out):
    model = with_weight(harness, tmp_path, "model.embed_tokens.weight", 9, torch.inf)
    data = product.write_jsonl(tmp_path / "d.jsonl", [{"input_ids": [1, 2, 3]}])
    error = product.refusal("train", status=1, model=model, data=data, output=out, nproc=2)
    assert "embed_tokens" in error and not list(out.glob("model*"))


def test_the_tensor_that_is_named_is_where_backward_overflowed(harness, out):
    recipe = oracle.Recipe(steps=1, dtype="fp16", loss_scale=2.0**40)
    harness.train(out, "qwen2", recipe, nproc=2, status=1)
    assert product.read_metrics(out)[0]["non_finite_tensor"] in (
        "model.norm.weight",
        "lm_head.weight",
    )


@pytest.mark.full
def test_memory_stays_flat_over_2000_steps(harness, out):
    flags = harness.flags(nproc=2, max_steps=2000, save_steps=100, keep_last=1)
    peaks = product.train(out, **flags).column("peak_reserved_bytes")
    assert peaks[-1] - peaks[499] < 2 * product.MIB
