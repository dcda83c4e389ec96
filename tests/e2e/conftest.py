import contextlib
import functools
import os
import subprocess
from dataclasses import replace

import oracle
import product
import pytest
import tiny
import tokenizers
import torch
import transformers
from namespaces import Hosts

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the long tests")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def fail_an_unexplained_skip(report):
    """In CI, a missing oracle, model or tool must not pass for success."""
    if os.environ.get("CI") and report.skipped:
        file, line, reason = report.longrepr
        if product.MACHINE_LIMIT not in reason:
            report.outcome = "failed"
            report.longrepr = f"{file}:{line}: CI does not allow this skip. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_an_unexplained_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_an_unexplained_skip((yield))


class Harness:
    """Tiny models, their data and the oracle's results, each made once."""

    def __init__(self, folder):
        self.folder = folder
        self.samples = tiny.make_samples()
        self.data = product.write_jsonl(folder / "data.jsonl", self.samples)
        self.model = functools.cache(self._model)
        self._trained = functools.cache(self._train_with_pytorch)

    def _model(self, name="llama"):
        tiny.make_model(name).save_pretrained(self.folder / name)
        # A token for each printable ASCII byte, and for what else fits.
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        letters = ["Ġ", "Ċ", *alphabet][: tiny.VOCABULARY]
        tokenizer = tokenizers.Tokenizer(
            tokenizers.models.BPE({letter: i for i, letter in enumerate(letters)}, [])
        )
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.save(str(self.folder / name / "tokenizer.json"))
        return self.folder / name

    def _drawn(self, name, seed):
        folder = self.folder / f"{name}-seed-{seed}"
        if not folder.exists():
            tiny.make_model(name, seed).save_pretrained(folder)
        return folder

    def _train_with_pytorch(self, model, recipe):
        return oracle.train(oracle.load(model), self.samples, recipe)

    def reference(self, name, recipe):
        return self._trained(self.model(name), recipe)

    def flags(self, name="llama", **flags):
        """The model and the data, which are the only flags that `train` needs besides an output."""
        return {"model": self.model(name), "data": self.data, **flags}

    def train(self, output, name="llama", recipe=None, stage=3, settings=None, **flags):
        """Runs zerotrain with the recipe. `settings` are config keys, by dotted path."""
        recipe = recipe or oracle.Recipe()
        config = {
            "train_batch_size": recipe.batch,
            "gradient_clipping": recipe.clip,
            "optimizer": {
                "type": recipe.optimizer,
                "params": recipe.optimizer_parameters,
            },
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 5000},
            "bf16": {"enabled": recipe.dtype == "bf16"},
            "fp16": {"enabled": recipe.dtype == "fp16", "loss_scale": recipe.loss_scale},
        }
        for key, value in (settings or {}).items():
            *sections, last = key.split(".")
            functools.reduce(lambda at, s: at.setdefault(s, {}), sections, config)[last] = value
        if flags.get("grad_accum", 1) > 1:  # or these few tokens would all go into one pass
            flags.setdefault("pass_tokens", 0)
        flags = {"max_steps": recipe.steps, "no_shuffle": True, **flags}
        return product.train(output, config, **self.flags(name, **flags))

    def check(self, output, name="llama", recipe=None, precision=None, **options):
        """Trains, and compares with the oracle. `precision` is the lowest that the run uses."""
        recipe = recipe or oracle.Recipe()
        run = self.train(output, name, recipe, **options)
        exact = self.reference(name, replace(recipe, dtype="fp32", loss_scale=1))
        precision = precision or recipe.dtype
        if precision == "fp32":
            oracle.assert_matches(oracle.trajectory_of(run), exact)
        else:
            pytorch = self.reference(name, replace(recipe, dtype=precision))
            oracle.assert_as_accurate(oracle.trajectory_of(run), pytorch, exact)
        return run

    def check_four_models(self, folder, name, recipe, **options):
        """Trains four random models of one shape in 16 bits, and bounds their errors. One model's
        error is partly luck: with any kernel, it is from a third to five times PyTorch's."""
        ours, pytorch, exact = [], [], []
        in_fp32 = replace(recipe, dtype="fp32", loss_scale=1)
        for seed in range(4):
            model = self._drawn(name, seed)
            run = self.train(folder / f"out-{seed}", name, recipe, model=model, **options)
            ours.append(oracle.trajectory_of(run))
            pytorch.append(self._trained(model, recipe))
            exact.append(self._trained(model, in_fp32))
        oracle.assert_as_accurate(*map(oracle.joined, (ours, pytorch, exact)))
        oracle.assert_none_stands_out(ours, pytorch, exact)
        return run


@pytest.fixture(scope="session")
def harness(tmp_path_factory):
    return Harness(tmp_path_factory.mktemp("harness"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def hosts():
    with contextlib.ExitStack() as stack:
        try:
            made = Hosts(stack)
        except FileNotFoundError:
            pytest.skip("iproute2 is not installed")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(product.machine_limit(f"network namespaces cannot be made: {error}"))
        yield made
