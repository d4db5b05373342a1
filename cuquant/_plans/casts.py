"""Plans for quantizing and dequantizing."""

from math import prod
from typing import NamedTuple

from .._formats import FLOAT32, Block, Scheme, Shape
from .._integers import ceil_div, clamp
from . import tiling
from .launch import Arguments, Buffer, Plan, divisor, float_bits
from .operands import View, as_one_row, folded
from .tiling import Tiling

_TEAMS_PER_MULTIPROCESSOR = 4  # in a first pass


class _Maxima(NamedTuple):
    """Partial maxima: `parts` arrays that are laid out like the scales."""

    slot: int
    strides: Shape = (0, 0, 0)
    part_stride: int = 0
    parts: int = 0

    @property
    def arguments(self) -> Arguments:
        return [self.strides, self.part_stride, self.parts]


def quantize(
    plan: Plan,
    x: Buffer,
    codes: Buffer,
    scales: Buffer,
    scheme: Scheme,
    floor: float,
    given: Buffer | float | None,
) -> None:
    if scales.spec.size == 0:
        return
    block = _block_of(x, scheme.block)
    with folded(plan, [x], [codes, scales], keep_rows=_spans_rows(block)) as (source, target, scale):
        if block is None:
            source, target = as_one_row(source, target)
        tiles = tiling.for_quantize(source, target, block)
        maxima = _Maxima(source.slot)  # unread unless it is replaced
        if isinstance(given, Buffer):
            with folded(plan, [given], []) as (view,):
                origin, maxima = "Buffer", _Maxima(view.slot)
        elif given is not None:
            origin = "Argument"
        elif tiles.holds(block, source.shape[2]):
            origin = "Tile"
        else:
            origin, maxima = "Maxima", _first_pass(plan, source, scale.shape, block, tiles)
        rules = {"RULE": f"Rule::{scheme.scale}", "SOURCE": f"Source::{origin}"}
        numbers = [float_bits(floor), float_bits(given if isinstance(given, float) else 0)]
        tiles.launch(
            plan,
            "quantize",
            tiles.defines(X=source, CODES=target) | _block_defines(block) | rules,
            source.shape,
            reads=[source.slot, maxima.slot],
            writes=[target.slot, scale.slot],
            arguments=[source.strides, target.strides, scale.strides, numbers, maxima.arguments],
        )


def dequantize(plan: Plan, codes: Buffer, scales: Buffer, y: Buffer, block: Block) -> None:
    if y.spec.size == 0:
        return
    block = _block_of(codes, block)
    with folded(plan, [codes, scales], [y], keep_rows=_spans_rows(block)) as (source, scale, target):
        if block is None:
            source, target = as_one_row(source, target)
        tiles = tiling.for_elementwise(source, target, down_columns=_spans_rows(block))
        tiles.launch(
            plan,
            "dequantize",
            tiles.defines(CODES=source, Y=target) | _block_defines(block),
            source.shape,
            reads=[source.slot, scale.slot],
            writes=[target.slot],
            arguments=[source.strides, scale.strides, target.strides],
        )


def ceil_to_pow2(plan: Plan, x: Buffer, y: Buffer) -> None:
    if y.spec.size == 0:
        return
    with folded(plan, [x], [y]) as views:
        source, target = as_one_row(*views)
        tiles = tiling.for_elementwise(source, target)
        tiles.launch(
            plan,
            "ceil_to_ue8m0",
            tiles.defines(X=source, Y=target),
            source.shape,
            reads=[source.slot],
            writes=[target.slot],
            arguments=[source.strides, target.strides],
        )


def _block_of(array: Buffer, block: Block) -> Block:
    return (1, block[1]) if block is not None and len(array.spec.shape) == 1 else block


def _spans_rows(block: Block) -> bool:
    return block is not None and block[0] != 1


def _block_defines(block: Block) -> dict[str, object]:
    rows, cols = block or (None, None)
    return {"BLOCK_ROWS": rows or "WHOLE", "BLOCK_COLS": cols or "WHOLE", "ONE_SCALE": block is None}


def _first_pass(plan: Plan, x: View, scales_shape: Shape, block: Block, tiles: Tiling) -> _Maxima:
    """Partial maxima of blocks that are larger than a tile."""
    teams = _TEAMS_PER_MULTIPROCESSOR * plan.gpu.multiprocessors
    maxima = _launch_amax(plan, x, scales_shape, block, tiles, teams)
    if block not in ((None, 1), (1, None)) or tiles.thread_rows == 1:
        return maxima
    # Here a thread of the second pass reads the parts of several blocks. Where the width alone allows too
    # many parts, they are folded first.
    across = tiles.counts(x.shape)[2]
    most_parts, sharing = (
        (teams // across, tiles.team_rows) if block == (None, 1) else (across, tiles.team_cols)
    )
    if most_parts <= sharing:
        return maxima
    count = maxima.part_stride
    parts = View(maxima.slot, FLOAT32, (1, maxima.parts, count), (0, count, 1), misalignment=0, grain=1)
    folded_parts = _launch_amax(plan, parts, (1, 1, count), (None, 1), tiling.FOLD, teams=1)
    return maxima._replace(slot=folded_parts.slot, parts=1)


def _launch_amax(
    plan: Plan, x: View, scales_shape: Shape, block: Block, tiles: Tiling, teams: int
) -> _Maxima:
    rows, cols = block or (None, None)
    counts = tiles.counts(x.shape)
    region = (
        counts[0] if block is None else 1,
        ceil_div(rows, tiles.rows) if rows else counts[1],
        ceil_div(min(cols, x.shape[2]), tiles.cols) if cols else counts[2],
    )
    regions = [ceil_div(count, size) for count, size in zip(counts, region, strict=True)]
    parts = clamp(teams // prod(regions), 1, prod(region))
    strides = (0 if block is None else scales_shape[1] * scales_shape[2], scales_shape[2], 1)
    maxima = _Maxima(plan.scratch((parts, *scales_shape), FLOAT32).slot, strides, prod(scales_shape), parts)
    plan.launch(
        "amax",
        tiles.defines(X=x) | _block_defines(block),
        blocks=parts * prod(regions),
        threads=tiles.team,
        reads=[x.slot],
        writes=[maxima.slot],
        arguments=[
            *(x.shape, map(divisor, [prod(regions), *regions[1:], *region[1:]]), prod(region)),
            *(x.strides, maxima.arguments),
        ],
    )
    return maxima
