"""Lets the program call the reward functions that `train` was given."""

import contextlib
import functools
import os
import re
import signal
import socket
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ._rewards import Server, failure, traceback_of

BUILT_INS = ("exact", "number")
# Ends a function that hangs. A background job ignores SIGINT, and this one does no harm if late.
ABANDON = signal.SIGURG


def name_for(function: Any, taken: Iterable[str]) -> str:
    function = getattr(function, "func", function)  # of a functools.partial
    name = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))
    names = (name, *(f"{name}_{number}" for number in range(2, 1000)))
    return next(one for one in names if one not in {*taken, *BUILT_INS})


class Callables:
    """The functions run on the thread that called `train`, since many set a signal's handler."""

    def __init__(self, rewards: Any, scratch: Path) -> None:
        self.functions: dict[str, Any] = {}
        self.words: list[Any] = []  # for --reward
        is_one = callable(rewards) or isinstance(rewards, str | os.PathLike)
        for reward in [rewards] if is_one else rewards or []:
            self.words.append(name_for(reward, self.functions) if callable(reward) else reward)
            if callable(reward):
                self.functions[self.words[-1]] = reward
        self.server = Server(lambda: self.functions)
        self.listener = socket.socket(socket.AF_UNIX)
        self.variables: dict[str, str] = {}
        self.is_calling = self.is_abandoned = False
        self.last_traceback = ""  # of a function that hung
        if self.functions:
            # A socket's path must be short, and the folder's may be long.
            self.folder = os.open(scratch, os.O_RDONLY)
            self.variables["ZEROTRAIN_REWARDS"] = f"/proc/{os.getpid()}/fd/{self.folder}/rewards"
            self.listener.bind(self.variables["ZEROTRAIN_REWARDS"])
            self.listener.listen()

    def serve(self, run_on_caller: Callable[[Callable[[], None]], None]) -> None:
        if self.functions:
            arguments = [run_on_caller, threading.current_thread() is threading.main_thread()]
            threading.Thread(target=self.read, args=arguments, daemon=True).start()

    def read(
        self, run_on_caller: Callable[[Callable[[], None]], None], can_interrupt: bool
    ) -> None:
        with contextlib.suppress(OSError):
            while True:  # a restarted rank connects again
                connection, _ = self.listener.accept()
                with connection, connection.makefile("rb") as lines:
                    for line in lines:
                        run_on_caller(functools.partial(self.call, line, connection))
                if self.is_calling and can_interrupt:  # the function hangs, and the run has ended
                    self.is_abandoned = True
                    signal.pthread_kill(threading.main_thread().ident or 0, ABANDON)

    def call(self, request: bytes, connection: socket.socket) -> None:
        reply = failure("was interrupted")
        is_main = threading.current_thread() is threading.main_thread()
        earlier = signal.signal(ABANDON, signal.default_int_handler) if is_main else None
        try:
            self.is_calling = True
            reply = self.server.reply_to(request)
        except KeyboardInterrupt as interruption:
            if not self.is_abandoned:
                raise
            self.is_abandoned, self.last_traceback = False, traceback_of(interruption)
        finally:
            self.is_calling = False
            if earlier is not None:
                signal.signal(ABANDON, earlier)
            with contextlib.suppress(OSError):
                connection.sendall(reply)

    def close(self) -> None:
        if self.functions:
            self.listener.shutdown(socket.SHUT_RDWR)
            os.close(self.folder)
        self.listener.close()
