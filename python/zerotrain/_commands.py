"""Functions that run the program's commands. Their keywords are the commands' flags."""

import contextlib
import dataclasses
import json
import sys
import tempfile
from collections.abc import Callable, Mapping
from inspect import Parameter, getdoc, signature
from pathlib import Path
from typing import Any, TypeVar, Unpack, get_args

from . import flags
from ._arguments import arguments, saved_sources
from ._callables import Callables
from ._program import Listener, Program, show
from .errors import InputError
from .results import Consolidation, Evaluation, Generation, Metrics, Plan, Training

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result", Plan, Evaluation, Generation)


def with_keyword_signature(function: Function) -> Function:
    """Lists each keyword in the signature, for help() and for a notebook's completion."""
    declared = signature(function)
    *own, rest = declared.parameters.values()
    (table,) = get_args(rest.annotation)
    own += [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in table.__annotations__.items()
    ]
    vars(function)["__signature__"] = declared.replace(parameters=own)
    function.__doc__ = f"{getdoc(function)}\n\n{getdoc(table)}"
    return function


def show_text(kind: str, value: Any) -> None:
    if kind == "text":
        show(value)


def run(
    command: list[str], table: type, keywords: Mapping[str, Any], listener: Listener = show_text
) -> dict[str, Any]:
    with (
        tempfile.TemporaryDirectory(prefix="zerotrain-") as scratch,
        contextlib.closing(Callables(keywords.get("reward"), Path(scratch))) as rewards,
    ):
        given = {**keywords, "reward": rewards.words} if rewards.words else keywords
        line = [*command, *arguments(given, table, Path(scratch))]
        return Program(line, listener, rewards).wait()


def json_of(command: list[str], table: type, keywords: Mapping[str, Any]) -> dict[str, Any]:
    with contextlib.closing(Progress(None)) as progress:
        return dict(json.loads(run([*command, "--json"], table, keywords, progress)["result"]))


def result_of(command: str, table: type, keywords: Mapping[str, Any], kind: type[Result]) -> Result:
    details = json_of([command], table, keywords)
    found: dict[str, Any] = {
        field.name: details.get(field.name) for field in dataclasses.fields(kind)
    }
    found["details"] = details
    return kind(**found)


def starts_with(value: object, kinds: type | tuple[type, ...]) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], kinds)


class Progress:
    """A progress bar: a widget in a notebook that has ipywidgets, otherwise a line of text."""

    def __init__(self, on_step: Callable[[Metrics], object] | None) -> None:
        self.on_step = on_step
        self.bar: Any = None

    def __call__(self, kind: str, value: Any) -> None:
        if kind == "started":
            self.open(initial=value[0] - 1, total=value[1], unit="step")
        elif kind == "answered" and self.bar is None:
            self.open(initial=value[0], total=value[1], unit="prompt")
        elif kind == "answered":
            self.bar.update()
        elif kind == "step":
            shown = "reward" if "reward" in value else "loss"
            self.bar.set_postfix({shown: value[shown]}, refresh=False)
            self.bar.update()
            if self.on_step:
                self.on_step(with_metric_types(value))
        elif kind == "text" and self.bar is not None:
            self.bar.write(value, file=sys.stderr)
        else:
            show_text(kind, value)

    def open(self, **options: Any) -> None:
        from tqdm.auto import tqdm  # only now, since it is slow to import

        self.close()
        self.bar = tqdm(**options)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def with_metric_types(numbers: Metrics) -> Metrics:
    """Restores the types of metrics.jsonl, since events carry every metric as a float."""
    counts = ("step", "epoch", "samples", "tokens", "passes", "bytes")
    ours = (name for name in numbers if "/" not in name)
    integers = {name: int(numbers[name]) for name in ours if name.endswith(counts)}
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
    """Measures a model's loss on some data, or with `metric` scores its answers."""
    return result_of("eval", flags.Eval, keywords, Evaluation)


@with_keyword_signature
def generate(**keywords: Unpack[flags.Generate]) -> Any:
    """Continues a prompt, or with `chat` answers it, and returns a Generation.

    A prompt is a text, a list of messages or a list of token ids. For a list of prompts, for `data`
    or for several generations, it returns a list with a Generation for each answer.
    """
    prompt = keywords.get("prompt")
    is_one = isinstance(prompt, str) or starts_with(prompt, (int, Mapping))
    wants_one = is_one and int(keywords.get("num_generations") or 1) == 1
    if wants_one and isinstance(prompt, str):
        return result_of("generate", flags.Generate, keywords, Generation)
    given: dict[str, Any] = {**keywords, "prompt": None}
    if prompt is not None:
        if keywords.get("data") is not None:
            raise InputError("give prompt or data, not both")
        given["data"] = [
            {"prompt_ids" if starts_with(one, int) else "prompt": one}
            for one in ([prompt] if is_one else prompt)
        ]
    with tempfile.TemporaryDirectory(prefix="zerotrain-") as scratch:
        given["output"] = keywords.get("output") or Path(scratch, "answers.jsonl")
        output = json_of(["generate"], flags.Generate, given)["output"]
        with Path(output).open(encoding="utf-8") as lines:
            answers = [
                Generation(
                    one["completion"], one["ended"], one["completion_ids"], one["logprobs"], one
                )
                for one in map(json.loads, lines)
            ]
    return answers[0] if wants_one else answers


@with_keyword_signature
def data(data: flags.Data, **keywords: Unpack[flags.Preview]) -> dict[str, Any]:
    """Describes a dataset as training would see it, as `zerotrain data --json` does."""
    with tempfile.TemporaryDirectory(prefix="zerotrain-") as scratch:
        names = [str(name) for name in saved_sources(data, Path(scratch, "data"))]
        names = [f"./{name}" if name.startswith("-") else name for name in names]
        is_temporary = any(name.startswith(scratch) for name in names)
        cache = {"data_cache": scratch} if is_temporary else {}
        return json_of(["data", *names], flags.Preview, cache | dict(keywords))


@with_keyword_signature
def inspect(checkpoint: flags.Name, **keywords: Unpack[flags.Inspect]) -> dict[str, Any]:
    """Describes a checkpoint and checks it, as `zerotrain inspect --json` does."""
    folder = Path(checkpoint).expanduser().absolute()
    return json_of(["inspect", str(folder)], flags.Inspect, keywords)


@with_keyword_signature
def consolidate(
    checkpoint: flags.Name, out: flags.Name, **keywords: Unpack[flags.Consolidate]
) -> Consolidation:
    """Merges a checkpoint or an adapter into a Hugging Face folder."""
    folders = [Path(name).expanduser().absolute() for name in (checkpoint, out)]
    run(["consolidate", *map(str, folders)], flags.Consolidate, keywords)
    return Consolidation(folders[1])
