"""The order in which a weight's columns are rounded, and how each passes its error on to the later ones.

Rounding changes a row of the weight by `d`, and the squared error of its products by ``d @ gram @ d``. If
``factor @ factor.T`` is the inverse of `gram`, and ``d = factor @ errors``, that is the sum of the squares of
`errors`. With a lower triangular factor, each column in turn can make its own term as small as its codes
allow. This is GPTQ (Frantar et al., 2022).
"""

from typing import Any, NamedTuple

import numpy as np

from .._spec import Array
from .libraries import is_known_not_finite
from .statistics import Statistics

# Damping adds a share of the inputs' mean energy to each. Few samples leave directions unseen, and need more.
_LEAST_DAMPING = 0.01
_DAMPING_OF_SQUARE_INPUTS = 0.75  # with as many rows as columns. Twice the rows need half of it
_MORE_DAMPING = 10
_WIDEST_INVERTED = 1024


class NotFinite(ValueError):
    """Of a layer's inputs."""


class Factored(NamedTuple):
    order: Array  # of the columns
    gram: Array  # damped, and for the columns in that order
    factor: Array
    mean_energy: Array  # which the sums were divided by


def factored(xp: Any, statistics: Statistics, block_width: int) -> Factored:
    """Factor the inputs' sums. The columns of each block stay together."""
    if is_known_not_finite(statistics.gram):
        raise NotFinite("inputs must hold no NaN or infinity, and the sums of their squares must fit float32")
    energies = xp.diagonal(statistics.gram)
    order = _by_energy(xp, energies, block_width)
    mean_energy = xp.maximum(energies.mean(), np.finfo(np.float32).tiny)
    gram = statistics.gram[order[:, None], order] / mean_energy

    damping = max(_LEAST_DAMPING, _DAMPING_OF_SQUARE_INPUTS * len(order) / statistics.rows)
    while True:  # no entry exceeds the width, so this ends once the damping passes the width's square
        damped = gram + damping * xp.eye(len(gram), dtype=np.float32)
        # Cholesky's factor of the reversed matrix, reversed again, is the upper triangular one of the matrix.
        lower = _cholesky(xp, damped[::-1, ::-1])
        if lower is not None:
            return Factored(order, damped, _inverse(xp, lower)[::-1, ::-1].T.copy(), mean_energy)
        damping *= _MORE_DAMPING


def _by_energy(xp: Any, energies: Array, block_width: int) -> Array:
    """The strongest inputs go first, while many columns can still make up for them. A short block is last."""
    width, padding = len(energies), -len(energies) % block_width
    blocks = xp.pad(energies, (0, padding), constant_values=-np.inf).reshape(-1, block_width)
    within = xp.argsort(-blocks, axis=1) + xp.arange(0, width, block_width)[:, None]
    return within[xp.argsort(-blocks.sum(axis=1))].reshape(-1)[:width]


def _cholesky(xp: Any, matrix: Array) -> Array | None:
    """The lower factor, or None if the matrix is not positive definite."""
    try:
        lower = xp.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return None
    return None if is_known_not_finite(xp.diagonal(lower)) else lower


def _inverse(xp: Any, lower: Array) -> Array:
    """Of a triangular matrix. By halves it is a quarter of the work, and nearly all in large products."""
    if len(lower) <= _WIDEST_INVERTED:
        return xp.tril(xp.linalg.inv(lower))
    half = len(lower) // 2
    first, second = _inverse(xp, lower[:half, :half]), _inverse(xp, lower[half:, half:])
    corner = -(second @ lower[half:, :half] @ first)
    top = xp.concatenate([first, xp.zeros(corner.shape[::-1], np.float32)], axis=1)
    return xp.concatenate([top, xp.concatenate([corner, second], axis=1)])
