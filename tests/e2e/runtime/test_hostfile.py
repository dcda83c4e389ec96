"""--hostfile. The jobs run through real ssh servers, one in each of two network namespaces. Which
hosts and GPUs are chosen is tested with a stand-in for ssh, which starts a shell here."""

import contextlib
import getpass
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import letters
import oracle
import product
import psutil
import pytest
from jobs import Background, is_alive, wait_until
from matrix import quick_ones_of
from namespaces import ip
from runtime.test_gpu_choice import Machine

SSHD = Path("/usr/sbin/sshd")
PORT = 2222
AWKWARD = 'it\'s "a"  $(touch made) `touch made` $HOME; \\n!*\nsecond line'


def write_program(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


class Cluster:
    """The hosts `first` and `second`, whose names only ssh knows. Commands start on the first."""

    def __init__(self, hosts, folder):
        self.hosts, self.folder = hosts, folder
        folder.mkdir()
        for key in ("host", "user"):
            line = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key]
            subprocess.run(line, check=True)
        (folder / "known").write_text("* " + (folder / "host.pub").read_text())
        (folder / "config").write_text(
            f"IdentityFile {folder}/user\nIdentityAgent none\nUserKnownHostsFile {folder}/known\n"
            "Host first\nHostName 10.99.0.1\nHost second\nHostName 10.99.0.2\n"
        )
        write_program(folder / "ssh", f'exec {shutil.which("ssh")} -F {folder}/config "$@"')
        self.hostfile = folder / "hostfile"
        self.hostfile.write_text(f"first slots=2\n{getpass.getuser()}@second slots=1\n")
        self.env = {"PATH": f"{folder}:{os.environ['PATH']}", "HOME": str(folder)}
        self.prefix = ["ip", "netns", "exec", hosts.names[0]]
        self.servers = {}
        Path("/run/sshd").mkdir(exist_ok=True)
        hosts.stack.callback(lambda: [process.kill() for process in self.processes()])
        for index in range(2):
            self.serve(index)

    def serve(self, index, *options, prefix=()):
        """Starts a host's sshd, in place of the one before."""
        self.stop_serving(index)
        started = self.folder / f"{uuid.uuid4()}.pid"
        options += (f"ListenAddress=10.99.0.{index + 1}:{PORT}", f"PidFile={started}")
        options += (f"HostKey={self.folder}/host", f"AuthorizedKeysFile={self.folder}/user.pub")
        # Without a home folder, the login shell does not run the user's own scripts.
        options += ("StrictModes=no", "PermitUserRC=no", f"SetEnv=HOME={self.folder}")
        line = ["ip", "netns", "exec", self.hosts.names[index], *prefix, SSHD, "-D", "-f/dev/null"]
        line += [f"-E{self.folder}/log", *(f"-o{option}" for option in options)]
        self.servers[index] = subprocess.Popen(line)
        self.hosts.stack.callback(self.stop_serving, index)
        wait_until(started.exists, seconds=20)

    def stop_serving(self, index):
        if server := self.servers.pop(index, None):
            server.kill()
            server.wait()

    def processes(self, *indices):
        """Everything that runs on the hosts, but for the listening servers."""
        found = []
        for index in indices or range(2):
            for number in subprocess.check_output(
                ["ip", "netns", "pids", self.hosts.names[index]]
            ).split():
                with contextlib.suppress(psutil.NoSuchProcess):
                    found.append(psutil.Process(int(number)))
        servers = [server.pid for server in self.servers.values()]
        return [one for one in found if one.pid not in servers and is_alive(one)]

    def program_on(self, index, is_rank):
        return next(
            one
            for one in self.processes(index)
            if one.name() == "zerotrain" and ("RANK" in one.environ()) == is_rank
        )

    def assert_idle(self, *indices):
        wait_until(lambda: not self.processes(*indices), seconds=15)

    def flags(self, env=None, **flags):
        own = {"hostfile": self.hostfile, "ssh_port": PORT, "prefix": self.prefix}
        return own | {"env": self.env | (env or {})} | flags

    def running(self, output, **flags):
        flags = self.flags(max_steps=10**6, nproc=1, **flags)
        job = self.hosts.stack.enter_context(Background(output, **flags))
        job.wait_for_step(3)
        return job


@pytest.fixture
def cluster(hosts, tmp_path):
    if not SSHD.exists():
        pytest.skip("openssh-server is not installed")
    if product.ON_GPU:
        pytest.skip(product.machine_limit("the GPUs' environment does not cross ssh"))
    return Cluster(hosts, tmp_path / "ssh")


def error_of(job):
    status, log = job.finish()
    assert status == 1, log
    return product.the_error(log)


def test_one_command_trains_on_both_hosts(harness, cluster, tmp_path):
    folder = tmp_path / AWKWARD
    folder.mkdir()
    alone = harness.check(tmp_path / "alone", nproc=3)
    flags = cluster.flags(config=alone.output / "config.json", output=AWKWARD)
    with contextlib.chdir(folder):
        done = product.run("train", **flags)
    together = oracle.trajectory_of(product.Run(folder / AWKWARD, ""))
    oracle.assert_matches(together, harness.reference("llama", oracle.Recipe()))
    assert "replace the config's nproc, 3" in done.stderr
    assert "starting 2 ranks on first\nstarting 1 rank on second\n" in done.stderr
    assert "second: host 1 of 2, meeting at 10.99.0.1 port 29500" in done.stderr
    assert re.search(r"^step 1/", done.stderr, re.MULTILINE) and "3 ranks" in done.stderr
    assert done.stdout == f"the model is in {AWKWARD}/model\n"
    assert not list(tmp_path.rglob("made"))
    cluster.assert_idle()


def test_results_and_a_prompt_cross_unchanged(cluster, tmp_path):
    """The first host is this machine, which needs no ssh, and the second one's login is noisy."""
    cluster.stop_serving(0)
    cluster.hostfile.write_text("localhost slots=1\nsecond slots=1\n")
    cluster.serve(1, "ForceCommand=echo Welcome; exec /bin/sh")
    flags = {"model": letters.save(tmp_path / "model", weights=True), "prompt": AWKWARD}
    flags |= {"max_new_tokens": 4, "json": True}
    done = product.run("generate", **cluster.flags(**flags))
    ours, alone = (json.loads(run.stdout) for run in (done, product.run("generate", **flags)))
    assert ours["logprobs"] == pytest.approx(alone["logprobs"], abs=1e-4)
    assert "second: Welcome" in done.stderr


def test_variables_arrive_and_ctrl_c_saves(harness, cluster, tmp_path, out):
    (cluster.folder / ".deepspeed_env").write_text("AT_HOME=1\nIN_BOTH=home\n")
    (tmp_path / ".deepspeed_env").write_bytes(
        b'\xef\xbb\xbf# comment\r\n\r\nexport IN_BOTH="a b"\r\nLONGER=/x:$PATH:${AT_HOME}$\r\n'
        b"KEY='secret-$AT_HOME'\r\nTEXT=$(touch made) `touch made` it's=\r\n"
    )
    passed = {"HF_TOKEN": "secret-" + AWKWARD, "NCCL_DEBUG": "WARN"}
    job = cluster.running(out, cwd=tmp_path, env=passed | {"OTHER": "1"}, **harness.flags())
    variables = cluster.program_on(1, is_rank=True).environ()
    passed |= {"AT_HOME": "1", "IN_BOTH": "a b", "LONGER": f"/x:{cluster.env['PATH']}:1$"}
    passed |= {"KEY": "secret-$AT_HOME", "TEXT": "$(touch made) `touch made` it's="}
    assert {name: variables.get(name) for name in [*passed, "OTHER"]} == passed | {"OTHER": None}
    assert not any("secret-" in word for one in cluster.processes() for word in one.cmdline())

    os.killpg(job.process.pid, signal.SIGINT)
    status, log = job.finish()
    assert status == 1 and "after saving" in product.the_error(log) and "secret-" not in log
    assert product.run_json("inspect", out)["step"] == job.steps_logged()
    cluster.assert_idle()


def test_a_second_ctrl_c_ends_a_job_that_cannot_save(harness, cluster, out):
    job = cluster.running(out, **harness.flags())
    cluster.program_on(1, is_rank=True).suspend()
    wait_until(lambda: job.process.send_signal(signal.SIGINT) or job.process.poll() is not None, 15)
    assert "without saving" in error_of(job)
    cluster.assert_idle()


def test_nothing_outlives_a_killed_command(harness, cluster, out):
    cluster.running(out, **harness.flags()).process.kill()
    cluster.assert_idle()


@pytest.mark.parametrize("victim", quick_ones_of(["rank", "launcher", "ssh"], quick=["rank"]))
def test_a_killed_process_gives_one_error(harness, cluster, out, victim):
    job = cluster.running(out, **harness.flags())
    (job.children()[1] if victim == "ssh" else cluster.program_on(1, victim == "rank")).kill()
    cause = (
        "rank 1 on .* killed by signal 9" if victim == "rank" else "connection to second|launcher"
    )
    assert re.search(cause, error_of(job))
    cluster.assert_idle()


@pytest.mark.full
def test_a_dead_host_ends_the_job(harness, cluster, out):
    job = cluster.running(out, **harness.flags(heartbeat_timeout="3s"))
    ip("-n", cluster.hosts.names[1], "link", "set", "cable", "down")
    assert re.search("rank 1 .* network is cut", error_of(job))
    cluster.assert_idle(0)
    assert {one.name() for one in cluster.processes(1)} <= {"sshd", "sshd-session"}


@pytest.mark.full
def test_hosts_that_hear_nothing_save_and_stop(harness, cluster, out):
    job = cluster.running(out, **harness.flags(heartbeat_timeout="2s"))
    job.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: [one.name() for one in cluster.processes()].count("zerotrain") == 1)
    job.process.send_signal(signal.SIGCONT)
    assert re.search("heard nothing from this command for 20 s.*after saving", error_of(job))


@pytest.mark.full
def test_hosts_restart(harness, cluster, out):
    job = cluster.running(out, **harness.flags(save_steps=2, keep_last=1, max_restarts=1))
    cluster.program_on(1, is_rank=True).kill()
    job.wait_for_step(job.steps_logged() + 20)
    job.process.terminate()
    assert "Restart 1 of 1" in job.finish()[1]


@pytest.mark.full
@product.needs_package
def test_from_python(harness, cluster, out):
    keywords = harness.flags(output=out, hostfile=cluster.hostfile, ssh_port=PORT, max_steps=2)
    keywords = {name: v if isinstance(v, int) else str(v) for name, v in keywords.items()}
    code = f"import zerotrain; print(len(zerotrain.train(device='cpu', **{keywords}).metrics))"
    line = [*cluster.prefix, sys.executable, "-c", code]
    assert subprocess.check_output(line, env=os.environ | cluster.env | product.PACKAGE) == b"2\n"


def hiding(folder):
    """A prefix for a command that then sees nothing in the folder."""
    return ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', folder]


def test_data_that_one_host_lacks(harness, cluster, tmp_path, out):
    (tmp_path / "own").mkdir()
    cluster.serve(1, prefix=hiding(tmp_path / "own"))
    data = product.write_jsonl(tmp_path / "own/data.jsonl", harness.samples)
    error = product.refusal("train", **cluster.flags(output=out, **harness.flags(data=data)))
    assert re.search("rank 2 .*data.jsonl", error)


def test_a_host_that_cannot_start_gives_one_error(cluster, tmp_path):
    def error(status=1, **flags):
        found = product.refusal("train", status=status, **cluster.flags(dry_run=True, **flags))
        cluster.assert_idle(0)
        return found

    cluster.stop_serving(1)
    assert re.search(f"log in to second: .*refused.*`ssh -p {PORT} .*@second true`", error())
    cluster.serve(1, "PubkeyAuthentication=no", "PasswordAuthentication=yes")
    assert re.search("log in to second: .*Permission denied.*password", error())
    cluster.serve(1, "ForceCommand=cat >/dev/null")
    assert "second within 3 s (--join-timeout)" in error(join_timeout="3s")
    cluster.serve(1, prefix=hiding(product.BIN))
    assert "second lacks the program" in error(status=2)
    (tmp_path / "own/work").mkdir(parents=True)
    cluster.serve(1, prefix=hiding(tmp_path / "own"))
    config = product.write_json(tmp_path / "own/ds.json", {})
    assert re.search("on second: .*ds.json", error(status=2, config=config))
    with contextlib.chdir(tmp_path / "own/work"):
        assert "second lacks the current folder" in error(status=2)
    (cluster.folder / "known").write_text("")
    assert "Host key verification failed" in error()


class Choice:
    """Hosts that all have the GPUs of one `Machine`."""

    def __init__(self, folder):
        self.machine, self.hostfile = Machine(folder), folder / "hostfile"
        self.hostfile.write_text("a slots=2\nme@b slots=3\nc slots=1\n")
        write_program(folder / "ssh", "exec /bin/sh")
        self.env = {"PATH": f"{folder}:{os.environ['PATH']}", "HOME": str(folder)}

    def run(self, *arguments, env=None, **flags):
        flags = {"hostfile": self.hostfile, "nproc": None, "share_gpus": None} | flags
        return self.machine.run(*arguments, env=self.env | (env or {}), **flags)

    def gpus(self, *arguments, **flags):
        log = self.run(*arguments, **flags)
        names = re.findall(r"starting \d+ ranks? on (\S+)", log)
        found = {name: [] for name in names}
        for name, index in re.findall(r"^(?:(\w+): )?(?:local )?rank \d+: GPU (\d+)", log, re.M):
            found[name or names[0]].append(int(index))
        return found

    def refusal(self, **flags):
        return product.the_error(self.run(status=2, **flags))


@pytest.fixture
def choice(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Choice(tmp_path)


def test_hosts_and_gpus_are_chosen_as_deepspeed_does(choice):
    assert choice.gpus() == {"a": [0, 1], "b": [0, 1, 2], "c": [0]}
    assert list(choice.gpus(include="c@b:0,5").items()) == [("b", [0, 5]), ("c", [0])]
    assert choice.gpus(exclude="a@b:1@c:0") == {"b": [0, 2]}
    assert choice.gpus("--num_nodes=2", "--num_gpus=1") == {"a": [0], "b": [0]}
    assert choice.gpus(include="6,4", nnodes=2) == {"a": [6, 4], "b": [6, 4]}
    assert choice.gpus(include="a", auto_free_gpus=True) == {"a": [1, 3]}
    assert choice.run(include="b:0,2", device="cpu").count(": CPU") == 2
    assert "warning: ssh does not" in choice.run(include="c", env={"CUDA_VISIBLE_DEVICES": "1"})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"include": "a@d"}, "no host d. Name a, b or c"),
        ({"include": "a:0@1"}, "a host before each list"),
        ({"include": "a:9"}, "on a: --include names GPU 9"),
        ({"include": "a", "exclude": "b"}, "cannot be combined"),
        ({"exclude": "a:2"}, "a has no slot 2"),
        ({"exclude": "a@b@c:0"}, "leaves nothing"),
        ({"nnodes": 4}, "only 3 hosts"),
        ({"node_rank": 0}, "--hostfile starts and numbers"),
        ({"env": {"RANK": "0", "WORLD_SIZE": "1"}}, "--hostfile .* has started"),
        ({"env": {"DS_ENV_FILE": "missing"}}, "DS_ENV_FILE is missing"),
        ({"env": {"PATH": "/missing"}}, "needs ssh"),
        ({"hostfile": None, "include": "a:0"}, "other hosts need --hostfile"),
        ({"hostfile": None, "ssh_port": 22}, "needs --hostfile"),
    ],
)
def test_bad_flags(choice, flags, cause):
    assert re.search(cause, choice.refusal(**flags))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# none\n", "names no host"),
        ("a slots=1\n\nb\n", 'line 3 is "b"'),
        ("a slots=0", "from 1 to"),
        ("a slots=1 b slots=1", "Give each host a line"),
        ("-V slots=1", "line 1"),
        ("a;b slots=1", "line 1"),
        ("a slots=1\nme@a slots=2", "line 2 names a again"),
    ],
)
def test_bad_hostfiles(choice, text, cause):
    choice.hostfile.write_text(text)
    assert cause in choice.refusal()


def test_a_bad_line_of_variables_is_not_shown(choice, tmp_path):
    (tmp_path / ".deepspeed_env").write_text("A=1\nHF_TOKEN = secret\n")
    error = choice.refusal()
    assert ".deepspeed_env, line 2" in error and "secret" not in error


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_hostfiles_as_people_save_them(choice, encoding, end):
    lines = ["a slots=2 # rack 1", "", " #b slots=1", "\tc\tslots=1 max_slots=8 "]
    choice.hostfile.write_bytes(end.join(lines).encode(encoding))
    assert choice.gpus() == {"a": [0, 1], "c": [0]}
    assert "line 4: max_slots=8 has no effect" in choice.run(include="a")


def test_plan_counts_the_hostfiles_ranks(harness, choice):
    flags = {"model": harness.model(), "gpu": "h100"}
    planned = product.run_json("plan", hostfile=choice.hostfile, exclude="b:0@c", **flags)
    assert planned == product.run_json("plan", nnodes=2, nproc=2, **flags)
    assert "Add --nproc" in product.refusal("plan", hostfile=choice.hostfile, **flags)
