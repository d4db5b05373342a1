"""The two ends of a model's step: from tokens to vectors, and from logits to tokens."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from .. import _backends
from .._checks import checked_number, checked_seed
from .._formats.dtypes import float_dtype
from .._ops.layers.lookup import Lookup
from .._ops.layers.sampling import Sample
from .._spec import Array
from .fields import Fields
from .products import read_operand
from .rotate import rotate

_HOTTEST = 1e30  # the noise times this stays within float32


def embed(table: Fields | Array, tokens: Array, dtype: Any) -> Array:
    """The rows of a table for int32 tokens of any shape. A token that is out of range gives zeros."""
    is_quantized = isinstance(table, Fields)
    if table.ndim != 2 or (is_quantized and (table.axis % 2 == 0 or table.masked_m is not None)):
        raise ValueError(
            f"table must be a matrix, plain or quantized along its rows with no mask, got {table}"
        )
    reader, inputs = read_operand("table", table)
    operation = Lookup(reader, float_dtype(dtype, "dtype"))
    (rows,) = _backends.run(operation, {**inputs, "rows": tokens.reshape(tokens.size)})
    if is_quantized and table.rotation:
        rows = rotate(rows, table.rotation, inverse=True)
    return rows.reshape(*tokens.shape, rows.shape[1])


class Sampling(NamedTuple):
    """How each sequence's tokens are drawn. These are arrays, so that one graph serves all settings."""

    temperature: Array  # float32. 0 takes the likeliest token
    top_k: Array  # int32. 0 keeps all
    top_p: Array  # float32. 1 keeps all
    seeds: Array  # two uint32 for each sequence

    @classmethod
    def on_host(
        cls,
        batch: int,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> "Sampling":
        """Check a user's settings, and give them to so many sequences. With no seed, each call draws one."""
        if not 0 <= checked_number(temperature, "temperature") <= _HOTTEST:
            raise ValueError(f"temperature must be from 0 to {_HOTTEST}, got {temperature}")
        if top_k is not None and (not isinstance(top_k, Integral) or isinstance(top_k, bool)):
            raise TypeError(f"top_k must be an integer or None, got {top_k!r}")
        if top_k is not None and top_k < 1:
            raise ValueError(f"top_k must be at least 1, or None to keep every token, got {top_k}")
        if top_p is not None and not 0 < checked_number(top_p, "top_p") <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, or None, got {top_p}")
        entropy = np.random.SeedSequence(None if seed is None else checked_seed(seed, "seed"))
        return cls(
            np.full(batch, temperature, np.float32),
            np.full(batch, min(top_k or 0, 2**31 - 1), np.int32),
            np.full(batch, top_p or 1, np.float32),
            entropy.generate_state(2 * batch).reshape(batch, 2),
        )


def sample(logits: Array, sampling: Sampling, tokens: Array, lengths: Array) -> tuple[Array, Array]:
    """Draw a token from each row of float32 logits: by temperature, then top-k, then top-p.

    They replace `tokens`, which is ``(batch, 1)``, and `lengths` grow by 1. Both are int32, are written in
    place unless they are JAX's, and are returned. A draw depends on nothing in the other rows.
    """
    inputs = {"logits": logits, **sampling._asdict(), "tokens": tokens, "lengths": lengths}
    tokens, lengths = _backends.run(Sample(), inputs)
    return tokens, lengths
