"""A `Quantized`'s scales as plain arrays, which can be cut and joined, and back again."""

from typing import TYPE_CHECKING

import numpy as np

from .. import _backends
from .._formats.dtypes import E8M0, FLOAT32
from .._formats.layouts import LAYOUTS, Layout
from .._formats.schemes import Scheme, element_of, rule_of, scales_shape, values_shape
from .._reference import layouts
from .._spec import Array, Shape

if TYPE_CHECKING:
    from .quantized import Quantized


def shape_of(q: "Quantized") -> Shape:
    """Of its values, with the quantized axis last."""
    return values_shape(q.codes.shape, q.scheme, q._odd)


def sides_of(q: "Quantized") -> list[int | None]:
    """A block's side along each axis of `shape_of`. A scale for the whole array counts as a matrix's."""
    return [*[1] * q.codes.ndim, *(q.scheme.block or (None, None))][-q.codes.ndim :]


def tensor_name(scheme: Scheme) -> str | None:
    """The attribute with one scale for the whole array or, in a stack, for each matrix."""
    return "scales" if scheme.block is None else "tensor_scale" if rule_of(scheme).two_levels else None


def tensor_names(scheme: Scheme) -> tuple[str, ...]:
    """That attribute, and the zero points if they go with it."""
    name = tensor_name(scheme)
    return (name, *["zero_points"] * element_of(scheme).has_zero_point) if name else ()


def is_stacked(scale: Array, codes: Array) -> bool:
    """Whether a tensor scale has leading axes of the codes."""
    _backends.backend_of(scale, "tensor_scale, or a whole array's scales,")
    return bool(scale.ndim and scale.shape == codes.shape[:-2][: scale.ndim])


def check_shapes(q: "Quantized") -> None:
    """vmap stacks the arrays of vectors, whose scales then need not be those of a matrix."""
    fits = q.scales.shape == LAYOUTS[q.layout].spec(shape_of(q), q.scheme).shape
    if q.scheme.block is None:
        fits = fits or is_stacked(q.scales, q.codes)
    elif q.tensor_scale is not None:
        fits = fits and (q.tensor_scale.size == 1 or is_stacked(q.tensor_scale, q.codes))
    if not fits:
        raise ValueError(
            f"the scales do not fit the codes in {q}. If vmap stacked it from vectors, use it under vmap or "
            "scan, or take entry i with jax.tree.map(lambda a: a[i], q)"
        )


def check_zero_points(q: "Quantized") -> None:
    """Before they are broadcast, which would hide a wrong shape."""
    if (
        shape := _backends.backend_of(q.zero_points, "zero_points").spec(q.zero_points).shape
    ) != q.scales.shape:
        raise ValueError(f"zero_points must have the scales' shape {q.scales.shape}, got {shape}")


def per_matrix(scale: Array, codes: Array) -> Array:
    """A view of a tensor scale, with all the leading axes."""
    leading, own = codes.shape[:-2], scale.shape if is_stacked(scale, codes) else ()
    if scale.shape == leading:
        return scale
    scale = scale.reshape(*own, *[1] * (len(leading) - len(own))) if leading else scale.reshape(())
    return _backends.backend_of(codes, "codes").xp.broadcast_to(scale, leading)


def bits(array: Array) -> Array:
    """CuPy can neither join nor compare float8."""
    return array.view(f"u{array.dtype.itemsize}")


def check_equal(first: Array, other: Array, why: str) -> None:
    """It waits for a GPU."""
    try:
        equal = other is first or bool((bits(other) == bits(first)).all())
    except TypeError:  # JAX cannot tell, for values that it traces
        raise ValueError(f"{why}, which jit cannot compare") from None
    if not equal:
        raise ValueError(f"{why}, and theirs differ: quantize them anew")


def as_float32(scales: Array) -> Array:
    if scales.dtype != E8M0:
        return scales if scales.dtype == FLOAT32 else scales.astype(FLOAT32)
    exponents = bits(scales).astype(np.uint32)[..., None]
    return (exponents << 23 | (exponents % 255 == 0).astype(np.uint32) << 22).view(np.float32)[..., 0]


def by_rows(q: "Quantized") -> Array:
    """Its blocks' scales, as the "row" layout has them but for their strides."""
    backend, dtype = _backends.backend_of(q.codes, "codes"), rule_of(q.scheme).dtype
    scales = layouts.by_rows(backend.xp, q.scales, q.layout, scales_shape(shape_of(q), q.scheme.block))
    if scales is q.scales:
        return scales
    return as_float32(scales) if dtype == FLOAT32 else backend.typed(scales, dtype)


def laid_out(scales: Array, layout: Layout, shape: Shape, scheme: Scheme) -> Array:
    """Undo `by_rows`, for values of this shape."""
    backend = _backends.backend_of(scales, "scales")
    return restrided(layouts.laid_out(backend.xp, scales, layout.name), layout.name, shape, scheme)


def restrided(stored: Array, layout: str, shape: Shape, scheme: Scheme) -> Array:
    """With the strides that `quantize` gives."""
    backend, spec = _backends.backend_of(stored, "scales"), LAYOUTS[layout].spec(shape, scheme)
    return backend.relaid(backend.typed(stored, spec.dtype), spec)
