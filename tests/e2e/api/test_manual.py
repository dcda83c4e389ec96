"""The manual's commands run, its configs are read, its code is the examples', its links hold."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import letters
import product
import pytest
from checkpoint.test_deepspeed_import import saves  # noqa: F401
from checkpoint.test_deepspeed_resume import runs  # noqa: F401
from dummy_weights import write_dummy_model
from jobs import free_port
from runtime.test_gpu_choice import Machine

PAGES = [product.ROOT / "README.md", *sorted(product.ROOT.glob("docs/**/*.md"))]
PROGRAMS = ("zerotrain ", "build/bin/zerotrain ", "torchrun ", "deepspeed ", "mpirun ", "sbatch ")
SLOW_PAGES = {"checkpoints.md", "hosts.md"}  # they start DeepSpeed
# objectives/test_recipe.py runs this page on its published model.
OWN_TEST = product.ROOT / "docs/start/grpo-recipe.md"
# By their manuals: sbatch runs a script with its arguments, srun a command, and ssh a shell.
STAND_INS = {"sbatch": 'exec bash "$@"', "srun": 'exec "$@"', "ssh": "exec sh"}


def commands_in(page):
    lines = page.read_text().replace("\\\n", " ").splitlines()
    return [
        line.strip()
        for line in lines
        if line.startswith("    ") and line.strip().startswith(PROGRAMS)
    ]


def fenced(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def shrunk(command):
    """For a machine with two cores, no GPU and no second host."""
    if " bench " in command:
        return f"{command} --device cpu --shape org/base --seq-len 8 --steps 1".replace(
            "1,2,4", "2"
        )
    command += " --peak-tflops 1" * (
        "wall_clock_breakdown" in command
    )  # which takes long to measure
    command += f" --master-addr 127.0.0.1 --master-port {free_port()}" * ("--hostfile" in command)
    return command + " --dry-run" * ("--nnodes" in command)


@product.cpu_only("it stands in for the GPUs")
@pytest.mark.xdist_group("deepspeed")
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.full] * (page.name in SLOW_PAGES))
        for page in filter(commands_in, PAGES)
        if page != OWN_TEST
    ],
)
def test_commands(harness, request, tmp_path, page):
    links = dict.fromkeys(["org/base", "org/6b", "HuggingFaceTB/SmolLM2-135M"], harness.model())
    links |= {name: product.ROOT / name for name in ("configs", "examples")}
    links |= {"train.jsonl": harness.data, "build/bin": product.BIN}
    links["org/moe"] = harness.model("mixtral")
    links["org/8b"] = write_dummy_model(tmp_path / "8b", "8b", dtype="bfloat16")
    if page.name in ("recipe.md", "grpo.md", "distillation.md", "serving.md"):
        model = letters.save(tmp_path / "letters", weights=True)
        links |= {f"HuggingFaceTB/SmolLM2-135M{kind}": model for kind in ("", "-Instruct")}
    if "ds-output" in page.read_text():
        links["ds-output"] = request.getfixturevalue("saves") / "stage3"
    if "trainer-output" in page.read_text():
        links["trainer-output"] = request.getfixturevalue("runs").output("stage2")
    for name, target in links.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(target)
    if page.name == "hosts.md":
        (tmp_path / "hostfile").write_text(fenced(page, "text")[0])
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    path = f"{tmp_path}:{product.BIN}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = os.environ | Machine(tmp_path).env | {"PATH": path, "DS_ACCELERATOR": "cpu"}
    env |= dict.fromkeys(
        [
            "OMPI_ALLOW_RUN_AS_ROOT",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM",
            "OMPI_MCA_rmaps_base_oversubscribe",
        ],
        "1",
    )
    for command in map(shrunk, commands_in(page)):
        done = subprocess.run(
            command,
            shell=True,
            cwd=tmp_path,
            env=env,
            capture_output=True,
            input="Hello\n",
            errors="replace",
            text=True,
            timeout=product.TIMEOUT_S,
        )
        assert done.returncode == 0, (command, done.stderr)


@product.needs_package
@pytest.mark.parametrize(
    "page", [p for p in PAGES if fenced(p, "python") and p != OWN_TEST], ids=lambda page: page.name
)
def test_python(tmp_path, page):
    (tmp_path / "examples").symlink_to(product.ROOT / "examples")
    letters.save(tmp_path / "HuggingFaceTB/SmolLM2-135M", weights=True)
    (tmp_path / "page.py").write_text("\n".join(fenced(page, "python")))
    done = subprocess.run(
        [sys.executable, "page.py"],
        cwd=tmp_path,
        env=os.environ | product.PACKAGE,
        capture_output=True,
        text=True,
        timeout=product.TIMEOUT_S,
    )
    assert done.returncode == 0, done.stderr


def test_configs(harness, tmp_path):
    for text in (text for page in PAGES for text in fenced(page, "json")):
        config = json.loads(
            text if text.startswith("{") else f'{{"tensor_parallel": {{"autotp_size": 2, {text}}}}}'
        )
        file = product.write_json(tmp_path / "ds.json", config)
        model = harness.model("mixtral" if "expert_parallel" in config else "llama")
        assert "warning" not in product.run("plan", model=model, config=file, nproc=2).stderr


def test_code_is_that_of_the_examples():
    examples = [file.read_text() for file in product.ROOT.glob("examples/*.cpp")]
    snippets = [text for page in PAGES for text in fenced(page, "cpp")]
    assert snippets
    for snippet in snippets:
        assert any(textwrap.indent(snippet, " " * n) in text for text in examples for n in (2, 4))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_scripts_exist(page):
    for script in re.findall(r"scripts/[\w-]+", page.read_text()):
        assert os.access(product.ROOT / script, os.X_OK), script
    for name in re.findall(r"scripts/benchmark ([a-z_]+)", page.read_text()):
        assert list(product.ROOT.glob(f"benchmarks/{name}.*")), name
    for file, heading in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text(errors="replace").lower()
        text = text.replace("'", "")  # as in a heading's anchor
        assert not heading or f"# {heading.replace('-', ' ')}\n" in text, (file, heading)


@pytest.mark.parametrize("command", ["train", "eval", "generate"])
def test_help_has_headings_with_debugging_last(command):
    shown = subprocess.check_output([product.BIN / "zerotrain", command, "--help"], text=True)
    headings = re.findall(r"^([A-Z][\w ]+):$", shown, re.MULTILINE)
    assert headings[:2] == ["Options", "Model"] and headings[-1] == "Debugging"
    assert "--no-fused-kernels" in shown.split("Debugging:")[1]
