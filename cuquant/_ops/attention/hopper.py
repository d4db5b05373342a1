"""Plans kernels/attention/hopper_attention.cu, for prompts, and gather_cache.cu, which feeds it."""

import numpy as np

from ..._formats.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ..._integers import align, ceil_div
from ..._launch import Buffer, Gpu, Plan, fast_divmod, reads, updates, writes
from ..._launch.views import View, dense_copy, view_in_place
from ..._spec import Spec
from ..matmul.arguments import STEP_BYTES, is_mappable, tensor_map
from ..matmul.hopper import has_wgmma
from .call import Call, heads_part

_THREADS, _JOB_TOKENS = 384, 128
_GATHER_THREADS, _GATHER_KEYS = 256, 128
_STAGES = 2
_BARRIER_BYTES = 1024  # with the padding that aligns the tiles

# With fewer queries for each key, or fewer tokens for a job, gathering costs more than wgmma saves.
_LEAST_TOKENS, _LEAST_HEAD_QUERIES = 32, 128
# The gathered keys and values of as many sequences as fit in this are kept at one time, and at least one's.
_SCRATCH_BYTES = 2**29


def takes(gpu: Gpu, call: Call) -> bool:
    """Whether this kernel can compute the call on this GPU, and is the faster one."""
    tokens = call.q.spec.shape[1]
    is_prompt = tokens >= _LEAST_TOKENS and call.head_queries >= _LEAST_HEAD_QUERIES
    is_narrow = {call.q.spec.dtype, call.out.spec.dtype} <= {FLOAT16, BFLOAT16}
    return has_wgmma(gpu) and is_prompt and is_narrow and call.capacity > 0


def launch(plan: Plan, call: Call) -> None:
    """Add the launches to the plan."""
    batch, _, _, width = call.q.spec.shape
    rows, dtype = align(call.most_seen_keys, _GATHER_KEYS), call.q.spec.dtype
    sequence_bytes = 2 * call.keys.heads * rows * width * dtype.itemsize
    at_once = min(max(_SCRATCH_BYTES // sequence_bytes, 1), batch)
    keys, values = (plan.scratch((at_once * call.keys.heads, rows, width), dtype) for _ in range(2))
    poisons, queries = plan.scratch((at_once,), FLOAT32), _mappable(plan, call.q)
    for first in range(0, batch, at_once):
        sequences = range(first, min(first + at_once, batch))
        _gather(plan, call, sequences, keys, values, poisons)
        _attend(plan, call, sequences, queries, keys, values, poisons)


def _mappable(plan: Plan, q: Buffer) -> View:
    """The queries as (sequences, tokens, heads x width), copied if TMA cannot read them."""
    (batch, tokens, heads, width), strides, dtype, misalignment, _ = q.spec
    if heads == 1 or strides[2] == width * strides[3]:
        joined = Spec((batch, tokens, heads * width), (*strides[:2], strides[3]), dtype, misalignment)
        if is_mappable(view := view_in_place(Buffer(q.slot, joined), "q")):
            return view
    return _mappable(plan, dense_copy(plan, q))


def _gather(plan: Plan, call: Call, sequences: range, keys: Buffer, values: Buffer, poisons: Buffer) -> None:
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
        "poisons": writes(poisons.slot),
    }
    ctas = len(sequences) * tiles * call.keys.heads
    plan.launch(
        "attention/gather_cache", {"Value": keys.spec.dtype}, arguments, ctas=ctas, threads=_GATHER_THREADS
    )


def _attend(
    plan: Plan, call: Call, sequences: range, queries: View, keys: Buffer, values: Buffer, poisons: Buffer
) -> None:
    _, tokens, heads, width = call.q.spec.shape
    dtype = keys.spec.dtype
    tile_keys = 128 if width <= 128 else 64  # so that the scores and the sums fit in registers together
    shared_bytes = (_JOB_TOKENS + 2 * _STAGES * tile_keys) * align(width * dtype.itemsize, STEP_BYTES)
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
        "poisons": reads(poisons.slot),
        "sequences": call.sequences_part(with_pages=False),
        "first_sequence": sequences.start,
        "jobs": jobs,
        "heads": fast_divmod(heads),
        "group": fast_divmod(call.group),
        "own_sequences": fast_divmod(len(sequences)),
        "kv_heads": call.keys.heads,
        "last_token_tile": token_tiles - 1,
        # The keys have the scale's sign. If that is 0, so are they.
        "scoring": call.scoring_part(float(abs(np.float32(call.scoring.scale))) or 1.0),
        "sinks": call.sinks_part,
        "out": heads_part(call.out, (updates if keeps_earlier_rows else writes)(call.out.slot), run=2),
    }
    plan.launch(
        "attention/hopper_attention",
        {"Value": dtype, "WIDTH": width, "TILE_KEYS": tile_keys, "SHARED_BYTES": shared_bytes},
        arguments,
        ctas=min(jobs, plan.gpu.multiprocessors),
        threads=_THREADS,
        shared_bytes=shared_bytes,
        min_ctas=1,
        arch_specific=True,
    )
