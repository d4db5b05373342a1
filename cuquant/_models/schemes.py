"""Chooses which weights a scheme quantizes, by the rules of `convert`, and counts their bytes."""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

from .._api import joins
from .._api.quantize import quantize
from .._api.quantized import Quantized
from .._checkpoints.planning import in_fitting_groups
from .._formats.schemes import (
    SCHEMES,
    Scheme,
    as_scheme,
    codes_shape,
    element_of,
    rule_of,
    scales_shape,
    tensor_scale_name,
)
from .._spec import Array, DType, Shape
from .config import Config
from .layout import Projection, projections


class Schemes(NamedTuple):
    """What to quantize as a model loads."""

    layers: Scheme | None = None
    chosen: frozenset[tuple[str, str]] = frozenset()  # the module and the kind of each that takes it
    head: Scheme | None = None

    def of(self, kind: str, projection: Projection) -> Scheme | None:
        return self.layers if (projection.module, kind) in self.chosen else None


def choose_schemes(config: Config, scheme: str | Scheme | None, head: str | Scheme | None) -> Schemes:
    head = None if head is None else _fitted(head, [config.hidden])
    if scheme is None:
        return Schemes(head=head)
    candidates = {
        (projection.module, kind): projection
        for layer in range(config.layers)
        for kind, projection in projections(config, layer).items()
        if kind != "router"
    }
    if config.model_type == "gpt_oss" and as_scheme(scheme) == SCHEMES["mxfp4"]:  # as it is published
        candidates = {key: projection for key, projection in candidates.items() if projection.experts}
    widths = [each.cols for each in candidates.values() for _ in range(len(each.parts) * (each.experts or 1))]
    scheme = _fitted(scheme, widths)
    fitting = [key for key, projection in candidates.items() if _has_whole_blocks(projection, scheme)]
    # Where `convert` would have nothing to write, partial blocks serve: no other loader has to read them.
    return Schemes(scheme, frozenset(fitting or candidates), head)


def _fitted(scheme: str | Scheme, widths: Iterable[int]) -> Scheme:
    """The names of the integer schemes leave the size of a group open."""
    named = as_scheme(scheme)
    return in_fitting_groups(named, list(widths)) if scheme in ("int4", "uint4") else named


def _has_whole_blocks(projection: Projection, scheme: Scheme) -> bool:
    height, width = (side or 1 for side in scheme.block or (None, None))
    return projection.cols % width == 0 and all(rows % height == 0 for rows in projection.parts.values())


def quantized(weight: Array, scheme: Scheme) -> Quantized:
    """Each expert of a stack gets a tensor scale of its own."""
    if weight.ndim == 3 and tensor_scale_name(scheme):
        return joins.stack(quantize(matrix, scheme) for matrix in weight)
    return quantize(weight, scheme)


def bytes_of(shape: Shape, scheme: Scheme | None, dtype: DType) -> int:
    """Count the bytes of an array in a scheme, or with None in `dtype`."""
    if scheme is None:
        return prod(shape) * dtype.itemsize
    block_bytes = rule_of(scheme).dtype.itemsize + element_of(scheme).has_zero_point
    return prod(codes_shape(shape, scheme)) + prod(scales_shape(shape, scheme.block)) * block_bytes
