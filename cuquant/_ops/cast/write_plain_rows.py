"""Copying into the slots of a plain cache, in place. See kernels/cast/write_plain_rows.cu."""

from dataclasses import dataclass
from math import prod
from typing import Any

from ..._formats.dtypes import float_dtype
from ..._integers import ceil_div
from ..._launch import Plan, fast_divmod, reads, updates
from ..._launch.views import aligned_to_dtype, folded, is_misaligned, per_batch
from ..._reference import slots
from ..._spec import VECTOR_BYTES, Array, Arrays, Spec, Specs
from ..base import Buffers, Operation, Partitioning
from .write_rows import check_rows

_THREADS = 256
_PACK = 8  # values that a thread moves, where they are aligned


@dataclass(frozen=True)
class WritePlainRows(Operation):
    """From "x" and "rows" into "cache". Values are rounded to the cache's dtype."""

    def results(self, inputs: Specs) -> dict[str, Spec]:
        float_dtype(inputs["x"].dtype, "x")
        cache = inputs["cache"]
        if float_dtype(cache.dtype, "cache") != cache.dtype:
            raise TypeError(f"cache must be a Quantized, or float16, bfloat16 or float32, got {cache.dtype}")
        if is_misaligned(cache):
            raise ValueError(f"cache must be aligned to its dtype, got strides {cache.strides}")
        check_rows(inputs["rows"], inputs["x"].shape[0])
        return {"cache": cache}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        cache, rows, x = inputs["cache"], inputs["rows"], inputs["x"]
        if not (cache.size and x.size):
            return (cache,)
        values = x.astype(float_dtype(x.dtype, "x")).astype(cache.dtype)
        return (slots.put(xp, cache, rows, (rows >= 0) & (rows < len(cache)), values),)

    def plan(self, plan: Plan, operands: Buffers) -> None:
        cache, x = operands["cache"], operands["x"]
        if not (cache.spec.size and x.spec.size):
            return
        x = aligned_to_dtype(plan, x)
        with folded(plan, {"rows": per_batch(operands["rows"])}, {}, keep_rows=True) as views:
            rows = views["rows"]

        pack = _PACK if _has_aligned_packs(x.spec) and _has_aligned_packs(cache.spec) else 1
        sizes = [*x.spec.shape[1:-1], x.spec.shape[-1] // pack]
        x_strides, cache_strides = (_strides_of_packs(each.spec, pack) for each in (x, cache))
        axes = [
            {"size": fast_divmod(size), "from": one, "to": other}
            for size, one, other in zip(sizes, x_strides[1:], cache_strides[1:], strict=True)
        ]
        packs = x.spec.shape[0] * prod(sizes)
        config = {
            "Input": x.spec.dtype,
            "Cached": cache.spec.dtype,
            "Row": rows.dtype,
            "PACK": pack,
            "RANK": len(axes),
        }
        arguments = {
            "x": reads(x.slot),
            "cache": updates(cache.slot),
            "rows": rows.per_batch,
            "packs": packs,
            "slots": cache.spec.shape[0],
            "entry_stride": x_strides[0],
            "slot_stride": cache_strides[0],
            "axes": axes[::-1],
        }
        plan.launch(
            "cast/write_plain_rows", config, arguments, ctas=ceil_div(packs, _THREADS), threads=_THREADS
        )

    def partitioning(self, inputs: Specs) -> Partitioning:
        """Every shard has every slot, and its part of the other axes."""
        rank = len(inputs["x"].shape)
        axes = {"x": tuple(range(rank)), "rows": (None,), "cache": (None, *range(1, rank))}
        return Partitioning((None, *[1] * (rank - 1)), axes, also_sharded_by=("cache",))


def _has_aligned_packs(spec: Spec) -> bool:
    return spec.dtype.itemsize <= 4 and spec.shape[-1] % _PACK == 0 and spec.has_aligned_lines(VECTOR_BYTES)


def _strides_of_packs(spec: Spec, pack: int) -> list[int]:
    """In elements, where a step along the last axis passes a whole pack."""
    *leading, last = (stride // spec.dtype.itemsize for stride in spec.strides)
    return [*leading, last * pack]
