"""Follows a run's metrics.jsonl for one tracker. runtime/monitor/trackers.h starts this process.

Standard input has a line of JSON that describes the run, and later a word for how the run ended.
"""

import json
import os
import signal
import sys
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from .results import Metrics

Request = dict[str, Any]

# A little longer than the run waits for trackers, so a hung client does not outlive it for long.
SECONDS_TO_FINISH = 65


def leaves(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        yield from (
            leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
        )


def numbers_in(line: Metrics) -> dict[str, float]:
    return {name: value + 0 for name, value in line.items() if isinstance(value, int | float)}


class Wandb:
    def __init__(self, request: Request, run_id: str | None) -> None:
        import wandb

        self.id = run_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        output = Path(request["output"])
        usual = {"project": "zerotrain", "name": output.name, "dir": output}
        options = {
            key: value for key, value in usual.items() if f"WANDB_{key.upper()}" not in os.environ
        }
        self.run = wandb.init(
            id=self.id,
            resume="allow",
            settings=wandb.Settings(console="off"),
            **options | request["wandb"],
        )
        self.run.config.update(request["config"], allow_val_change=True)
        # wandb's own step cannot go back, as a resumed run's may.
        self.run.define_metric("*", step_metric="step")

    def add(self, lines: list[Metrics]) -> None:
        for line in lines:
            self.run.log(numbers_in(line))

    def end(self, ending: str) -> None:
        self.run.finish(exit_code=int(ending != "finished"))


class Mlflow:
    def __init__(self, request: Request, run_id: str | None) -> None:
        import mlflow

        try:
            run_id = run_id and mlflow.get_run(run_id).info.run_id
        except mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            run_id = None  # a different tracking store, which gets the whole run
        if not run_id and not os.environ.keys() & {
            "MLFLOW_EXPERIMENT_NAME",
            "MLFLOW_EXPERIMENT_ID",
        }:
            mlflow.set_experiment("zerotrain")
        run = mlflow.start_run(run_id, run_name=None if run_id else Path(request["output"]).name)
        self.id = run.info.run_id
        self.mlflow = mlflow
        # MLflow's parameters cannot change, so a resumed run keeps the ones logged first.
        mlflow.log_params(
            {key: value for key, value in leaves(request["config"]) if key not in run.data.params}
        )

    def add(self, lines: list[Metrics]) -> None:
        now = int(1000 * time.time())
        metrics = [
            self.mlflow.entities.Metric(name, value, now, line["step"])
            for line in lines
            for name, value in numbers_in(line).items()
        ]
        self.mlflow.MlflowClient().log_batch(self.id, metrics)

    def end(self, ending: str) -> None:
        self.mlflow.end_run({"finished": "FINISHED", "stopped": "KILLED"}.get(ending, "FAILED"))


def new_lines(path: Path, ending: Future[str]) -> Iterator[list[Metrics]]:
    with path.open("rb") as file:
        rest, is_over = b"", False
        while not is_over:
            is_over = not wait([ending], timeout=1).not_done
            *complete, rest = (rest + file.read()).split(b"\n")
            yield [*map(json.loads, complete)]


def follow(name: str, request: Request, ending: Future[str]) -> None:
    note = f".zerotrain-{name}.json"
    output, steps_done = Path(request["output"]), request["steps_done"]
    known: dict[str, Any] = {"id": None, "step": 0}
    if steps_done is not None and (output / note).exists():
        known = json.loads((output / note).read_text())
    else:
        (output / note).unlink(missing_ok=True)  # left by a run that this one replaces
    tracker = (Wandb if name == "wandb" else Mlflow)(request, known["id"])
    sent = min(known["step"], steps_done) if tracker.id == known["id"] else 0
    for lines in new_lines(output / "metrics.jsonl", ending):
        if unsent := [line for line in lines if line["step"] > sent]:
            tracker.add(unsent)
            sent = unsent[-1]["step"]
        if (now := {"id": tracker.id, "step": sent}) != known or not (output / note).exists():
            (output / f"{note}.partial").write_text(json.dumps(known := now))
            (output / f"{note}.partial").replace(output / note)
    tracker.end(ending.result())


def await_ending() -> str:
    ending = sys.stdin.read()
    signal.alarm(SECONDS_TO_FINISH)
    return ending


def main() -> None:
    name = sys.argv[1]
    try:
        request = json.loads(sys.stdin.readline())
        follow(name, request, ThreadPoolExecutor().submit(await_ending))
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == name
        cause = (
            f"install the extra zerotrain[{name}]" if is_missing else " ".join(str(error).split())
        )
        print(f"warning: training goes on without {name}: {cause}", file=sys.stderr, flush=True)
        os._exit(1)  # a thread is still reading
