"""Runs are read back by MLflow from a local store, and from wandb's offline files."""

import json
import os
import subprocess
import sys

import product
import pytest

mlflow = pytest.importorskip("mlflow")

pytestmark = product.needs_package

OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
os.environ |= OFFLINE


def train_as_installed(harness, out, env, **flags):
    line = product.command_line(
        "train", **harness.flags(output=out, nproc=2, save_steps=2, **flags)
    )
    env = os.environ | product.PACKAGE | env
    done = subprocess.run(
        [sys.executable, "-m", "zerotrain", *line[1:]],
        env=env,
        cwd=out.parent,
        capture_output=True,
        text=True,
        timeout=product.TIMEOUT_S,
    )
    assert done.returncode == 0, done.stderr
    return product.Run(out, done.stderr)


def test_mlflow(harness, tmp_path, out):
    env = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/store.db"}
    train_as_installed(harness, out, env, report_to="mlflow", max_steps=2)
    run = train_as_installed(harness, out, env, report_to="mlflow", max_steps=5, resume="auto")
    client = mlflow.MlflowClient(env["MLFLOW_TRACKING_URI"])
    experiments = [client.get_experiment_by_name("zerotrain").experiment_id]
    (tracked,) = client.search_runs(experiments)
    history = client.get_metric_history(tracked.info.run_id, "loss")
    assert sorted((m.step, m.value) for m in history) == list(enumerate(run.column("loss"), 1))
    assert (tracked.info.status, tracked.data.params["zerotrain.save_steps"]) == ("FINISHED", "2")

    other = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/other.db"}
    train_as_installed(harness, out, other, report_to="mlflow", max_steps=6, resume="auto")
    client = mlflow.MlflowClient(other["MLFLOW_TRACKING_URI"])
    (moved,) = client.search_runs(experiments)
    assert len(client.get_metric_history(moved.info.run_id, "loss")) == 6


def test_a_resume_into_another_output_is_another_run(harness, tmp_path, out):
    env = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/store.db"}
    train_as_installed(harness, out, env, report_to="mlflow", max_steps=2)
    train_as_installed(harness, tmp_path / "fork", env, report_to="mlflow", max_steps=3, resume=out)
    client = mlflow.MlflowClient(env["MLFLOW_TRACKING_URI"])
    steps = {
        run.info.run_name: [m.step for m in client.get_metric_history(run.info.run_id, "loss")]
        for run in client.search_runs([client.get_experiment_by_name("zerotrain").experiment_id])
    }
    assert steps == {"out": [1, 2], "fork": [3]}


def read_by_wandb(*arguments):
    return json.loads(subprocess.check_output([sys.executable, "-m", "wandb", "leet", *arguments]))


def test_wandb_by_the_configs_section(harness, tmp_path, out):
    config = product.write_json(
        tmp_path / "ds.json", {"wandb": {"enabled": True, "project": "tides"}}
    )
    train_as_installed(harness, out, {}, config=config, max_steps=2)
    run = train_as_installed(harness, out, {}, config=config, max_steps=5, resume="auto")
    parts = sorted(out.glob("wandb/offline-*"))
    histories = [read_by_wandb("history", "--keys", "loss,step", part) for part in parts]
    (tracked,) = {(history["run_id"], history["source"]["project"]) for history in histories}
    assert tracked[1] == "tides"
    rows = [row for history in histories for row in history["rows"]]
    assert [(row["step"], row["loss"]) for row in rows] == list(enumerate(run.column("loss"), 1))


@pytest.mark.parametrize("fault", ["store", "client"])
def test_a_tracker_that_fails_does_not_stop_training(harness, tmp_path, out, fault):
    env = {"MLFLOW_TRACKING_URI": "nonsense://store"}
    if fault == "client":
        (tmp_path / "broken").mkdir()
        (tmp_path / "broken/mlflow.py").write_text("raise ModuleNotFoundError(name='mlflow')")
        env["PYTHONPATH"] = f"{tmp_path / 'broken'}:{product.PACKAGE['PYTHONPATH']}"
    run = train_as_installed(harness, out, env, report_to="mlflow", max_steps=3)
    assert len(run.metrics) == 3 and run.log.count("training goes on without mlflow") == 1
    assert ("zerotrain[mlflow]" in run.log) == (fault == "client")


def test_the_bare_program_says_what_to_install(harness, out):
    run = product.train(out, **harness.flags(report_to="wandb", max_steps=1))
    assert "zerotrain[wandb]" in run.log and run.weights
