"""What is measured: named tensors, each read only when its turn comes."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._formats.schemes import BLOCK_SIDES
from .._integers import align, ceil_div
from .._spec import Array, Shape

_TOKENS, _CHANNELS, _OUTLIER_CHANNELS = 256, 4096, 32
_OUTLIER_GAINS = (10, 30, 100)


class Tensor(NamedTuple):
    name: str
    shape: Shape
    # Given a namespace that it may use, and a size: its values in turn, in whole blocks of any scheme.
    slabs: Callable[[Any, int], Iterable[Array]]
    unfit: str | None = None  # why it is passed over, where the header alone shows that


class Dataset(NamedTuple):
    name: str
    tensors: list[Tensor]
    built_in: bool = False


def slab_shapes(shape: Shape, size: int) -> Iterator[Shape]:
    """Of consecutive pieces of about `size` values: whole matrices, or rows that cut no scheme's blocks."""
    if len(shape) < 2 or math.prod(shape) <= size:
        yield shape
        return
    batches, (rows, cols) = math.prod(shape[:-2]), shape[-2:]
    if step := size // (rows * cols):
        yield from ((min(step, batches - at), rows, cols) for at in range(0, batches, step))
        return
    step = align(ceil_div(size, cols), max(BLOCK_SIDES))
    yield from ((min(step, rows - at), cols) for _ in range(batches) for at in range(0, rows, step))


def built_in_dataset() -> Dataset:
    shape = (_TOKENS, _CHANNELS)
    tensors = [Tensor(f"outliers_x{gain}", shape, partial(_activations, gain)) for gain in _OUTLIER_GAINS]
    name = f"built-in activations ({_TOKENS} x {_CHANNELS}, {_OUTLIER_CHANNELS} outlier channels)"
    return Dataset(name, tensors, built_in=True)


def _activations(gain: int, xp: Any, size: int) -> list[Array]:
    """Normal values, with a few channels far larger in every token, as in a language model."""
    rng = np.random.default_rng(gain)
    x = rng.standard_normal((_TOKENS, _CHANNELS), np.float32)
    x[:, rng.choice(_CHANNELS, _OUTLIER_CHANNELS, replace=False)] *= gain
    return [x]
