"""Activations as a mixture-of-experts layer hands them to a quantizer."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from math import prod
from statistics import NormalDist
from typing import Any

import numpy as np

from .._checks import check_choice
from .._integers import ceil_div
from .._spec import Array, Shape
from ._arguments import integer
from ._dtypes import BFLOAT16
from ._target import is_interpreter

_EXPERTS, _ROWS_PER_RANK = 288, 768
_MODES = ("balanced", "imbalanced", "extreme")
_LEVELS = 2**16
# Elements drawn at once: what the cache holds on the host, and what hides the launches on a GPU.
_HOST_SLAB, _GPU_SLAB = 2**16, 2**25


def create_per_token_group_quant_test_data(
    num_tokens: int, hidden_dim: int, num_ranks: int | None, flags: Mapping[str, Any]
) -> tuple[Array, Array | None]:
    """Seeded bfloat16 input for grouped quantization: CuPy where a GPU is in use, else NumPy.

    The values and counts are the same on both.

    Parameters
    ----------
    num_tokens, hidden_dim : int
        The real rows, and the width that is quantized. Together they are the seed.
    num_ranks : int or None
        How many GPUs share 288 experts. It must divide 288, and may be None where there is no mask.
    flags : mapping
        A true "fuse_silu_and_mul" doubles the width. "masked_layout_mode" is None, or how the tokens are
        spread over the experts: "balanced", "imbalanced" or "extreme". Other keys are ignored.

    Returns
    -------
    x : array
        With no mask, ``(num_tokens, width)`` normal values, about half of them times 10.
        Otherwise ``(288 // num_ranks, 768 * num_ranks, width)`` normal values.
    masked_m : array or None
        The int32 count of each expert. They sum to `num_tokens`, even if one then exceeds the capacity.

    Examples
    --------
    >>> flags = {"fuse_silu_and_mul": True, "masked_layout_mode": "balanced"}
    >>> x, masked_m = cuquant.testing.create_per_token_group_quant_test_data(100, 16, 48, flags)
    >>> x.shape, masked_m.tolist()
    ((6, 36864, 32), [17, 17, 17, 17, 16, 16])
    """
    num_tokens, hidden_dim = integer(num_tokens, "num_tokens", 0), integer(hidden_dim, "hidden_dim", 0)
    if not isinstance(flags, Mapping):
        raise TypeError(f"flags must be a dict, such as {{'masked_layout_mode': None}}, got {flags!r}")
    if (mode := flags.get("masked_layout_mode")) is not None:
        check_choice("flags['masked_layout_mode'], unless it is None,", mode, _MODES)
    ranks = 1 if num_ranks is None and mode is None else integer(num_ranks, "num_ranks", 1)
    if _EXPERTS % ranks:
        raise ValueError(f"num_ranks must divide {_EXPERTS}, as 8, 16, 32 and 48 do, got {ranks}")

    xp = np if is_interpreter() else import_module("cupy")
    width = hidden_dim * (2 if flags.get("fuse_silu_and_mul") else 1)
    seed = np.random.SeedSequence([num_tokens, hidden_dim])
    if mode is None:
        return _normal(xp, (num_tokens, width), seed, mixed=True), None
    counts = _counts(num_tokens, _EXPERTS // ranks, mode, np.random.default_rng(seed))
    return _normal(xp, (len(counts), _ROWS_PER_RANK * ranks, width), seed, mixed=False), xp.asarray(counts)


def _counts(tokens: int, experts: int, mode: str, rng: np.random.Generator) -> Array:
    if mode == "imbalanced":
        edges = np.cumsum(rng.random(experts) ** 3)  # rounding these, not the shares, keeps the sum
        counts = np.diff(np.rint(edges / edges[-1] * tokens), prepend=0)
    elif mode == "balanced":
        counts = tokens // experts + (np.arange(experts) < tokens % experts)
    else:
        counts = tokens * (np.arange(experts) == 0)
    return counts.astype(np.int32)


def _normal(xp: Any, shape: Shape, seed: np.random.SeedSequence, mixed: bool) -> Array:
    """Looks up quantiles by a hash of the index. That needs no cuRAND, and gives the same bits everywhere."""
    quantiles = _quantiles()
    rounded = quantiles.astype(BFLOAT16)
    plain = xp.asarray(rounded.view(np.uint16))
    tenfold = xp.asarray((rounded.astype(np.float32) * 10).astype(BFLOAT16).view(np.uint16))
    threshold = np.uint16(np.searchsorted(quantiles, 0.001))
    first_key, second_key = seed.generate_state(2, np.uint64)

    size, slab = prod(shape), _HOST_SLAB if xp is np else _GPU_SLAB
    bits = xp.empty(size, np.uint16)
    for start in range(0, size, slab):
        stop = min(start + slab, size)
        levels = _levels(xp, first_key, start, stop)
        values = plain.take(levels)
        if mixed:
            values = xp.where(_levels(xp, second_key, start, stop) < threshold, tenfold.take(levels), values)
        bits[start:stop] = values
    return bits.reshape(shape).view(BFLOAT16)


@cache
def _quantiles() -> Array:
    inverse = NormalDist().inv_cdf
    return np.array([inverse((level + 0.5) / _LEVELS) for level in range(_LEVELS)], np.float32)


def _levels(xp: Any, key: np.uint64, start: int, stop: int) -> Array:
    """Uniform uint16 values, four from each word of SplitMix64. `start` is a multiple of 4."""
    words = xp.arange(start // 4, ceil_div(stop, 4), dtype=np.uint64)
    words *= np.uint64(0x9E3779B97F4A7C15)
    words += key
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    words ^= words >> np.uint64(31)
    return words.view(np.uint16)[: stop - start]
