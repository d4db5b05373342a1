"""From the arguments that several functions take to a cast, and from its results to a `Quantized`."""

from collections.abc import Sequence
from functools import lru_cache
from numbers import Real
from typing import NamedTuple

import numpy as np

from .. import _backends
from .._backends.base import NO_OUTS
from .._formats.dtypes import float_dtype
from .._formats.elements import ELEMENTS
from .._formats.gates import Gate, as_gate
from .._formats.layouts import ROW, Layout, checked_layout
from .._formats.rotations import Rotation, resolved
from .._formats.schemes import SCHEMES, Scheme, as_scheme, factors_of, tensor_scale_name
from .._formats.search import Factors
from .._ops import Cast, Quantize
from .._ops.cast.cast import Prologue, ScaleChoice
from .._ops.cast.norm import Norm
from .._ops.cast.options import TENSOR_SCALE
from .._ops.common.masks import MASK
from .._spec import Array, Arrays, Shape
from . import seeds, sharing
from .axes import moved_last
from .quantized import Quantized

_NO_PROLOGUE, _PLAIN_CHOICE = Prologue(), ScaleChoice()


class Call(NamedTuple):
    """A cast that is ready to run."""

    operation: Quantize
    inputs: Arrays
    axis: int
    rotation: Rotation | None  # with its block as a number


def prepare(
    inputs: dict[str, Array],
    scheme: str | Scheme,
    *,
    axis: int = -1,
    norm: Norm | None = None,
    activation: str | Gate | None = None,
    rotation: Rotation | None = None,
    layout: str = "row",
    tensor_scale: float | Array | None = None,
    stochastic_seed: int | Array | None = None,
    search: bool = False,
) -> Call:
    """Check the arguments of `quantize`. `inputs` has "x", and gets any other operands that they bring."""
    # Most calls leave most arguments alone, and pay one comparison for each.
    scheme = (type(scheme) is str and SCHEMES.get(scheme)) or as_scheme(scheme)
    order, scale_layout, prologue, choice, seed = None, ROW, _NO_PROLOGUE, _PLAIN_CHOICE, None
    if type(axis) is not int or axis != -1:
        inputs["x"], order = moved_last(inputs["x"], axis, "x")
    if type(layout) is not str or layout != "row":
        scale_layout = checked_layout(layout, scheme)
    if tensor_scale is not None or search is not False:
        number = None if tensor_scale is None else _take_scale(inputs, tensor_scale, scheme)
        choice = ScaleChoice(search=_factors(search, scheme, tensor_scale is not None), tensor_scale=number)
    if norm is not None or activation is not None:
        prologue = Prologue(norm, None if activation is None else as_gate(activation))
    if rotation is not None or stochastic_seed is not None:
        backend = _backends.backend_of(inputs["x"], "x")
        shape = prologue.shape_after(inputs["x"])
        if rotation is not None:
            rotation, transform = resolved(rotation, shape[-1])
            prologue = Prologue(prologue.norm, prologue.gate, transform)
        if stochastic_seed is not None:
            seed, operands = seeds.as_operand(stochastic_seed, backend, shape)
            inputs |= operands
    return Call(_operation(scheme, prologue, choice, seed, scale_layout, order), inputs, int(axis), rotation)


@lru_cache(maxsize=1024)  # building an operation would be a tenth of a warm call
def _operation(
    scheme: Scheme,
    prologue: Prologue,
    choice: ScaleChoice,
    seed: int | None,
    layout: Layout,
    order: Shape | None,
) -> Quantize:
    return Quantize(Cast(scheme, prologue, choice, seed), layout, order)


def _take_scale(inputs: dict[str, Array], scale: float | Array, scheme: Scheme) -> float | None:
    """Return a scale that is a number, and put one that is an array among the inputs."""
    TENSOR_SCALE.check_scheme(scheme)
    if isinstance(scale, Real):
        TENSOR_SCALE.check_number(float(scale), scheme)
        return float(scale)
    if not hasattr(scale, "dtype"):
        raise TypeError(f"tensor_scale must be a number or a float32 array, got {scale!r}")
    on_host = _backends.backend_of(scale, TENSOR_SCALE.name).peek(scale)
    if on_host is not None and on_host.size == 1 and on_host.dtype.type is np.float32:
        TENSOR_SCALE.check_number(on_host.item(), scheme)
    inputs[TENSOR_SCALE.name] = scale
    return None


def _factors(search: bool, scheme: Scheme, has_tensor_scale: bool) -> Factors | None:
    """What a search tries, if there is one."""
    if not isinstance(search, bool | np.bool_):
        raise TypeError(f"search must be True or False, got {search!r}")
    if not search:
        return None
    factors = factors_of(scheme)
    if has_tensor_scale and scheme.block is None:
        raise ValueError(
            "search=True has no scale to choose where tensor_scale is the only one: leave one out"
        )
    return factors


def run(call: Call, out: Quantized | None, other_outs: Arrays = NO_OUTS) -> tuple[Quantized, Sequence[Array]]:
    """Run a cast. Return its `Quantized`, and the results that are no part of that."""
    operation, inputs, axis, rotation = call
    scheme, names = operation.cast.scheme, operation.array_names
    if out is None:
        arrays = _backends.run(operation, inputs)
        out = object.__new__(Quantized)  # its constructor would check again what was just made
        out.codes, out.scales, out.scheme, out.layout = arrays[0], arrays[1], scheme, operation.layout.name
        if len(names) > 2:
            setattr(out, names[2], arrays[2])  # a tensor scale, or zero points
    else:
        _check_out(out, call)
        outs = {"out.codes": out.codes, "out.scales": out.scales}
        if out.zero_points is not None:
            outs["out.zero_points"] = out.zero_points
        if (scale := out.tensor_scale) is not None:
            outs["out.tensor_scale"] = scale.reshape(()) if scale.size == 1 else scale
        outs.update(other_outs)
        arrays = _backends.run(operation, inputs, outs)
    out.axis, out.dtype = axis, float_dtype(inputs["x"].dtype, "x")
    out.masked_m, out.rotation = inputs.get(MASK.name), rotation
    if ELEMENTS[scheme.element].per_byte > 1:
        out._odd = _is_odd(call)
    return out, arrays[len(names) :]


def _is_odd(call: Call) -> bool:
    """Whether each row of the codes ends in half a byte of padding."""
    cast = call.operation.cast
    return bool(cast.prologue.shape_after(call.inputs["x"])[-1] % ELEMENTS[cast.scheme.element].per_byte)


def _check_out(out: Quantized, call: Call) -> None:
    scheme, layout, names = call.operation.cast.scheme, call.operation.layout.name, call.operation.array_names
    if not isinstance(out, Quantized):
        raise TypeError(f"out must be a Quantized, got {type(out).__name__}")
    if out.scheme is not scheme and out.scheme != scheme:
        raise ValueError(f"out must have the scheme {scheme}, got {out.scheme}")
    if out.layout != layout:
        raise ValueError(
            f"out must have the layout {layout!r}, or layout= must name its own, got {out.layout!r}"
        )
    if (out.tensor_scale is not None, out.zero_points is not None) != (
        "tensor_scale" in names,
        "zero_points" in names,
    ):
        raise ValueError(f"out must have the arrays {', '.join(names)}, and no other scales")
    if out._memory is None:
        return
    _backends.backend_of(call.inputs["x"], "x")
    given, name = call.inputs.get(TENSOR_SCALE.name), tensor_scale_name(scheme)
    sharing.check_writable(out, "out", keeps_tensor_scale=name is not None and given is getattr(out, name))
    mask = call.inputs.get(MASK.name)
    dtype = float_dtype(call.inputs["x"].dtype, "x")
    sharing.check_same_meaning(
        out, axis=call.axis, rotation=call.rotation, masked_m=mask, odd=_is_odd(call), dtype=dtype
    )
