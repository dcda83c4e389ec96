"""Runs a script of real DeepSpeed on CPU ranks."""

import os
import subprocess
import sys
from pathlib import Path

import product


def run(script, root, cases, ranks):
    """The script is given `root`, in which it finds the cases as cases.json."""
    product.write_json(root / "cases.json", cases)
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launch += ["--standalone", "--local-addr=127.0.0.1"]
    # DeepSpeed compiles its CPU optimizers with the ninja that lies beside Python.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [*launch, script, root],
        env=os.environ | {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "PATH": path},
        capture_output=True,
        text=True,
        timeout=420,
    )
    assert done.returncode == 0, done.stderr[-6000:]
