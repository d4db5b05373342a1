"""The plans for quantizing: read "x", choose the scales, and launch a kernel of kernels/cast/cast.cuh."""

from collections.abc import Mapping
from typing import NamedTuple

from ..._formats.layouts import ROW, Layout
from ..._formats.schemes import Block, element_of, tensor_scale_name
from ..._launch import Buffer, Part, Plan, writes
from ..._launch.views import View, as_one_row, folded, per_batch
from ..base import Buffers
from ..common import blocks
from ..common.masks import MASK
from . import inputs, search, sources
from .cast import Cast
from .inputs import Input
from .norm import SUM, Normed
from .options import COUNTERS, OPTIONS, SEED, TENSOR_SCALE
from .rms_norm import normalized_apart
from .sources import ScaleSource
from .tilings import Job, Work

_SCALES_PER_WORD = 4  # of one byte each


class _Reading(NamedTuple):
    """How a kernel reads "x", and its result and any counters as the same tiles see them."""

    input: Input
    result: View
    counters: View | None


def quantize(plan: Plan, cast: Cast, layout: Layout, operands: Buffers) -> None:
    """Plan "out.codes" and the arrays that go with them."""
    scales, tensor_scale = operands["out.scales"], operands.get("out.tensor_scale")
    if scales.spec.size == 0 and not (tensor_scale and tensor_scale.spec.size):
        return
    outputs = {name: operands[name] for name in ("out.codes", "out.zero_points", SUM) if name in operands}
    outputs["out.scales"] = blocks.foldable(scales._replace(spec=scales.spec.padded), layout)
    tensor_outputs = {"scale": per_batch(tensor_scale)} if tensor_scale else {}
    keep_rows = layout is not ROW or _keeps_rows(cast, operands)
    with (
        folded(plan, _folding_alike(operands), outputs, keep_rows=keep_rows) as views,
        folded(plan, {}, tensor_outputs, keep_rows=True) as tensor_views,
    ):
        width = cast.prologue.shape_after(views["x"])[2]
        reading = _reading(
            plan, cast, operands, views, views["out.codes"].as_codes(element_of(cast.scheme), width)
        )
        config, arguments = _choose_and_encode(plan, cast, reading, operands)

        read, codes, block = reading.input, reading.result, blocks.block_of(operands["x"], cast.scheme)
        written = blocks.Scales(views["out.scales"], codes.shape, block, layout, views.get("out.zero_points"))
        results = {"codes": read.tiles.array(codes, writes), "scales": written.writer(scales.spec.spare_rows)}
        tensor_results = {}
        if tensor_scale:
            slot = tensor_views["scale"].slot
            tensor_results = {"tensor_scales": writes(slot), "tensor_scale_count": tensor_scale.spec.size}
        run = scale_run(read.tiles.pack, block, codes, written.view)
        read.launch(
            plan, "cast/quantize", {**config, "SCALE_RUN": run}, {**arguments, **results, **tensor_results}
        )


def round_trip(plan: Plan, cast: Cast, operands: Buffers, unrotate: bool) -> None:
    """Plan "out", which gets the values of the codes."""
    if operands["out"].spec.size == 0:
        return
    keep_rows = _keeps_rows(cast, operands)
    with folded(plan, _folding_alike(operands), {"y": operands["out"]}, keep_rows=keep_rows) as views:
        reading = _reading(plan, cast, operands, views, views["y"], unrotate)
        config, arguments = _choose_and_encode(plan, cast, reading, operands)
        y = reading.input.tiles.array(reading.result, writes)
        reading.input.launch(
            plan, "cast/fake_quantize", {**config, "UNROTATE": unrotate}, {**arguments, "y": y}
        )


def first_pass(plan: Plan, cast: Cast, operands: Buffers) -> None:
    """Plan the MAXIMA alone, which the other plans can be given."""
    block, (norm, gate, transform) = blocks.block_of(operands["x"], cast.scheme), cast.prologue
    with folded(plan, _folding_alike(operands), {}, keep_rows=True) as views:
        mask = MASK.part(views)
        x = views["x"]._replace(masked=bool(mask))
        if block is None and not (gate or norm or mask):
            (x,) = as_one_row(x)
        if norm:
            x = normalized_apart(plan, x, Normed(norm, views))
        read = inputs.of_cast(plan, Job(x, x, block, Work.FIRST_PASS), mask, gate, transform)
        sources.find_maxima(plan, cast, read, operands)


def encoder(cast: Cast, block: Block, source: ScaleSource, noise: Part | None = None) -> Part:
    """The second step of a cast: the kernels' `Cast`, which encodes with the scales from a source."""
    # Where a tile does not hold whole blocks, the search has had passes of its own.
    searches = cast.choice.search if source.kind == "Tile" or cast.has_two_levels else None
    config = {
        "Block": blocks.config(block),
        "Code": element_of(cast.scheme).type,
        "Rule": f"rules::{cast.scheme.scale}",
        "Factors": searches and search.config(searches),
        "SOURCE": f"ScaleSource::{source.kind}",
        "STACKED": "sharing" in source.arguments,
    }
    return Part(config, {**source.arguments, "noise": noise, "floor": cast.choice.floor})


def scale_run(pack: int, block: Block, codes: View, scales: View) -> int:
    """How many scales a thread writes at once. Each write of a single byte would cost a sector."""
    rows, cols = block or (None, None)
    fill_words = scales.bits == 8 and codes.divisibility % pack == 0 and scales.is_aligned(_SCALES_PER_WORD)
    if fill_words and rows == 1 and cols and cols in (pack // 2, pack // _SCALES_PER_WORD):
        return pack // cols
    return 1


def _choose_and_encode(plan: Plan, cast: Cast, reading: _Reading, operands: Buffers) -> Part:
    seed = operands.get(SEED.name, cast.seed)
    noise: Part | None
    if reading.counters:
        noise = COUNTERS.part(reading.counters, reading.result)
    else:
        noise = None if seed is None else SEED.part(plan, seed, reading.result)
    source = sources.choose(plan, cast, reading.input, operands)
    return encoder(cast, blocks.block_of(operands["x"], cast.scheme), source, noise)


def _folding_alike(operands: Buffers) -> dict[str, Buffer]:
    """The inputs whose axes must be folded as those of "x" are."""
    return {"x": operands["x"], **OPTIONS.beside_array(operands, operands["x"].spec.shape)}


def _keeps_rows(cast: Cast, operands: Buffers) -> bool:
    """Whether the kernel must know where each matrix ends."""
    is_computed_by_batch = cast.choice.tensor_axes > 0 and not cast.is_given_scale(operands)
    by_batch = MASK.name in operands or TENSOR_SCALE.varies(operands) or is_computed_by_batch
    return by_batch or blocks.spans_rows(blocks.block_of(operands["x"], cast.scheme))


def _reading(
    plan: Plan, cast: Cast, operands: Buffers, views: Mapping[str, View], result: View, unrotate: bool = False
) -> _Reading:
    block, (norm, gate, transform) = blocks.block_of(operands["x"], cast.scheme), cast.prologue
    mask, counters = MASK.part(views), views.get(COUNTERS.name)
    x, result = (view._replace(masked=bool(mask)) for view in (views["x"], result))

    if operands["x"].spec.size == 0:  # only scales are due
        norm = transform = None
        if tensor_scale_name(cast.scheme):
            shape = max(x.shape[0], 1) if TENSOR_SCALE.varies(operands) else 1, 0, 0
            x, result = (view._replace(shape=shape, masked=False) for view in (x, result))
            mask = counters = None
    elif norm:
        normed = Normed(norm, views)
        if fused := _fused_with_norm(plan, cast, operands, Job(x, result, block), normed):
            return _Reading(fused, result, counters)
        x = normalized_apart(plan, x, normed)
    if block is None and operands["x"].spec.size and not (gate or mask or counters):
        x, result = as_one_row(x, result)

    is_stochastic = counters or cast.seed is not None or SEED.name in operands
    is_heavy = mask or cast.prologue.transform or cast.choice.search or is_stochastic
    job = Job(x, result, block, Work.HEAVY if is_heavy else Work.LIGHT)
    return _Reading(inputs.of_cast(plan, job, mask, gate, transform, in_lanes=unrotate), result, counters)


def _fused_with_norm(plan: Plan, cast: Cast, operands: Buffers, job: Job, normed: Normed) -> Input | None:
    """A norm is fused where no scale depends on another row."""
    if cast.is_given_scale(operands):
        job = job._replace(finds_scales=cast.has_two_levels)
    elif cast.has_two_levels:
        return None
    return inputs.of_norm(plan, job, normed, cast.prologue.transform)
