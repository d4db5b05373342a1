"""DeepGEMM's casts, under its names and with its results."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from itertools import groupby
from math import prod

from .. import _backends
from .._api.axes import checked_axis, inverse
from .._backends.foreign import keeps_type, takes_foreign
from .._formats.dtypes import float_dtype
from .._formats.layouts import LAYOUTS, ROW
from .._formats.schemes import Block, Scheme
from .._ops import CEIL_TO_POW2, COPY, Cast, Quantize
from .._ops.cast.cast import ScaleChoice
from .._spec import Array, Shape
from .groups import checked_group

_FLOOR = 1e-4
_PACKED_ROWS = replace(LAYOUTS["packed"], by_columns=False, multiples=(1, 4))  # DeepGEMM's are in C order


@cache
def _operation(block: Block, use_ue8m0: bool, packed: bool = False) -> Quantize:
    scheme = Scheme("e4m3", block, "pow2" if use_ue8m0 else "float32")
    return Quantize(Cast(scheme, choice=ScaleChoice(floor=_FLOOR)), _PACKED_ROWS if packed else ROW)


def _cast(x: Array, block: Block, use_ue8m0: bool, packed: bool = False) -> tuple[Array, Array]:
    codes, scales = _backends.run(_operation(block, bool(use_ue8m0), bool(packed)), {"x": x})
    return codes, scales


@keeps_type
def ceil_to_ue8m0(x: Array) -> Array:
    """Round magnitudes up to powers of two, exactly.

    Parameters
    ----------
    x : array

    Returns
    -------
    array
        float32. Zero and NaN stay, subnormals give 2^-126, and anything above 2^127 gives infinity.

    Examples
    --------
    >>> cuquant.ceil_to_ue8m0(np.array([0.3, -4.0, 0.0], np.float32))
    array([0.5, 4. , 0. ], dtype=float32)
    """
    return _backends.run(CEIL_TO_POW2, {"x": x})[0]


@takes_foreign
def per_token_cast_to_fp8(
    x: Array, use_ue8m0: bool = False, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Array, Array]:
    """Cast to e4m3 in blocks of 1 x `gran_k`. A block's largest magnitude counts as at least 1e-4.

    Parameters
    ----------
    x : array
        Of shape ``(..., M, N)``.
    use_ue8m0 : bool
        Round the scales up to powers of two.
    gran_k : {16, 32, 64, 128, 256}
    use_packed_ue8m0 : bool
        With `use_ue8m0`, give only the scales' exponent bytes, four to an int32 with the first lowest.

    Returns
    -------
    codes : array
    scales : array
        float32, of shape ``(..., M, ceil(N / gran_k))``, in C order. Packed, they are int32 and a quarter as
        wide, and zeros fill each row's last word.

    Examples
    --------
    >>> codes, scales = cuquant.per_token_cast_to_fp8(np.ones((200, 300), np.float32))
    >>> codes.dtype, scales.shape
    (dtype(float8_e4m3fn), (200, 3))
    >>> scales = cuquant.per_token_cast_to_fp8(np.ones((200, 256), np.float32), True, 32, True)[1]
    >>> scales.shape, hex(scales[0, 0])
    ((200, 2), '0x77777777')
    """
    if use_packed_ue8m0 and not use_ue8m0:
        raise ValueError("use_packed_ue8m0 keeps only the scales' exponents, so it needs use_ue8m0=True")
    return _cast(x, (1, checked_group(gran_k, "gran_k")), use_ue8m0, use_packed_ue8m0)


@takes_foreign
def per_channel_cast_to_fp8(x: Array, use_ue8m0: bool = False, gran_k: int = 128) -> tuple[Array, Array]:
    """Cast to e4m3 in blocks of `gran_k` x 1, otherwise as `per_token_cast_to_fp8`.

    Examples
    --------
    >>> cuquant.per_channel_cast_to_fp8(np.ones((200, 300), np.float32))[1].shape
    (2, 300)
    """
    return _cast(x, (checked_group(gran_k, "gran_k"), 1), use_ue8m0)


@takes_foreign
def per_block_cast_to_fp8(x: Array, use_ue8m0: bool = False, gran_k: int = 128) -> tuple[Array, Array]:
    """Cast to e4m3 in blocks of `gran_k` x `gran_k`, otherwise as `per_token_cast_to_fp8`.

    Examples
    --------
    >>> cuquant.per_block_cast_to_fp8(np.ones((200, 300), np.float32))[1].shape
    (2, 3)
    """
    side = checked_group(gran_k, "gran_k")
    return _cast(x, (side, side), use_ue8m0)


@takes_foreign
def per_custom_dims_cast_to_fp8(
    x: Array, dims: Iterable[int], use_ue8m0: bool = False
) -> tuple[Array, Array]:
    """Cast to e4m3 with one scale for each index of some axes, otherwise as `per_token_cast_to_fp8`.

    Parameters
    ----------
    x : array
    dims : sequence of int
        The axes that keep their own scales. With none, the whole array has one.
    use_ue8m0 : bool

    Returns
    -------
    codes : array
    scales : array
        With the axes of `dims` in the order that `x` has them, less those of length 1.

    Examples
    --------
    >>> cuquant.per_custom_dims_cast_to_fp8(np.ones((4, 8, 16), np.float32), (0, -1))[1].shape
    (4, 16)
    """
    _backends.backend_of(x, "x")
    float_dtype(x.dtype, "x")
    if not isinstance(dims, Iterable):
        raise TypeError(f"dims must be a sequence of axes, got {dims!r}")
    kept = {checked_axis(dim, x.ndim, "each of dims") for dim in dims}
    if not kept:
        return _cast(x, None, use_ue8m0)

    # Neighbouring axes of one kind merge. Only four or more such runs need the axes sorted by kind.
    runs = [(keep, tuple(axes)) for keep, axes in groupby(range(x.ndim), kept.__contains__)]
    if len(runs) > 3:
        runs = [(keep, tuple(a for a in range(x.ndim) if (a in kept) == keep)) for keep in (True, False)]
    kinds, order = tuple(keep for keep, _ in runs), tuple(axis for _, axes in runs for axis in axes)
    merged = _reshaped(x.transpose(order), tuple(prod(x.shape[axis] for axis in axes) for _, axes in runs))
    if kinds == (False, True, False):
        operation = replace(_operation((None, None), bool(use_ue8m0)), order=(1, 0, 2))
        codes, scales = _backends.run(operation, {"x": merged.transpose(1, 0, 2)})
        codes = codes.transpose(1, 0, 2)
    else:
        codes, scales = _cast(merged, (None, 1) if kinds[-1] else (1, None), use_ue8m0)
    del merged  # it may be a copy: free it before the codes are copied
    codes = _reshaped(codes, tuple(x.shape[axis] for axis in order)).transpose(inverse(order))
    return _contiguous(codes), scales.reshape([x.shape[axis] for axis in sorted(kept) if x.shape[axis] != 1])


def _contiguous(array: Array) -> Array:
    if not hasattr(array, "flags") or array.flags.c_contiguous:  # JAX arrays have no strides
        return array
    return _backends.run(COPY, {"x": array})[0]


def _reshaped(array: Array, shape: Shape) -> Array:
    return array if array.shape == shape else _contiguous(array).reshape(shape)
