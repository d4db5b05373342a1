"""Rotations by Hadamard matrices."""

from typing import Any

import numpy as np

from .._backends.foreign import keeps_type
from .._formats.matrices import Transform, order_of
from .._formats.rotations import Rotation, checked_width, resolved
from .._ops import Hadamard
from .._spec import Array
from .axes import moved_last, run_and_move_back


@keeps_type
def rotate(
    x: Array,
    rotation: Rotation = Rotation(),  # noqa: B008
    *,
    axis: int = -1,
    inverse: bool = False,
    out: Array | None = None,
) -> Array:
    """Rotate each block of an axis, which spreads outliers and keeps norms and inner products.

    Nothing is padded. Sums are taken in float32 and rounded once.

    Parameters
    ----------
    x : array
        float16, bfloat16 or float32. float64 is treated as float32.
    rotation : Rotation
    axis : int
    inverse : bool
        Undo the rotation, by its transpose.
    out : array, optional
        Receives the result and is returned. It may be `x` itself.

    Returns
    -------
    array
        With the shape, dtype and device of `x`.

    Examples
    --------
    >>> y = cuquant.rotate(np.array([8, 0, 0, 0], np.float32))
    >>> y, cuquant.rotate(y, inverse=True)
    (array([4., 4., 4., 4.], dtype=float32), array([8., 0., 0., 0.], dtype=float32))
    """
    x, order = moved_last(x, axis, "x")
    _, transform = resolved(rotation, x.shape[-1])
    operation = Hadamard(transform, transform.width**-0.5, order)
    return run_and_move_back(operation.transposed if inverse else operation, {"x": x}, out)


def hadamard_matrix(block: int) -> np.ndarray[Any, np.dtype[np.int8]]:
    """The matrix of 1 and -1 by which `rotate` multiplies a block of this width.

    It is ``kron(H_K, S)``, for the smallest known order K that leaves a power of two for Sylvester's S.

    Examples
    --------
    >>> h = cuquant.hadamard_matrix(24).astype(int)
    >>> bool((h @ h.T == 24 * np.eye(24)).all())
    True
    """
    width = checked_width(block, "block")
    return Transform(order_of(width) or 1, width).top(width)
