"""Rows of a quantized table, as an embedding that is tied to the output layer takes them."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from .._api.quantize import dequantize
from .._api.quantized import Quantized
from .._spec import Array
from . import _factors as factors
from ._products import placed_as
from ._views import View


def looked_up(table: View, equation: Any, indices: Array) -> Array | None:
    """The result of a `gather`, if it takes whole rows. Only those are dequantized."""
    q, params, result = table.source, equation.params, equation.outvars[0].aval
    if not isinstance(q, Quantized) or q.ndim != 2 or table.axes != factors.axes_of(q.shape):
        return None
    numbers = params["dimension_numbers"]
    of_rows = jax.lax.GatherDimensionNumbers((result.ndim - 1,), (0,), (0,))
    if numbers != of_rows or tuple(params["slice_sizes"]) != (1, q.shape[1]) or q.layout != "row":
        return None

    def look_up(q: Quantized, indices: Array) -> Array:
        # The same gather of the rows' numbers treats an index that is out of range as the program would.
        row_numbers = jnp.arange(len(q), dtype=jnp.int32)[:, None]
        rows = jax.lax.gather(row_numbers, indices, numbers, (1, 1), mode=params["mode"], fill_value=-1)
        values = dequantize(_with_scales_for_each_row(q)[rows.ravel()]).astype(result.dtype)
        fill = jnp.nan if params["fill_value"] is None else params["fill_value"]
        return jnp.where(rows < 0, jnp.asarray(fill, result.dtype), values.reshape(result.shape))

    return placed_as(result, look_up, q, indices)


def _with_scales_for_each_row(q: Quantized) -> Quantized:
    """XLA repeats only the scales that are then gathered."""
    if q.scheme.block is None or q.scheme.block[0] == 1:
        return q
    (height, width), result = q.scheme.block, q._twin()
    block_of_row = jnp.arange(len(q)) // (height or len(q))
    result.scheme, result.scales = replace(q.scheme, block=(1, width)), q.scales[block_of_row]
    result.zero_points = None if q.zero_points is None else q.zero_points[block_of_row]
    return result
