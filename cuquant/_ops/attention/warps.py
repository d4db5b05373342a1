"""Plans kernels/attention/warp_attention.cu, which takes any call on any GPU, and merge_splits.cu."""

from typing import NamedTuple

import numpy as np

from ..._formats.dtypes import FLOAT32
from ..._integers import align, ceil_div, ceil_pow2
from ..._launch import WARP, Gpu, Part, Plan, fast_divmod, reads, writes
from ..._spec import VECTOR_BYTES
from .call import Call, heads_part

_TILE_KEYS, _OCTET = 16, 8
_PARTIAL_SPACING = 40  # floats in memory for each 32 columns of a `Partial`
_MOST_ROUNDS = 2**30  # of a whole batch, which `Splits` counts in an int
_MERGE_WARPS = 8


class Tiles(NamedTuple):
    octets: int
    warps: int
    bundle_warps: int
    resident_ctas: int  # on a multiprocessor
    splits: bool
    starting_rounds: int = 2
    least_share: int = 1
    ahead: int = 0
    early: int = 2
    pb: int = 128
    waves: int = 1
    merge_each: int = 8

    @property
    def round_keys(self) -> int:
        return self.warps // self.bundle_warps * _TILE_KEYS


def choose(gpu: Gpu, call: Call) -> Tiles:
    batch, tokens, _, width = call.q.spec.shape
    octets = 2 if tokens * call.group > _OCTET and width <= 128 else 1
    bundles = call.keys.heads * ceil_div(tokens * call.group, octets * _OCTET)
    tile_registers = _TILE_KEYS * (call.keys.row_bytes + call.values.row_bytes) // (4 * WARP)
    registers = tile_registers + octets * width // 4 + 60
    warps = 4 if registers > 128 else 8
    is_full = batch * bundles >= 8 * gpu.multiprocessors
    bundle_warps = min(ceil_pow2(bundles), warps if is_full else 2)
    rounds = batch * (ceil_div(call.most_seen_keys, _TILE_KEYS) + 4)
    splits = call.most_seen_keys > 256 and bundles <= gpu.multiprocessors and rounds < _MOST_ROUNDS
    return Tiles(octets, warps, bundle_warps, 2, splits)


def launch(plan: Plan, call: Call) -> None:
    """Add the launches to the plan."""
    tiles = choose(plan.gpu, call)
    batch, tokens, heads, width = call.q.spec.shape
    head_queries, bundle_queries = tokens * call.group, tiles.octets * _OCTET
    head_bundles = ceil_div(head_queries, bundle_queries)
    sequence_ctas = ceil_div(call.keys.heads * head_bundles, tiles.bundle_warps)
    warp_bytes = align(min(head_queries, bundle_queries) * _shared_row_bytes(width), VECTOR_BYTES)
    arguments = {
        "queries": heads_part(call.q, reads(call.q.slot), call.keys.run),
        "rotation": call.rotation_part(call.k_rotation),
        "keys": call.keys.part,
        "values": call.values.part,
        "sequences": call.sequences_part(),
        "scoring": call.scoring_part(call.scoring.scale),
        "bundles": {
            "kv_heads": call.keys.heads,
            "head_queries": head_queries,
            "group": fast_divmod(call.group),
            "head_bundles": fast_divmod(head_bundles),
            "log2_bundle_warps": _log2(tiles.bundle_warps),
        },
        "sequence_ctas": fast_divmod(sequence_ctas),
        "warp_floats": warp_bytes // FLOAT32.itemsize,
        "ahead": tiles.ahead,
        "early": tiles.early,
    }

    def attend(parts: int, splits: Part | None, result: Part | None) -> None:
        plan.launch(
            "attention/warp_attention",
            {
                "OCTETS": tiles.octets,
                "READS_ONCE": head_bundles == 1,
                "AHEAD": tiles.ahead > 0,
                "PB": tiles.pb,
            },
            {**arguments, "splits": splits, "result": result},
            ctas=parts * sequence_ctas,
            threads=tiles.warps * WARP,
            shared_bytes=tiles.warps * warp_bytes,
            min_ctas=tiles.resident_ctas,
        )

    if not tiles.splits:
        attend(batch, None, call.result_part)
        return

    most_rounds = batch * (ceil_div(call.most_seen_keys, tiles.round_keys) + tiles.starting_rounds)
    room = plan.gpu.multiprocessors * tiles.resident_ctas * tiles.waves
    parts = min(max(room // sequence_ctas, 1), ceil_div(most_rounds, tiles.least_share))
    partials = plan.scratch((parts + batch - 1, tokens * heads, _partial_floats(width)), FLOAT32)
    part_ranges = plan.scratch((batch, 2), np.dtype(np.int32))
    splits = {
        "partials": writes(partials.slot),
        "part_ranges": writes(part_ranges.slot),
        "queries": tokens * heads,
        "parts": fast_divmod(parts),
        "log2_round_keys": _log2(tiles.round_keys),
        "starting_rounds": tiles.starting_rounds,
    }
    attend(parts, Part({"WIDTH": width}, splits), None)

    queries = batch * tokens * heads
    query_warps = min(ceil_pow2(ceil_div(parts, batch * tiles.merge_each)), _MERGE_WARPS)
    merging = {
        "partials": reads(partials.slot),
        "part_ranges": reads(part_ranges.slot),
        "queries": queries,
        "tokens": fast_divmod(tokens),
        "heads": fast_divmod(heads),
        "log2_query_warps": _log2(query_warps),
        "result": call.result_part,
    }
    plan.launch(
        "attention/merge_splits",
        {},
        merging,
        ctas=ceil_div(queries * query_warps, _MERGE_WARPS),
        threads=_MERGE_WARPS * WARP,
        shared_bytes=_MERGE_WARPS * _shared_row_bytes(width),
    )


def _log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


def _partial_floats(width: int) -> int:
    return ceil_div(width, WARP) * _PARTIAL_SPACING


def _shared_row_bytes(width: int) -> int:
    return (_partial_floats(width) + 1) * FLOAT32.itemsize
