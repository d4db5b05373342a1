"""A plan's library products as XLA's own dot."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from ..._launch import LibraryProduct, Matrix, Plan
from ..._spec import Array

_LAST_AXES = ((1,), (1,)), ((), ())


def matrices(plan: Plan) -> list[Matrix]:
    """All that the plan's library products read and write."""
    return [matrix for step in plan.steps if isinstance(step, LibraryProduct) for matrix in step if matrix]


def typed_scratch(scratch: jax.ShapeDtypeStruct, matrix: Matrix) -> jax.ShapeDtypeStruct:
    """Give scratch the dtype of the matrix in it, since XLA would copy bytes to read them as wider values."""
    size = scratch.size * scratch.dtype.itemsize
    return jax.ShapeDtypeStruct((size // matrix.dtype.itemsize,), matrix.dtype)


def multiply(product: LibraryProduct, buffers: Mapping[int, Array]) -> Array:
    """The rows of the result, with their padding. Each buffer must have its matrix's dtype."""

    def values(matrix: Matrix) -> Array:
        return buffers[matrix.slot].reshape(matrix.rows, -1)[:, : matrix.cols]

    out = product.out
    sums = jax.lax.dot_general(
        values(product.a),
        values(product.b),
        _LAST_AXES,
        precision=jax.lax.Precision.DEFAULT,  # whatever the caller has set for its own products
        preferred_element_type=out.dtype,
    )
    if product.bias:
        sums += values(product.bias)
    return jnp.pad(sums, ((0, 0), (0, out.pitch - out.cols)))
