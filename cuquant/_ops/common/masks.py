"""`masked_m`: how many rows of each matrix are live. See kernels/common/mask.cuh."""

from collections.abc import Mapping

import numpy as np

from ..._launch import Buffer, Part
from ..._launch.views import View, per_batch
from ..._spec import Shape, Spec
from .options import Option


class Mask(Option):
    name = "masked_m"
    whole_axis = -2  # counts begin at the first row

    def check(self, spec: Spec, shape: Shape, per_matrix: bool = False) -> None:
        if spec.dtype not in (np.int32, np.int64):
            raise TypeError(f"masked_m must be int32 or int64, got {spec.dtype}")
        least_rank = 3 if spec.shape else 2
        if len(shape) < least_rank or shape[-2] >= 2**31:
            raise ValueError(f"masked_m needs an array of (experts, capacity < 2^31, width), got {shape}")
        if spec.shape != shape[:-2]:
            raise ValueError(f"masked_m must have shape {shape[:-2]}, a count an expert, got {spec.shape}")

    def beside_array(self, buffer: Buffer, shape: Shape) -> Buffer:
        return per_batch(buffer)

    def part(self, views: Mapping[str, View]) -> Part | None:
        """The kernels' `Mask`, if there is one among the views."""
        counts = views.get(self.name)
        return counts and Part({"Count": counts.dtype}, {"counts": counts.per_batch})


MASK = Mask()
