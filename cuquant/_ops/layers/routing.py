"""The steps of an expert layer that are no products: routing, sorting and combining.

A pair is one token with one of the experts that it is routed to. Pairs are numbered token by token.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._formats.dtypes import FLOAT32, float_dtype
from ..._integers import align
from ..._launch import WARP, Plan, fast_divmod, writes
from ..._reference import norms
from ..._spec import Array, Arrays, Spec, Specs
from ..base import Buffers
from ..cast.options import RESIDUAL
from . import matrices
from .matrices import INT32, LocalOperation, check_operand, reader, shape_of_rank, writer

_MOST_EXPERTS = 1024  # each has a thread of one CTA
_FEW_PAIRS, _THREADS_FOR_MANY_PAIRS = 1024, 1024


def check_top_k(top_k: int, experts: int) -> None:
    if experts > _MOST_EXPERTS:
        raise ValueError(f"a layer may have at most {_MOST_EXPERTS} experts, got {experts}")
    if not 1 <= top_k <= experts:
        raise ValueError(f"top_k must be from 1 to the count of experts, {experts}, got {top_k}")


@dataclass(frozen=True)
class Route(LocalOperation):
    """From "scores" to each token's best "experts" and their "weights". See kernels/layers/route.cu.

    The best comes first, and the lower number wins a tie. A weight is the softmax of the score, among the
    chosen experts if it is renormalized and else among all.
    """

    top_k: int
    renormalize: bool

    def results(self, inputs: Specs) -> dict[str, Spec]:
        tokens, experts = shape_of_rank(inputs, "scores", "tokens", "experts")
        float_dtype(inputs["scores"].dtype, "scores")
        check_top_k(self.top_k, experts)
        shape = tokens, self.top_k
        return {"experts": Spec.dense(shape, INT32), "weights": Spec.dense(shape, FLOAT32)}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        scores = inputs["scores"].astype(np.float32)
        order = xp.argsort(xp.where(xp.isnan(scores), -np.inf, -scores), axis=1, stable=True)
        ranked = xp.take_along_axis(scores, order, axis=1)
        shares = xp.exp(ranked - ranked[:, :1])
        chosen = shares[:, : self.top_k]
        total = (chosen if self.renormalize else shares).sum(1, keepdims=True)
        return order[:, : self.top_k].astype(np.int32), chosen / total

    def plan(self, plan: Plan, operands: Buffers) -> None:
        tokens, experts = operands["scores"].spec.shape
        threads = align(experts, WARP)
        config = {"EXPERTS": experts, "TOP_K": self.top_k, "RENORMALIZES": self.renormalize}
        arguments = {
            "scores": reader(operands, "scores", 1),
            "experts": writer(operands, "experts", 1),
            "weights": writer(operands, "weights", 1),
            "tokens": tokens,
        }
        shared_bytes = 4 * (threads + WARP)
        plan.launch(
            "layers/route", config, arguments, ctas=tokens, threads=threads, shared_bytes=shared_bytes
        )


@dataclass(frozen=True)
class SortPairs(LocalOperation):
    """Gives each pair of "experts" a row, sorted by expert. See kernels/layers/sort_pairs.cu.

    The results are each expert's count of rows, each pair's row, and each row's token. Pairs whose expert
    is out of range come last.
    """

    count: int  # of experts

    def results(self, inputs: Specs) -> dict[str, Spec]:
        tokens, top_k = shape_of_rank(inputs, "experts", "tokens", "top_k")
        check_operand(inputs, "experts", (tokens, top_k), INT32)
        if tokens * top_k >= 2**30:
            raise ValueError(f"tokens * top_k must be under 2^30, got {tokens} * {top_k}")
        shapes = {"sizes": (self.count,), "places": (tokens, top_k), "sources": (tokens * top_k,)}
        return {name: Spec.dense(shape, INT32) for name, shape in shapes.items()}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        experts = inputs["experts"]
        groups = xp.where((experts >= 0) & (experts < self.count), experts, self.count).reshape(-1)
        order = xp.argsort(groups, stable=True)
        sizes = (groups == xp.arange(self.count)[:, None]).sum(1)
        places, sources = xp.argsort(order).reshape(experts.shape), order // experts.shape[1]
        return tuple(array.astype(np.int32) for array in (sizes, places, sources))

    def plan(self, plan: Plan, operands: Buffers) -> None:
        tokens, top_k = operands["experts"].spec.shape
        arguments = {
            "experts": reader(operands, "experts", 1),
            **{name: writes(operands[name].slot) for name in ("sizes", "places", "sources")},
            "pairs": tokens * top_k,
            "top_k": fast_divmod(top_k),
            "count": self.count,
        }
        threads = matrices.THREADS if tokens * top_k <= _FEW_PAIRS else _THREADS_FOR_MANY_PAIRS
        plan.launch(
            "layers/sort_pairs", {}, arguments, ctas=self.count + 1, threads=threads, shared_bytes=8 * WARP
        )


@dataclass(frozen=True)
class Combine(LocalOperation):
    """Adds each token's rows of "y", times their "weights", to any RESIDUAL. See kernels/layers/combine.cu.

    A pair's row is given by "places" or, without them, is the pair's own number. A pair adds nothing if its
    entry of "experts" is out of range.
    """

    count: int  # of experts

    def results(self, inputs: Specs) -> dict[str, Spec]:
        tokens, top_k = shape_of_rank(inputs, "experts", "tokens", "top_k")
        _, width = shape_of_rank(inputs, "y", "pairs", "width")
        dtype = float_dtype(inputs["y"].dtype, "y")
        check_operand(inputs, "y", (tokens * top_k, width))
        check_operand(inputs, "weights", (tokens, top_k), FLOAT32)
        if RESIDUAL.name in inputs:
            check_operand(inputs, RESIDUAL.name, (tokens, width), dtype)
        return {"out": Spec.dense((tokens, width), dtype)}

    def reference(self, xp: Any, inputs: Arrays) -> tuple[Array, ...]:
        y, experts, weights = inputs["y"], inputs["experts"], inputs["weights"]
        rows = y[inputs["places"]] if "places" in inputs else y.reshape(*experts.shape, y.shape[1])
        is_present = (experts >= 0) & (experts < self.count)
        terms = xp.where(is_present[..., None], weights[..., None] * rows.astype(np.float32), 0)
        return (norms.summed(xp, terms.sum(1).astype(y.dtype), inputs.get(RESIDUAL.name)),)

    def plan(self, plan: Plan, operands: Buffers) -> None:
        arguments = {
            **{name: reader(operands, name) for name in ("y", RESIDUAL.name)},
            **{name: reader(operands, name, 1) for name in ("experts", "weights", "places")},
            "out": writer(operands, "out"),
            "count": self.count,
        }
        config = {"TOP_K": operands["experts"].spec.shape[1]}
        matrices.launch_packs(plan, "combine", operands["out"].spec.shape, config, arguments)
