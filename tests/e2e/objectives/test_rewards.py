"""Rewards: the built-in ones, functions in a file, and functions of the calling program."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import letters
import product
import pytest
import rollouts

sys.path.insert(0, product.PACKAGE["PYTHONPATH"])
zerotrain = pytest.importorskip("zerotrain")

SMALL = {"objective": "grpo", "num_generations": 3, "max_new_tokens": 6, "no_shuffle": True}
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}]
RECORDS = [
    {"prompt": "Count: ", "answer": "7", "tests": {"big": 2**70, "cases": [1.0, None]}},
    {"prompt": CHAT, "answer": "4", "completions": "the record's own"},
]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewards")
    model = letters.save(folder / "model", weights=True)
    return {"model": model, "data": product.write_jsonl(folder / "d.jsonl", RECORDS), **SMALL}


def test_a_function_gets_what_trl_gives_it(flags, tmp_path, out):
    (tmp_path / "neighbour.py").write_text("SCALE = 2")
    file = rollouts.reward_file(
        tmp_path,
        f"""
        import json, subprocess, sys
        import numpy, neighbour

        def record(trainer_state, log_metric, log_extra, **keywords):
            json.dump(keywords | vars(trainer_state), open({str(tmp_path / "seen.json")!r}, "w"))
            print('{{"rewards": []}}\\x1b[2J', "x" * 200_000, sys.stdin.read())
            subprocess.run("echo from a child; cat", shell=True)
            log_metric("calls", 1)
            log_extra("place", range(6))
            return numpy.arange(6) * neighbour.SCALE

        async def later(completions):
            return [None, True] * 3

        if __name__ == "__main__":
            raise SystemExit("this is not for an import")
        """,
    )
    rewards = [f"{file}:record", f"{file}:later"]
    more = {"reward_weights": "1,-0.5", "micro_batch": 2, "log_completions": True}
    with_numpy = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    run = product.train(out, reward=rewards, env=with_numpy, **flags, **more)
    lines, seen = rollouts.read_completions(out), json.loads((tmp_path / "seen.json").read_text())
    texts = [line["completion"] for line in lines]
    assert seen == {
        "prompts": ["Count: "] * 3 + [CHAT] * 3,
        "completions": texts[:3] + [[{"role": "assistant", "content": text}] for text in texts[3:]],
        "completion_ids": [line["completion_ids"] for line in lines],
        "answer": ["7"] * 3 + ["4"] * 3,
        "tests": [RECORDS[0]["tests"]] * 3 + [None] * 3,
        "record_completions": [None] * 3 + ["the record's own"] * 3,
        "global_step": 0,
        "max_steps": 1,
    }
    assert [line["reward"] for line in lines] == [0, 1.5, 4, 5.5, 8, 9.5]
    assert [line["logged"]["place"] for line in lines] == list(range(6))
    assert (run.metrics[0]["rewards/later"], run.metrics[0]["logged/calls"]) == (1, 1)
    assert "from a child" in run.log and "\x1b" not in run.log


def test_the_built_in_rewards_need_no_python(flags, out):
    rewards = ["number", "exact", r"regex:^[^\d]*\d", "regex:a|b"]
    more = {"num_generations": 200, "max_new_tokens": 1, "log_completions": True}
    run = product.train(out, reward=rewards, env={"PATH": "/none"}, **flags | more)
    lines = rollouts.read_completions(out)
    for line, record in zip(lines, [RECORDS[0]] * 200 + [RECORDS[1]] * 200, strict=True):
        text, is_right = line["completion"], line["completion"] == record["answer"]
        assert line["rewards"] == {
            "number": is_right,
            "exact": is_right,
            "regex": text.isdigit(),
            "regex_2": text in ("a", "b"),
        }
    assert run.metrics[0]["rewards/regex"] > 0


FAULTS = {
    "raises": ("1 / 0", ["raised an exception", "line 6, in faulty", "ZeroDivisionError"]),
    "nan": ("return [float('nan')] * 3", ["returned nan for the answer"]),
    "count": ("return [1, 2]", ["returned 2 values for 3 answers"]),
    "no list": ("return 1.0", ["returned 1.0. It must return a list"]),
    "exits": ("os._exit(7)", ["exited with status 7"]),
    "crashes": ("ctypes.string_at(0)", ["signal 11 (Segmentation fault)\n", "line 6 in faulty"]),
    "hangs": ("re.match('(a+)+$', 'a' * 99 + 'b')", ["no result within 3 s", "line 6 in faulty"]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gives_one_error_and_a_checkpoint(flags, tmp_path, out, fault):
    code = """
        import ctypes, os, re
        def faulty(trainer_state, **_):
            if trainer_state.global_step < 2:
                return [0, 1, 2]
            {}
            return [0, 1, 2]
        """
    statement, causes = FAULTS[fault]
    file = rollouts.reward_file(tmp_path, code.format(statement))
    more = {
        "reward": f"{file}:faulty",
        "max_steps": 3,
        "nproc": 2,
        "set": "train_batch_size=1",
        "reward_timeout": "3s",
    }
    more["set"] = [more["set"], f"{product.SP}=2"]
    log = product.run("train", output=out, status=2, timeout="2s", **flags, **more).stderr
    assert product.the_error(log).count("the reward faulty ") == 1
    assert all(cause in log.partition("error: ")[2] for cause in causes), log
    assert (out / "checkpoints/step-2").exists()
    rollouts.reward_file(tmp_path, code.format("pass"))
    assert product.train(out, resume="auto").column("step") == [1, 2, 3]


@pytest.mark.parametrize(
    ("code", "reward", "cause"),
    [
        ("def good(**_): pass", "FILE:god", "is not among the functions there: good"),
        ("import no_such_module", "FILE:f", "No module named 'no_such_module'"),
        ("def f(:", "FILE:f", "SyntaxError"),
        ("def f(solution): pass", "FILE:f", "takes solution, but it can be given only prompts,"),
        ("", "FILE", "FILE.py:FUNCTION"),
        ("", "missing.py:f", "missing.py, which is not a file"),
        ("", "accuracy", "the reward accuracy is unknown"),
        ("", "regex:(", "--reward regex:("),
    ],
)
def test_a_reward_that_cannot_be_used(flags, tmp_path, out, code, reward, cause):
    reward = reward.replace("FILE", str(rollouts.reward_file(tmp_path, code)))
    log = product.run("train", output=out, reward=reward, status=2, **flags).stderr
    assert product.the_error(log) and cause in log


@product.needs_package
def test_functions_of_the_python_program(flags, out):
    seen = []

    def timed(completions, answer, **_):
        signal.signal(
            signal.SIGALRM, signal.SIG_DFL
        )  # as math-verify does; only the main thread may
        seen.extend(answer)
        return [len(str(one)) for one in completions]

    rewards = [timed, "number", lambda prompts: range(len(prompts))]
    run = zerotrain.train(
        output=out, reward=rewards, micro_batch=1, **product.DEVICE_FLAGS | flags | {"nproc": 2}
    )
    assert seen == ["7"] * 3 + ["4"] * 3
    assert run.metrics[0]["rewards/lambda"] == 2.5 and run.metrics[0]["rewards/timed"] > 0


@product.needs_package
@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [
        (lambda: 1 / 0, zerotrain.InputError, "(?s)in faulty.*ZeroDivisionError"),
        (lambda: time.sleep(99), zerotrain.InputError, "(?s)no result within 1 s.*in faulty"),
        (lambda: os.kill(os.getpid(), signal.SIGINT) or time.sleep(99), KeyboardInterrupt, None),
    ],
    ids=["raises", "hangs", "interrupted"],
)
def test_a_fault_in_the_python_program_saves_the_work(request, flags, out, fault, error, cause):
    # A job in the background ignores Ctrl-C.
    on_ctrl_c = signal.default_int_handler if error is KeyboardInterrupt else signal.SIG_IGN
    earlier = signal.signal(signal.SIGINT, on_ctrl_c)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))

    def faulty(trainer_state):
        return fault() if trainer_state.global_step else [0, 1, 2]

    with pytest.raises(error, match=cause):
        zerotrain.train(output=out, reward=faulty, reward_timeout=1, **product.DEVICE_FLAGS | flags)
    assert (out / "checkpoints/step-1").exists()
    assert "must pass it again" in product.refusal("train", output=out, resume="auto")
