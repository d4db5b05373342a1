"""The residual streams of the original model and of the quantized one, and what a layer should learn of them.

Each layer is fitted to give the original's outputs from the inputs that the quantized layers before it give.
So it makes up for some of their errors, and errors add up more slowly with depth.
"""

import math
from dataclasses import dataclass

from .._calibration.statistics import Statistics
from .._formats.dtypes import FLOAT32
from .._spec import Array
from .running import Runner

_FIRST_TOKENS_SHARE = 1 / 16  # of the squared errors of a window


@dataclass
class Batch:
    """Some windows. Each stream is replaced as a block has run, which frees the one before."""

    original: Array
    quantized: Array
    half: int  # of the text


def rows_of(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])


def weighted(rows: Array, weights: Array) -> Array:
    """Multiply each row by its float32 weight, and keep the dtype."""
    return (rows.astype(FLOAT32, copy=False) * weights[:, None]).astype(rows.dtype, copy=False)


def difference(a: Array, b: Array) -> Array:
    return rows_of(
        (a.astype(FLOAT32, copy=False) - b.astype(FLOAT32, copy=False)).astype(a.dtype, copy=False)
    )


def attention_paid(runner: Runner, stream: Array) -> Array:
    """What an error in each token weighs by its place. All of a window's tokens attend much to its first."""
    windows, tokens, _ = stream.shape
    weights = runner.xp.ones((windows, tokens), FLOAT32)
    weights[:, 0] = math.sqrt(max(tokens * _FIRST_TOKENS_SHARE, 1))
    return weights.reshape(-1)


def importance(runner: Runner, stream: Array) -> Array:
    """What an error in each token's stream weighs, once the next norm has divided by the token's size.

    A few tokens are hundreds of times larger than the rest, and would otherwise be all that a layer fits.
    """
    wide = rows_of(stream).astype(FLOAT32, copy=False)
    return attention_paid(runner, stream) * ((wide * wide).mean(axis=1) + runner.config.eps) ** -0.5


def normed_inputs(runner: Runner, batch: Batch, norm: Array) -> tuple[Array, Array]:
    """What a layer after this norm gets, and what that lacks of the original's."""
    inputs = runner.normed(batch.quantized, norm)
    return rows_of(inputs), difference(runner.normed(batch.original, norm), inputs)


def of_reader(
    runner: Runner, batches: list[Batch], norm: Array, weight: Array, makes_keys: bool = False
) -> Statistics:
    """The statistics of a weight that reads the stream through a norm."""
    statistics = Statistics()
    for batch in batches:
        inputs, lack = normed_inputs(runner, batch, norm)
        if makes_keys:
            inputs, lack = (weighted(rows, attention_paid(runner, batch.original)) for rows in (inputs, lack))
        statistics.add(inputs)
        statistics.add_shortfall(inputs, lack, batch.half)
    statistics.carry_through(weight)
    return statistics
