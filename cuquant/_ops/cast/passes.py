"""The plan for quantizing: any first pass, and then kernels/cast/quantize.cu."""

from typing import TYPE_CHECKING, Any

from ..._formats.layouts import ROW, Layout
from ..._formats.schemes import Block, element_of, rule_of
from ..._launch import Part, Plan, reads, writes
from ..._launch.views import View, as_one_row, folded, per_batch
from ..base import Buffers
from . import blocks, inputs, maxima, options, search
from .inputs import Input
from .maxima import Maxima
from .options import COUNTERS, MASK, SEED, TENSOR_SCALE

if TYPE_CHECKING:
    from .quantize import Quantize


def whole_cast(plan: Plan, cast: "Quantize", operands: Buffers) -> None:
    scales, tensor_scale = operands["out.scales"], operands.get("out.tensor_scale")
    if scales.spec.size == 0 and not (tensor_scale and tensor_scale.spec.size):
        return
    block, layout, masked = blocks.block_of(operands["x"], cast.scheme), cast.layout, MASK.name in operands
    optional, empty = options.beside_array(operands), operands["x"].spec.size == 0
    outputs = {
        "codes": operands["out.codes"],
        "scales": blocks.foldable(scales._replace(spec=scales.spec.padded), layout),
    }
    if "out.zero_points" in operands:
        outputs["zero_points"] = operands["out.zero_points"]
    keep_rows = blocks.spans_rows(block) or masked or layout is not ROW or TENSOR_SCALE.varies(operands)
    with (
        folded(plan, {"x": operands["x"], **optional}, outputs, keep_rows=keep_rows) as views,
        folded(
            plan, {}, {"scale": per_batch(tensor_scale)} if tensor_scale else {}, keep_rows=True
        ) as tensor,
    ):
        x, codes = views["x"]._replace(masked=masked), views["codes"]._replace(masked=masked)
        codes = codes.as_codes(element_of(cast.scheme), cast.shape_for(x)[2])
        given = {name: views[name] for name in optional}
        if empty and (block is None or tensor_scale):  # one scale is still due
            shape = max(x.shape[0] * TENSOR_SCALE.varies(operands), 1), 0, 0
            x, codes = (view._replace(shape=shape, masked=False) for view in (x, codes))
            given = {}
        elif block is None and not (cast.gate or given):
            x, codes = as_one_row(x, codes)
        read = inputs.of_cast(
            plan, x, codes, MASK.part(given), block, cast.gate, None if empty else cast.transform
        )

        source, arguments = scale_source(plan, read, cast, operands)
        arguments |= {
            "noise": _noise(plan, cast, operands, given.get(COUNTERS.name), codes),
            "floor": cast.floor,
            "codes": read.tiles.array(codes, writes),
            "scales": blocks.Scales(
                views["scales"], codes.shape, block, layout, views.get("zero_points")
            ).writer(scales.spec.spare_rows),
        }
        if tensor_scale:
            arguments |= {
                "tensor_scales": writes(tensor["scale"].slot),
                "tensor_scale_count": tensor_scale.spec.size,
            }
        in_tile = source == "Tile" or rule_of(cast.scheme).two_levels
        config = {
            "Rule": f"rules::{cast.scheme.scale}",
            # Only where the tile holds whole blocks. Otherwise the maxima are those that the search left.
            "Factors": search.config(cast.search) if cast.search and in_tile else None,
            "SOURCE": f"ScaleSource::{source}",
            "SCALE_RUN": scale_run(read.tiles.pack, block, codes, views["scales"], layout),
        }
        read.launch(plan, "cast/quantize", config, arguments)


def first_pass(plan: Plan, cast: "Quantize", operands: Buffers) -> None:
    """Into "maxima", a new array, which `whole_cast` can be given."""
    block, masked = blocks.block_of(operands["x"], cast.scheme), MASK.name in operands
    slot = operands["maxima"].slot
    with folded(plan, {"x": operands["x"], **options.beside_array(operands)}, {}, keep_rows=True) as views:
        x = views["x"]._replace(masked=masked)
        if block is None and not (cast.gate or masked):
            (x,) = as_one_row(x)
        read = inputs.of_cast(plan, x, x, MASK.part(views), block, cast.gate, cast.transform, two_passes=True)
        if rule_of(cast.scheme).two_levels:
            maxima.of_finite_blocks(plan, read, block, slot)
        else:
            maxima.fold(plan, maxima.partial(plan, read, block, element_of(cast.scheme).sides), slot)


def scale_source(plan: Plan, read: Input, cast: "Quantize", operands: Buffers) -> tuple[str, dict[str, Any]]:
    """The kernel's `ScaleSource`, and the arguments that go with it. This launches any first pass."""
    block, two_levels = blocks.block_of(operands["x"], cast.scheme), rule_of(cast.scheme).two_levels
    sides = element_of(cast.scheme).sides
    if TENSOR_SCALE.name in operands:
        return "Buffer", {"given_scales": TENSOR_SCALE.argument(plan, operands)}
    if cast.scale is not None:
        return "Argument", {"given_scale": cast.scale}
    if "maxima" in operands:
        found = Maxima.dense(operands["maxima"].slot, read.x.shape, None if two_levels else block, 1, sides)
    elif two_levels:
        found = maxima.of_finite_blocks(plan, read, block)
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


def scale_run(pack: int, block: Block, codes: View, scales: View, layout: Layout) -> int:
    """How many scales a thread writes at once. Tiled ones lie far apart, and each write costs a sector."""
    whole = layout.is_tiled and codes.divisibility % pack == 0 and scales.is_aligned(4)
    return pack // block[1] if whole and block and block[0] == 1 and block[1] in (pack // 2, pack // 4) else 1
