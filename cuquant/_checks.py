"""Checks of the plain arguments that several functions take."""

from collections.abc import Collection
from numbers import Integral, Real

import numpy as np


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def checked_number(value: object, name: str) -> float:
    """One that float32 can hold, or come close to."""
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not abs(int(value) if isinstance(value, Integral) else float(value)) <= float(
        np.finfo(np.float32).max
    ):
        raise ValueError(f"{name} must be finite in float32, got {value}")
    return float(value)


def checked_seed(seed: object, name: str, kinds: str = "an integer") -> int:
    if not isinstance(seed, Integral) or isinstance(seed, bool):
        raise TypeError(f"{name} must be {kinds} or None, got {seed!r}")
    if not 0 <= int(seed) < 2**64:
        raise ValueError(f"{name} must be from 0 to 2^64 - 1, got {seed}")
    return int(seed)
