"""One function for each command. Their keywords are the flags."""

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


def spelt_out(function: Function) -> Function:
    """Gives help() and a notebook's completion each keyword, as type checkers have them."""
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
    """A widget in a notebook that has ipywidgets, and otherwise a line of text."""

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
                self.on_step(as_in_the_file(value))
        elif kind == "text" and self.bar is not None:
            self.bar.write(value, file=sys.stderr)
        else:
            show_text(kind, value)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def as_in_the_file(numbers: Metrics) -> Metrics:
    """The program's observers get every metric as a float."""
    counts = ("step", "epoch", "samples", "tokens", "passes", "bytes")
    whole = {name: int(value) for name, value in numbers.items() if name.endswith(counts)}
    return numbers | whole | {"skipped": bool(numbers["skipped"])}


@spelt_out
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


@spelt_out
def plan(**keywords: Unpack[flags.Train]) -> Plan:
    """Says whether `train` would fit, from the model's config alone."""
    # It reads no data, so records need not be saved for it.
    given = {name: value for name, value in keywords.items() if name not in ("data", "eval_data")}
    return result_of("plan", flags.Train, given, Plan)


@spelt_out
def evaluate(**keywords: Unpack[flags.Eval]) -> Evaluation:
    """Measures a model's loss on some data."""
    return result_of("eval", flags.Eval, keywords, Evaluation)


@spelt_out
def generate(**keywords: Unpack[flags.Generate]) -> Generation:
    """Continues a prompt, or with `chat` answers it."""
    return result_of("generate", flags.Generate, keywords, Generation)


@spelt_out
def consolidate(
    checkpoint: flags.Name, out: flags.Name, **keywords: Unpack[flags.Consolidate]
) -> Consolidation:
    """Merges a checkpoint or an adapter into a Hugging Face folder."""
    folders = [Path(name).expanduser().absolute() for name in (checkpoint, out)]
    run(["consolidate", *map(str, folders)], flags.Consolidate, keywords)
    return Consolidation(folders[1])
