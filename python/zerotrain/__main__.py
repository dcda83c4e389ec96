"""The `zerotrain` command."""

import os
import sys

from ._installation import PROGRAM, environment
from .errors import ZerotrainError


def main() -> None:
    try:
        os.execve(PROGRAM, ["zerotrain", *sys.argv[1:]], environment())
    except ZerotrainError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
