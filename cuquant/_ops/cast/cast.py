"""What every quantizing operation does to its input: a prologue, then choosing scales, then encoding.

Here are those steps' options and their reference. sources.py and passes.py plan them.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._formats.dtypes import FLOAT32, float_dtype
from ..._formats.gates import Gate, gated_shape
from ..._formats.matrices import Transform
from ..._formats.schemes import Scheme, element_of, rule_of, scales_shape
from ..._formats.search import Factors
from ..._reference import casts, floats, gates, noise, scale_rules, search, transforms
from ..._reference.scale_rules import Scaling
from ..._spec import Array, Arrays, Shape, Spec
from ..base import check_rank
from ..common.masks import MASK
from .norm import Norm
from .options import COUNTERS, MAXIMA, SEED, TENSOR_SCALE, TENSOR_ZERO_POINT

MATRIX_AXES = 2


class Prologue(NamedTuple):
    """What is done to "x" before it is quantized, in this order, after any mask."""

    norm: Norm | None = None
    gate: Gate | None = None
    transform: Transform | None = None

    def shape_after(self, x: Spec | Array) -> Shape:
        """Check `x`, and give the shape of the values that are quantized."""
        float_dtype(x.dtype, "x")
        check_rank(x, "x")
        return gated_shape(x.shape) if self.gate else x.shape

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        """The values that are quantized, and any other results of the norm."""
        x = floats.as_is(xp, inputs["x"])  # on a CPU, XLA misreads the bits of a constant that it transposed
        x = x.astype(np.float32) if x.dtype == np.float64 else x
        if MASK.name in inputs:
            x = casts.masked(xp, x, inputs[MASK.name])
        x, *others = self.norm.reference(xp, {**inputs, "x": x}) if self.norm else (x,)
        if self.gate:
            x = gates.gated(xp, x, self.gate)
        if self.transform:
            rotated = transforms.hadamard(xp, x, self.transform, self.transform.width**-0.5, FLOAT32)
            x = floats.as_is(xp, rotated)
        return x, *others


class ScaleChoice(NamedTuple):
    """How scales are chosen, beyond what the scheme's rule says."""

    floor: float = 0.0  # under a block's largest magnitude
    search: Factors | None = None
    tensor_scale: float | None = None  # given as a number. An array is given among the inputs
    # How many of the last axes one tensor scale covers, if not all. There is then one for each matrix.
    tensor_axes: int = 0


class Cast(NamedTuple):
    scheme: Scheme
    prologue: Prologue = Prologue()
    choice: ScaleChoice = ScaleChoice()
    seed: int | None = None  # of stochastic rounding, given as a number

    @property
    def has_two_levels(self) -> bool:
        """Whether a tensor scale stands above the blocks' scales. A first pass then finds only that."""
        return rule_of(self.scheme).two_levels

    def is_given_scale(self, inputs: Arrays) -> bool:
        """Whether the caller gives the tensor scale."""
        return self.choice.tensor_scale is not None or TENSOR_SCALE.name in inputs

    def maxima_shape(self, values: Shape) -> Shape:
        """The shape of what a first pass finds, for each side of an extent."""
        own = (
            values[: -self.choice.tensor_axes]
            if self.has_two_levels
            else scales_shape(values, self.scheme.block)
        )
        return element_of(self.scheme).sides, *own

    def find_maxima(self, xp: Any, values: Array) -> Array:
        """The reference for a first pass: the magnitudes that decide the scales with the widest reach."""
        extents = casts.extents(xp, values, self.scheme)
        if self.has_two_levels:
            return casts.finite_amax(xp, extents, self.choice.tensor_axes or values.ndim)
        return extents

    def choose_scales(self, xp: Any, values: Array, inputs: Arrays) -> Scaling:
        """The reference for the first step. Any MAXIMA among the inputs take the place of a first pass."""
        if self.is_given_scale(inputs):
            given = self._given_scale(xp, values, inputs)
            return (
                self._for_blocks(xp, values, None, given) if self.has_two_levels else _only(xp, given, inputs)
            )
        known = inputs[MAXIMA].view(np.float32) if MAXIMA in inputs else None
        if not self.has_two_levels:
            return self._for_blocks(xp, values, known, None)
        extents, axes = casts.extents(xp, values, self.scheme), self.choice.tensor_axes
        (amax,) = casts.finite_amax(xp, extents, axes or values.ndim) if known is None else known
        tensor_scale = scale_rules.tensor_scale_for(xp, amax, self.scheme)
        if axes:
            padded = tensor_scale.reshape(*tensor_scale.shape, *[1] * axes)
            tensor_scale = xp.broadcast_to(padded, (*values.shape[:-2], 1, 1))
        return self._for_blocks(xp, values, extents, tensor_scale)

    def encode(self, xp: Any, values: Array, scaling: Scaling, inputs: Arrays) -> Array:
        """The reference for the second step."""
        counters, seed = inputs.get(COUNTERS.name), inputs.get(SEED.name, self.seed)
        if seed is not None:
            counters = noise.counters(xp, noise.seed_words(xp, seed), values.shape)
        draws = None if counters is None else noise.draws(xp, counters, values.shape[-1])
        return casts.encode(xp, values, self.scheme, scaling, draws)

    def _given_scale(self, xp: Any, values: Array, inputs: Arrays) -> Array:
        scale = xp.array(inputs.get(TENSOR_SCALE.name, self.choice.tensor_scale), np.float32)
        shape = (*values.shape[:-2], 1, 1) if self.choice.tensor_axes else ()
        return scale_rules.valid_or_nan(xp, scale.reshape(shape))

    def _for_blocks(
        self, xp: Any, values: Array, extents: Array | None, tensor_scale: Array | None
    ) -> Scaling:
        if extents is None:
            extents = casts.extents(xp, values, self.scheme)
        if self.choice.search:
            extents = search.best_extents(xp, values, extents, self.scheme, self.choice.search, tensor_scale)
        return scale_rules.scaling_for(xp, extents, self.scheme, self.choice.floor, tensor_scale)


def _only(xp: Any, scale: Array, inputs: Arrays) -> Scaling:
    """The scaling of an array whose one scale is given."""
    zero_point = inputs[TENSOR_ZERO_POINT].reshape(scale.shape) if TENSOR_ZERO_POINT in inputs else None
    return Scaling(scale, floats.divide(xp, np.float32(1), scale), zero_point)
