"""A product's derivatives in its plain operands and its bias. Each is a product again."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeAlias

from ..._formats.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ..._spec import Array, Arrays
from ..base import Operation
from ..cast.options import MASK
from . import experts
from .experts import GROUP_SIZES
from .product import Matmul, inputs_of

Run: TypeAlias = Callable[[Operation, Arrays], Sequence[Array]]


def tangent_terms(
    xp: Any, run: Run, product: Matmul, inputs: Arrays, tangents: Arrays, rows: int
) -> list[Array]:
    """The result's tangent is their sum, once each has its shape and then its dtype."""
    if GROUP_SIZES in inputs and "b" in tangents:
        raise TypeError(
            "matmul has no derivative in b under group_sizes: use cuquant.jax.ragged_dot, or stop_gradient"
        )
    factors = {name: array for name, array in inputs.items() if name != "bias"}
    return [
        experts.bias_of_rows(xp, inputs, tangent.astype(FLOAT32), rows)
        if name == "bias"
        else run(product, {**factors, name: tangent})[0]
        for name, tangent in tangents.items()
    ]


def cotangent(
    xp: Any, run: Run, product: Matmul, inputs: Arrays, side: str, like: Any, dy: Array, merges: bool
) -> Array:
    """Of the operand on this side, with the type of `like`. With `merges`, batches may become rows."""
    # A wider result's cotangent may lie outside float16's range.
    working = BFLOAT16 if product.working == FLOAT16 != dy.dtype else product.working
    name = "b" if side == "a" else "a"
    if reader := product.readers[name]:
        own = inputs_of(name, inputs)
        *batch, rows, cols = range(own["codes"].ndim)
        (other,) = run(reader._replace(dtype=working, order=(*batch, cols, rows)), own)
    else:
        other = inputs[name]
    if MASK.name in inputs:  # the other rows hold anything, and have no effect
        live = experts.live_rows(xp, inputs, dy.shape[-2])
        dy = xp.where(live, dy, 0)
        other = xp.where(live, other, 0) if side == "b" else other
    if side == "b" and merges and prod(like.shape[:-2]) == 1:
        # One sum over all the rows, and not a result a batch.
        dy, other = (x.reshape(prod(x.shape[:-1]), x.shape[-1]) for x in (dy, other))
    dy = dy if side == "a" else dy.mT
    shape = (*[1] * (dy.ndim - like.ndim), *like.shape)[-dy.ndim :]
    broadcast = tuple(axis for axis in range(dy.ndim - 2) if shape[axis] != dy.shape[axis])
    backward = Matmul(None, None, working, FLOAT32 if broadcast else like.dtype)
    (result,) = run(
        backward, {"a": dy, "b": other.mT} | {n: x for n, x in inputs.items() if n == GROUP_SIZES}
    )
    return (result.sum(broadcast) if broadcast else result).astype(like.dtype).reshape(like.shape)
