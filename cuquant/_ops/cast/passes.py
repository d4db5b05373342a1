"""The plans for quantizing: any first pass, and then a kernel of kernels/cast/cast.cuh."""

from collections.abc import Mapping
from math import prod
from typing import TYPE_CHECKING, Any

from ..._formats.layouts import ROW
from ..._formats.schemes import Block, element_of, rule_of
from ..._launch import Buffer, Part, Plan, fast_divmod, reads, writes
from ..._launch.views import View, as_one_row, folded, per_batch
from ..base import Buffers
from . import blocks, inputs, maxima, options, search, tilings
from .inputs import Input
from .maxima import Maxima
from .norm import SUM, Normed
from .options import COUNTERS, MASK, SEED, TENSOR_SCALE
from .rms_norm import normalized_apart

if TYPE_CHECKING:
    from .quantize import Quantize


def whole_cast(plan: Plan, cast: "Quantize", operands: Buffers) -> None:
    scales, tensor_scale = operands["out.scales"], operands.get("out.tensor_scale")
    if scales.spec.size == 0 and not (tensor_scale and tensor_scale.spec.size):
        return
    block, layout = blocks.block_of(operands["x"], cast.scheme), cast.layout
    outputs = {name: operands[name] for name in ("out.codes", "out.zero_points", SUM) if name in operands}
    outputs["out.scales"] = blocks.foldable(scales._replace(spec=scales.spec.padded), layout)
    with (
        folded(plan, _arrays(operands), outputs, keep_rows=_keeps_rows(cast, operands)) as views,
        folded(
            plan, {}, {"scale": per_batch(tensor_scale)} if tensor_scale else {}, keep_rows=True
        ) as tensor,
    ):
        codes = views["out.codes"].as_codes(element_of(cast.scheme), cast.shape_for(views["x"])[2])
        read, codes, counters = _input(plan, cast, operands, views, codes)
        config, arguments = cast_part(
            plan, read, cast, operands, _noise(plan, cast, operands, counters, codes)
        )
        written = blocks.Scales(views["out.scales"], codes.shape, block, layout, views.get("out.zero_points"))
        arguments |= {
            "codes": read.tiles.array(codes, writes),
            "scales": written.writer(scales.spec.spare_rows),
        }
        if tensor_scale:
            arguments |= {
                "tensor_scales": writes(tensor["scale"].slot),
                "tensor_scale_count": tensor_scale.spec.size,
            }
        config["SCALE_RUN"] = scale_run(read.tiles.pack, block, codes, written.view)
        read.launch(plan, "cast/quantize", config, arguments)


def round_trip(plan: Plan, cast: "Quantize", operands: Buffers, unrotate: bool) -> None:
    """Into "out"."""
    if operands["out"].spec.size == 0:
        return
    with folded(
        plan, _arrays(operands), {"y": operands["out"]}, keep_rows=_keeps_rows(cast, operands)
    ) as views:
        read, y, counters = _input(plan, cast, operands, views, views["y"], unrotate)
        config, arguments = cast_part(plan, read, cast, operands, _noise(plan, cast, operands, counters, y))
        arguments["y"] = read.tiles.array(y, writes)
        read.launch(plan, "cast/fake_quantize", config | {"UNROTATE": unrotate}, arguments)


def first_pass(plan: Plan, cast: "Quantize", operands: Buffers) -> None:
    """Into "maxima", a new array, which the others can be given."""
    block, slot = blocks.block_of(operands["x"], cast.scheme), operands["maxima"].slot
    with folded(plan, _arrays(operands), {}, keep_rows=True) as views:
        x, mask = views["x"]._replace(masked=MASK.name in operands), MASK.part(views)
        if block is None and not (cast.gate or cast.norm or mask):
            (x,) = as_one_row(x)
        if cast.norm:
            x = normalized_apart(plan, x, Normed(cast.norm, views))
        read = inputs.of_cast(plan, x, x, mask, block, cast.gate, cast.transform, two_passes=True)
        if rule_of(cast.scheme).two_levels:
            maxima.of_finite_blocks(plan, read, block, _sharing(cast, operands), slot)
        else:
            maxima.fold(plan, maxima.partial(plan, read, block, element_of(cast.scheme).sides), slot)


def _arrays(operands: Buffers) -> dict[str, Buffer]:
    """The inputs that fold alike."""
    return {"x": operands["x"], **options.beside_array(operands, operands["x"].spec.shape)}


def _keeps_rows(cast: "Quantize", operands: Buffers) -> bool:
    by_batch = MASK.name in operands or TENSOR_SCALE.varies(operands) or cast.call_rank > 0
    return (
        by_batch or cast.layout is not ROW or blocks.spans_rows(blocks.block_of(operands["x"], cast.scheme))
    )


def _sharing(cast: "Quantize", operands: Buffers) -> int:
    """In a stack, how many batches share a computed tensor scale."""
    return cast.call_rank and prod(operands["x"].spec.shape[-cast.call_rank : -2])


def _input(
    plan: Plan,
    cast: "Quantize",
    operands: Buffers,
    views: Mapping[str, View],
    result: View,
    unrotate: bool = False,
) -> tuple[Input, View, View | None]:
    """With the result as its tiles see it, and any counters."""
    block, two_levels = blocks.block_of(operands["x"], cast.scheme), rule_of(cast.scheme).two_levels
    mask, counters, empty = MASK.part(views), views.get(COUNTERS.name), operands["x"].spec.size == 0
    x, result = (view._replace(masked=bool(mask)) for view in (views["x"], result))
    if empty and (block is None or two_levels):  # one scale is still due
        shape = max(x.shape[0] * TENSOR_SCALE.varies(operands), 1), 0, 0
        x, result = (view._replace(shape=shape, masked=False) for view in (x, result))
        mask = counters = None
    if cast.norm and not empty:
        normed, given = Normed(cast.norm, views), cast.scale is not None or TENSOR_SCALE.name in operands
        # A scale that is given leaves the tiles free.
        own = (1, 128) if given and not two_levels else block
        one_pass = own is not None and own[0] == 1 and (given or not two_levels)
        if one_pass and own and (read := inputs.of_norm(plan, x, result, normed, own, cast.transform)):
            return read, result, counters
        x = normalized_apart(plan, x, normed)
    if block is None and not (cast.gate or mask or counters or empty):
        x, result = as_one_row(x, result)
    read = inputs.of_cast(
        plan, x, result, mask, block, cast.gate, None if empty else cast.transform, in_lanes=unrotate
    )
    stochastic = counters or cast.seed is not None or SEED.name in operands
    if not (mask or cast.transform or cast.search or stochastic):
        read = read._replace(tiles=tilings.in_short_packs(read.tiles, x, result, block))
    return read, result, counters


def cast_part(
    plan: Plan,
    read: Input,
    cast: "Quantize",
    operands: Buffers,
    noise: Part | None,
    given: View | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config and arguments of the kernels' `Cast`. This launches any first pass.

    A view of `given` scales takes the place of the operands' own.
    """
    if given:
        source, arguments = "Buffer", {"given_scales": given.per_batch}
    else:
        source, arguments = _scale_source(plan, read, cast, operands)
    in_tile = source == "Tile" or rule_of(cast.scheme).two_levels
    config = {
        "Block": blocks.config(blocks.block_of(operands["x"], cast.scheme)),
        "Code": element_of(cast.scheme).type,
        "Rule": f"rules::{cast.scheme.scale}",
        # Only where the tile holds whole blocks. Otherwise the maxima are those that the search left.
        "Factors": search.config(cast.search) if cast.search and in_tile else None,
        "SOURCE": f"ScaleSource::{source}",
        "STACKED": cast.call_rank > 0,
    }
    if cast.call_rank:
        arguments["sharing"] = fast_divmod(_sharing(cast, operands))
    return config, arguments | {"noise": noise, "floor": cast.floor}


def _scale_source(plan: Plan, read: Input, cast: "Quantize", operands: Buffers) -> tuple[str, dict[str, Any]]:
    """The kernel's `ScaleSource`, and the arguments that go with it."""
    block, two_levels = blocks.block_of(operands["x"], cast.scheme), rule_of(cast.scheme).two_levels
    sides = element_of(cast.scheme).sides
    if TENSOR_SCALE.name in operands:
        return "Buffer", {"given_scales": TENSOR_SCALE.argument(plan, operands)}
    if cast.scale is not None:
        return "Argument", {"given_scale": cast.scale}
    if "maxima" in operands:
        found = Maxima.dense(operands["maxima"].slot, read.x.shape, None if two_levels else block, 1, sides)
    elif two_levels:
        found = maxima.of_finite_blocks(plan, read, block, _sharing(cast, operands))
    elif read.tiles.holds(block, read.x.shape[2]):
        return "Tile", {}
    else:
        needed = block is not None or not read.is_one_tile or bool(cast.search)
        found = maxima.partial(plan, read, block, sides, needed)
        if cast.search:
            found = search.in_passes(plan, read, block, cast.scheme, cast.search, found)
    return "Maxima", {"maxima": found.argument(reads)}


def _noise(
    plan: Plan, cast: "Quantize", operands: Buffers, counters: View | None, codes: View
) -> Part | None:
    if counters:
        return COUNTERS.part(counters, codes)
    seed = operands.get(SEED.name, cast.seed)
    return None if seed is None else SEED.part(plan, seed, codes)


def scale_run(pack: int, block: Block, codes: View, scales: View) -> int:
    """How many scales a thread writes at once. Each write of a byte costs a sector."""
    whole = scales.bits == 8 and codes.divisibility % pack == 0 and scales.is_aligned(4)
    return pack // block[1] if whole and block and block[0] == 1 and block[1] in (pack // 2, pack // 4) else 1
