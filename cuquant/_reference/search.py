"""The search for each block's best scale."""

from typing import Any

import numpy as np

from .._formats.schemes import Scheme, element_of
from .._formats.search import Factors
from .._spec import Array
from . import casts, elements
from .scale_rules import scaling_for


def best_extents(
    xp: Any, x: Array, extents: Array, scheme: Scheme, factors: Factors, tensor_scale: Array | None
) -> Array:
    """`extents`, each times the first of the factors that leaves its block the least squared error."""
    element = element_of(scheme)

    def spread(each: Array) -> Array:
        return casts.spread(xp, each, scheme.block, x.shape)

    # Errors count in the plain rule's steps, whose squares stay within float32.
    unit = scaling_for(xp, extents, scheme, 0, tensor_scale).inverses
    exact = x * spread(unit)

    def squared_error(candidate: Array) -> Array:
        scaling = scaling_for(xp, candidate, scheme, 0, tensor_scale)
        codes = casts.encode(xp, x, scheme, scaling)
        decoded = elements.decode(xp, codes, element, x.shape[-1], spread(scaling.zero_points))
        errors = decoded * spread(unit / scaling.inverses) - exact
        return casts.by_blocks(xp, xp.sum, errors * errors, scheme.block)

    best, least = extents, squared_error(extents)
    for factor in factors.values[1:]:
        error = squared_error(candidate := extents * np.float32(factor))
        best, least = xp.where(error < least, candidate, best), xp.where(error < least, error, least)
    return best
