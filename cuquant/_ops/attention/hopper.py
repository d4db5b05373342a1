"""Plans kernels/attention/hopper_attention.cu, for prompts, and gather_cache.cu, which feeds it."""

from typing import NamedTuple

import numpy as np

from ..._formats.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ..._integers import align, ceil_div, clamp
from ..._launch import WARP, Buffer, Gpu, Plan, fast_divmod, reads, updates, writes
from ..._launch.views import View, dense_copy, view_in_place
from ..._spec import Spec
from ..matmul.arguments import STEP_BYTES, is_mappable, tensor_map
from ..matmul.hopper import has_wgmma
from .call import Call, heads_part

_THREADS, _JOB_TOKENS = 384, 128
_GATHER_THREADS, _GATHER_KEYS = 256, 128
_STAGES = 2
_BARRIER_BYTES = 1024  # with the padding that aligns the tiles

# With fewer queries for each key, gathering costs more than wgmma saves.
_LEAST_HEAD_QUERIES = 128
# The other kernel has about this share of the speed of wgmma, but can always fill the GPU.
_LEAST_FILL = 0.25
# The gathered keys and values of as many sequences as fit in this are kept at one time, and at least one's.
_SCRATCH_BYTES = 2**29


class _Gathered(NamedTuple):
    keys: Buffer
    values: Buffer
    key_units: Buffer
    poisons: Buffer


def can_take(gpu: Gpu, call: Call) -> bool:
    is_narrow = {call.q.spec.dtype, call.out.spec.dtype} <= {FLOAT16, BFLOAT16}
    return has_wgmma(gpu) and is_narrow and call.capacity > 0


def takes(gpu: Gpu, call: Call) -> bool:
    """Whether this kernel can compute the call on this GPU, and is the faster one."""
    if not can_take(gpu, call) or call.head_queries < _LEAST_HEAD_QUERIES:
        return False
    _, tokens, heads, _ = call.q.spec.shape
    token_tiles = ceil_div(tokens, _JOB_TOKENS)
    busy_share = min(_sequences_at_once(call) * token_tiles * heads / gpu.multiprocessors, 1)
    live_share = tokens / (token_tiles * _JOB_TOKENS)
    return busy_share * live_share >= _LEAST_FILL


def _gathered_rows(call: Call) -> int:
    return align(call.most_seen_keys, _GATHER_KEYS)


def _sequences_at_once(call: Call) -> int:
    sequence_bytes = 2 * call.keys.heads * _gathered_rows(call) * call.keys.width * BFLOAT16.itemsize
    return clamp(_SCRATCH_BYTES // sequence_bytes, 1, call.q.spec.shape[0])


def launch(plan: Plan, call: Call) -> None:
    """Add the launches to the plan."""
    batch, at_once = call.q.spec.shape[0], _sequences_at_once(call)
    heads, rows = at_once * call.keys.heads, _gathered_rows(call)
    gathered = _Gathered(
        keys=plan.scratch((heads, rows, call.keys.width), call.keys.value),
        values=plan.scratch(
            (heads, rows, call.keys.width), FLOAT16 if call.values.element == FLOAT16 else BFLOAT16
        ),
        key_units=plan.scratch((heads, rows // _GATHER_KEYS), FLOAT32),
        poisons=plan.scratch((at_once,), FLOAT32),
    )
    queries = _mappable(plan, call.q)
    for first in range(0, batch, at_once):
        sequences = range(first, min(first + at_once, batch))
        _gather(plan, call, sequences, gathered)
        _attend(plan, call, sequences, queries, gathered)


def _mappable(plan: Plan, q: Buffer) -> View:
    """The queries as (sequences, tokens, heads x width), copied if TMA cannot read them."""
    (batch, tokens, heads, width), strides, dtype, misalignment, _ = q.spec
    if heads == 1 or strides[2] == width * strides[3]:
        joined = Spec((batch, tokens, heads * width), (*strides[:2], strides[3]), dtype, misalignment)
        if is_mappable(view := view_in_place(Buffer(q.slot, joined), "q")):
            return view
    return _mappable(plan, dense_copy(plan, q))


def _gather(plan: Plan, call: Call, sequences: range, gathered: _Gathered) -> None:
    keys, values, key_units, poisons = gathered
    tiles = keys.spec.shape[1] // _GATHER_KEYS
    arguments = {
        "keys": call.keys.part,
        "values": call.values.part,
        "sequences": call.sequences_part(),
        "first_sequence": sequences.start,
        "kv_heads": fast_divmod(call.keys.heads),
        "tiles": fast_divmod(tiles),
        "key_sign": float(np.sign(np.float32(call.scoring.scale))),
        "key_rotation": call.rotation_part(call.k_rotation),
        "value_rotation": call.rotation_part(call.v_rotation),
        "gathered_keys": writes(keys.slot),
        "gathered_values": writes(values.slot),
        "key_units": writes(key_units.slot),
        "poisons": writes(poisons.slot),
    }
    ctas = len(sequences) * tiles * call.keys.heads
    plan.launch(
        "attention/gather_cache",
        {"Value": values.spec.dtype},
        arguments,
        ctas=ctas,
        threads=_GATHER_THREADS,
        shared_bytes=WARP * FLOAT32.itemsize,
    )


def _attend(plan: Plan, call: Call, sequences: range, queries: View, gathered: _Gathered) -> None:
    keys, values, key_units, poisons = gathered
    _, tokens, heads, width = call.q.spec.shape
    tile_keys = 128 if width <= 128 else 64  # so that the scores and the sums fit in registers together
    shared_bytes = (_JOB_TOKENS + 2 * _STAGES * tile_keys) * align(
        width * keys.spec.dtype.itemsize, STEP_BYTES
    )
    shared_bytes += _BARRIER_BYTES
    token_tiles = ceil_div(tokens, _JOB_TOKENS)
    jobs = token_tiles * len(sequences) * heads

    def mapped(view: View, box_rows: int) -> dict[str, object]:
        return {"data": reads(view.slot), "map": tensor_map(view, box_rows)}

    keeps_earlier_rows = sequences.start > 0
    arguments = {
        "queries": mapped(queries, _JOB_TOKENS),
        "keys": mapped(View.dense(keys), tile_keys),
        "values": mapped(View.dense(values), tile_keys),
        "key_units": reads(key_units.slot),
        "poisons": reads(poisons.slot),
        "sequences": call.sequences_part(with_pages=False),
        "first_sequence": sequences.start,
        "jobs": jobs,
        "heads": fast_divmod(heads),
        "group": fast_divmod(call.group),
        "own_sequences": fast_divmod(len(sequences)),
        "kv_heads": call.keys.heads,
        "head_units": key_units.spec.shape[1],
        "last_token_tile": token_tiles - 1,
        # The keys have the scale's sign. If that is 0, so are they.
        "scoring": call.scoring_part(float(abs(np.float32(call.scoring.scale))) or 1.0),
        "sinks": call.sinks_part,
        "out": heads_part(call.out, (updates if keeps_earlier_rows else writes)(call.out.slot), run=2),
    }
    plan.launch(
        "attention/hopper_attention",
        {
            "Query": queries.dtype,
            "Key": keys.spec.dtype,
            "Value": values.spec.dtype,
            "WIDTH": width,
            "TILE_KEYS": tile_keys,
            "SHARED_BYTES": shared_bytes,
        },
        arguments,
        ctas=min(jobs, plan.gpu.multiprocessors),
        threads=_THREADS,
        shared_bytes=shared_bytes,
        min_ctas=1,
        arch_specific=True,
    )
