"""Which GPUs a job takes, through a stand-in for NVIDIA's libraries."""

import os
import re
import subprocess
import threading
import uuid

import product
import pytest
from jobs import free_port


class Machine:
    """Eight GPUs, of which 0 and 2 are busy."""

    def __init__(self, folder):
        for name in ("libnvidia-ml.so.1", "libcuda.so.1"):
            (folder / name).symlink_to(product.BIN / "libstand_in_driver.so")
        self.file = folder / "gpus"
        self.uuids = [f"GPU-{uuid.uuid4()}" for _ in range(8)]
        self.env = {"LD_LIBRARY_PATH": str(folder), "STAND_IN_GPUS": str(self.file)}
        self.use(30_000, 4, 500, 0, 499, 1, 1, 1)

    def use(self, *mebibytes):
        staged = self.file.with_suffix(".new")
        staged.write_text("".join(f"{u} {m}\n" for u, m in zip(self.uuids, mebibytes, strict=True)))
        staged.rename(self.file)

    def run(self, *arguments, env=None, **flags):
        flags = {"device": None, "dry_run": True, "env": self.env | (env or {})} | flags
        return product.run("train", *arguments, **flags).stderr

    def gpus(self, *arguments, **flags):
        return self.gpus_in(self.run(*arguments, **flags))

    def gpus_in(self, log):
        placed = re.findall(r"rank \d+: GPU (\d+) .*(GPU-\S+)", log)
        assert all(self.uuids[int(index)] == name for index, name in placed)
        return [int(index) for index, _ in placed]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Machine(tmp_path)


def test_busy_gpus_are_left_alone(machine):
    assert machine.gpus() == list(range(8))
    assert machine.gpus(auto_free_gpus=True) == [1, 3, 4, 5, 6, 7]
    assert machine.gpus(env={"AUTO_FREE_GPUS": "1", "FREE_GPU_MEM_MB": "2"}) == [3, 5, 6, 7]
    assert machine.gpus(env={"AUTO_FREE_GPUS": "0"}) == list(range(8))
    assert machine.gpus("--num_gpus=2", "--auto_free_gpus", "--master_port", "29511") == [1, 3]
    assert machine.gpus(auto_free_gpus=True, set=[f"{product.TP}=4"]) == [1, 3, 4, 5]
    assert machine.gpus(auto_free_gpus=True, include="localhost:5,2,1") == [5, 1]


def test_the_visible_set_is_never_left(machine):
    def with_visible(entries, **flags):
        return machine.gpus(env={"CUDA_VISIBLE_DEVICES": entries}, **flags)

    assert with_visible("6,2,1", auto_free_gpus=True) == [6, 1]
    assert with_visible(f"{machine.uuids[7]}, {machine.uuids[0]},{machine.uuids[3][:12]}") == [
        7,
        0,
        3,
    ]
    assert with_visible("5,9,4") == [5]
    error = machine.run(env={"CUDA_VISIBLE_DEVICES": "4,5"}, include="1", status=2)
    assert "GPU 1" in error and "4, 5" in error
    assert "CUDA_VISIBLE_DEVICES" in machine.run(
        env={"CUDA_VISIBLE_DEVICES": ""}, auto_free_gpus=True, status=2
    )


def test_cudas_numbers_are_not_nvmls(machine):
    env = {"CUDA_VISIBLE_DEVICES": "0,1,2", "STAND_IN_CUDA_ORDER": "7 2 4"}
    assert machine.gpus(env=env, auto_free_gpus=True) == [7, 4]


def test_a_gpu_takes_one_rank_unless_asked(machine):
    assert "--nproc 2" in machine.run(include="0,1", nproc=3, status=2)
    assert "once" in machine.run(include="1,1", status=2)
    assert machine.gpus(include="3,1", nproc=3, share_gpus=True) == [3, 1, 3]


def test_excluded_gpus_are_left_alone(machine):
    assert machine.gpus(exclude="localhost:0,1,2,7") == [3, 4, 5, 6]
    assert "--exclude names GPU 8" in machine.run(exclude="8", status=2)
    assert "leaves none" in machine.run(exclude="4", env={"CUDA_VISIBLE_DEVICES": "4"}, status=2)


def test_too_few_free_gpus_are_listed(machine):
    log = machine.run(auto_free_gpus=True, nproc=7, status=1)
    assert re.search("GPU 0 .*30000 MiB.*busy", log) and re.search("GPU 7 .*free", log)
    machine.use(*[900] * 8)
    assert "too few" in product.the_error(machine.run(wait_for_gpus="0.2s", status=1))


def test_waiting_for_a_gpu(machine):
    machine.use(*[900] * 8)
    threading.Timer(2, machine.use, [900] * 7 + [0]).start()
    assert machine.gpus(wait_for_gpus="1m") == [7]


def test_no_driver(machine):
    machine.file.unlink()
    assert "driver" in machine.run(auto_free_gpus=True, status=2)
    assert "rank 1: CPU" in machine.run(nproc=2, device="cpu", env={"AUTO_FREE_GPUS": "1"})


def test_jobs_that_start_together_take_different_gpus(machine):
    def start():
        # Each waits for a second host, and so keeps its GPUs while they are still empty.
        hosts = {
            "nnodes": 2,
            "node_rank": 0,
            "master_addr": "127.0.0.1",
            "master_port": free_port(),
        }
        line = product.command_line("train", device=None, auto_free_gpus=True, nproc=2, **hosts)
        return subprocess.Popen(
            line, env=os.environ | machine.env, stderr=subprocess.PIPE, text=True
        )

    jobs = [start() for _ in range(3)]
    try:
        taken = [machine.gpus_in("".join(job.stderr.readline() for _ in range(3))) for job in jobs]
        assert sorted(taken) == [[1, 3], [4, 5], [6, 7]]
        assert "another zerotrain" in machine.run(auto_free_gpus=True, status=1)
    finally:
        for job in jobs:
            job.kill()
            job.communicate()
    assert machine.gpus(auto_free_gpus=True, nproc=1) == [1]


def test_doctor_shows_the_gpus_and_checks_the_rest(machine):
    rows = product.run_json("doctor", env=machine.env)
    assert "--auto-free-gpus" in next(row for row in rows if "GPU 0" in row["found"])["remedy"]
    passed = {row["check"] for row in rows if row["status"] == "ok"}
    assert passed >= {"versions", "CPU kernels", "shared memory", "Gloo"}
    assert "LibTorch 2." in product.run("--version").stdout
