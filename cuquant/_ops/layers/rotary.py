"""The rotary embedding, and the write of keys and values to a cache. See kernels/layers/rotary.cu."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..._formats.dtypes import FLOAT32, float_dtype
from ..._formats.schemes import Scheme, element_of
from ..._integers import ceil_div, ceil_pow2
from ..._launch import Buffer, Part, Plan, fast_divmod, updates, writes
from ..._launch.entry import Pointer
from ..._launch.views import first_entry
from ..._reference import floats, norms, slots
from ..._spec import Array, Arrays, Spec, Specs
from ..base import Buffers
from ..cast.cast import Cast
from ..cast.quantize import Quantize
from . import matrices
from .matrices import INT32, LocalOperation, check_operand, reader, shape_of_rank

_PACK = 4  # a thread takes so many values of each half of a head
_WIDEST_HEAD = 256  # which a warp holds


def is_written_directly(scheme: Scheme, width: int) -> bool:
    """Whether the kernel can quantize a head of this width: into bytes, which all have one scale."""
    if scheme.block is None or element_of(scheme).per_byte > 1:
        return False
    rows, cols = scheme.block
    return rows == 1 and (cols or width) >= width


class Destination(NamedTuple):
    """Where keys or values go.

    A cache is the input `name`, of (batch, slots, heads, width). Those are codes if it has a scheme, and
    their scales are an input too. With no cache, they are a new result of (batch, T, heads, width).
    """

    name: str
    is_cache: bool
    scheme: Scheme | None = None

    @property
    def scales(self) -> str:
        return f"{self.name}.scales"

    def results(self, inputs: Specs, heads: Spec, slot_count: int) -> dict[str, Spec]:
        if not self.is_cache:
            return {self.name: heads}
        shape = heads.shape[0], slot_count, *heads.shape[2:]
        if not self.scheme:
            check_operand(inputs, self.name, shape, float_dtype(inputs[self.name].dtype, self.name))
            return {self.name: inputs[self.name]}
        arrays = Quantize(Cast(self.scheme)).results({"x": Spec.dense(shape, heads.dtype)}).values()
        for name, array in zip((self.name, self.scales), arrays, strict=True):
            check_operand(inputs, name, array.shape, array.dtype)
        return {name: inputs[name] for name in (self.name, self.scales)}

    def reference(self, xp: Any, inputs: Arrays, heads: Array, rows: Array) -> list[Array]:
        """`rows` counts the slots of all sequences in turn, and is negative for a token that is skipped."""
        if not self.is_cache:
            return [heads]

        def written(name: str, new: Array) -> Array:
            cache = inputs[name]
            flat = cache.reshape(cache.shape[0] * cache.shape[1], *cache.shape[2:])
            entries = new.reshape(len(rows), *cache.shape[2:]).astype(cache.dtype)
            return slots.put(xp, flat, xp.maximum(rows, 0), rows >= 0, entries).reshape(cache.shape)

        arrays = Quantize(Cast(self.scheme)).reference(xp, {"x": heads}) if self.scheme else [heads]
        return [*map(written, (self.name, self.scales), arrays)]

    def part(self, operands: Buffers) -> Part:
        """Describe the kernel's `Destination`."""
        pointer = updates if self.is_cache else writes
        config = {"IS_CACHE": self.is_cache, "Rule": self.scheme and f"rules::{self.scheme.scale}"}
        arguments = {
            "array": _heads(operands[self.name], self.name, pointer, _PACK),
            "scales": _heads(operands[self.scales], self.scales, pointer, 1) if self.scheme else None,
        }
        return Part(config, arguments)


def _heads(buffer: Buffer, name: str, pointer: Callable[[int], Pointer], pack: int) -> Part:
    """Describe the kernel's `Heads`, for an array of (batch, tokens, heads, width) with any strides."""
    first, sequence_stride = first_entry(buffer, name)
    config, arguments = matrices.matrix(first, pointer, pack)
    return Part(config, {**arguments, "sequence_stride": sequence_stride})


@dataclass(frozen=True)
class RotateHeads(LocalOperation):
    """Splits "qkv" into heads, turns those of q and k by "frequencies", and stores k and v.

    Token t of a sequence stands at ``lengths - T + t``. Any "q_norm" and "k_norm" are the weights of norms
    that come before the turn. The results are "q", those of the two destinations and, if either is no cache,
    the tokens' "rows" in a cache whose first two axes are joined.
    """

    kv_heads: int
    slots: int  # of each sequence. A token outside them is not stored
    keys: Destination
    values: Destination
    factor: float  # of the cosines and sines
    q_eps: float | None = None
    k_eps: float | None = None

    @property
    def constants(self) -> Collection[str]:
        return "frequencies", "q_norm", "k_norm"

    @property
    def _gives_rows(self) -> bool:
        return not (self.keys.is_cache and self.values.is_cache)

    def results(self, inputs: Specs) -> dict[str, Spec]:
        batch, tokens, cols = shape_of_rank(inputs, "qkv", "batch", "T", "(heads + 2 * kv_heads) * width")
        dtype = float_dtype(inputs["qkv"].dtype, "qkv")
        (half,) = shape_of_rank(inputs, "frequencies", "width / 2")
        width = 2 * half
        if half % _PACK or not 0 < width <= _WIDEST_HEAD:
            raise ValueError(f"a head's width must be a multiple of 8 up to {_WIDEST_HEAD}, got {width}")
        heads = cols // width - 2 * self.kv_heads
        if cols % width or heads < 1:
            raise ValueError(
                f"qkv must hold over {2 * self.kv_heads} whole heads of {width}, got {cols} values"
            )
        if batch * self.slots >= 2**31:
            raise ValueError(f"a cache must have under 2^31 slots, got {batch} * {self.slots}")
        check_operand(inputs, "frequencies", (half,), FLOAT32)
        check_operand(inputs, "lengths", (batch,), INT32)
        for name in inputs.keys() & {"q_norm", "k_norm"}:
            check_operand(inputs, name, (width,), float_dtype(inputs[name].dtype, name))

        stored = Spec.dense((batch, tokens, self.kv_heads, width), dtype)
        return {
            "q": Spec.dense((batch, tokens, heads, width), dtype),
            **self.keys.results(inputs, stored, self.slots),
            **self.values.results(inputs, stored, self.slots),
            **({"rows": Spec.dense((batch * tokens,), INT32)} if self._gives_rows else {}),
        }

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        qkv, frequencies = norms.summed(xp, inputs["qkv"], None), inputs["frequencies"]
        (batch, tokens, cols), half = qkv.shape, len(frequencies)
        heads = qkv.reshape(batch, tokens, cols // (2 * half), 2 * half)
        first_k, first_v = -2 * self.kv_heads, -self.kv_heads
        q, k, v = heads[:, :, :first_k], heads[:, :, first_k:first_v], heads[:, :, first_v:]

        positions = inputs["lengths"][:, None] - tokens + xp.arange(tokens, dtype=np.int32)
        angles = positions.astype(np.float32)[..., None, None] * frequencies
        cos, sin = self.factor * xp.cos(angles), self.factor * xp.sin(angles)

        def turned(x: Array, norm: str, eps: float | None) -> Array:
            x = x if eps is None else norms.normalized(xp, x, inputs[norm], eps, offset=0)
            low, high = x[..., :half].astype(np.float32), x[..., half:].astype(np.float32)
            halves = low * cos - high * sin, high * cos + low * sin
            return floats.as_is(xp, xp.concatenate(halves, axis=-1).astype(x.dtype))

        first_rows = xp.arange(batch, dtype=np.int32)[:, None] * self.slots
        rows = xp.where((positions >= 0) & (positions < self.slots), first_rows + positions, -1).reshape(-1)
        return (
            turned(q, "q_norm", self.q_eps),
            *self.keys.reference(xp, inputs, turned(k, "k_norm", self.k_eps), rows),
            *self.values.reference(xp, inputs, v, rows),
            *[rows] * self._gives_rows,
        )

    def plan(self, plan: Plan, operands: Buffers) -> None:
        batch, tokens, heads, width = operands["q"].spec.shape
        lanes, all_heads = ceil_pow2(width // 2 // _PACK), heads + 2 * self.kv_heads

        def norm(name: str, eps: float | None) -> Part | None:
            return None if eps is None else Part({}, {"weight": reader(operands, name, _PACK), "eps": eps})

        arguments = {
            "qkv": reader(operands, "qkv", _PACK),
            "lengths": reader(operands, "lengths", 1),
            "frequencies": reader(operands, "frequencies", _PACK),
            "q_norm": norm("q_norm", self.q_eps),
            "k_norm": norm("k_norm", self.k_eps),
            "queries": Destination("q", is_cache=False).part(operands),
            "keys": self.keys.part(operands),
            "values": self.values.part(operands),
            "rows": matrices.writer(operands, "rows", 1) if self._gives_rows else None,
            "all_heads": fast_divmod(all_heads),
            "tokens": fast_divmod(tokens),
            "batch": batch,
            "q_heads": heads,
            "kv_heads": self.kv_heads,
            "slots": self.slots,
            "factor": self.factor,
        }
        ctas = ceil_div(batch * tokens * all_heads * lanes, matrices.THREADS)
        config = {"WIDTH": width, "LANES": lanes, "PACK": _PACK}
        plan.launch(
            "layers/rotary",
            config,
            arguments,
            ctas=ctas,
            threads=matrices.THREADS,
            min_ctas=matrices.MIN_CTAS,
        )
