"""Rows of a quantized table, as an embedding that is tied to the output layer takes them."""

from typing import Any

import jax
import jax.numpy as jnp

from .._api.quantized import Quantized
from .._spec import Array
from . import _factors as factors
from ._products import placed_as
from ._tables import dequantized_rows, is_table
from ._views import View


def looked_up(table: View, equation: Any, indices: Array) -> Array | None:
    """The result of a `gather`, if it takes whole rows. Only those are dequantized."""
    q, params, result = table.source, equation.params, equation.outvars[0].aval
    if not is_table(q) or table.axes != factors.axes_of(q.shape):
        return None
    numbers = params["dimension_numbers"]
    columns_stay_last = 1 not in numbers.collapsed_slice_dims and result.ndim - 1 in numbers.offset_dims
    takes_rows = tuple(params["slice_sizes"]) == (1, q.shape[1]) and not numbers.operand_batching_dims
    if not takes_rows or not columns_stay_last:
        return None

    def look_up(q: Quantized, indices: Array) -> Array:
        # The same gather of the rows' numbers treats an index that is out of range as the program would.
        row_numbers = jnp.arange(len(q), dtype=jnp.int32)[:, None]
        rows = jax.lax.gather(row_numbers, indices, numbers, (1, 1), mode=params["mode"], fill_value=-1)
        values = table.cast(dequantized_rows(q, rows.ravel()))
        fill = jnp.nan if params["fill_value"] is None else params["fill_value"]
        return jnp.where(rows < 0, jnp.asarray(fill, result.dtype), values.reshape(result.shape))

    return placed_as(result, look_up, q, indices)
