"""What someone who converts a model should know, beside which layers were left."""

import math
from collections.abc import Collection

from .._formats.schemes import Scheme, element_of, rule_of, widest_side
from .._storage.files import Stored
from .formats import block_fp8


def on_shapes(scheme: Scheme, unfit: Collection[Stored]) -> str | None:
    """For the layers that would convert but for a shape."""
    if not unfit:
        return None
    width, element = math.gcd(*(stored.shape[1] for stored in unfit)), element_of(scheme)
    group = widest_side(width)
    if element.per_byte == 1 or group == 1:
        flag = "--scheme fp8_row"
    else:
        flag = f"--group-size {group}" if element.is_integer else "--scheme nvfp4"
    return f"{flag} would take the {len(unfit)} left for their shape"


def on_experts(scheme: Scheme, converted: Collection[str], left: Collection[str]) -> str | None:
    """transformers hands compressed-tensors an expert's codes and scales alone, and expects them of all."""
    element = element_of(scheme)
    needs_more = element.has_zero_point or rule_of(scheme).two_levels or scheme.element == "int8"
    if needs_more and any(".experts." in name for name in converted):
        return "transformers 5.27 misreads experts in this scheme; it reads fp8_row, int4 and mxfp4"
    if scheme not in block_fp8.WRITTEN and any(".experts." in name for name in left):
        return "transformers 5.27 may refuse this format while experts are left plain"
    return None
