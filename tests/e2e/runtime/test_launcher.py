"""Ranks start together, and stop together."""

import os
import re
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import oracle
import product
import pytest
from jobs import Background, free_port, is_alive, wait_until

ENDLESS = {"max_steps": 10**6, "nproc": 3}


@pytest.mark.parametrize(("victim", "backend"), [(0, "shm"), (2, "shm"), (1, "gloo")])
def test_a_dead_rank_stops_all_and_is_named(harness, out, victim, backend):
    with Background(out, **harness.flags(backend=backend, **ENDLESS)) as job:
        job.wait_for_step(2)
        ranks = job.ranks()
        ranks[victim].kill()
        status, stderr = job.finish()
    assert status == 1
    assert f"rank {victim} on {socket.gethostname()} was killed by signal 9" in product.the_error(
        stderr
    )
    assert stderr.splitlines()[-1].startswith("error: ")
    assert not any(map(is_alive, ranks))


def test_no_rank_outlives_the_launcher_and_only_loopback_is_used(harness, out):
    with Background(out, **harness.flags(backend="gloo", **ENDLESS)) as job:
        job.wait_for_step(1)
        ranks = job.ranks()
        sockets = [c for p in (ranks[0].parent(), *ranks) for c in p.net_connections()]
        assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} == {"127.0.0.1"}
        job.process.kill()
        wait_until(lambda: not any(map(is_alive, ranks)))


def test_two_jobs_cannot_share_an_output_folder(harness, out):
    with Background(out, **harness.flags(max_steps=10**6)) as job:
        job.wait_for_step(1)
        error = product.refusal("train", **harness.flags(output=out, overwrite=True))
    assert "another job" in error


def start_by_environment(output, flags_of_ranks, **more):
    """A rank whose flags are None never comes."""
    shared = {
        "WORLD_SIZE": str(len(flags_of_ranks)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    return [
        Background(output, env=shared | {"RANK": str(rank)}, **flags | more)
        for rank, flags in enumerate(flags_of_ranks)
        if flags is not None
    ]


def finish(jobs):
    statuses, logs = zip(*(job.finish() for job in jobs), strict=True)
    return list(statuses), "".join(logs)


def test_one_ranks_error_becomes_everyones(harness, out):
    flags = harness.flags()
    statuses, log = finish(
        start_by_environment(out, [flags, flags | {"model": "./only-on-rank-1"}])
    )
    assert statuses == [2, 2]
    assert "only-on-rank-1" in product.the_error(log)


@pytest.mark.parametrize("what", ["config", "model"])
def test_ranks_that_disagree_are_refused(harness, out, what):
    other, words = {
        "config": ({"set": ["zero_optimization.stage=2"]}, "zero_optimization.stage"),
        "model": ({"model": harness.model("llama3-rope")}, "the model's"),
    }[what]
    statuses, log = finish(start_by_environment(out, [harness.flags(), harness.flags(**other)]))
    assert statuses == [2, 2] and not out.exists()
    assert words in product.the_error(log) and "rank 1" in log


@pytest.mark.parametrize("missing", [0, 1, 2])
def test_a_rank_that_never_arrives_is_named(harness, out, missing):
    flags = [None if rank == missing else harness.flags() for rank in range(3)]
    statuses, log = finish(start_by_environment(out, flags, join_timeout="3s"))
    assert statuses == [1, 1] and not out.exists()
    assert re.search(f"rank {missing} (of 3 )?did not arrive.*No step ran", log.splitlines()[-1])


@pytest.mark.parametrize("late", [0, 1])
def test_a_late_rank_is_waited_for_past_the_collectives_limit(harness, out, late):
    jobs = start_by_environment(out, [harness.flags(max_steps=2)] * 2, timeout="1.5s")
    jobs[late].process.send_signal(signal.SIGSTOP)
    time.sleep(4)
    jobs[late].process.send_signal(signal.SIGCONT)
    assert finish(jobs)[0] == [0, 0]
    assert [line["samples"] for line in product.read_metrics(out)] == [2, 2]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_dies_with_no_launcher_to_see_it(harness, out, victim):
    jobs = start_by_environment(out, [harness.flags(max_steps=10**6)] * 3)
    jobs[0].wait_for_step(2)
    jobs[victim].process.kill()
    wait_until(lambda: all(job.process.poll() is not None for job in jobs), seconds=10)
    statuses, log = finish(jobs)
    assert sorted(statuses) == [-9, 1, 1]
    assert re.search(f"rank {victim} on .* died ", product.the_error(log))


def test_a_slow_rank_does_not_report_the_servers_death_again(harness, out):
    jobs = start_by_environment(out, [harness.flags(max_steps=10**6)] * 3)
    jobs[0].wait_for_step(2)
    jobs[2].process.send_signal(signal.SIGSTOP)
    jobs[0].process.kill()
    time.sleep(1)
    jobs[2].process.send_signal(signal.SIGCONT)
    assert "rank 0 on" in product.the_error(finish(jobs)[1])


def mpirun():
    if shutil.which("mpirun") is None:
        pytest.skip("Open MPI is not installed")
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2"]


def torchrun():
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        *where,
        "--no-python",
    ]


def deepspeed():
    where = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    return [Path(sys.executable).with_name("deepspeed"), "--num_gpus=2", *where, "--no_python"]


@pytest.mark.parametrize("launcher", [torchrun, mpirun, deepspeed])
def test_other_launchers(harness, out, launcher):
    env = {"DS_ACCELERATOR": "cpu"}
    run = harness.check(out, recipe=oracle.Recipe(steps=3), prefix=launcher(), env=env)
    assert "2 ranks" in run.log


def test_sruns_environment(harness, out):
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "3"}
    step |= {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2,9],x"}
    flags = harness.flags(max_steps=1)
    jobs = [
        Background(out, env=step | {"SLURM_PROCID": r, "SLURM_LOCALID": r}, **flags) for r in "012"
    ]
    statuses, log = finish(jobs)
    assert statuses == [0, 0, 0] and "3 ranks" in log


@pytest.mark.parametrize(("nodes", "pmi2"), [(1, True), (2, False), (2, True)])
def test_sruns_one_task_on_a_node_starts_that_nodes_ranks(harness, out, nodes, pmi2):
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "1", "SLURM_LOCALID": "0"}
    step |= {"SLURM_STEP_NUM_NODES": str(nodes), "SLURM_STEP_NUM_TASKS": str(nodes)}
    step |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2]"} | ({"PMI_SIZE": str(nodes)} if pmi2 else {})
    names = ["SLURM_PROCID", "PMI_RANK"][: 1 + pmi2]
    flags = harness.flags(max_steps=1, nproc=2)
    jobs = [
        Background(out, env=step | dict.fromkeys(names, str(node)), **flags)
        for node in range(nodes)
    ]
    statuses, log = finish(jobs)
    assert statuses == [0] * nodes and f"{2 * nodes} ranks" in log


def member(kind, number, count, port):
    """The arguments of a host that has our launcher, or of a rank that has none."""
    if kind == "host":
        place = {"master_addr": "127.0.0.1", "master_port": port}
        return {"nnodes": count, "node_rank": number, **place}
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return {"env": {"RANK": str(number), "WORLD_SIZE": str(count), **place}}


@pytest.mark.parametrize(("kind", "other_kind"), [("host", "rank"), ("rank", "host")])
def test_whoever_has_not_joined_a_job_changes_nothing(harness, tmp_path, out, kind, other_kind):
    port = free_port()
    flags = harness.flags(max_steps=10**6, join_timeout="20s")

    def turned_away(*place):
        other = flags | member(*place, port)
        return product.refusal("train", output=tmp_path / "other", **other)

    with Background(out, **flags | member(kind, 0, 2, port)) as first:
        assert f"has 2 {kind}s" in turned_away(kind, 1, 3)  # while its place is still free
        with Background(out, **flags | member(kind, 1, 2, port)) as second:
            first.wait_for_step(2)
            assert f"has its {kind} 1 already" in turned_away(kind, 1, 2)
            assert "another --master-port" in turned_away(kind, 2, 3)
            assert "another --master-port" in turned_away(other_kind, 1, 2)
            first.wait_for_step(first.steps_logged() + 20)
            for job in (first, second):
                job.process.terminate()
            assert "stopped on request after saving" in finish([first, second])[1]


def test_a_script_under_torchrun_runs_one_job_after_another(harness, out):
    twice = [*torchrun(), "sh", "-c", '"$@" && "$@"', "sh"]
    run = product.train(out, prefix=twice, **harness.flags(max_steps=1, overwrite=True))
    assert run.log.count("2 ranks") == 2


def test_a_bad_key_is_not_blamed_on_the_master_address(harness, out):
    rank = {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}
    flags = harness.flags(output=out, master_addr="127.0.0.1", set="optimizer.lr=1")
    assert "unknown key" in product.refusal("train", env=rank, **flags)


def test_a_batch_script_is_no_rank(harness, out):
    env = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}
    assert "2 ranks" in product.train(out, env=env, **harness.flags(max_steps=1, nproc=2)).log


def test_two_jobs_at_once(harness, tmp_path):
    flags = harness.flags(max_steps=20, nproc=2)
    assert finish([Background(tmp_path / name, **flags) for name in "ab"])[0] == [0, 0]


def test_a_busy_port_is_named(harness, out):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        flags = harness.flags(output=out, nproc=2, master_port=port)
        assert f"port {port}: Address already in use" in product.refusal("train", status=1, **flags)
