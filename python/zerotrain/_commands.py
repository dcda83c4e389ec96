"""Functions that run the program's commands. Their keywords are the commands' flags."""

import dataclasses
import inspect
import json
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, Unpack, get_args

from . import flags
from ._arguments import arguments
from ._program import Listener, Program, show
from .results import Consolidation, Evaluation, Generation, Metrics, Plan, Training

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result", Plan, Evaluation, Generation)


def with_keyword_signature(function: Function) -> Function:
    """Lists each keyword in the signature, for help() and for a notebook's completion."""
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()
    (table,) = get_args(rest.annotation)
    own += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in table.__annotations__.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=own)
    function.__doc__ = f"{inspect.getdoc(function)}\n\n{inspect.getdoc(table)}"
    return function


def show_text(kind: str, value: Any) -> None:
    if kind == "text":
        show(value)


def run(
    command: list[str], table: type, keywords: Mapping[str, Any], listener: Listener = show_text
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="zerotrain-") as scratch:
        return Program([*command, *arguments(keywords, table, Path(scratch))], listener).wait()


def result_of(command: str, table: type, keywords: Mapping[str, Any], kind: type[Result]) -> Result:
    details = json.loads(run([command, "--json"], table, keywords)["result"])
    found = details | {"details": details}
    return kind(**{field.name: found.get(field.name) for field in dataclasses.fields(kind)})


class Progress:
    """A progress bar: a widget in a notebook that has ipywidgets, otherwise a line of text."""

    def __init__(self, on_step: Callable[[Metrics], object] | None) -> None:
        self.on_step = on_step
        self.bar: Any = None

    def __call__(self, kind: str, value: Any) -> None:
        if kind == "started":
            from tqdm.auto import tqdm  # only now, since it is slow to import

            self.close()
            self.bar = tqdm(initial=value[0] - 1, total=value[1], unit="step")
        elif kind == "step":
            self.bar.set_postfix(loss=value["loss"], refresh=False)
            self.bar.update()
            if self.on_step:
                self.on_step(with_metric_types(value))
        elif kind == "text" and self.bar is not None:
            self.bar.write(value, file=sys.stderr)
        else:
            show_text(kind, value)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def with_metric_types(numbers: Metrics) -> Metrics:
    """Restores the types of metrics.jsonl, since events carry every metric as a float."""
    counts = ("step", "epoch", "samples", "tokens", "passes", "bytes")
    integers = {name: int(value) for name, value in numbers.items() if name.endswith(counts)}
    return numbers | integers | {"skipped": bool(numbers["skipped"])}


@with_keyword_signature
def train(
    *, on_step: Callable[[Metrics], object] | None = None, **keywords: Unpack[flags.Train]
) -> Training:
    """Fine-tunes a model. `on_step` gets each step's metrics, while training goes on.

    An interrupt, or an exception in `on_step`, saves a checkpoint and is then raised.
    """
    here, progress = Path.cwd(), Progress(on_step)
    try:
        events = run(["train"], flags.Train, keywords, progress)
    finally:
        progress.close()
    if "written" not in events:  # a dry run
        return Training(here / (keywords.get("output") or ""), None, [])
    output, model = events["written"]
    file = here / output / "metrics.jsonl"
    lines = file.read_text().splitlines() if file.exists() else []
    return Training(here / output, here / model if model else None, [*map(json.loads, lines)])


@with_keyword_signature
def plan(**keywords: Unpack[flags.Plan]) -> Plan:
    """Estimates the memory and time of `train`, and takes all of its keywords too."""
    # `plan` reads no data, so records need not be saved for it.
    given = {name: value for name, value in keywords.items() if name not in ("data", "eval_data")}
    return result_of("plan", flags.Plan, given, Plan)


@with_keyword_signature
def evaluate(**keywords: Unpack[flags.Eval]) -> Evaluation:
    """Measures a model's loss on some data."""
    return result_of("eval", flags.Eval, keywords, Evaluation)


@with_keyword_signature
def generate(**keywords: Unpack[flags.Generate]) -> Generation:
    """Continues a prompt, or with `chat` answers it."""
    return result_of("generate", flags.Generate, keywords, Generation)


@with_keyword_signature
def consolidate(
    checkpoint: flags.Name, out: flags.Name, **keywords: Unpack[flags.Consolidate]
) -> Consolidation:
    """Merges a checkpoint or an adapter into a Hugging Face folder."""
    folders = [Path(name).expanduser().absolute() for name in (checkpoint, out)]
    run(["consolidate", *map(str, folders)], flags.Consolidate, keywords)
    return Consolidation(folders[1])
