"""Quantizing matrices along their rows and down their columns at once. See kernels/cast/both_ways.cu."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..._formats.layouts import ROW
from ..._formats.schemes import Scheme, element_of, spans_matrix
from ..._launch import Part, Plan, reads, writes
from ..._launch.views import View, folded
from ..._reference import casts
from ..._spec import Array, Arrays, Spec, Specs
from ..base import Buffers, Operation, Partitioning, Stack, common_multiple
from ..common import blocks
from . import passes, sources, tilings
from .cast import Cast
from .inputs import Input
from .options import MAXIMA
from .quantize import FirstPass, Quantize

SLABS = "slabs"  # an input of (count, 2) int32: for each slab, the range of the rows of x that it begins with
T = TypeVar("T")


@dataclass(frozen=True)
class BothWays(Operation):
    """From "x" to "along.codes" and "along.scales", and to the same for "down", which is a cast of `x.mT`.

    With SLABS, "down" is a cast of the slabs. They hold each row once, and are padded with zeros.
    """

    along: Scheme
    down: Scheme
    slab_height: int = 0

    @property
    def is_one_pass(self) -> bool:
        """Whether the kernel takes these schemes. There is no other plan."""
        if any(element_of(scheme).per_byte > 1 for scheme in (self.along, self.down)):
            return False
        along_rows, along_cols = self.along.block or (None, None)
        down_cols, down_rows = self.down.block or (None, None)  # as they lie in x
        if (along_rows, along_cols) == (down_rows, down_cols):  # so both ways have the same codes
            is_square = along_rows == along_cols and along_rows in (None, *tilings.SIDES)
            return self.along == self.down and is_square and not self.slab_height
        fits = down_rows in tilings.SIDES and {along_cols, down_cols} <= {1, *tilings.SIDES}
        return fits and (along_rows == 1 or (along_rows == down_rows and not self.slab_height))

    def _columns(self, inputs: Specs) -> dict[str, Spec]:
        """The input of the cast down the columns."""
        *batch, rows, cols = inputs["x"].shape
        rows = inputs[SLABS].shape[0] * self.slab_height if SLABS in inputs else rows
        return {"x": Spec.dense((*batch, cols, rows), inputs["x"].dtype)}

    def results(self, inputs: Specs) -> dict[str, Spec]:
        along = Quantize(Cast(self.along)).results({"x": inputs["x"]})
        down = Quantize(Cast(self.down)).results(self._columns(inputs))
        return _named("along", along) | _named("down", down)

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        x = inputs["x"]
        if SLABS in inputs:
            x = casts.in_slabs(xp, x, inputs[SLABS], self.slab_height)
        down = Quantize(Cast(self.down)).reference(xp, {**inputs, "x": x.swapaxes(-1, -2)})
        return *Quantize(Cast(self.along)).reference(xp, inputs), *down

    def plan(self, plan: Plan, operands: Buffers) -> None:
        x, slabs = operands["x"], operands.get(SLABS)
        if MAXIMA not in operands and spans_matrix(self.along.block):  # both ways share one first pass
            first_pass = FirstPass(Cast(self.along))
            spec = first_pass.results({"x": x.spec})[MAXIMA]
            operands = {**operands, MAXIMA: plan.scratch(spec.shape, spec.dtype)}
            first_pass.plan(plan, operands)
        results = {
            name: operands[name] for name in ("along.codes", "along.scales", "down.codes", "down.scales")
        }
        with folded(plan, {"x": x}, results, keep_rows=True) as views:
            # The kernel sees the second cast as it lies in x.
            down_scheme = replace(self.down, block=self.down.block and self.down.block[::-1])
            down_codes, down_scales = views["down.codes"].transposed, views["down.scales"].transposed
            tiles = tilings.both_ways(height=down_scheme.block and down_scheme.block[0])
            read = Input(views["x"]._replace(shape=down_codes.shape), tiles)
            along = _one_way(plan, read, self.along, operands, views["along.codes"], views["along.scales"])
            arguments = {
                **along.arguments,
                "down": _one_way(plan, read, down_scheme, operands, down_codes, down_scales),
                "slabs": slabs and Part({"HEIGHT": self.slab_height}, {"bounds": reads(slabs.slot)}),
            }
            read.launch(
                plan, "cast/both_ways", {**along.config, "SAME_CODES": down_scheme == self.along}, arguments
            )

    def partitioning(self, inputs: Specs) -> Partitioning:
        along = Quantize(Cast(self.along)).partitioning({"x": inputs["x"]})
        down = Quantize(Cast(self.down)).partitioning(self._columns(inputs))
        *batch, rows, cols = range(len(inputs["x"].shape))
        swapped = *batch, cols, rows
        multiples = [*map(common_multiple, along.multiples, (down.multiples[axis] for axis in swapped))]
        if SLABS in inputs:
            multiples[rows] = None
        turned = {
            name: tuple(None if d is None else swapped[d] for d in axes) for name, axes in down.axes.items()
        }
        axes = _named("down", turned) | _named("along", along.axes) | {SLABS: (None, None)}
        return Partitioning(tuple(multiples), axes, along.spanned, passes=(FirstPass(Cast(self.along)), self))

    def stack(self, inputs: Specs) -> Stack | None:
        shape = inputs["x"].shape
        if SLABS in inputs or (self.along.block is None and len(shape) > 2):
            return None
        along, down = (blocks.stacked(scheme, shape)[0] for scheme in (self.along, self.down))
        return Stack(BothWays(along, down), {"x": shape})


def _named(way: str, operands: Mapping[str, T]) -> dict[str, T]:
    """A `Quantize`'s operands, with its results under the name of one way."""
    return {name.replace("out", way): value for name, value in operands.items()}


def _one_way(plan: Plan, read: Input, scheme: Scheme, operands: Buffers, codes: View, scales: View) -> Part:
    """A `Quantize` within the kernel. Its blocks and views lie as x does."""
    cast = Cast(scheme)
    config, arguments = passes.encoder(cast, scheme.block, sources.choose(plan, cast, read, operands))
    writer = blocks.Scales(scales, codes.shape, scheme.block, ROW).writer(spare_rows=0)
    return Part(
        {**config, "SCALE_RUN": 1}, {**arguments, "codes": read.tiles.array(codes, writes), "scales": writer}
    )
