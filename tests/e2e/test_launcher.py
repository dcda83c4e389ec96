"""Ranks start together, and stop together."""

import os
import socket
import subprocess

import product
import pytest
from jobs import Background, is_alive, wait_until

ENDLESS = {"max_steps": 10**6, "nproc": 3}


@pytest.mark.parametrize(("victim", "backend"), [(0, "shm"), (2, "shm"), (1, "gloo")])
def test_a_dead_rank_stops_all_and_is_named(workshop, out, victim, backend):
    with Background(out, **workshop.flags(backend=backend, **ENDLESS)) as job:
        job.wait_for_step(2)
        ranks = job.ranks()
        ranks[victim].kill()
        status, stderr = job.finish()
    assert status == 1
    assert f"rank {victim} was killed by signal 9" in product.the_error(stderr)
    assert stderr.splitlines()[-1].startswith("error: ")
    assert not any(map(is_alive, ranks))


def test_no_rank_outlives_the_launcher_and_only_loopback_is_used(workshop, out):
    with Background(out, **workshop.flags(backend="gloo", **ENDLESS)) as job:
        job.wait_for_step(1)
        ranks = job.ranks()
        sockets = [c for p in (ranks[0].parent(), *ranks) for c in p.net_connections()]
        assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} == {"127.0.0.1"}
        job.process.kill()
        wait_until(lambda: not any(map(is_alive, ranks)))


def test_two_jobs_cannot_share_an_output_folder(workshop, out):
    with Background(out, **workshop.flags(max_steps=10**6)) as job:
        job.wait_for_step(1)
        error = product.refusal("train", **workshop.flags(output=out, overwrite=True))
    assert "another job" in error


def start_by_environment(flags_of_ranks):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    processes = [
        subprocess.Popen(
            product.command_line("train", **flags),
            env=os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, flags in enumerate(flags_of_ranks)
    ]
    stderr = "".join(process.communicate(timeout=60)[1] for process in processes)
    return [process.returncode for process in processes], stderr


def test_ranks_that_another_launcher_started(workshop, out):
    statuses, stderr = start_by_environment([workshop.flags(output=out, max_steps=2)] * 2)
    assert statuses == [0, 0], stderr
    assert [line["samples"] for line in product.read_metrics(out)] == [2, 2]


def test_one_ranks_error_becomes_everyones(workshop, out):
    flags = workshop.flags(output=out)
    statuses, stderr = start_by_environment([flags, flags | {"data": "only-on-rank-1.jsonl"}])
    assert statuses == [2, 2]
    assert "only-on-rank-1.jsonl" in product.the_error(stderr)
