"""Training jobs in the background, for tests that signal them."""

import contextlib
import os
import random
import socket
import subprocess
import time

import product
import psutil


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def free_port():
    """A port that stays free until the test uses it. The kernel hands out none this low, and each
    pytest worker has a range of its own."""
    first = 20000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    for port in random.sample(range(first, first + 1000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Background:
    def __init__(self, output, prefix=(), cwd=None, env=None, command="train", **flags):
        self.output = output
        self.process = subprocess.Popen(
            [*prefix, *product.command_line(command, output=output, **flags)],
            cwd=cwd,
            env=os.environ | (env or {}),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def steps_logged(self):
        metrics = self.output / "metrics.jsonl"
        return metrics.read_text().count("\n") if metrics.exists() else 0

    def wait_for_step(self, step):
        wait_until(lambda: self.steps_logged() >= step or self.process.poll() is not None)
        assert self.process.poll() is None, self.process.communicate()[1]

    def children(self):
        return psutil.Process(self.process.pid).children()

    def ranks(self):
        return sorted(self.children(), key=lambda child: int(child.environ()["RANK"]))

    def finish(self):
        """The exit status and standard error."""
        stderr = self.process.communicate(timeout=60)[1]
        return self.process.returncode, stderr


@contextlib.contextmanager
def unlaunched_ranks(count, output, **flags):
    """Ranks that were started one by one, and that no launcher watches."""
    job = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(Background(output, env=job | {"RANK": str(rank)}, **flags))
            for rank in range(count)
        ]
