"""The Hadamard transforms that pad and crop, under the names that SGLang gives them."""

from functools import lru_cache
from numbers import Real

from .. import _backends
from .._backends.foreign import keeps_type
from .._formats.matrices import Transform
from .._ops import Hadamard
from .._spec import Array


@lru_cache(maxsize=256)
def _operation(order: int, scale: float) -> Hadamard:
    return Hadamard(Transform(order, width=0), scale)


def _transform(x: Array, order: int, scale: float) -> Array:
    if not isinstance(scale, float | Real):
        raise TypeError(f"scale must be a real number, got {type(scale).__name__}")
    return _backends.run(_operation(order, float(scale)), {"x": x})[0]


@keeps_type
def hadamard_transform(x: Array, scale: float = 1.0) -> Array:
    """Multiply the last axis by Sylvester's Hadamard matrix, and by `scale`.

    The axis is padded with zeros to a power of two, 8 at least, and the result is cropped to its width. A
    cropped transform cannot be undone, and `rotate` never crops. Sums are taken in float32 and rounded once.

    Parameters
    ----------
    x : array
        float16, bfloat16 or float32; at most 2^20 wide. float64 is treated as float32.
    scale : float
        ``width ** -0.5`` makes an unpadded transform orthogonal.

    Returns
    -------
    array
        With the shape, dtype and device of `x`.

    Examples
    --------
    >>> cuquant.hadamard_transform(np.array([1, 0, 1, 0, 0, 1, 1, 0], np.float32))
    array([ 4.,  2.,  0., -2.,  0.,  2.,  0.,  2.], dtype=float32)
    """
    return _transform(x, 1, scale)


@keeps_type
def hadamard_transform_12n(x: Array, scale: float = 1.0) -> Array:
    """As `hadamard_transform`, padding to 12 times a power of two, 48 at least.

    A cropped transform cannot be undone: see `rotate`.

    Examples
    --------
    >>> y = cuquant.hadamard_transform_12n(np.ones(192, np.float32), 192**-0.5)
    >>> round(float(y @ y))
    192
    """
    return _transform(x, 12, scale)


@keeps_type
def hadamard_transform_20n(x: Array, scale: float = 1.0) -> Array:
    """As `hadamard_transform`, padding to 20 times a power of two, 80 at least.

    A cropped transform cannot be undone: see `rotate`.

    Examples
    --------
    >>> y = cuquant.hadamard_transform_20n(np.ones(320, np.float32), 320**-0.5)
    >>> round(float(y @ y))
    320
    """
    return _transform(x, 20, scale)


@keeps_type
def hadamard_transform_28n(x: Array, scale: float = 1.0) -> Array:
    """As `hadamard_transform`, padding to 28 times a power of two, 112 at least.

    A cropped transform cannot be undone: see `rotate`.

    Examples
    --------
    >>> y = cuquant.hadamard_transform_28n(np.ones(448, np.float32), 448**-0.5)
    >>> round(float(y @ y))
    448
    """
    return _transform(x, 28, scale)


@keeps_type
def hadamard_transform_40n(x: Array, scale: float = 1.0) -> Array:
    """As `hadamard_transform`, padding to 40 times a power of two, 160 at least.

    A cropped transform cannot be undone: see `rotate`.

    Examples
    --------
    >>> y = cuquant.hadamard_transform_40n(np.ones(640, np.float32), 640**-0.5)
    >>> round(float(y @ y))
    640
    """
    return _transform(x, 40, scale)
