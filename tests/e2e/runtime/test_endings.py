"""Whatever ends a run, its work is saved."""

import contextlib
import os
import pty
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import oracle
import product
import pytest
import tiny
from jobs import Background, wait_until
from matrix import each_value, most_pairs
from product import MIB

PHASES = ["load", "step", "save", "export"]
STEPS = 40


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model of 9 MiB, so that writing it takes long enough to be interrupted."""
    folder = tmp_path_factory.mktemp("model")
    tiny.make_model("llama", vocab_size=40_000).save_pretrained(folder)
    return folder


def steps_logged(out):
    return (
        (out / "metrics.jsonl").read_text().count("\n") if (out / "metrics.jsonl").exists() else 0
    )


def wait_for(phase, out, process):
    reached = {
        "load": out.exists,
        "step": lambda: steps_logged(out) > 0,
        "save": lambda: any(out.glob("checkpoints/*")),
        "export": lambda: any(out.glob("*model*")),
    }[phase]
    while not reached() and process.poll() is None:
        time.sleep(0.0005)


def assert_nothing_is_lost(out, log=""):
    last = steps_logged(out)
    if (out / "model").exists():
        assert last == STEPS
        oracle.load(out / "model")
    elif last > 0:
        assert product.run_json("inspect", out, verify=True)["step"] == last, log


@most_pairs(event=["hang-up", "pipe", "terminal"], phase=PHASES, ranks=[1, 2])
def test_losing_the_terminal(harness, model, out, event, phase, ranks):
    flags = harness.flags(model=model, output=out, nproc=ranks, max_steps=STEPS, save_steps=15)
    line = product.command_line("train", **flags)
    ours, theirs = pty.openpty() if event == "terminal" else os.pipe()
    streams = {"stdout": theirs, "stderr": theirs}
    if event == "terminal":
        line, streams["stdin"] = ["setsid", "--ctty", *line], theirs
    process = subprocess.Popen(line, start_new_session=event != "terminal", **streams)
    os.close(theirs)
    wait_for(phase, out, process)
    os.close(ours)
    for _ in range(2 * (event == "hang-up")):  # from the kernel, and from the shell
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGHUP)
        time.sleep(0.02)
    status = process.wait(60)
    assert status == 0 or event != "pipe"
    assert_nothing_is_lost(out)


@pytest.mark.parametrize("ranks", [1, 2])
def test_under_nohup_a_hang_up_is_ignored(harness, out, ranks):
    with Background(out, ["nohup"], **harness.flags(nproc=ranks, max_steps=300)) as job:
        job.wait_for_step(1)
        os.killpg(job.process.pid, signal.SIGHUP)
        assert job.finish()[0] == 0


def test_ctrl_c_saves_though_it_ends_the_reader_too(harness, out):
    pipeline = ["bash", "-c", 'trap : INT; "$@" 2>&1 | cat >/dev/null', "-"]
    with Background(
        out, pipeline, **harness.flags(max_steps=10**6, set="steps_per_print=1")
    ) as job:
        job.wait_for_step(2)
        os.killpg(job.process.pid, signal.SIGINT)
        job.finish()
    assert_nothing_is_lost(out)


class Disk:
    """A small tmpfs, in a mount namespace that ends with the test."""

    def __init__(self, folder, size):
        folder.mkdir()
        script = f'mount -t tmpfs -o size={size} none "$0" && echo mounted && exec cat'
        line = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
        self.holder = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self.holder.stdout.readline():
            pytest.skip(product.machine_limit("this user cannot mount a tmpfs"))
        self.inside = folder
        self.path = Path(f"/proc/{self.holder.pid}/root{folder}")
        self.prefix = [
            "nsenter",
            "--user",
            "--mount",
            "--preserve-credentials",
            f"--target={self.holder.pid}",
        ]

    def fill(self):
        with contextlib.suppress(OSError), (self.path / "filler").open("ab", buffering=0) as file:
            while file.write(bytes(MIB)):
                pass

    def start(self, **flags):
        job = Background(self.inside / "out", self.prefix, **flags)
        job.output = self.path / "out"
        return job


@pytest.fixture
def disk_of(tmp_path):
    disks = []

    def make(size):
        disks.append(Disk(tmp_path / "disk", size))
        return disks[-1]

    yield make
    for disk in disks:
        disk.holder.communicate()


@pytest.mark.parametrize(
    ("size", "flags", "words"),
    [
        ("8m", {}, "the export"),
        ("80m", {"save_steps": 10}, "--keep-last"),
        ("45m", {"save_steps": 10, "keep_last": 1}, "2 checkpoints"),
    ],
)
def test_a_disk_that_is_too_small_is_refused_before_step_1(
    harness, model, disk_of, size, flags, words
):
    disk = disk_of(size)
    flags = harness.flags(
        model=model,
        output=disk.inside / "out",
        max_steps=STEPS,
        dtype="fp32",
        prefix=disk.prefix,
        **flags,
    )
    assert words in product.refusal("train", status=3, **flags)
    assert not any(disk.path.iterdir())
    assert words in product.run_json("plan", status=3, device="cpu", **flags)["explanation"]


def test_the_disk_that_a_plan_asks_for_is_enough(harness, model, tmp_path, disk_of):
    flags = harness.flags(
        model=model, max_steps=4, save_steps=1, keep_last=2, nproc=2, dtype="fp32"
    )
    disk = disk_of(product.run_json("plan", output=tmp_path, **flags)["output"]["total_bytes"])
    with disk.start(**flags) as job:
        status, log = job.finish()
    assert status == 0 and "warning" not in log, log


@most_pairs(phase=PHASES, ranks=[1, 2], save_steps=[None, 15])
def test_a_disk_that_fills_for_good(harness, model, tmp_path, disk_of, phase, ranks, save_steps):
    disk = disk_of("150m")
    flags = harness.flags(model=model, nproc=ranks, max_steps=STEPS, save_steps=save_steps)
    with disk.start(timeout="3s", set="csv_monitor.enabled=true", **flags) as job:
        wait_for(phase if save_steps or phase != "save" else "step", job.output, job.process)
        disk.fill()
        status, log = job.finish()
    if status != 0:
        assert re.search("No disk space was freed|Make room for", product.the_error(log))
    kept = shutil.copytree(job.output, tmp_path / "kept") if job.output.exists() else tmp_path
    assert_nothing_is_lost(kept, log)


def fill_at_once(disk, job):
    os.killpg(job.process.pid, signal.SIGSTOP)
    disk.fill()
    os.killpg(job.process.pid, signal.SIGCONT)


@each_value(ranks=[1, 2], size=["150m", "90m"])
def test_a_disk_that_fills_during_a_write_costs_no_later_step(
    harness, model, tmp_path, disk_of, ranks, size
):
    disk = disk_of(size)
    flags = harness.flags(model=model, nproc=ranks, max_steps=STEPS, save_steps=15, keep_last=2)
    with disk.start(timeout="2s", **flags) as job:
        wait_for("save", job.output, job.process)
        fill_at_once(disk, job)
        _, log = job.finish()
    assert_nothing_is_lost(shutil.copytree(job.output, tmp_path / "kept"), log)


def fill_until_it_waits(disk, job):
    job.wait_for_step(1)
    fill_at_once(disk, job)  # or on a busy machine it may end first
    wait_until(lambda: "Make room for" in job.process.stderr.readline())


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_waits_for_disk_space(harness, model, disk_of, ranks):
    disk = disk_of("150m")
    with disk.start(
        **harness.flags(model=model, nproc=ranks, max_steps=STEPS, save_steps=20)
    ) as job:
        fill_until_it_waits(disk, job)
        (disk.path / "filler").unlink()
        assert job.finish()[0] == 0
    assert steps_logged(job.output) == STEPS and (job.output / "model" / "config.json").exists()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stop_ends_the_wait_for_disk_space(harness, model, tmp_path, disk_of, ranks):
    disk = disk_of("150m")
    flags = harness.flags(model=model, nproc=ranks, max_steps=10**6, save_steps=20, keep_last=2)
    with disk.start(**flags) as job:
        fill_until_it_waits(disk, job)
        job.process.terminate()
        assert "stopped on request" in product.the_error(job.finish()[1])
    assert_nothing_is_lost(shutil.copytree(job.output, tmp_path / "kept"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_with_no_space_for_a_checkpoint_a_stop_saves_the_weights(harness, model, disk_of, ranks):
    with disk_of("20m").start(**harness.flags(model=model, nproc=ranks, max_steps=10**6)) as job:
        job.wait_for_step(2)
        job.process.terminate()
        status, log = job.finish()
    assert status == 1 and f"weights of step {steps_logged(job.output)} are saved" in log
    assert product.read_weights(job.output / "model").keys() == product.read_weights(model).keys()


def test_a_repeated_sigterm_saves_all_the_same(harness, model, out):
    with Background(out, **harness.flags(model=model, nproc=2, max_steps=10**6)) as job:
        job.wait_for_step(2)
        for _ in range(2):
            os.killpg(job.process.pid, signal.SIGTERM)
            time.sleep(0.004)
        job.finish()
    assert_nothing_is_lost(out)


def test_a_monitor_that_fails_only_warns(harness, tmp_path, out):
    (tmp_path / "file").touch()
    settings = ["tensorboard.enabled=true", f"tensorboard.output_path={tmp_path}/file"]
    assert (
        "warning: a monitor" in product.train(out, **harness.flags(max_steps=2, set=settings)).log
    )


@pytest.mark.parametrize("command", ["plan", "eval"])
def test_a_result_that_cannot_be_written_is_a_failure(harness, command):
    to_full_disk = ["sh", "-c", '"$@" >/dev/full', "-"]
    error = product.refusal(
        command, status=1, prefix=to_full_disk, json=True, **harness.flags(nproc=2)
    )
    assert "standard output" in error
