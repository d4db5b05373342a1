"""What is measured: named tensors, each read only when its turn comes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from .._spec import Array, Shape

_TOKENS, _CHANNELS, _OUTLIER_CHANNELS = 256, 4096, 32
_OUTLIER_GAINS = (10, 30, 100)


class Tensor(NamedTuple):
    name: str
    shape: Shape
    read: Callable[[], Array]
    unfit: str | None = None  # why it is passed over, where the header alone shows that


class Dataset(NamedTuple):
    name: str
    tensors: list[Tensor]
    built_in: bool = False


def built_in_dataset() -> Dataset:
    shape = (_TOKENS, _CHANNELS)
    tensors = [Tensor(f"outliers_x{gain}", shape, partial(_activations, gain)) for gain in _OUTLIER_GAINS]
    name = f"built-in activations ({_TOKENS} x {_CHANNELS}, {_OUTLIER_CHANNELS} outlier channels)"
    return Dataset(name, tensors, built_in=True)


def _activations(gain: int) -> Array:
    """Normal values, with a few channels far larger in every token, as in a language model."""
    rng = np.random.default_rng(gain)
    x = rng.standard_normal((_TOKENS, _CHANNELS), np.float32)
    x[:, rng.choice(_CHANNELS, _OUTLIER_CHANNELS, replace=False)] *= gain
    return x
