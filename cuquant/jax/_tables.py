"""Dequantizes some rows of a matrix, and no others."""

from dataclasses import replace
from typing import TypeGuard

import jax.numpy as jnp

from .._api.quantize import dequantize
from .._api.quantized import Quantized
from .._spec import Array


def is_table(weight: object) -> TypeGuard[Quantized]:
    """Whether `dequantized_rows` takes it. Its quantized axis must be the last."""
    return isinstance(weight, Quantized) and weight.ndim == 2 and weight.layout == "row"


def dequantized_rows(table: Quantized, rows: Array) -> Array:
    return dequantize(_with_scales_for_each_row(table)[rows])


def _with_scales_for_each_row(q: Quantized) -> Quantized:
    """XLA repeats only the scales that are then gathered."""
    if q.scheme.block is None or q.scheme.block[0] == 1:
        return q
    (height, width), result = q.scheme.block, q._twin()
    block_of_row = jnp.arange(len(q)) // (height or len(q))
    result.scheme, result.scales = replace(q.scheme, block=(1, width)), q.scales[block_of_row]
    result.zero_points = None if q.zero_points is None else q.zero_points[block_of_row]
    return result
