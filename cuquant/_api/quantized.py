"""Codes and scales, with what it takes to read them."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import prod
from numbers import Integral
from typing import Any, NoReturn

import numpy as np

from .. import _backends
from .._backends.base import Addressable
from .._backends.foreign import takes_foreign
from .._backends.moves import moved, name_of
from .._formats.dtypes import float_dtype
from .._formats.layouts import LAYOUTS, checked_layout
from .._formats.rotations import Rotation, resolved
from .._formats.schemes import SCHEMES, Scheme, as_scheme, element_of, rule_of
from .._integers import ceil_div
from .._ops import Dequantize
from .._ops.cast.dequantize import ZERO_POINTS
from .._ops.cast.options import MASK, TENSOR_SCALE
from .._spec import Array, Arrays, DType, Shape
from . import cuts, pytree
from .axes import checked_axis, inverse, to_last
from .scales import by_rows, check_shapes, check_zero_points, is_stacked, laid_out, per_matrix, shape_of

ARRAYS = ("codes", "scales", "tensor_scale", "masked_m", "zero_points")
_NAMES = {scheme: name for name, scheme in SCHEMES.items()}


def _refuse(*arguments: Any, **options: Any) -> NoReturn:
    raise TypeError("a Quantized holds codes, not numbers: call cuquant.dequantize on it first")


class Quantized:
    """A quantized array: what `quantize` returns, or codes and scales made elsewhere.

    It can be sliced, gathered from and transposed wherever that needs no rounding, and multiplied with ``@``.
    It is a JAX pytree.

    Parameters
    ----------
    codes : array
        In the dtype of the scheme's element format. 4-bit codes are uint8, the even one in the low half.
    scales : array
        One for each block, on the same device, with the shape and dtype of `layout` and any strides. A
        value is its code times its scale.
    scheme : str or Scheme
    axis : int
        The axis of the original array that is last in `codes`.
    dtype : dtype
        That of the original array, and the default of `dequantize`.
    layout : {"row", "column", "packed", "swizzled"}
    masked_m : array, optional
        How many rows of each expert count. It is kept, not copied.
    tensor_scale : array, optional
        For NVFP4 and no other: one float32, which multiplies every scale. In a stack of matrices this, or the
        `scales` of a whole-array block, has the shape of the leading axes.
    zero_points : array, optional
        For uint4 and no other: uint8, shaped as `scales`. A value is then ``(code - zero_point) * scale``.
    rotation : Rotation, optional
        What the values were rotated by before they were quantized.
    width : int, optional
        The length of the last axis, where 4-bit codes make that one less than twice the codes'.

    Examples
    --------
    >>> codes, scales = np.array([[1, -2, 3]], np.int8), np.array([[0.5]], np.float32)
    >>> cuquant.dequantize(cuquant.Quantized(codes, scales, "int8"))
    array([[ 0.5, -1. ,  1.5]], dtype=float32)
    """

    __module__ = "cuquant"  # pickles must not depend on private names

    # Defaults here also serve pickles from before a field existed.
    layout: str = "row"
    masked_m: Array | None = None
    tensor_scale: Array | None = None
    zero_points: Array | None = None
    rotation: Rotation | None = None
    _odd: bool = False
    # Of a cut or a new layout, with the array that it came from.
    _shares_tensor_scale = _shares_blocks = False

    __array_priority__ = 1000  # NumPy's and CuPy's operators leave it to ours

    @takes_foreign
    def __init__(
        self,
        codes: Array,
        scales: Array,
        scheme: str | Scheme,
        *,
        axis: int = -1,
        dtype: Any = np.float32,
        layout: str = "row",
        masked_m: Array | None = None,
        tensor_scale: Array | None = None,
        zero_points: Array | None = None,
        rotation: Rotation | None = None,
        width: int | None = None,
    ) -> None:
        self.codes: Array = codes
        self.scales: Array = scales
        self.scheme: Scheme = as_scheme(scheme)
        self.dtype: DType = float_dtype(dtype, "dtype")
        checked_layout(layout, self.scheme)
        self.layout, self.masked_m, self.tensor_scale = layout, masked_m, tensor_scale
        if (tensor_scale is None) == rule_of(self.scheme).two_levels:
            raise ValueError(
                f"tensor_scale must be given for NVFP4 and for no other scheme, got {self.scheme}"
            )
        self.zero_points = zero_points
        if (zero_points is None) == element_of(self.scheme).has_zero_point:
            raise ValueError(
                f"zero_points must be given for uint4 and for no other element, got {self.scheme}"
            )
        _backends.backend_of(codes, "codes")
        if codes.ndim and width is not None:
            per_byte = element_of(self.scheme).per_byte
            if not isinstance(width, Integral) or width < 0 or ceil_div(width, per_byte) != codes.shape[-1]:
                raise ValueError(f"width must be what codes of shape {codes.shape} hold, got {width!r}")
            self._odd = bool(width % per_byte)
        values = _backends.check(*dequantizing(self, self.dtype))["out"]
        checked_axis(axis, codes.ndim)
        self.axis: int = int(axis)
        self.rotation = None if rotation is None else resolved(rotation, values.shape[-1])[0]

    @property
    def shape(self) -> Shape:
        """The shape of the original array."""
        shape = shape_of(self)
        return tuple(shape[axis] for axis in inverse(to_last(self.axis, len(shape))))

    @property
    def ndim(self) -> int:
        return int(self.codes.ndim)

    @property
    def size(self) -> int:
        """How many values it has."""
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        """What its arrays hold."""
        return sum(a.size * a.dtype.itemsize for name in ARRAYS if (a := getattr(self, name)) is not None)

    @property
    def T(self) -> "Quantized":
        """The transposed matrix. Nothing is copied."""
        if self.ndim > 2:
            raise ValueError(f"T is for matrices, got shape {self.shape}: mT transposes each of a stack")
        return self.mT if self.ndim == 2 else self

    @property
    def mT(self) -> "Quantized":
        """With the last two axes swapped. Nothing is copied if one of them is the quantized axis."""
        with _backends.backend_of(self.codes, "codes").current():
            return cuts.transposed(self)

    @takes_foreign
    def __getitem__(self, index: Any) -> "Quantized":
        with _backends.backend_of(self.codes, "codes").current():
            return cuts.indexed(self, index)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Quantized"]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return True

    __array__ = __float__ = __neg__ = __pos__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse

    def __matmul__(self, other: "Quantized | Array") -> Array:
        from .matmul import matmul  # which imports this module

        return matmul(self, other)

    def __rmatmul__(self, other: Array) -> Array:
        from .matmul import matmul

        return matmul(other, self)

    def with_layout(self, layout: str) -> "Quantized":
        """The same values with their scales in another layout. The codes are shared.

        Unless the scales are shared too, the result cannot be written, and a write to this array spoils it.

        Examples
        --------
        >>> cuquant.quantize(np.ones((4, 64), np.float32), "mxfp8").with_layout("swizzled").scales.shape
        (512,)
        """
        check_shapes(self)
        result, wanted = copy.copy(self), checked_layout(layout, self.scheme)
        if self.scheme.block is not None:
            with (backend := _backends.backend_of(self.codes, "codes")).current():
                result.scales = laid_out(by_rows(self), wanted, shape_of(self), self.scheme)
            if isinstance(backend, Addressable):
                result._shares_blocks |= backend.address(result.scales) != backend.address(self.scales)
        result.layout = layout
        return result

    def __copy__(self) -> "Quantized":
        result = Quantized.__new__(type(self))
        vars(result).update(vars(self))
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_shares")}

    def __setstate__(self, state: dict[str, Any] | tuple[None, dict[str, Any]]) -> None:
        vars(self).update(state[1] if isinstance(state, tuple) else state)  # the oldest pickles hold slots
        # JAX's tree functions put anything in the place of an array, and vmap may have added an axis.
        layout = LAYOUTS[self.layout]
        if layout.by_columns and hasattr(self.scales, "strides") and getattr(self.codes, "ndim", 0) > 0:
            spec = layout.spec(shape_of(self), self.scheme)
            if (self.scales.shape, self.scales.dtype) == (spec.shape, spec.dtype):
                with (backend := _backends.backend_of(self.scales, "scales")).current():
                    self.scales = backend.relaid(self.scales, spec)

    def to(self, namespace: Any) -> "Quantized":
        """The same values in another library's arrays. Between CuPy and JAX they do not leave the GPU.

        Parameters
        ----------
        namespace : {numpy, cupy, jax.numpy}
            Arrays that are of this library already are shared, and the others are copied.

        Examples
        --------
        >>> type(cuquant.quantize(np.ones(4, np.float32)).to(np).codes)
        <class 'numpy.ndarray'>
        """
        result = copy.copy(self)
        spec = LAYOUTS[self.layout].spec(shape_of(self), self.scheme)
        specs = {"scales": spec} if spec.shape == self.scales.shape else {}  # vmap may have added an axis
        to_jax = name_of(namespace) == "jax.numpy"
        for name in ARRAYS:
            if (array := getattr(self, name)) is not None:
                if name == "masked_m" and to_jax and array.itemsize == 8:
                    array = array.clip(-1, 2**31 - 1)  # JAX may narrow it, and would wrap
                setattr(result, name, moved(array, namespace, specs.get(name)))
        if result.codes is not self.codes:
            result._shares_tensor_scale = result._shares_blocks = False
        return result

    def __repr__(self) -> str:
        """Shapes and dtypes only, so that nothing waits for a GPU or is copied from it."""
        fields = [f"shape={self.shape}"] if getattr(self.codes, "shape", ()) else []
        fields += f"dtype={self.dtype}", f"scheme={_NAMES.get(self.scheme, self.scheme)!r}"
        for name, usual in ("axis", -1), ("layout", "row"), ("rotation", None):
            if (value := getattr(self, name)) != usual:
                fields.append(f"{name}={value!r}")
        fields += (f"{name}={_outline(a)}" for name in ARRAYS if (a := getattr(self, name)) is not None)
        with suppress(TypeError):
            fields.append(f"in {_backends.backend_of(self.codes, 'codes')}")
        return f"Quantized({', '.join(fields)})"


def _outline(leaf: Any) -> str:
    # JAX's tree functions put anything in the place of an array.
    return (
        f"{leaf.dtype}{list(leaf.shape)}" if hasattr(leaf, "dtype") and hasattr(leaf, "shape") else repr(leaf)
    )


def _flatten(q: Quantized) -> tuple[dict[str, Any], dict[str, Any]]:
    # Counted from the back, the axis stays true when vmap or scan adds or takes a leading one.
    axis = q.axis if q.axis < 0 else q.axis - q.codes.ndim
    rest = {"axis": axis} | {
        name: getattr(q, name) for name in ("scheme", "dtype", "layout", "rotation", "_odd")
    }
    return {name: getattr(q, name) for name in ARRAYS}, rest


pytree.register(Quantized, _flatten)


def dequantizing(
    q: Quantized, dtype: DType, order: Shape | None = None, unrotate: bool = False
) -> tuple[Dequantize, Arrays]:
    """The operation that reads `q`, and its inputs."""
    inputs, scheme, transform, stacked = {"codes": q.codes, "scales": q.scales}, q.scheme, None, False
    if q.zero_points is not None:
        inputs[ZERO_POINTS] = q.zero_points
    if q.masked_m is not None:
        inputs[MASK.name] = q.masked_m
    if q.tensor_scale is not None:
        stacked = is_stacked(q.tensor_scale, q.codes)
        inputs[TENSOR_SCALE.name] = per_matrix(q.tensor_scale, q.codes) if stacked else q.tensor_scale
    elif scheme.block is None and is_stacked(q.scales, q.codes):
        scheme = replace(scheme, block=(None, None))
        inputs["scales"] = per_matrix(q.scales, q.codes)[..., None, None]
        if q.zero_points is not None:
            check_zero_points(q)
            inputs[ZERO_POINTS] = per_matrix(q.zero_points, q.codes)[..., None, None]
    if unrotate and q.rotation is not None:
        transform = resolved(q.rotation, 0)[1]._replace(transposed=True)
    return Dequantize(scheme, dtype, LAYOUTS[q.layout], order, transform, q._odd, stacked), inputs
