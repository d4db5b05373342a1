"""The ways from a block's largest magnitude to its scale.

The reference and kernels/formats/scale_rules.cuh have the arithmetic of each, under the same name.
"""

from typing import NamedTuple

from .._spec import DType
from .dtypes import BFLOAT16, E4M3, E8M0, FLOAT16, FLOAT32


class ScaleRule(NamedTuple):
    dtype: DType  # of the scales
    powers_of_two: bool = False
    floats_only: bool = False  # as elements
    element: str | None = None  # the only one that it serves, in these `blocks`
    blocks: tuple[tuple[int, int], ...] = ()
    two_levels: bool = False  # a float32 tensor scale multiplies every block's
    least_exponent: int = -126  # of a tensor scale


SCALE_RULES = {
    "float32": ScaleRule(FLOAT32),
    "bfloat16": ScaleRule(BFLOAT16),
    "float16": ScaleRule(FLOAT16),
    "pow2": ScaleRule(FLOAT32, powers_of_two=True),
    "mx": ScaleRule(E8M0, powers_of_two=True, floats_only=True),
    "mx_up": ScaleRule(E8M0, powers_of_two=True, floats_only=True),
    "nvfp4": ScaleRule(
        E4M3, element="e2m1", blocks=((1, 16), (16, 1), (16, 16)), two_levels=True, least_exponent=-120
    ),
}
