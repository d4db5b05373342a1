"""A layer of experts. No shape depends on the routing, so it runs under jit and in a CUDA graph."""

from numbers import Integral
from typing import NamedTuple

import numpy as np

from .. import _backends
from .._backends.foreign import keeps_type
from .._formats.dtypes import FLOAT32, float_dtype
from .._formats.gates import Gate, as_gate
from .._ops.base import check_rank
from .._ops.cast.options import RESIDUAL
from .._ops.layers.routing import Combine, Route, SortPairs, check_top_k
from .._ops.matmul.groupings import GROUPED, PICKED
from .._spec import Array
from .layers import Experts, Layer, Linear, RmsNorm, activations, as_matrix, parts_of, project, shaped_like
from .norm import rms_norm
from .products import array_of, check_weights, multiply
from .quantized import Quantized
from .tokens import embed

# With up to so many rows an expert on average, few rows share one. Sorting would cost more than it saves.
_MOST_UNSORTED_ROWS = 0.5


class Routing(NamedTuple):
    """Each token's experts, as int32, and their weights, as float32. Both are (..., top_k)."""

    experts: Array
    weights: Array


@keeps_type
def mixture_of_experts(
    x: Array,
    router: Quantized | Array,
    gate_up: Quantized | Array,
    down: Quantized | Array,
    top_k: int,
    *,
    activation: str | Gate = "silu_and_mul",
    renormalize: bool = True,
    biases: tuple[Array | None, Array | None, Array | None] = (None, None, None),
) -> Array:
    """Send each token through its `top_k` best experts, and add up their weighted results.

    Expert ``e`` gives ``activation(x @ gate_up[e].T) @ down[e].T``. Its weight is a softmax of the scores
    ``x @ router.T``. Where experts have 8-bit weights and over 32 tokens each on average, their inputs are
    rounded to 8 bits too.

    Parameters
    ----------
    x : array
        Of shape ``(..., width)``. The result has its shape and dtype.
    router : Quantized or array
        Of shape ``(experts, width)``, for up to 1024 experts.
    gate_up, down : Quantized or array
        Of shapes ``(experts, 2 * inner, width)`` and ``(experts, width, inner)``, quantized along their last
        axis if at all.
    top_k : int
    activation : Gate or str
        As in `quantize`.
    renormalize : bool
        Take the softmax over the chosen experts, so that their weights add up to 1, and not over all.
    biases : tuple of three
        For `router`, `gate_up` and `down`. Each is None, or has their shape without its last axis.

    Examples
    --------
    >>> router, down = np.array([[1, 0], [0, 1]], np.float32), np.array([[[1], [0]], [[0], [1]]], np.float32)
    >>> gate_up = cuquant.quantize(np.ones((2, 2, 2), np.float32), "fp8_row")
    >>> cuquant.mixture_of_experts(np.array([[1, 9]], np.float32), router, gate_up, down, 1).round()
    array([[  0., 100.]], dtype=float32)
    """
    if not isinstance(top_k, Integral) or isinstance(top_k, bool):
        raise TypeError(f"top_k must be an integer, got {top_k!r}")
    if not isinstance(renormalize, bool | np.bool_):
        raise TypeError(f"renormalize must be True or False, got {renormalize!r}")
    if not isinstance(biases, tuple | list) or len(biases) != 3:
        raise TypeError("biases must be a tuple of three: for router, gate_up and down")
    gate, layers = as_gate(activation), [*map(Linear, (router, gate_up, down), biases)]
    _check_layers(x, *layers)
    check_top_k(top_k, experts=router.shape[0])
    # Unlike a model's own router, the caller's may still be being written, so it is no `linear`.
    scores = multiply(x, router.T, biases[0], dtype=FLOAT32)
    return expert_layer(x, route(scores, int(top_k), renormalize=renormalize), layers[1], layers[2], gate)


def _check_layers(x: Array, router: Linear, gate_up: Linear, down: Linear) -> None:
    layers = {"router": router, "gate_up": gate_up, "down": down}
    weights = {name: array_of(layer.weight) for name, layer in layers.items()}
    biases = {f"the bias of {name}": layer.bias for name, layer in layers.items() if layer.bias is not None}
    _backends.common_backend({"x": x, **weights, **biases})
    check_rank(x, "x")
    float_dtype(x.dtype, "x")
    width = x.shape[-1]
    check_weights("router", *router, width, is_stack=False)
    check_weights("gate_up", *gate_up, width, is_stack=True)
    experts, inner = router.weight.shape[0], gate_up.weight.shape[1] // 2
    if (gate_up.weight.shape, down.weight.shape) != ((experts, 2 * inner, width), (experts, width, inner)):
        raise ValueError(
            f"gate_up and down must be (experts, 2 * inner, width) and (experts, width, inner) beside a "
            f"router of {router.weight.shape}, got {gate_up.weight.shape} and {down.weight.shape}"
        )
    check_weights("down", *down, inner, is_stack=True)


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
        gathered = embed(normalized, sources, x.dtype)
        groups = Experts(GROUPED, sizes)
        inner = activations(gathered, gate_up, down, gate, experts.size // count, groups)
        inputs = {"y": project(inner, down, groups), "places": places}

    inputs |= {"experts": experts, "weights": as_matrix(routing.weights)}
    if residual is not None:
        inputs[RESIDUAL.name] = as_matrix(residual)
    return shaped_like(_backends.run(Combine(count), inputs)[0], x)
