"""Plans for the search for scales. See kernels/cast/search.cuh."""

from typing import Any

from ..._formats.dtypes import FLOAT32
from ..._formats.schemes import Block, Scheme, element_of
from ..._formats.search import Factors
from ..._integers import ceil_div
from ..._launch import Plan, reads, writes
from . import maxima
from .inputs import Input
from .maxima import Maxima

_CHOOSING_THREADS = 128  # a warp for each block


def config(factors: Factors) -> dict[str, Any]:
    return {"FIRST": factors.first, "STEP": factors.step, "COUNT": len(factors.values)}


def in_passes(
    plan: Plan, read: Input, block: Block, scheme: Scheme, factors: Factors, found: Maxima
) -> Maxima:
    """Find the maxima that give each block its best scale, where blocks are larger than a tile."""
    element, found = element_of(scheme), maxima.fold(plan, found)
    constants = {"Rule": f"rules::{scheme.scale}", "Code": element.type, "Factors": config(factors)}
    errors = maxima.over_regions(
        plan, read, block, "cast/errors", constants, {"maxima": found.argument(reads)}, len(factors.values)
    )
    count = found.plane_stride
    best = found._replace(slot=plan.scratch((element.sides, count), FLOAT32).slot)
    arguments = {
        "blocks": count,
        "maxima": found.argument(reads),
        "errors": errors.argument(reads),
        "best": best.argument(writes),
    }
    plan.launch(
        "cast/least_error",
        {"Factors": config(factors), "SIDES": element.sides},
        arguments,
        ctas=ceil_div(32 * count, _CHOOSING_THREADS),
        threads=_CHOOSING_THREADS,
    )
    return best
