"""Quantizing, and its first pass on its own. Their plans are in passes.py."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._formats.dtypes import FLOAT32, ZERO_POINT, float_dtype
from ..._formats.gates import Gate, gated_shape
from ..._formats.layouts import ROW, Layout
from ..._formats.matrices import Transform
from ..._formats.schemes import Scheme, codes_shape, element_of, rule_of, scales_shape
from ..._formats.search import Factors
from ..._launch import Plan
from ..._reference import casts, elements, floats, gates, layouts, noise, scale_rules, search, transforms
from ..._spec import Array, Arrays, Shape, Spec, Specs
from ..base import Buffers, Orders, Partitioning, Shard, Stack, check_rank
from . import blocks, options, passes
from .norm import SUM, Norm
from .options import COUNTERS, MASK, RESIDUAL, SEED, TENSOR_SCALE, WEIGHT

TENSOR_ZERO_POINT = "tensor_zero_point"  # beside the given scale of a cache


class Quantize(NamedTuple):
    """From "x" and any options. The "maxima" of a `FirstPass` take the place of its own."""

    scheme: Scheme
    layout: Layout = ROW
    gate: Gate | None = None
    floor: float = 0.0  # under a block's largest magnitude
    scale: float | None = None  # a tensor_scale that is a number
    seed: int | None = None  # and a stochastic_seed
    transform: Transform | None = None
    order: Shape | None = None  # of the axes of "x" in memory
    stacked: bool = False  # each batch has its own tensor_scale
    search: Factors | None = None
    norm: Norm | None = None
    call_rank: int = 0  # in a stack, the last axes that one call has: they share a computed tensor scale

    @property
    def orders(self) -> Orders:
        return {"x": self.order}

    @property
    def in_place(self) -> dict[str, str]:
        return {SUM: RESIDUAL.name}

    @property
    def transpose(self) -> None:
        return None

    def shape_for(self, x: Spec | Array) -> Shape:
        """Of what is quantized."""
        float_dtype(x.dtype, "x")
        check_rank(x, "x")
        return gated_shape(x.shape) if self.gate else x.shape

    def results(self, inputs: Specs) -> dict[str, Spec]:
        shape, scheme = self.shape_for(inputs["x"]), self.scheme
        for option, spec in options.among(inputs):
            option.check(spec, inputs["x"].shape, self.stacked)
        results = {
            "out.codes": Spec.dense(codes_shape(shape, scheme), element_of(scheme).dtype),
            "out.scales": self.layout.spec(shape, scheme),
        }
        if rule_of(scheme).two_levels:
            results["out.tensor_scale"] = Spec.dense(shape[:-2] if self.stacked else (), FLOAT32)
        if element_of(scheme).has_zero_point:
            results["out.zero_points"] = Spec.dense(results["out.scales"].shape, ZERO_POINT)
        return results | self.norm.results(inputs) if self.norm else results

    def values(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        """What is quantized, and any other results of the norm."""
        x = floats.as_is(xp, inputs["x"])  # on a CPU, XLA misreads the bits of a constant that it transposed
        x = x.astype(np.float32) if x.dtype == np.float64 else x
        if MASK.name in inputs:
            x = casts.masked(xp, x, inputs[MASK.name])
        x, *others = self.norm.reference(xp, {**inputs, "x": x}) if self.norm else (x,)
        if self.gate:
            x = gates.gated(xp, x, self.gate)
        if self.transform:
            x = floats.as_is(
                xp, transforms.hadamard(xp, x, self.transform, self.transform.width**-0.5, FLOAT32)
            )
        return x, *others

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        (x, *others), scheme = self.values(xp, inputs), self.scheme
        known = inputs["maxima"].view(np.float32) if "maxima" in inputs else None
        if (tensor := inputs.get(TENSOR_SCALE.name, self.scale)) is not None:
            tensor = xp.array(tensor, np.float32).reshape((*x.shape[:-2], 1, 1) if self.stacked else ())
            tensor = scale_rules.valid_or_nan(xp, tensor)

        more = []
        if rule_of(scheme).two_levels:
            extents = casts.extents(xp, x, scheme)
            if tensor is None:
                rank = self.call_rank or x.ndim
                largest = casts.finite_amax(xp, extents, rank) if known is None else known
                tensor = scale_rules.tensor_scale_for(xp, largest[0], scheme)
                if self.stacked:
                    tensor = xp.broadcast_to(
                        tensor.reshape(*tensor.shape, *[1] * rank), (*x.shape[:-2], 1, 1)
                    )
            scaling = self._scaling(xp, x, extents, tensor)
            more = [tensor.reshape(tensor.shape[:-2])]
        elif tensor is None:
            scaling = self._scaling(xp, x, casts.extents(xp, x, scheme) if known is None else known, None)
        else:
            zero_point = (
                inputs[TENSOR_ZERO_POINT].reshape(tensor.shape) if TENSOR_ZERO_POINT in inputs else None
            )
            scaling = scale_rules.Scaling(tensor, floats.divide(xp, np.float32(1), tensor), zero_point)
        if scaling.zero_points is not None:
            more.append(scaling.zero_points)

        spread = partial(casts.spread, xp, block=scheme.block, shape=x.shape)
        element, draws = element_of(scheme), self._draws(xp, inputs, x.shape)
        codes = elements.encode(xp, x * spread(scaling.inverses), element, draws, spread(scaling.zero_points))
        return codes, layouts.laid_out(xp, scaling.scales, self.layout.name), *more, *others

    def _scaling(self, xp: Any, x: Array, extents: Array, tensor: Array | None) -> scale_rules.Scaling:
        if self.search:
            extents = search.best_extents(xp, x, extents, self.scheme, self.search, tensor)
        return scale_rules.scaling_for(xp, extents, self.scheme, self.floor, tensor)

    def _draws(self, xp: Any, inputs: Arrays, shape: Shape) -> Array | None:
        counters = inputs.get(COUNTERS.name)
        if (seed := inputs.get(SEED.name, self.seed)) is not None:
            counters = noise.counters(xp, noise.seed_words(xp, seed), shape)
        return None if counters is None else noise.draws(xp, counters, shape[-1])

    def plan(self, plan: Plan, operands: Buffers) -> None:
        passes.whole_cast(plan, self, operands)

    def partitioning(self, inputs: Specs) -> Partitioning:
        axes = tuple(range(len(inputs["x"].shape)))
        multiples, scales, spanned = blocks.cuts(len(axes), self.scheme, self.layout, self.transform, inputs)
        if self.norm or (self.gate and not self.gate.interleaved):
            multiples[-1] = None
        elif self.gate and multiples[-1]:
            multiples[-1] *= 2
        operands = {"x": axes, **options.axes(inputs), "out.codes": axes, "out.scales": scales, SUM: axes}
        if element_of(self.scheme).has_zero_point:
            operands["out.zero_points"] = scales
        if rule_of(self.scheme).two_levels:
            operands["out.tensor_scale"], spanned = axes[:-2] if self.stacked else (), axes[-self.call_rank :]
        elif self.search:  # a block's errors are summed on one device
            multiples, spanned = [None if axis in spanned else m for axis, m in enumerate(multiples)], ()
        if self.scale is not None or TENSOR_SCALE.name in inputs:
            spanned = ()
        return Partitioning(
            tuple(multiples), operands, spanned, (FirstPass(self), self), localized=self._localized
        )

    def _localized(self, shard: Shard, inputs: Arrays) -> Arrays:
        """Counters begin at the shard's first column."""
        if COUNTERS.name not in inputs or shard.places[-1] is None:
            return {}
        width = self.shape_for(inputs["x"])[-1]
        return {COUNTERS.name: noise.advanced(shard.xp, inputs[COUNTERS.name], shard.places[-1], width)}

    def stack(self, inputs: Specs) -> Stack | None:
        shape, cast, given = inputs["x"].shape, self._replace(order=None), TENSOR_SCALE.name in inputs
        if self.scheme.block is None and MASK.name in inputs and self.scale is None:
            return None
        if self.scheme.block is not None or self.scale is None:
            scheme, shape = blocks.stacked(self.scheme, shape)
            cast = cast._replace(scheme=scheme, stacked=given)
        if rule_of(self.scheme).two_levels and self.scale is None:
            if not inputs["x"].size:
                return None
            cast = cast._replace(stacked=True, call_rank=0 if given else self.call_rank or len(shape))
        return Stack(cast, {"x": shape, **options.shapes_in_stack(inputs, shape)}, [[WEIGHT.name]])


class FirstPass(NamedTuple):
    """Of a cast whose scales span devices: the bits of the magnitudes that decide them."""

    cast: Quantize

    @property
    def transpose(self) -> None:
        return None

    def results(self, inputs: Specs) -> dict[str, Spec]:
        cast, shape = self.cast, self.cast.shape_for(inputs["x"])
        own = (
            shape[: -cast.call_rank]
            if rule_of(cast.scheme).two_levels
            else scales_shape(shape, cast.scheme.block)
        )
        return {"maxima": Spec.dense((element_of(cast.scheme).sides, *own), np.dtype(np.uint32))}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        x = self.cast.values(xp, inputs)[0]
        maxima = casts.extents(xp, x, self.cast.scheme)
        if rule_of(self.cast.scheme).two_levels:
            maxima = casts.finite_amax(xp, maxima, self.cast.call_rank or x.ndim)
        return (maxima.view(np.uint32),)

    def plan(self, plan: Plan, operands: Buffers) -> None:
        passes.first_pass(plan, self.cast, operands)
