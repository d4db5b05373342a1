"""A layer of experts. No shape depends on the routing, so it runs under jit and in a CUDA graph."""

from typing import NamedTuple

from .. import _backends
from .._formats.gates import Gate
from .._ops.cast.options import RESIDUAL
from .._ops.layers.lookup import Lookup
from .._ops.layers.routing import Combine, Route, SortPairs
from .._ops.matmul.groupings import GROUPED, PICKED
from .._spec import Array
from .layers import Experts, Layer, RmsNorm, activations, as_matrix, parts_of, project, shaped_like
from .norm import rms_norm

# With up to so many rows an expert on average, few rows share one. Sorting would cost more than it saves.
_MOST_UNSORTED_ROWS = 0.5


class Routing(NamedTuple):
    """Each token's experts, as int32, and their weights, as float32. Both are (..., top_k)."""

    experts: Array
    weights: Array


def route(scores: Array, top_k: int, *, renormalize: bool = True) -> Routing:
    """Choose the best experts by the last axis of a router's scores, and weight them by a softmax.

    It is taken over the chosen experts or, unless it is renormalized, over all.
    """
    results = _backends.run(Route(top_k, bool(renormalize)), {"scores": as_matrix(scores)})
    return Routing(*(shaped_like(result, scores) for result in results))


def expert_layer(
    x: Array,
    routing: Routing,
    gate_up: Layer,
    down: Layer,
    gate: Gate,
    *,
    norm: RmsNorm | None = None,
    residual: Array | None = None,
) -> Array:
    """Add up the weighted results of each token's experts, each of which is a `feed_forward` layer.

    An expert that is not in the stacks adds nothing, so a device may hold only some of them.
    """
    if routing.experts.shape[:-1] != x.shape[:-1] or routing.experts.shape[-1] < 1:
        raise ValueError(
            f"routing must have experts for each token of {x.shape}, got {routing.experts.shape}"
        )
    rows, experts = as_matrix(x), as_matrix(routing.experts)
    count = parts_of(down)[0].weight.shape[0]
    if len(rows) == 1 or experts.size <= _MOST_UNSORTED_ROWS * count:
        # Each pair of a token and an expert is a product of one row.
        picks = Experts(PICKED, experts)
        inner = activations(rows[:, None, None], gate_up, down, gate, 1, picks, norm)
        inputs = {"y": as_matrix(project(inner, down, picks))}
    else:
        sizes, places, sources = _backends.run(SortPairs(count), {"experts": experts})
        normalized = rms_norm(rows, norm.weight, eps=norm.eps) if norm else rows
        (gathered,) = _backends.run(Lookup(None, normalized.dtype), {"table": normalized, "rows": sources})
        groups = Experts(GROUPED, sizes)
        inner = activations(gathered, gate_up, down, gate, experts.size // count, groups)
        inputs = {"y": project(inner, down, groups), "places": places}

    inputs |= {"experts": experts, "weights": as_matrix(routing.weights)}
    if residual is not None:
        inputs[RESIDUAL.name] = as_matrix(residual)
    return shaped_like(_backends.run(Combine(count), inputs)[0], x)
