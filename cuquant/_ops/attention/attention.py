"""Attention over a cache of keys and a cache of values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._formats.dtypes import FLOAT32, float_dtype
from ..._formats.matrices import Transform
from ..._launch import Plan
from ..._launch.views import aligned_to_dtype, copy, dense_copy, is_misaligned
from ..._reference import attention, transforms
from ..._reference.attention import Scoring
from ..._spec import Array, Arrays, Shape, Spec, Specs
from ..base import Axes, Buffers, Operation, Partitioning, Tracing, common_multiple
from ..cast.dequantize import Dequantize
from ..matmul.inputs import OperandInputs
from . import hopper, warps
from .caches import Cache
from .call import MOST_KEYS, Call, rotating_apart

WIDTH_MULTIPLE, WIDEST = 16, 256
_BATCH, _HEADS = range(2)  # the dimensions along which the work may be sharded


@dataclass(frozen=True)
class Attention(Operation):
    """From "q", the arrays of "k" and "v", and any "lengths", "page_table" and "sinks"."""

    scoring: Scoring
    k: Dequantize | None = None  # what reads a quantized cache, and leaves its rotation as it is
    v: Dequantize | None = None
    k_rotation: Transform | None = None
    v_rotation: Transform | None = None

    @property
    def caches(self) -> tuple[OperandInputs, OperandInputs]:
        return OperandInputs("k", self.k), OperandInputs("v", self.v)

    def results(self, inputs: Specs) -> dict[str, Spec]:
        q = inputs["q"]
        dtype = float_dtype(q.dtype, "q")
        k, v = (cache.shape(inputs) for cache in self.caches)
        _check_shapes(q.shape, k, v, paged="page_table" in inputs)
        batch, count, heads, _ = q.shape
        if lengths := inputs.get("lengths"):
            _check_integers(lengths, "lengths")
            if lengths.shape != (batch,):
                raise ValueError(f"lengths must have shape {(batch,)}, one a sequence, got {lengths.shape}")
        if table := inputs.get("page_table"):
            _check_integers(table, "page_table")
            if len(table.shape) != 2 or table.shape[0] != batch:
                raise ValueError(f"page_table must have shape ({batch}, pages of each), got {table.shape}")
            if table.size and k[1] and not k[0]:
                raise ValueError(f"k must have a page for page_table to name, got shape {k}")
        if sinks := inputs.get("sinks"):
            float_dtype(sinks.dtype, "sinks")
            if sinks.shape != (heads,):
                raise ValueError(f"sinks must have shape {(heads,)}, one a head of q, got {sinks.shape}")
        sizes = _capacity(inputs, k), count * heads, max(batch, k[0])
        if max(sizes) > MOST_KEYS:
            raise ValueError(
                "attention takes up to 2^30 keys and queries a sequence, and as many sequences or pages, "
                "got {}, {} and {}".format(*sizes)
            )
        return {"out": Spec.dense(q.shape, dtype)}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        q = inputs["q"]
        batch, count = q.shape[:2]
        most_keys = _capacity(inputs, self.caches[0].among(inputs)["codes"].shape)
        if not (q.size and most_keys):
            return (xp.zeros(q.shape, q.dtype),)
        lengths = (
            xp.clip(inputs["lengths"], 0, most_keys) if "lengths" in inputs else xp.full(batch, most_keys)
        )
        lengths = lengths.astype(np.int32)
        first_keys, _ = self.scoring.seen_keys(xp, lengths, 0, count)
        queries = _rotated(xp, q.astype(np.float32), self.k_rotation)

        def of_sequences(sequences: slice, keys: Array) -> Array:
            is_seen = (keys >= first_keys[sequences, None]) & (keys < lengths[sequences, None])
            k, v, exists = self._gathered(xp, inputs, sequences, keys)
            v = xp.where(is_seen[..., None, None], v, 0)  # a weight of 0 would not hide NaN
            y = attention.attend(
                xp, self.scoring, queries[sequences], k, v, keys, lengths[sequences], inputs.get("sinks")
            )
            return xp.where((is_seen & ~exists).any(1)[:, None, None, None], np.nan, y)

        if xp is np:  # which can take only the keys that are seen
            ranges = (np.arange(first, end) for first, end in zip(first_keys, lengths, strict=True))
            y = np.concatenate([of_sequences(slice(b, b + 1), keys) for b, keys in enumerate(ranges)])
        else:
            y = of_sequences(slice(None), xp.arange(most_keys))
        undoing = self.v_rotation and self.v_rotation._replace(transposed=True)
        return (_rotated(xp, y, undoing).astype(q.dtype),)

    def _gathered(self, xp: Any, inputs: Arrays, sequences: slice, keys: Array) -> tuple[Array, ...]:
        """These keys of these sequences and their values, in float32, and whether their pages exist."""
        pages, page_size = self.caches[0].among(inputs)["codes"].shape[:2]
        if "page_table" in inputs:
            page, slot, exists = attention.slots_of(
                xp, keys, inputs["page_table"][sequences], pages, page_size
            )
        else:
            page, slot, exists = xp.arange(pages)[sequences, None], keys, np.True_

        def values(cache: OperandInputs) -> Array:
            arrays = {name: inputs[name] for name in cache.inputs.values()}
            # Every array has the cache's first two axes, except a scale that is the same for all.
            taken = {n: a[page, slot] if a.shape[:2] == (pages, page_size) else a for n, a in arrays.items()}
            return cache.values(xp, taken)

        return *map(values, self.caches), exists

    def plan(self, plan: Plan, operands: Buffers) -> None:
        out = operands["out"]
        if out.spec.size == 0:
            return
        keys, values = (Cache(plan, cache.among(operands), cache.reader) for cache in self.caches)
        q, lengths, table, sinks = (
            aligned_to_dtype(plan, operands[name]) if name in operands else None
            for name in ("q", "lengths", "page_table", "sinks")
        )
        assert q is not None
        if table and table.spec.shape[1] > 1 and table.spec.strides[1] != table.spec.dtype.itemsize:
            table = dense_copy(plan, table)
        most_keys = _capacity({name: each.spec for name, each in operands.items()}, keys.codes.spec.shape)
        target = plan.scratch(out.spec.shape, out.spec.dtype) if is_misaligned(out.spec) else out
        call = Call(
            q,
            target,
            keys,
            values,
            most_keys,
            self.scoring,
            self.k_rotation,
            self.v_rotation,
            lengths,
            table,
            sinks,
        )
        with rotating_apart(plan, call) as call:
            (hopper if hopper.takes(plan.gpu, call) else warps).launch(plan, call)
        if target is not out:
            copy(plan, target, out)

    def partitioning(self, inputs: Specs) -> Partitioning:
        """A shard has some sequences, or some heads of the caches with all the queries that read them."""
        heads, kv_heads = inputs["q"].shape[2], self.caches[0].shape(inputs)[2]
        queries = _BATCH, None, _HEADS, None
        # Any sequence may use any page, and a lone head of the caches serves every shard.
        in_cache = None if "page_table" in inputs else _BATCH, None, _HEADS if kv_heads > 1 else None, None
        axes: dict[str, Axes] = {"q": queries, "out": queries}
        axes |= {"lengths": (_BATCH,), "page_table": (_BATCH, None), "sinks": (_HEADS,)}
        kv_multiple: int | None = 1
        for cache in self.caches:
            if cache.reader is None:
                axes[cache.name] = in_cache
                continue
            own = cache.reader.partitioning(cache.among(inputs))
            kv_multiple = common_multiple(kv_multiple, own.multiples[2])
            for array, name in cache.inputs.items():
                axes[name] = tuple(None if axis is None else in_cache[axis] for axis in own.axes[array])
        if kv_heads <= 1:
            head_multiple: int | None = 1
        else:
            head_multiple = None if kv_multiple is None else kv_multiple * heads // kv_heads
        return Partitioning((1, head_multiple), axes, also_sharded_by=(self.caches[0].inputs["codes"],))

    def tangent_terms(self, tracing: Tracing, inputs: Arrays, tangents: Arrays) -> list[Array]:
        raise TypeError(
            "attention has no derivative: train with jax.nn.dot_product_attention, or use "
            "jax.lax.stop_gradient on its inputs"
        )


def _capacity(inputs: Specs | Arrays, cache: Shape) -> int:
    """The most keys that a sequence can have."""
    return int(cache[1] * (inputs["page_table"].shape[1] if "page_table" in inputs else 1))


def _rotated(xp: Any, x: Array, transform: Transform | None) -> Array:
    return transforms.hadamard(xp, x, transform, transform.width**-0.5, FLOAT32) if transform else x


def _check_shapes(q: Shape, k: Shape, v: Shape, *, paged: bool) -> None:
    if len(q) != 4:
        raise ValueError(f"q must have shape (batch, tokens, heads, width), got {q}")
    batch, _, heads, width = q
    if width % WIDTH_MULTIPLE or not 0 < width <= WIDEST:
        raise ValueError(f"q's width must be a multiple of {WIDTH_MULTIPLE} up to {WIDEST}, got shape {q}")
    if len(k) != 4 or k[3] != width or not (paged or k[0] == batch):
        leading = "pages, page size" if paged else f"{batch}, keys"
        raise ValueError(f"k must have shape ({leading}, KV heads, {width}) for q of shape {q}, got {k}")
    if v != k:
        raise ValueError(f"v must have the shape of k, {k}, got {v}")
    if heads and (not k[2] or heads % k[2]):
        raise ValueError(f"q must have a multiple of the {k[2]} heads of k, got {heads}")


def _check_integers(spec: Spec, name: str) -> None:
    if spec.dtype not in (np.int32, np.int64):
        raise TypeError(f"{name} must be int32 or int64, got {spec.dtype}")
