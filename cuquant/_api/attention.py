"""Attention straight from a plain or quantized KV cache."""

from functools import lru_cache
from numbers import Integral

import numpy as np

from .. import _backends
from .._backends.base import NO_OUTS
from .._backends.foreign import keeps_type
from .._checks import checked_number
from .._formats.dtypes import FLOAT32
from .._formats.matrices import Transform
from .._formats.rotations import resolved
from .._ops import Attention, Dequantize
from .._ops.attention.call import MOST_KEYS
from .._reference.attention import Scoring
from .._spec import Array
from .fields import dequantizing
from .quantized import Quantized

_operation = lru_cache(maxsize=1024)(Attention)  # a call then finds its plan by the operation's identity


@keeps_type
def attention(
    q: Array,
    k: Quantized | Array,
    v: Quantized | Array,
    *,
    lengths: Array | None = None,
    page_table: Array | None = None,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: Array | None = None,
    out: Array | None = None,
) -> Array:
    """Attend to the keys and values that two caches stand for.

    Parameters
    ----------
    q : array
        Of shape ``(batch, T, heads, width)``: the queries of each sequence's T newest tokens. The width is a
        multiple of 16, up to 256.
    k, v : Quantized or array
        Of shape ``(batch, S, kv_heads, width)`` or, with a page table,
        ``(pages, page_size, kv_heads, width)``. Each may have its own scheme and rotation. Query head h reads
        KV head ``h // (heads // kv_heads)``.
    lengths : array, optional
        How many keys each sequence has, those of its T newest tokens included; by default all that fit. They
        are int32 or int64, are read when the kernel runs, and are clamped to what fits.
    page_table : array, optional
        int32 or int64. Key j of sequence b lies in slot ``j % page_size`` of page
        ``page_table[b, j // page_size]``. Unused entries may hold anything. If one that is used is out of
        range, its sequence's result is NaN.
    causal : bool
        Query t stands at position ``lengths[b] - T + t``, and sees no later key. So pad prompts on the left.
    window : int, optional
        A query sees only so many keys, its own included. It needs `causal`.
    scale : float, optional
        Multiplies each dot product; by default ``width ** -0.5``.
    soft_cap : float, optional
        A scaled score s becomes ``soft_cap * tanh(s / soft_cap)``.
    sinks : array, optional
        For each head, one more score in its softmax. It is neither scaled nor capped, and its value is zero.
    out : array, optional
        Receives the result and is returned. It must have the shape, dtype and device of `q`.

    Returns
    -------
    array
        With the shape and dtype of `q`. A query that sees no key gives zeros.

    Examples
    --------
    >>> k = np.zeros((1, 3, 1, 16), np.float32)
    >>> v = cuquant.quantize(k + np.float32([7, 14, 99])[:, None, None], "fp8_row")
    >>> cuquant.attention(np.ones((1, 2, 1, 16), np.float32), k, v, lengths=np.int32([2]))[0, :, 0, 0]
    array([ 7. , 10.5], dtype=float32)
    """
    if isinstance(q, Quantized):
        raise TypeError("q must be a plain array, got a Quantized: dequantize it first")
    _backends.backend_of(q, "q")
    inputs = {"q": q}
    k_reader, k_rotation = _take_cache(inputs, "k", k)
    v_reader, v_rotation = _take_cache(inputs, "v", v)
    for name, array in ("lengths", lengths), ("page_table", page_table), ("sinks", sinks):
        if array is not None:
            inputs[name] = array
    width = max(q.shape[-1], 1) if q.ndim else 1  # the operation refuses the shapes that have none
    scoring = _scoring(width**-0.5 if scale is None else scale, causal, window, soft_cap)
    operation = _operation(scoring, k_reader, v_reader, k_rotation, v_rotation)
    return _backends.run(operation, inputs, NO_OUTS if out is None else {"out": out})[0]


def _take_cache(
    inputs: dict[str, Array], name: str, cache: Quantized | Array
) -> tuple[Dequantize | None, Transform | None]:
    """Put a cache's arrays among the inputs. Return what reads them, and how they were rotated."""
    if not isinstance(cache, Quantized):
        inputs[name] = cache
        return None, None
    if (cache.axis + 1) % cache.ndim:
        raise ValueError(f"{name} must be quantized along its last axis, got axis={cache.axis}")
    if cache.masked_m is not None:
        raise ValueError(f"{name} must have no masked_m: give lengths instead")
    reader, arrays = dequantizing(cache, FLOAT32)
    for own_name, array in arrays.items():
        inputs[f"{name}.{own_name}"] = array
    return reader, resolved(cache.rotation, 0)[1] if cache.rotation else None


def _scoring(scale: float, causal: bool, window: int | None, soft_cap: float | None) -> Scoring:
    if not isinstance(causal, bool | np.bool_):
        raise TypeError(f"causal must be True or False, got {causal!r}")
    if window is not None:
        if not isinstance(window, Integral) or isinstance(window, bool):
            raise TypeError(f"window must be an integer or None, got {window!r}")
        if window < 1:
            raise ValueError(f"window must be at least 1, or None for no window, got {window}")
        if not causal:
            raise ValueError("window needs causal=True, since it counts back from each query's position")
        window = min(int(window), MOST_KEYS)
    if soft_cap is not None:
        soft_cap = checked_number(soft_cap, "soft_cap")
        if soft_cap < np.finfo(np.float32).tiny:
            raise ValueError(f"soft_cap must be positive, or None for no cap, got {soft_cap}")
    return Scoring(checked_number(scale, "scale"), bool(causal), window, soft_cap)
