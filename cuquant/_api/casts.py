"""From the arguments that several functions take to a cast, and from its results to a `Quantized`."""

from collections.abc import Sequence
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from .. import _backends
from .._backends.base import NO_OUTS
from .._checks import checked_seed
from .._formats.dtypes import float_dtype
from .._formats.elements import ELEMENTS
from .._formats.layouts import checked_layout
from .._formats.matrices import Transform
from .._formats.rotations import Rotation, resolved
from .._formats.schemes import SCHEMES, Scheme, as_scheme, factors_of, rule_of
from .._ops import Quantize
from .._ops.cast.options import COUNTERS, MASK, SEED, TENSOR_SCALE
from .._spec import Array, Arrays
from .axes import moved_last
from .quantized import Quantized

_NAMED = {name: Quantize(scheme) for name, scheme in SCHEMES.items()}


def cast_of(
    x: Array, scheme: str | Scheme, axis: int, layout: str, tensor_scale: float | Array | None
) -> tuple[Quantize, dict[str, Array]]:
    """With its inputs."""
    operation = (isinstance(scheme, str) and _NAMED.get(scheme)) or Quantize(as_scheme(scheme))
    if type(axis) is not int or axis != -1:
        x, order = moved_last(x, axis, "x")
        operation = operation._replace(order=order)
    inputs = {"x": x}
    if type(layout) is not str or layout != "row":
        operation = operation._replace(layout=checked_layout(layout, operation.scheme))
    if tensor_scale is not None:
        operation = _with_scale(operation, inputs, tensor_scale)
    return operation, inputs


def run_cast(
    operation: Quantize,
    inputs: Arrays,
    axis: int,
    rotation: Rotation | None,
    out: Quantized | None,
    other_outs: Arrays = NO_OUTS,
) -> tuple[Quantized, Sequence[Array]]:
    """With the results that are no part of it."""
    scheme, x = operation.scheme, inputs["x"]
    element = ELEMENTS[scheme.element]
    if out is None:
        # Quantized() would check again what run() has just made.
        out = Quantized.__new__(Quantized)
        out.codes, out.scales, *others = _backends.run(operation, inputs)
        if others and element.has_zero_point:
            out.zero_points = others.pop(0)
        elif others and rule_of(scheme).two_levels:
            out.tensor_scale = others.pop(0)
    else:
        outs = _arrays_of(out, operation, inputs)
        _backends.run(operation, inputs, {**outs, **other_outs} if other_outs else outs)
        others = [*other_outs.values()]
    out.scheme, out.axis, out.dtype = scheme, axis, float_dtype(x.dtype, "x")
    out.layout, out.masked_m, out.rotation = operation.layout.name, inputs.get(MASK.name), rotation
    if element.per_byte > 1:
        out._odd = bool(x.shape[-1] & (2 if operation.gate else 1))
    return out, others


def _arrays_of(out: Quantized, operation: Quantize, inputs: Arrays) -> Arrays:
    scheme, layout = operation.scheme, operation.layout.name
    if not isinstance(out, Quantized):
        raise TypeError(f"out must be a Quantized, got {type(out).__name__}")
    if out.scheme != scheme:
        raise ValueError(f"out must have the scheme {scheme}, got {out.scheme}")
    if out.layout != layout:
        raise ValueError(
            f"out must have the layout {layout!r}, or layout= must name its own, got {out.layout!r}"
        )
    if out._shares_blocks or (out._shares_tensor_scale and not _is_own(inputs.get(TENSOR_SCALE.name), out)):
        raise ValueError(
            "out shares scales or codes with the array that it was cut or laid out from, which a write would "
            "spoil: write to that array with write_rows, or to a copy.deepcopy of this one"
        )
    arrays = {"out.codes": out.codes, "out.scales": out.scales}
    if out.tensor_scale is not None:
        arrays["out.tensor_scale"] = _as_scalar(out.tensor_scale)
    if out.zero_points is not None:
        arrays["out.zero_points"] = out.zero_points
    return arrays


def _is_own(scale: Any, q: Quantized) -> bool:
    return scale is (q.scales if q.tensor_scale is None else q.tensor_scale)


def _as_scalar(array: Array) -> Array:
    """A view without axes, if there is one element."""
    return array.reshape(()) if array.ndim and array.size == 1 else array


def with_rotation(operation: Quantize, inputs: Arrays, rotation: Rotation) -> tuple[Quantize, Rotation]:
    """With the rotation's block as a number."""
    _backends.backend_of(inputs["x"], "x")
    rotation, transform = resolved(rotation, operation.shape_for(inputs["x"])[-1])
    return _with_transform(operation, transform), rotation


@lru_cache(maxsize=1024)  # `_replace` is a tenth of a warm call
def _with_transform(operation: Quantize, transform: Transform) -> Quantize:
    return operation._replace(transform=transform)


def with_search(operation: Quantize, search: bool, tensor_scale: float | Array | None) -> Quantize:
    if not isinstance(search, bool | np.bool_):
        raise TypeError(f"search must be True or False, got {search!r}")
    if not search:
        return operation
    factors = factors_of(operation.scheme)
    if tensor_scale is not None and operation.scheme.block is None:
        raise ValueError(
            "search=True has no scale to choose where tensor_scale is the only one: leave one out"
        )
    return operation._replace(search=factors)


def with_seed(operation: Quantize, inputs: dict[str, Array], seed: int | Array) -> Quantize:
    """A number goes into the operation, and an array among its inputs."""
    backend = _backends.backend_of(inputs["x"], "x")
    if isinstance(seed, np.generic) or not hasattr(seed, "dtype"):
        seed = checked_seed(seed, SEED.name, "an integer, an array of one, a JAX key")
    elif (other := _backends.backend_of(seed, SEED.name)) is not backend:
        raise ValueError(f"stochastic_seed must be where x is, in {backend}, got an array in {other}")
    if (counters := backend.counters(seed, operation.shape_for(inputs["x"]))) is not None:
        inputs[COUNTERS.name] = counters
    elif isinstance(seed, int):
        return operation._replace(seed=seed)
    else:
        inputs[SEED.name] = seed
    return operation


def _with_scale(operation: Quantize, inputs: dict[str, Array], scale: float | Array) -> Quantize:
    """As `with_seed`."""
    TENSOR_SCALE.check_scheme(operation.scheme)
    if isinstance(scale, Real):
        TENSOR_SCALE.check_number(float(scale), operation.scheme)
        return operation._replace(scale=float(scale))
    if not hasattr(scale, "dtype"):
        raise TypeError(f"tensor_scale must be a number or a float32 array, got {scale!r}")
    on_host = _backends.backend_of(scale, TENSOR_SCALE.name).peek(scale)
    if on_host is not None and on_host.size == 1 and on_host.dtype == np.float32:
        TENSOR_SCALE.check_number(on_host.item(), operation.scheme)
    inputs[TENSOR_SCALE.name] = scale
    return operation
