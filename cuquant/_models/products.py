"""Joins linear layers that read the same input, so that one product serves them all, and cuts them apart."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .._api import joins
from .._api.layers import Linear, parts_of
from .._api.quantize import dequantize
from .._api.quantized import Quantized
from .._backends import backend_of
from .._spec import Array
from .layers import Product, Tensor


def joined(parts: Sequence[Linear]) -> Product:
    """Put their rows after one another, unless that would take rounding."""
    if len(parts) == 1:
        return parts[0]
    weights = [part.weight for part in parts]
    quantized = [weight for weight in weights if isinstance(weight, Quantized)]
    if not quantized:
        weight = _namespace_of(weights[0]).concatenate(weights, axis=-2)
    elif len(quantized) < len(weights):
        return list(parts)
    else:
        try:
            weight = joins.concatenate(map(_with_scales_by_row, quantized), axis=-2)
        except ValueError:  # their schemes or tensor scales differ, or one ends inside a block
            return list(parts)
    biases = [part.bias for part in parts if part.bias is not None]
    return Linear(weight, _namespace_of(biases[0]).concatenate(biases, axis=-1) if biases else None)


def stacked(experts: Sequence[Linear]) -> Linear:
    """A stack has one scheme, so experts that differ in theirs are dequantized."""
    weights: list[Any] = [expert.weight for expert in experts]
    if len({weight.scheme if isinstance(weight, Quantized) else None for weight in weights}) > 1:
        weights = [dequantize(weight) if isinstance(weight, Quantized) else weight for weight in weights]
    if isinstance(weights[0], Quantized):
        return Linear(joins.stack(weights))
    return Linear(_namespace_of(weights[0]).stack(weights))


def rows_of(product: Product, start: int, stop: int) -> Linear:
    """Take some outputs, which must lie within one part."""
    for part in parts_of(product):
        weight: Any = part.weight
        rows = weight.shape[0]
        if start < rows:
            return Linear(weight[start:stop], None if part.bias is None else part.bias[start:stop])
        start, stop = start - rows, stop - rows
    raise IndexError(start)


def _with_scales_by_row(weight: Quantized) -> Quantized:
    """Repeat a scale of the whole matrix for each row, where it can differ from the next matrix's."""
    if weight.scheme.block is not None or weight.zero_points is not None or weight.axis != -1:
        return weight
    xp = _namespace_of(weight)
    by_row = xp.broadcast_to(weight.scales[..., None, None], (*weight.shape[:-1], 1)).copy()
    scheme = replace(weight.scheme, block=(1, None))
    return Quantized(
        weight.codes, by_row, scheme, dtype=weight.dtype, rotation=weight.rotation, width=weight.shape[-1]
    )


def _namespace_of(tensor: Tensor) -> Any:
    array: Array = tensor.codes if isinstance(tensor, Quantized) else tensor
    return backend_of(array, "tensor").xp
