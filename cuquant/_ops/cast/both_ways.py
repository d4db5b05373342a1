"""Quantizing matrices along their rows and down their columns at once. See kernels/cast/both_ways.cu."""

from math import lcm
from typing import Any, NamedTuple, TypeVar

from ..._formats.layouts import ROW
from ..._formats.schemes import Scheme, element_of
from ..._launch import Part, Plan, reads, writes
from ..._launch.views import View, folded
from ..._reference import casts
from ..._spec import Array, Arrays, Spec, Specs
from ..base import Buffers, Orders, Partitioning, Stack
from . import blocks, passes, tilings
from .inputs import Input
from .quantize import FirstPass, Quantize

SLABS = "slabs"  # an input of (count, 2) int32: the rows of x that begin each slab, as a range
T = TypeVar("T")


class BothWays(NamedTuple):
    """From "x" to "along.codes" and "along.scales", and to the same for "down", a cast of `x.mT`.

    With SLABS, that one is of the slabs, which hold each row once.
    """

    along: Scheme
    down: Scheme
    slab_height: int = 0

    @property
    def orders(self) -> Orders:
        return {}

    @property
    def transpose(self) -> None:
        return None

    @property
    def is_one_pass(self) -> bool:
        """Whether the kernel takes these schemes. There is no other plan."""
        (rows, cols), (width, height) = (scheme.block or (None, None) for scheme in (self.along, self.down))
        if any(element_of(scheme).per_byte > 1 for scheme in (self.along, self.down)):
            return False
        if (rows, cols) == (height, width):
            return self.along == self.down and not self.slab_height and rows == cols in (None, *tilings.SIDES)
        fits = height in tilings.SIDES and {cols, width} <= {1, *tilings.SIDES}
        return fits and (rows == 1 or (rows == height and not self.slab_height))

    def _columns(self, inputs: Specs) -> dict[str, Spec]:
        """The input of the cast down them."""
        *batch, rows, cols = inputs["x"].shape
        rows = inputs[SLABS].shape[0] * self.slab_height if SLABS in inputs else rows
        return {"x": Spec.dense((*batch, cols, rows), inputs["x"].dtype)}

    def results(self, inputs: Specs) -> dict[str, Spec]:
        along = Quantize(self.along).results({"x": inputs["x"]})
        return _named("along", along) | _named("down", Quantize(self.down).results(self._columns(inputs)))

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        x = (
            casts.in_slabs(xp, inputs["x"], inputs[SLABS], self.slab_height)
            if SLABS in inputs
            else inputs["x"]
        )
        down = Quantize(self.down).reference(xp, {**inputs, "x": x.swapaxes(-1, -2)})
        return *Quantize(self.along).reference(xp, inputs), *down

    def plan(self, plan: Plan, operands: Buffers) -> None:
        along, x = Quantize(self.along), operands["x"]
        if "maxima" not in operands and self.along.block in (None, (None, None)):
            (spec,) = FirstPass(along).results({"x": x.spec}).values()
            operands = {**operands, "maxima": plan.scratch(spec.shape, spec.dtype)}
            passes.first_pass(plan, along, operands)
        results = {name: operands[name] for name in operands if name.startswith(("along.", "down."))}
        with folded(plan, {"x": x}, results, keep_rows=True) as views:
            views |= {name: views[name].transposed for name in ("down.codes", "down.scales")}
            height = self.down.block and self.down.block[1]
            read = Input(views["x"]._replace(shape=views["down.codes"].shape), tilings.both_ways(height))
            config, arguments = _cast(
                plan, read, self.along, operands, views["along.codes"], views["along.scales"]
            )
            flipped = Scheme(self.down.element, self.down.block and self.down.block[::-1], self.down.scale)
            arguments["down"] = Part(
                *_cast(plan, read, flipped, operands, views["down.codes"], views["down.scales"])
            )
            slabs = operands.get(SLABS)
            arguments["slabs"] = slabs and Part({"HEIGHT": self.slab_height}, {"bounds": reads(slabs.slot)})
            read.launch(plan, "cast/both_ways", config | {"SAME_CODES": flipped == self.along}, arguments)

    def partitioning(self, inputs: Specs) -> Partitioning:
        along = Quantize(self.along).partitioning({"x": inputs["x"]})
        down = Quantize(self.down).partitioning(self._columns(inputs))
        *batch, rows, cols = range(len(inputs["x"].shape))
        swapped = *batch, cols, rows
        multiples = [
            a and (b := down.multiples[d]) and lcm(a, b)
            for a, d in zip(along.multiples, swapped, strict=True)
        ]
        if SLABS in inputs:
            multiples[rows] = None
        turned = {
            name: tuple(d if d is None else swapped[d] for d in axes) for name, axes in down.axes.items()
        }
        axes = _named("down", turned) | _named("along", dict(along.axes)) | {SLABS: (None, None)}
        return Partitioning(tuple(multiples), axes, along.spanned, (along.passes[0], self))

    def stack(self, inputs: Specs) -> Stack | None:
        shape = inputs["x"].shape
        if SLABS in inputs or (self.along.block is None and len(shape) > 2):
            return None
        along, down = (blocks.stacked(scheme, shape)[0] for scheme in (self.along, self.down))
        return Stack(BothWays(along, down), {"x": shape})


def _named(way: str, results: dict[str, T]) -> dict[str, T]:
    return {name.replace("out", way): value for name, value in results.items()}


def _cast(
    plan: Plan, read: Input, scheme: Scheme, operands: Buffers, codes: View, scales: View
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config and arguments of a `Quantize` in the kernel. Its blocks and views lie as x does."""
    config, arguments = passes.cast_part(plan, read, Quantize(scheme), operands, None)
    writer = blocks.Scales(scales, codes.shape, scheme.block, ROW).writer(0)
    return config | {"SCALE_RUN": 1}, arguments | {"codes": read.tiles.array(codes, writes), "scales": writer}
