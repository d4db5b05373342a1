"""What the commands say beside their results."""

import sys


def warn(message: str) -> None:
    print("cuquant:", message, file=sys.stderr)
