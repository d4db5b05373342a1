"""SGLang's grouped quantization, under its names and with its arguments."""

from functools import lru_cache
from numbers import Integral, Real
from typing import Any

import ml_dtypes
import numpy as np

from .. import _backends
from .._backends.foreign import takes_foreign
from .._formats.elements import ELEMENTS
from .._formats.gates import ACTIVATIONS
from .._formats.layouts import LAYOUTS, ROW, TIGHT_COLUMN, Layout
from .._formats.schemes import Scheme
from .._ops import Cast, Quantize
from .._ops.cast.cast import Prologue, ScaleChoice
from .._ops.common.masks import MASK
from .._spec import Array
from .groups import GROUP_SIZES, checked_group

_ELEMENT_OF = {ELEMENTS[name].dtype: name for name in ("e4m3", "e5m2", "int8")}
_LARGEST_EPS = float(np.finfo(np.float32).max)


@takes_foreign
def per_token_group_quant_8bit(
    x: Array,
    group_size: int,
    dst_dtype: Any = ml_dtypes.float8_e4m3fn,
    eps: float = 1e-10,
    column_major_scales: bool = False,
    scale_tma_aligned: bool = False,
    scale_ue8m0: bool = False,
    fuse_silu_and_mul: bool = False,
    masked_m: Array | None = None,
) -> tuple[Array, Array]:
    """Quantize each row in groups, for a matrix product with block-scaled weights.

    Parameters
    ----------
    x : array
        Of shape ``(..., M, N)``.
    group_size : int
        16, 32, 64, 128 or 256, or the whole width of the codes.
    dst_dtype : dtype or str
        float8_e4m3fn, float8_e5m2 or int8.
    eps : float
        A group's largest magnitude counts as at least this.
    column_major_scales : bool
        Give the scales element strides ``(1, M)``.
    scale_tma_aligned : bool
        With `column_major_scales`, round that ``M`` up to a multiple of 4.
    scale_ue8m0 : bool
        Round the scales up to powers of two. With `column_major_scales`, they come in the ``"packed"``
        layout of `quantize`, which is always aligned.
    fuse_silu_and_mul : bool
        Quantize ``silu(gate) * up``, the two halves of the last axis.
    masked_m : array, optional
        As in `quantize`: how many rows of each expert count.

    Returns
    -------
    codes : array
    scales : array
        float32, one for each group, or int32 with four to a word.

    Examples
    --------
    >>> x = np.ones((5, 1024), np.float32)
    >>> codes, scales = cuquant.per_token_group_quant_8bit(x, 128, column_major_scales=True)
    >>> scales.shape, scales.strides
    ((5, 8), (4, 20))
    """
    side = _side(x, group_size, fuse_silu_and_mul)
    if not isinstance(eps, float | Real):
        raise TypeError(f"eps must be a real number, got {eps!r}")
    if not 0 <= float(eps) <= _LARGEST_EPS:
        raise ValueError(f"eps must be from 0 to float32's largest value, got {eps}")
    if not column_major_scales:
        layout = ROW
    elif scale_ue8m0:
        layout = LAYOUTS["packed"]
    else:
        layout = LAYOUTS["column"] if scale_tma_aligned else TIGHT_COLUMN
    operation = _operation(
        _element(dst_dtype), side, bool(scale_ue8m0), layout, bool(fuse_silu_and_mul), abs(float(eps))
    )
    codes, scales = _backends.run(operation, {"x": x} if masked_m is None else {"x": x, MASK.name: masked_m})
    return codes, scales


def sglang_per_token_group_quant_fp8(
    x: Array,
    group_size: int,
    eps: float = 1e-10,
    column_major_scales: bool = False,
    scale_tma_aligned: bool = False,
    scale_ue8m0: bool = False,
    fuse_silu_and_mul: bool = False,
    masked_m: Array | None = None,
    enable_v2: bool | None = None,
) -> tuple[Array, Array]:
    """Quantize each row to e4m3 in groups, as `per_token_group_quant_8bit` does with the same arguments.

    `enable_v2` chooses among the kernels of some versions of SGLang, and changes nothing here.

    Examples
    --------
    >>> x = np.ones((5, 1024), np.float32)
    >>> codes, scales = cuquant.sglang_per_token_group_quant_fp8(x, 128, 1e-10, True, True)
    >>> codes.dtype, scales.shape, scales.strides
    (dtype(float8_e4m3fn), (5, 8), (4, 32))
    """
    options = column_major_scales, scale_tma_aligned, scale_ue8m0, fuse_silu_and_mul, masked_m
    return per_token_group_quant_8bit(x, group_size, "e4m3", eps, *options)


@lru_cache(maxsize=256)
def _operation(
    element: str, side: int | None, ue8m0: bool, layout: Layout, gated: bool, floor: float
) -> Quantize:
    scheme = Scheme(element, (1, side), "pow2" if ue8m0 else "float32")
    prologue = Prologue(gate=ACTIVATIONS["silu_and_mul"] if gated else None)
    return Quantize(Cast(scheme, prologue, ScaleChoice(floor)), layout)


def _side(x: Array, group_size: int, gated: bool) -> int | None:
    """The width of a scheme's block. None is the whole row, which can have any width."""
    if isinstance(group_size, int | Integral) and group_size not in GROUP_SIZES:
        _backends.backend_of(x, "x")
        if x.ndim and x.shape[-1] == int(group_size) * (2 if gated else 1) > 0:
            return None
    return checked_group(group_size, "group_size", " or the width of a row")


def _element(dtype: Any) -> str:
    if isinstance(dtype, str) and dtype in _ELEMENT_OF.values():
        return dtype
    try:
        return _ELEMENT_OF[np.dtype(dtype)]
    except (KeyError, TypeError):
        raise TypeError(f"dst_dtype must be float8_e4m3fn, float8_e5m2 or int8, got {dtype!r}") from None
