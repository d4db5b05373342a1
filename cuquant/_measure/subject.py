"""An array that is fit to be measured."""

import math
from typing import NamedTuple

import numpy as np

from .._formats.rotations import Rotation, widest_block
from .._spec import Array
from .cost import sum_of_squares
from .sums import arithmetic_on

_SEED = 0
_SAFE_SIGNAL = 2.0**230  # a sum of squares under which no rotation's sums overflow


class Unfit(Exception):
    """What is wrong with an array's values."""


class Subject(NamedTuple):
    array: Array
    signal: float  # the sum of its squares

    @classmethod
    def of(cls, x: Array) -> "Subject":
        x = narrowed(x)
        if not math.isfinite(signal := sum_of_squares(x)):
            raise Unfit("NaN or infinity")
        return cls(x, signal)


def usual_rotation(width: int, signal: float) -> Rotation:
    """Its block is 1, which mixes nothing, where no other will do."""
    return Rotation(widest_block(width) if signal < _SAFE_SIGNAL else 1, _SEED)


def narrowed(x: Array) -> Array:
    """float64 as the float32 that `quantize` takes it for."""
    if x.dtype != np.float64:
        return x
    with arithmetic_on(x):
        narrow = x.astype(np.float32)
        overflowed = (abs(narrow) == math.inf).any() and (abs(x) < math.inf).all()
        if overflowed or (x.any() and not narrow.any()):
            raise Unfit("outside float32's range")
    return narrow
