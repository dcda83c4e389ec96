"""Serves reward functions that have TRL's signature. See objectives/rewards/python_rewards.h.

The program also has this file built in, and runs it for a reward in a FILE.py. So it imports
nothing of zerotrain, and needs only Python 3.9.
"""

from __future__ import annotations

import sys

if __name__ == "__main__":
    sys.path.pop(0)  # or a file in the working directory could shadow one of the modules below

import contextlib
import inspect
import json
import os
import signal
import statistics
import traceback
from collections.abc import Callable, Coroutine, Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any


class Refusal(Exception):
    """Its message continues "the reward NAME"."""


def keywords_for(request: dict[str, Any]) -> dict[str, Any]:
    """The keywords that have an entry for each answer."""
    keywords: dict[str, list[Any]] = {"prompts": [], "completions": [], "completion_ids": []}
    names = {
        column: f"record_{column}" if column in keywords else column
        for column in request["columns"]
        if column != "prompt"
    }
    keywords.update({name: [] for name in names.values()})
    for group in request["prompts"]:
        for text, ids in group["answers"]:
            # Each answer has its own copy of the record, which the function may change.
            prompt = json.loads(group["prompt"])
            keywords["prompts"].append(prompt)
            is_chat = isinstance(prompt, list)
            keywords["completions"].append(
                [{"role": "assistant", "content": text}] if is_chat else text
            )
            keywords["completion_ids"].append(ids)
            for column, name in names.items():
                keywords[name].append(json.loads(group["columns"].get(column, "null")))
    return keywords


def taken_by(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    named = (
        one for one in parameters.values() if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
    )
    if missing := [
        one.name for one in named if one.default is one.empty and one.name not in keywords
    ]:
        raise Refusal(f"takes {', '.join(missing)}, but it can be given only {', '.join(keywords)}")
    takes_all = any(one.kind == one.VAR_KEYWORD for one in parameters.values())
    return {name: value for name, value in keywords.items() if takes_all or name in parameters}


def as_rewards(result: Any) -> list[str | None]:
    """The numbers become text, since JSON has no NaN."""
    if isinstance(result, Iterable) and not isinstance(result, (str, Mapping)):
        values = list(result)
        if not any(isinstance(value, str) for value in values):
            with contextlib.suppress(TypeError, ValueError):
                return [None if value is None else repr(float(value)) for value in values]
    raise Refusal(
        f"returned {result!r:.200}. It must return a list with a number or None for each answer"
    )


def traceback_of(error: BaseException) -> str:
    """The traceback from the user's own code on."""
    frames = error.__traceback__
    while (
        frames
        and frames.tb_frame.f_globals.get("__name__", "").startswith((__name__, "importlib"))
        and frames.tb_next
    ):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


class Server:
    def __init__(self, functions: Callable[[], Mapping[str, Any]]) -> None:
        self.functions = functions
        self.loop: Any = None

    def wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """One loop serves all calls, as clients expect. A notebook's own thread has one already."""
        import asyncio
        import threading

        if self.loop is None:
            self.loop = asyncio.new_event_loop()
            threading.Thread(target=self.loop.run_forever, daemon=True).start()
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def score(self, function: Callable[..., Any], request: dict[str, Any]) -> dict[str, Any]:
        metrics: dict[str, list[float]] = {}
        columns: dict[str, list[str]] = {}
        keywords = keywords_for(request) | {
            "trainer_state": SimpleNamespace(**request["state"]),
            "log_metric": lambda name, value: metrics.setdefault(str(name), []).append(
                float(value)
            ),
            "log_extra": lambda column, values: columns.setdefault(str(column), []).extend(
                json.dumps(value, default=str) for value in values
            ),
        }
        result = function(**taken_by(function, keywords))
        return {
            "rewards": as_rewards(self.wait_for(result) if inspect.iscoroutine(result) else result),
            "metrics": {name: repr(statistics.fmean(values)) for name, values in metrics.items()},
            "columns": columns,
        }

    def reply_to(self, line: bytes) -> bytes:
        request = json.loads(line)
        try:
            functions = self.functions()
            if not callable(function := functions.get(request["function"])):
                names = (name for name, one in functions.items() if inspect.isfunction(one))
                raise Refusal(f"is not among the functions there: {', '.join(names) or 'none'}")
            return encoded(self.score(function, request) if "prompts" in request else {})
        except Refusal as refusal:
            return failure(str(refusal))
        except (Exception, SystemExit) as error:
            return failure(f"raised an exception:\n{traceback_of(error)}")


def encoded(reply: dict[str, Any]) -> bytes:
    return json.dumps(reply, ensure_ascii=False).encode(errors="replace") + b"\n"


def failure(what: str) -> bytes:
    return encoded({"error": what})


def serve_file(file: Path) -> None:
    """The requests come over the socket that is standard input."""
    import ctypes
    import faulthandler
    import functools
    import importlib.util
    import socket

    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=False, chain=True)
    # Neither the function nor a process that it starts may read the requests, or keep them open.
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.register_at_fork(after_in_child=connection.close)
    sys.argv = [str(file)]
    sys.path.insert(0, str(file.parent))

    @functools.cache
    def functions() -> Mapping[str, Any]:
        spec: Any = importlib.util.spec_from_file_location(file.stem, file)
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(file.stem, module)  # for pickle, and so for multiprocessing
        spec.loader.exec_module(module)
        return vars(module)

    server, pending = Server(functions), bytearray()
    while received := connection.recv(1 << 20):
        pending += received
        if pending.endswith(b"\n"):
            connection.sendall(server.reply_to(bytes(pending)))
            pending.clear()


if __name__ == "__main__":
    serve_file(Path(sys.argv[1]))
