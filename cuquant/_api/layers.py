"""A model's linear layers, each with the small steps around it."""

from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, TypeAlias

from .. import _backends
from .._formats.dtypes import float_dtype
from .._formats.gates import Gate
from .._formats.schemes import SCHEMES, Scheme, element_of
from .._ops.cast.options import RESIDUAL, WEIGHT
from .._ops.layers.linear import FusedProduct, GateAndAdd
from .._ops.matmul.groupings import DENSE, GROUPED, Grouping
from .._ops.matmul.paths import multiplies_codes
from .._spec import Array
from . import products
from .fields import Fields
from .norm import rms_norm
from .quantize import quantize

# With more rows than this for each matrix of weights, the tensor cores limit a product, and not the memory.
_MOST_PLAIN_ROWS = 32

_operation = lru_cache(maxsize=1024)(FusedProduct)


class Linear(NamedTuple):
    """Weights of (out, in) and a bias of (out,), or a stack of each with an entry for every expert.

    A kernel may read frozen weights, and plain ones, before the kernel ahead of it has ended. So nothing that
    is queued may still write those.
    """

    weight: Fields | Array
    bias: Array | None = None


class RmsNorm(NamedTuple):
    weight: Array
    eps: float


Layer: TypeAlias = Linear | list[Linear]  # several lie side by side, where their scales cannot be joined


class Experts(NamedTuple):
    """Which matrix of a stack each row meets."""

    grouping: Grouping
    counts: Array | None


_NO_EXPERTS = Experts(DENSE, None)


def linear(
    x: Array,
    layer: Layer,
    *,
    norm: RmsNorm | None = None,
    gate: Gate | None = None,
    residual: Array | None = None,
    dtype: Any = None,
) -> Array:
    """Compute ``gate(norm(x) @ weight.T + bias) + residual`` along the last axis of `x`.

    Few rows take one launch. Many rows are rounded to 8 bits if the weights have 8 bits, so that the tensor
    cores multiply codes.
    """
    rows = as_matrix(x)
    rows, norm = cast_for(rows, layer, len(rows), norm)
    y = project(rows, layer, norm=norm, gate=gate, residual=as_matrix(residual), dtype=dtype)
    return shaped_like(y, x)


def feed_forward(
    x: Array,
    gate_up: Layer,
    down: Layer,
    gate: Gate,
    *,
    norm: RmsNorm | None = None,
    residual: Array | None = None,
) -> Array:
    """Compute ``down(gate(gate_up(norm(x)))) + residual`` along the last axis of `x`."""
    rows = as_matrix(x)
    inner = activations(rows, gate_up, down, gate, len(rows), norm=norm)
    return shaped_like(project(inner, down, residual=as_matrix(residual)), x)


def gated(x: Array, gate: Gate) -> Array:
    """Apply a gate to the last axis, which halves it."""
    return _gate_and_add(x, gate, None)


def activations(
    x: Array,
    gate_up: Layer,
    down: Layer,
    gate: Gate,
    rows_each: int,
    experts: Experts = _NO_EXPERTS,
    norm: RmsNorm | None = None,
) -> Fields | Array:
    """The first half of a feed-forward layer, in the form that is best for `down`.

    `rows_each` is how many rows a matrix of weights meets. Where a cast follows, the gate is part of that.
    """
    rows, norm = cast_for(x, gate_up, rows_each, norm)
    if scheme := _input_scheme(down, rows_each):
        return quantize(project(rows, gate_up, experts, norm=norm), scheme, activation=gate)
    return project(rows, gate_up, experts, norm=norm, gate=gate)


def cast_for(x: Array, layer: Layer, rows_each: int, norm: RmsNorm | None) -> tuple[Any, RmsNorm | None]:
    """Quantize `x` if its product with the layer is faster so. Also return any norm that is still due."""
    scheme = _input_scheme(layer, rows_each)
    if scheme is None:
        return x, norm
    return rms_norm(x, norm.weight, eps=norm.eps, scheme=scheme) if norm else quantize(x, scheme), None


def project(
    x: Fields | Array,
    layer: Layer,
    experts: Experts = _NO_EXPERTS,
    *,
    norm: RmsNorm | None = None,
    gate: Gate | None = None,
    residual: Array | None = None,
    dtype: Any = None,
) -> Array:
    """As `linear`, of rows that are in the form that the product takes. Grouped experts take no norm."""
    parts = parts_of(layer)
    weight, bias = parts[0]
    if norm and (len(parts) > 1 or getattr(weight, "rotation", None)):  # which must follow the norm
        x, norm = rms_norm(x, norm.weight, eps=norm.eps), None
    if len(parts) > 1:
        sums = [project(x, part, experts, dtype=dtype) for part in parts]
        backend = _backends.backend_of(sums[0], "x")
        with backend.current():
            return _gate_and_add(backend.xp.concatenate(sums, axis=-1), gate, residual)

    dtype = float_dtype(x.dtype if dtype is None else dtype, "dtype")
    product, inputs = products.with_weights(x, weight, bias, dtype, *experts)
    if experts.grouping is GROUPED:  # no kernel fuses anything there, and a plain product can be sharded
        return _gate_and_add(_backends.run(product, inputs)[0], gate, residual)
    if norm:
        inputs[WEIGHT.name] = norm.weight
    if residual is not None:
        inputs[RESIDUAL.name] = residual
    return _backends.run(_operation(product, float(norm.eps) if norm else None, gate), inputs)[0]


def _gate_and_add(y: Array, gate: Gate | None, residual: Array | None) -> Array:
    if gate is None and residual is None:
        return y
    inputs = {"x": as_matrix(y)} if residual is None else {"x": y, RESIDUAL.name: residual}
    return shaped_like(_backends.run(GateAndAdd(gate), inputs)[0], y)


def parts_of(layer: Layer) -> list[Linear]:
    return [layer] if isinstance(layer, Linear) else layer


def as_matrix(x: Array | None) -> Array:
    """Join the leading axes of an array, if there is one."""
    return x if x is None or x.ndim == 2 else x.reshape(prod(x.shape[:-1]), x.shape[-1])


def shaped_like(rows: Array, x: Array) -> Array:
    """Give a matrix the leading axes of `x`."""
    return rows if x.ndim == 2 else rows.reshape(*x.shape[:-1], rows.shape[-1])


def _input_scheme(layer: Layer, rows_each: int) -> Scheme | None:
    """What a layer's input is best quantized to, if anything. Narrow blocks keep an outlier's harm local."""
    weights = [part.weight for part in parts_of(layer)]
    if rows_each <= _MOST_PLAIN_ROWS or not all(isinstance(w, Fields) and not w.rotation for w in weights):
        return None
    scheme = SCHEMES["int8" if element_of(weights[0].scheme).is_integer else "fp8"]
    return scheme if all(multiplies_codes(scheme, w.scheme) for w in weights) else None
