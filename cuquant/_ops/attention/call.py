"""One call's operands, and the parts that the attention kernels make of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import e, log2
from typing import NamedTuple

import numpy as np

from ..._formats.dtypes import FLOAT32
from ..._formats.matrices import Transform
from ..._integers import ceil_div, floor_log2
from ..._launch import Buffer, Part, Plan, reads, writes
from ..._launch.entry import Pointer
from ..._launch.views import folded
from ..._reference.attention import Scoring
from ..hadamard import passes as hadamard
from .caches import Cache, access

MOST_KEYS = 2**30  # of a sequence, and the most queries and pages, so that kernels count them in an int
_LARGEST = float(np.finfo(np.float32).max)


class Call(NamedTuple):
    q: Buffer
    out: Buffer
    keys: Cache
    values: Cache
    capacity: int  # the most keys that a sequence can have
    scoring: Scoring
    k_rotation: Transform | None
    v_rotation: Transform | None
    lengths: Buffer | None
    page_table: Buffer | None  # with contiguous rows
    sinks: Buffer | None

    @property
    def group(self) -> int:
        """How many heads of the queries read one of the caches."""
        return self.q.spec.shape[2] // self.keys.heads

    @property
    def head_queries(self) -> int:
        """How many queries of a sequence read one head of the caches."""
        return self.q.spec.shape[1] * self.group

    @property
    def most_seen_keys(self) -> int:
        """Of one sequence, by all its queries together."""
        tokens = self.q.spec.shape[1]
        return min(self.capacity, (self.scoring.window or MOST_KEYS) + tokens - 1)

    def sequences_part(self, *, with_pages: bool = True) -> Part:
        batch, tokens, *_ = self.q.spec.shape
        table = self.page_table if with_pages else None
        config = {"Length": self.lengths and self.lengths.spec.dtype, "Entry": table and table.spec.dtype}
        arguments = {
            "count": batch,
            "capacity": self.capacity,
            "tokens": tokens,
            "causal": int(self.scoring.causal),
            "window": self.scoring.window or MOST_KEYS,
            "lengths": _per_index(self.lengths),
            "page_table": _per_index(table),
            "page_size": _page_size(max(self.keys.page_size, 1)),
            "pages": self.keys.pages,
        }
        # These members are no parts, even where they are left out.
        return Part(config, {name: value for name, value in arguments.items() if value is not None})

    def scoring_part(self, scale: float) -> Part:
        """For scores in bits, of dot products that are multiplied by `scale`."""
        if cap := self.scoring.soft_cap:
            cap_bits = min(cap * log2(e), _LARGEST)
            before_tanh = float(np.clip(scale * log2(e) / cap_bits, -_LARGEST, _LARGEST))
            return Part({"CAPPED": True}, {"scale": before_tanh, "cap": cap_bits})
        return Part({"CAPPED": False}, {"scale": scale * log2(e)})

    @property
    def sinks_part(self) -> Part | None:
        return self.sinks and Part({"Element": self.sinks.spec.dtype}, {"scores": _per_index(self.sinks)})

    @property
    def result_part(self) -> Part:
        out = heads_part(self.out, writes(self.out.slot), run=1)
        arguments = {"out": out, "sinks": self.sinks_part, "rotation": self.rotation_part(self.v_rotation)}
        return Part({"WIDTH": self.keys.width}, arguments)

    def rotation_part(self, transform: Transform | None) -> Part | None:
        """For a rotation by Sylvester's matrix."""
        if transform is None:
            return None
        word_cols = 32
        flips = np.zeros(transform.width, np.uint8) if transform.seed is None else transform.flips()
        of_row = np.resize(flips, ceil_div(self.keys.width, word_cols) * word_cols)
        words = np.packbits(of_row, bitorder="little").view("<u4").tolist()
        config = {"LOG2_BLOCK": floor_log2(transform.width), "FLIP_WORDS": len(words)}
        return Part(config, {"flips": words, "scale": transform.width**-0.5})


def heads_part(buffer: Buffer, pointer: Pointer, run: int) -> Part:
    """As the kernels' `Heads`, of which they move `run` columns at once."""
    spec = buffer.spec
    sequence_stride, *strides = (stride // spec.dtype.itemsize for stride in spec.strides)
    config = {
        "Element": spec.dtype,
        "WIDTH": spec.shape[3],
        "ACCESS": access(spec, run * spec.dtype.itemsize),
    }
    return Part(config, {"data": pointer, "sequence_stride": sequence_stride, "strides": tuple(strides)})


@contextmanager
def rotating_apart(plan: Plan, call: Call) -> Iterator[Call]:
    """Give the rotations that `Rotation` of rotation.cuh cannot do to kernels of their own, in float32."""
    out, v_rotation = call.out, call.v_rotation
    if call.k_rotation and call.k_rotation.order > 1:
        rotated = plan.scratch(call.q.spec.shape, FLOAT32)
        _rotate(plan, call.q, rotated, call.k_rotation)
        call = call._replace(q=rotated, k_rotation=None)
    if v_rotation and v_rotation.order > 1:
        call = call._replace(out=plan.scratch(out.spec.shape, FLOAT32), v_rotation=None)
        yield call
        _rotate(plan, call.out, out, v_rotation._replace(transposed=True))
    else:
        yield call


def _rotate(plan: Plan, source: Buffer, target: Buffer, transform: Transform) -> None:
    with folded(plan, {"x": source}, {"y": target}) as views:
        hadamard.along_last_axis(plan, views["x"], views["y"], transform, transform.width**-0.5)


def _page_size(value: int) -> dict[str, int]:
    """The kernels' `PageSize`."""
    shift = (value - 1).bit_length()
    return {"value": value, "multiplier": ceil_div(2 ** (31 + shift), value), "shift": shift}


def _per_index(buffer: Buffer | None) -> dict[str, Pointer | int] | None:
    """As the kernels' `PerBatch`, along the first axis."""
    if buffer is None:
        return None
    return {"data": reads(buffer.slot), "stride": buffer.spec.strides[0] // buffer.spec.dtype.itemsize}
