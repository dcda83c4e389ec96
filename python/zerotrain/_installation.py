"""Where the program is, and what it needs of this environment."""

import json
import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

from .errors import ZerotrainError

PACKAGE = Path(__file__).parent
PROGRAM = PACKAGE / "bin" / "zerotrain"
BUILT_WITH: dict[str, str] = json.loads((PACKAGE / "built-with.json").read_text())


def folder_of(package: str) -> Path | None:
    """Finds a package without importing it, since importing torch would take seconds."""
    spec = find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def check_torch() -> None:
    """Checks torch's release. A mismatch would otherwise end in an undefined-symbol error."""
    release, cuda = BUILT_WITH["torch"], BUILT_WITH["cuda"]
    found = "no torch"
    if torch := folder_of("torch"):
        facts = runpy.run_path(str(torch / "version.py"))
        if facts["__version__"].startswith(f"{release}.") and (
            not cuda or f"{facts['cuda']}".startswith(f"{cuda}.")
        ):
            return
        found = f"torch {facts['__version__']}"
    raise ZerotrainError(
        f"this zerotrain was built for torch {release}{cuda and f' with CUDA {cuda}'}, and this "
        f"environment has {found}. Install that release, or build zerotrain for yours "
        "with `pip install --no-build-isolation`"
    )


def environment() -> dict[str, str]:
    """The program's environment. Raises ZerotrainError if the program cannot run here."""
    check_torch()
    variables = {**os.environ, "ZEROTRAIN_PYTHON": sys.executable}
    # The program finds the libraries of packages beside this one, but not of an outer environment.
    libraries = []
    if (torch := folder_of("torch")) and torch.parent != PACKAGE.parent:
        libraries += [torch / "lib", *torch.parent.glob("nvidia/*/lib")]
    if (arrow := folder_of("pyarrow")) and arrow.parent != PACKAGE.parent:
        libraries.append(arrow)
    if libraries:
        paths = [variables.get("LD_LIBRARY_PATH"), *map(str, libraries)]
        variables["LD_LIBRARY_PATH"] = ":".join(filter(None, paths))
    return variables
