"""Plans kernels/attention/warp_attention.cu, which takes any call on any GPU, and merge_splits.cu."""

from typing import NamedTuple

import numpy as np

from ..._formats.dtypes import FLOAT32
from ..._integers import align, ceil_div, ceil_pow2, clamp, floor_log2, floor_pow2
from ..._launch import REGISTER_FILE, WARP, Gpu, Part, Plan, fast_divmod, reads, writes
from ..._spec import VECTOR_BYTES
from .call import Call, heads_part

_TILE_KEYS, _OCTET = 16, 8
# The layouts of `Partial` and `Cluster`, which the kernels check.
_SHARED_SPACING, _SECTOR_FLOATS, _INBOX_BARRIER_BYTES = 40, 8, 128
_CTAS = (8, 2), (4, 3), (8, 1), (4, 1)  # a CTA's warps, and how many CTAs a multiprocessor holds
_REGISTER_BYTES = 4
_TILE_COPIES = 1.5  # a part of a tile is held twice while it is decoded
_OTHER_REGISTERS, _OTHER_REGISTERS_ON_HOPPER = 56, 48  # for each octet, beside a tile and the sums
_WIDEST_FOR_TWO_OCTETS = 128

# A round, in which each warp takes a tile, lasts about a microsecond, and splitting the batch costs two or
# three. So sequences stay whole up to so many rounds. If they have CTAs for every multiprocessor, they stay
# whole for longer, though one long sequence among short ones then takes a few microseconds more.
_MOST_WHOLE_ROUNDS, _MOST_WHOLE_ROUNDS_OF_FULL_GPU = 4, 8
_LEAST_WAVES = 2  # of CTAs, before bundles share them
_FULL_SHARE = 0.9  # of the multiprocessors
_MOST_ROUNDS = 2**30  # of a whole batch, which `Splits` counts in an int
_STARTING_ROUNDS = 1  # that a sequence counts for, beside those of its keys

# Each warp of the merge has the loads of so many splits in flight at once.
_MERGE_WARPS, _MERGED_AT_ONCE = 16, 4


class Layout(NamedTuple):
    """How a call's work is divided among warps. See bundles.cuh, cluster.cuh and splits.cuh."""

    octets: int  # of queries, in a bundle
    warps: int
    resident_ctas: int  # on a multiprocessor
    bundle_warps: int = 1
    cluster: int = 1
    splits: bool = False

    @property
    def round_keys(self) -> int:
        return self.warps // self.bundle_warps * _TILE_KEYS

    def head_bundles(self, call: Call) -> int:
        return ceil_div(call.head_queries, self.octets * _OCTET)

    def bundle_queries(self, call: Call) -> int:
        return min(call.head_queries, self.octets * _OCTET)

    def sequence_ctas(self, call: Call) -> int:
        """How many CTAs, or clusters, it takes to hold all the queries of one sequence."""
        return ceil_div(call.keys.heads * self.head_bundles(call), self.bundle_warps)

    def warp_bytes(self, call: Call) -> int:
        """Of shared memory."""
        return align(self.bundle_queries(call) * _shared_partial_bytes(call), VECTOR_BYTES)


def choose_layout(gpu: Gpu, call: Call) -> Layout:
    layout, batch = _fitting(gpu, call), call.q.spec.shape[0]
    bundles, room = batch * layout.sequence_ctas(call), gpu.multiprocessors * layout.resident_ctas
    rounds = ceil_div(call.most_seen_keys, layout.round_keys)

    # Few bundles leave multiprocessors for clusters. Many can share CTAs, whose warps then go further alone.
    most_cluster = min(gpu.largest_cluster if gpu.arch >= 90 else 1, ceil_pow2(rounds))
    multiprocessors_per_bundle = gpu.multiprocessors // bundles
    cluster = floor_pow2(clamp(multiprocessors_per_bundle, 1, most_cluster))
    most_bundle_warps = min(layout.warps, layout.sequence_ctas(call))
    bundles_per_cta = bundles // (_LEAST_WAVES * room)
    bundle_warps = floor_pow2(clamp(bundles_per_cta, 1, most_bundle_warps))
    whole = layout._replace(cluster=cluster, bundle_warps=bundle_warps)
    is_full = bundles * cluster >= _FULL_SHARE * gpu.multiprocessors
    if rounds <= cluster * (_MOST_WHOLE_ROUNDS_OF_FULL_GPU if is_full else _MOST_WHOLE_ROUNDS):
        return whole

    # The bundles of one KV head share its keys in the L1 cache, and two neighbouring heads their scales.
    bundle_warps = min(max(layout.head_bundles(call), 2), most_bundle_warps)
    split = layout._replace(bundle_warps=floor_pow2(bundle_warps), splits=True)
    has_two_parts = 2 * split.sequence_ctas(call) <= room
    return split if has_two_parts and _most_rounds(call, split) < _MOST_ROUNDS else whole


def _fitting(gpu: Gpu, call: Call) -> Layout:
    """The largest bundles and CTAs that registers and shared memory have room for."""
    width = call.keys.width
    octets = 2 if call.head_queries > _OCTET and width <= _WIDEST_FOR_TWO_OCTETS else 1
    tile_registers = _TILE_KEYS * (call.keys.row_bytes + call.values.row_bytes) // (WARP * _REGISTER_BYTES)
    sum_registers = octets * _OCTET * width // WARP
    other_registers = _OTHER_REGISTERS_ON_HOPPER if gpu.arch == 90 else _OTHER_REGISTERS
    registers = int(_TILE_COPIES * tile_registers) + sum_registers + octets * other_registers

    def fits(layout: Layout) -> bool:
        inbox_bytes = _inbox_bytes(call, layout, gpu.largest_cluster) if gpu.arch >= 90 else 0
        shared_bytes = layout.warps * layout.warp_bytes(call) + inbox_bytes
        threads = layout.resident_ctas * layout.warps * WARP
        has_registers = layout.resident_ctas == 1 or threads * registers <= REGISTER_FILE
        return has_registers and gpu.has_shared_memory_for(layout.resident_ctas, shared_bytes)

    return next(filter(fits, (Layout(octets, *ctas) for ctas in _CTAS)))


def launch(plan: Plan, call: Call) -> None:
    """Add the launches to the plan."""
    layout = choose_layout(plan.gpu, call)
    batch, tokens, heads, width = call.q.spec.shape
    if not layout.splits:
        _attend(plan, call, layout, batch, splits=None, result=call.result_part)
        return

    room = plan.gpu.multiprocessors * layout.resident_ctas
    parts = min(room // layout.sequence_ctas(call), _most_rounds(call, layout))
    partial_floats = align(width, WARP) + _SECTOR_FLOATS  # which hold the base and the total
    partials = plan.scratch((parts + batch - 1, tokens * heads, partial_floats), FLOAT32)
    part_ranges = plan.scratch((batch, 2), np.dtype(np.int32))
    splits = {
        "partials": writes(partials.slot),
        "part_ranges": writes(part_ranges.slot),
        "queries": tokens * heads,
        "parts": fast_divmod(parts),
        "log2_round_keys": floor_log2(layout.round_keys),
        "starting_rounds": _STARTING_ROUNDS,
    }
    _attend(
        plan,
        call,
        layout,
        parts,
        splits=Part({"WIDTH": width, "PARTIAL_FLOATS": partial_floats}, splits),
        result=None,
    )

    queries = batch * tokens * heads
    query_warps = min(ceil_pow2(ceil_div(parts, batch * _MERGED_AT_ONCE)), _MERGE_WARPS)
    arguments = {
        "partials": reads(partials.slot),
        "part_ranges": reads(part_ranges.slot),
        "queries": queries,
        "tokens": fast_divmod(tokens),
        "heads": fast_divmod(heads),
        "log2_query_warps": floor_log2(query_warps),
        "result": call.result_part,
    }
    plan.launch(
        "attention/merge_splits",
        {"AT_ONCE": _MERGED_AT_ONCE},
        arguments,
        ctas=ceil_div(queries * query_warps, _MERGE_WARPS),
        threads=_MERGE_WARPS * WARP,
        shared_bytes=_MERGE_WARPS * _shared_partial_bytes(call),
    )


def _attend(
    plan: Plan, call: Call, layout: Layout, parts: int, splits: Part | None, result: Part | None
) -> None:
    """A part is a whole sequence, or else a share of the batch."""
    warps_bytes = layout.warps * layout.warp_bytes(call)
    cluster = {"log2_ctas": floor_log2(layout.cluster), "first_float": warps_bytes // FLOAT32.itemsize}
    bundles = {
        "kv_heads": call.keys.heads,
        "head_queries": call.head_queries,
        "group": fast_divmod(call.group),
        "head_bundles": fast_divmod(layout.head_bundles(call)),
        "log2_bundle_warps": floor_log2(layout.bundle_warps),
    }
    arguments = {
        "queries": heads_part(call.q, reads(call.q.slot), call.keys.run),
        "rotation": call.rotation_part(call.k_rotation),
        "keys": call.keys.part,
        "values": call.values.part,
        "sequences": call.sequences_part(),
        "scoring": call.scoring_part(call.scoring.scale),
        "bundles": bundles,
        "splits": splits,
        "cluster": Part({"WIDTH": call.keys.width, "LETTER_BYTES": _letter_bytes(call)}, cluster)
        if layout.cluster > 1
        else None,
        "result": result,
        "sequence_ctas": fast_divmod(layout.sequence_ctas(call)),
        "warp_floats": layout.warp_bytes(call) // FLOAT32.itemsize,
    }
    plan.launch(
        "attention/warp_attention",
        {
            "OCTETS": layout.octets,
            "PARTIAL_BYTES": _shared_partial_bytes(call),
            "READS_ONCE": layout.head_bundles(call) == 1,
        },
        arguments,
        ctas=parts * layout.sequence_ctas(call) * layout.cluster,
        threads=layout.warps * WARP,
        shared_bytes=warps_bytes + (_inbox_bytes(call, layout, layout.cluster) if layout.cluster > 1 else 0),
        min_ctas=layout.resident_ctas,
        cluster=layout.cluster,
    )


def _most_rounds(call: Call, layout: Layout) -> int:
    """Of the whole batch, as `Splits` counts them."""
    return call.q.spec.shape[0] * (ceil_div(call.most_seen_keys, layout.round_keys) + _STARTING_ROUNDS)


def _shared_partial_bytes(call: Call) -> int:
    return (ceil_div(call.keys.width, WARP) * _SHARED_SPACING + 1) * FLOAT32.itemsize


def _letter_bytes(call: Call) -> int:
    lane_floats = ceil_div(call.keys.width, WARP) + 2  # with the base and the total
    return WARP * align(lane_floats * FLOAT32.itemsize, VECTOR_BYTES)


def _inbox_bytes(call: Call, layout: Layout, cluster: int) -> int:
    """The shared memory of `Cluster`, which has a letter from each CTA for each query that this one owns."""
    return _INBOX_BARRIER_BYTES + align(layout.bundle_queries(call), cluster) * _letter_bytes(call)
