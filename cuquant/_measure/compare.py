"""`compare`: the figures of `cuquant report`, for an array."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from .. import _backends
from .._backends.base import Addressable
from .._backends.foreign import takes_foreign
from .._formats.dtypes import float_dtype
from .._formats.rotations import Rotation, resolved
from .._formats.schemes import SCHEMES, Scheme, as_scheme
from .._ops import COPY
from .._ops.base import check_rank
from .._spec import Array
from .comparison import Comparison, Record
from .subject import Subject, Unfit, usual_rotation
from .trials import Product, round_trip


@takes_foreign
def compare(
    x: Array,
    *,
    weight: Array | None = None,
    schemes: Iterable[str | Scheme] | str | Scheme | None = None,
    rotations: Iterable[Rotation | None] | Rotation | None = None,
) -> Comparison:
    """Measure the size and the error of an array in each scheme, under each rotation.

    The work is done on the device of `x`, and the call waits for it, so JAX cannot trace it.

    Parameters
    ----------
    x : array
        float16, bfloat16 or float32, finite and not empty. float64 is rounded to float32 first. Blocks and
        rotations run along its last axis.
    weight : array, optional
        Of shape ``(in, out)``, on the device of `x`. It is rotated and quantized too, along its first axis.
        The error is then that of ``x @ weight``, and the bits are those of both arrays together.
    schemes : sequence of str or Scheme, optional
        By default, all of `SCHEMES`. One alone needs no list.
    rotations : sequence of Rotation or None, optional
        By default, None and the widest block that divides the width, with seed 0, if there is such a block.

    Returns
    -------
    sequence of records
        For each scheme, and within it for each rotation: `scheme` and `rotation` as given, `bits` for a value
        with its share of the scales, `relative_error`, and `snr_db`, which is infinite where nothing is lost.
        It prints as a table, shows as HTML in a notebook, and has ``plot(ax=None)``.

    Examples
    --------
    >>> x = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    >>> x[:, ::128] *= 30
    >>> table = cuquant.compare(x, schemes=["int8", "mxfp4"])
    >>> table
    scheme  rotation                     bits/value  rel. error      SNR
    int8    None                              8.250       2.38%  32.5 dB
    int8    Rotation(block=256, seed=0)       8.250       0.41%  47.8 dB
    mxfp4   None                              4.250      16.82%  15.5 dB
    mxfp4   Rotation(block=256, seed=0)       4.250      11.05%  19.1 dB
    >>> min(table, key=lambda record: record.relative_error).rotation
    Rotation(block=256, seed=0)
    """
    _check_arrays(x, weight)
    width = x.shape[-1]
    schemes = list(SCHEMES) if schemes is None else _listed(schemes, "schemes")
    for scheme in schemes:
        as_scheme(scheme)
    if rotations is not None:
        rotations = _listed(rotations, "rotations")
        for rotation in rotations:
            if rotation is not None:
                resolved(rotation, width)

    subjects = [_subject(array, name) for name, array in (("x", x), ("weight", weight)) if array is not None]
    if rotations is None:
        usual = usual_rotation(width, max(subject.signal for subject in subjects))
        rotations = [None] if usual.block == 1 else [None, usual]
    cost_of = partial(round_trip, subjects[0]) if weight is None else Product(*subjects).cost
    costs = ((scheme, rotation, cost_of(scheme, rotation)) for scheme in schemes for rotation in rotations)
    return Comparison(Record(s, r, c.bits_per_value, c.relative_error, c.snr_db) for s, r, c in costs)


def _check_arrays(x: Array, weight: Array | None) -> None:
    backend = _backends.backend_of(x, "x")
    check_rank(x, "x")
    if weight is None:
        return
    if (other := _backends.backend_of(weight, "weight")) is not backend:
        raise ValueError(f"weight must be where x is, in {backend}, got an array in {other}")
    if weight.shape[:-1] != x.shape[-1:]:
        raise ValueError(
            f"weight must have shape ({x.shape[-1]}, out) for x of shape {x.shape}, got {weight.shape}"
        )


def _listed(choices: Any, name: str) -> list[Any]:
    listed = list(choices) if isinstance(choices, Iterable) and not isinstance(choices, str) else [choices]
    if not listed:
        raise ValueError(f"{name} must not be empty")
    return listed


def _subject(array: Array, name: str) -> Subject:
    float_dtype(array.dtype, name)
    if not array.size:
        raise ValueError(f"{name} must not be empty, got shape {array.shape}")
    if isinstance(_backends.backend_of(array, name), Addressable):
        (array,) = _backends.run(COPY, {"x": array})  # plain and dense, so that no sum copies it again
    try:
        return Subject.of(array)
    except Unfit as reason:
        raise ValueError(f"{name} cannot be measured: it has values that are {reason}") from None
