"""Running the program, and listening to its events (cli/events.h)."""

import json
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from ._callables import Callables
from ._installation import PROGRAM, environment
from .errors import CapacityError, InputError, ZerotrainError

EVENT_MARK = "\x1e"
LONGEST_ARGUMENT = 1 << 17

Listener = Callable[[str, Any], None]


def show(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class Program:
    """A running command. Its events go to `listener`, and so do plain lines, as "text" events."""

    def __init__(self, arguments: list[str], listener: Listener, rewards: Callables) -> None:
        self.listener = listener
        self.rewards = rewards
        self.last: dict[str, Any] = {}  # the last event of each kind
        if max(len(word.encode(errors="replace")) for word in arguments) >= LONGEST_ARGUMENT:
            raise InputError(
                f"a keyword's value exceeds Linux's argument limit of {LONGEST_ARGUMENT} bytes"
            )
        # In its own session, the program gets each interrupt only once, from this process.
        self.process = subprocess.Popen(
            [PROGRAM, *arguments],
            env=environment() | {"ZEROTRAIN_EVENTS": "1"} | rewards.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        # A thread drains the output, so that a slow listener never holds up the ranks.
        self.lines: queue.SimpleQueue[str | Callable[[], None] | None] = queue.SimpleQueue()
        self.reader = threading.Thread(target=self.read, args=[self.process.stdout], daemon=True)
        self.reader.start()
        rewards.serve(self.lines.put)

    def read(self, output: Iterable[str]) -> None:
        for line in output:
            self.lines.put(line)
        self.lines.put(None)

    def listen(self, listener: Listener) -> None:
        while self.reader.is_alive() or not self.lines.empty():
            if (line := self.lines.get()) is None:
                break
            if callable(line):
                line()
                continue
            text, is_event, event = line.removesuffix("\n").partition(EVENT_MARK)
            kind, value = json.loads(event) if is_event else ("text", text)
            self.last[kind] = value
            listener(kind, value)
        self.reader.join()
        self.process.communicate()

    def stop(self) -> None:
        """Stops the program as Ctrl-C does: a run saves first, unless interrupted again."""
        try:
            self.process.send_signal(signal.SIGINT)
            self.listen(lambda kind, value: show(value) if kind == "text" else None)
        finally:
            self.process.kill()
            self.process.wait()

    def wait(self) -> dict[str, Any]:
        try:
            self.listen(self.listener)
        except BaseException as interruption:
            self.stop()
            if "error" in self.last:
                interruption.add_note(self.last["error"])
            elif "written" in self.last:
                interruption.add_note(
                    f"the run in {self.last['written'][0]} has finished all the same"
                )
            raise
        status = self.process.returncode
        if status == 0 or "result" in self.last:  # a plan that does not fit is a result too
            return self.last
        unexplained = f"zerotrain ended with status {status}: {self.last.get('text', '')}"
        kinds = {kind.exit_status: kind for kind in (InputError, CapacityError)}
        parts = (self.last.get("error", unexplained), self.rewards.last_traceback)
        raise kinds.get(status, ZerotrainError)("\n".join(filter(None, parts)))
