"""A `Quantized` as tensors and a record in JSON. Files keep these for ever: see docs/reference/storage.md."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._api.fields import ARRAYS, stored_shape
from .._api.folded import Folded, Folding
from .._api.quantized import Quantized
from .._backends import to_numpy
from .._backends.host import HOST
from .._formats.layouts import LAYOUTS
from .._formats.rotations import Rotation
from .._formats.schemes import Scheme, scales_shape
from .._integers import ceil_div
from .._reference import layouts
from .._spec import Array


def taken_apart(q: Quantized | Folded) -> tuple[dict[str, Any], dict[str, Array]]:
    """The record, and the tensors on the host."""
    if isinstance(q, Folded):
        record, parts = taken_apart(q.matrices)
        checked = Folded(q.matrices, q._folding)  # JAX's tree functions may have given it any arrays
        return record | {"folding": checked._folding._asdict()}, parts
    parts = {name: to_numpy(array) for name in ARRAYS if (array := getattr(q, name)) is not None}
    record = {
        "scheme": {"element": q.scheme.element, "block": q.scheme.block, "scale": q.scheme.scale},
        "shape": list(q.shape),
        "dtype": q.dtype.name,
        "axis": q.axis,
        "layout": q.layout,
        "rotation": q.rotation and {"block": q.rotation.block, "seed": _text(q.rotation.seed)},
        "tensors": list(parts),
    }
    _checked(record, parts)  # what load would refuse must not be written
    if q.masked_m is not None:
        parts |= _without_dead_rows(q, parts)
    return record, parts


def put_together(record: Mapping[str, Any], parts: Mapping[str, Array]) -> Quantized | Folded:
    """On the host, with the strides that `quantize` gives."""
    q = _checked(record, parts)
    if q.scheme.block is not None:  # whole-array scales have no layout, and a stack has one for each entry
        q.scales = HOST.from_numpy(q.scales, LAYOUTS[q.layout].spec(stored_shape(q), q.scheme))
    return Folded(q, Folding(**record["folding"])) if "folding" in record else q


def _checked(record: Mapping[str, Any], parts: Mapping[str, Array]) -> Quantized:
    scheme, shape, axis, rotation = (record[field] for field in ("scheme", "shape", "axis", "rotation"))
    if rotation is not None:
        seed = rotation["seed"]
        rotation = Rotation(rotation["block"], int(seed) if isinstance(seed, str) else seed)
    q = Quantized(
        parts["codes"],
        parts["scales"],
        Scheme(scheme["element"], scheme["block"], scheme["scale"]),
        axis=axis,
        dtype=record["dtype"],
        layout=record["layout"],
        masked_m=parts.get("masked_m"),
        tensor_scale=parts.get("tensor_scale"),
        zero_points=parts.get("zero_points"),
        rotation=rotation,
        width=shape[axis],
    )
    if list(q.shape) != shape:
        raise ValueError(f"shape must be that of the codes, {list(q.shape)}, got {shape}")
    return q


def _text(seed: int | None) -> str | None:
    return None if seed is None else str(seed)  # many JSON readers round numbers above 2^53


def _without_dead_rows(q: Quantized, parts: Mapping[str, Array]) -> dict[str, Array]:
    """A GPU writes neither these rows nor the padding, so they hold whatever its memory held before."""
    shape, block = stored_shape(q), q.scheme.block
    counts = np.clip(parts["masked_m"], 0, shape[-2]).astype(np.int64)
    cleared = {"codes": _zeroed_from(parts["codes"], counts)}
    if block is not None:
        scales = layouts.by_rows(np, parts["scales"], q.layout, scales_shape(shape, block))
        live = ceil_div(counts, block[0] or max(shape[-2], 1))  # a block counts if any of its rows does
        cleared["scales"] = layouts.laid_out(np, _zeroed_from(scales, live), q.layout)
        if "zero_points" in parts:
            cleared["zero_points"] = _zeroed_from(parts["zero_points"], live)
    return cleared


def _zeroed_from(array: Array, counts: Array) -> Array:
    result = array.copy()
    # As bits, because E8M0 has no zero.
    result.view(f"u{array.itemsize}")[np.arange(array.shape[-2]) >= counts[..., None]] = 0
    return result
