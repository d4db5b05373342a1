"""Codes and scales, with what it takes to read them."""

from collections.abc import Iterator
from contextlib import suppress
from math import prod
from numbers import Integral
from typing import Any, NoReturn

import numpy as np

from .. import _backends
from .._backends.foreign import keeps_type, takes_foreign
from .._backends.moves import moved, name_of
from .._formats.dtypes import float_dtype
from .._formats.layouts import LAYOUTS, checked_layout
from .._formats.rotations import Rotation, resolved
from .._formats.schemes import SCHEMES, Scheme, as_scheme, element_of, scale_names
from .._integers import ceil_div
from .._spec import Array
from . import notebook, plots, products, pytree, reshaping, sharing, slicing
from .axes import checked_axis
from .fields import ARRAYS, SHARING, WRITTEN, Fields, backend_of, dequantizing, stored_shape

_NAMES = {scheme: name for name, scheme in SCHEMES.items()}


def _refuse(*arguments: Any, **options: Any) -> NoReturn:
    raise TypeError("a Quantized holds codes, not numbers: call cuquant.dequantize on it first")


class Quantized(Fields):
    """A quantized array: what `quantize` returns, or codes and scales made elsewhere.

    It can be sliced, gathered from and transposed wherever that needs no rounding, and multiplied with ``@``.
    It is a JAX pytree.

    The arrays are kept, not copied. If they belong to another `Quantized`, the two do not know of each other,
    so a write to one can change how the other should be read. Slices and transposes have no such risk.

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
        self.codes, self.scales, self.scheme = codes, scales, as_scheme(scheme)
        self.dtype = float_dtype(dtype, "dtype")
        self.layout = checked_layout(layout, self.scheme).name
        self.masked_m, self.tensor_scale, self.zero_points = masked_m, tensor_scale, zero_points
        needed = scale_names(self.scheme)
        if (tensor_scale is not None) != ("tensor_scale" in needed):
            raise ValueError(
                f"tensor_scale must be given for NVFP4 and for no other scheme, got {self.scheme}"
            )
        if (zero_points is not None) != ("zero_points" in needed):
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
        self.axis = int(axis)
        self.rotation = None if rotation is None else resolved(rotation, values.shape[-1])[0]

    @property
    def size(self) -> int:
        """How many values it has."""
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        """How many bytes its arrays hold."""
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
        return slicing.transposed(self)

    @takes_foreign
    def __getitem__(self, index: Any) -> "Quantized":
        with backend_of(self).current():
            return slicing.sliced(self, index)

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
        return _multiply(self, other)

    def __rmatmul__(self, other: Array) -> Array:
        return _multiply(other, self)

    def reshape(self, *shape: Any) -> "Quantized":
        """A view with its other axes regrouped. The quantized axis stays, and so does one that blocks span.

        Examples
        --------
        >>> cuquant.zeros((64, 8, 128), "fp8_row").reshape(-1, 16, 8, 128).shape
        (4, 16, 8, 128)
        """
        with backend_of(self).current():
            return reshaping.reshaped(self, shape[0] if len(shape) == 1 else shape)

    def with_layout(self, layout: str) -> "Quantized":
        """The same values with their scales in another layout.

        In NumPy and CuPy the result is a copy, codes included, unless the scales are laid out so already.

        Examples
        --------
        >>> cuquant.quantize(np.ones((4, 64), np.float32), "mxfp8").with_layout("swizzled").scales.shape
        (512,)
        """
        with backend_of(self).current():
            return slicing.relaid(self, layout)

    def freeze(self) -> "Quantized":
        """Mark it as constant for good, which makes products of few rows faster, and return it.

        A product can then read these weights while the kernel ahead of it is still running. From here on,
        cuquant refuses to write to this array, or to anything that shares its memory. Nothing else may write
        there either, and that includes a graph that was captured earlier. Deep copies, pickles and files are
        not frozen. In JAX, whose arrays never change, it does nothing.

        It waits for the GPU to finish its work, so no stream may be capturing a graph.

        Examples
        --------
        >>> w = cuquant.quantize(np.ones((2, 128), np.float32), "fp8_row").freeze()
        >>> np.ones(128, np.float32) @ w.T
        array([128., 128.], dtype=float32)
        """
        sharing.freeze(self)
        return self

    def __copy__(self) -> "Quantized":
        return sharing.as_view(self._twin(), self)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in SHARING}
        # Pickle and deepcopy make one copy of an array that two `Quantized` hold, and the results would share
        # it without knowing. Each gives them a view of its own instead.
        return state | {name: state[name].view() for name in WRITTEN if hasattr(state.get(name), "flags")}

    def __setstate__(self, state: dict[str, Any] | tuple[None, dict[str, Any]]) -> None:
        vars(self).update(state[1] if isinstance(state, tuple) else state)  # the oldest pickles hold slots
        # JAX's tree functions put anything in the place of an array, and vmap may have added an axis.
        layout = LAYOUTS[self.layout]
        if layout.by_columns and hasattr(self.scales, "strides") and getattr(self.codes, "ndim", 0) > 0:
            spec = layout.spec(stored_shape(self), self.scheme)
            if (self.scales.shape, self.scales.dtype) == (spec.shape, spec.dtype):
                backend = _backends.backend_of(self.scales, "scales")
                with backend.current():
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
        result, to_jax = self._twin(), name_of(namespace) == "jax.numpy"
        spec = LAYOUTS[self.layout].spec(stored_shape(self), self.scheme)
        specs = {"scales": spec} if spec.shape == self.scales.shape else {}  # vmap may have added an axis
        for name in ARRAYS:
            array = getattr(self, name)
            if array is None:
                continue
            if name == "masked_m" and to_jax and array.itemsize == 8:
                array = array.clip(-1, 2**31 - 1)  # JAX may narrow it, and would wrap
            setattr(result, name, moved(array, namespace, specs.get(name)))
        return sharing.as_view(result, self) if result.codes is self.codes else result

    def __repr__(self) -> str:
        """Shapes and dtypes only, so that nothing waits for a GPU or is copied from it."""
        fields = [f"shape={self.shape}"] if getattr(self.codes, "shape", ()) else []
        fields += f"dtype={self.dtype}", f"scheme={_NAMES.get(self.scheme, self.scheme)!r}"
        for name, usual in ("axis", -1), ("layout", "row"), ("rotation", None):
            if (value := getattr(self, name)) != usual:
                fields.append(f"{name}={value!r}")
        fields += (f"{name}={_outline(a)}" for name in ARRAYS if (a := getattr(self, name)) is not None)
        with suppress(TypeError):
            fields.append(f"in {backend_of(self)}")
        return f"Quantized({', '.join(fields)})"

    def _repr_html_(self) -> str | None:
        return notebook.as_html(self)

    def plot(self, original: Array | None = None) -> Any:
        """Draw how often each code is used, the map of the scales and, given the original, that of the error.

        The maps have the quantized axis across, and all the others down. It waits for the GPU.

        Parameters
        ----------
        original : array, optional
            What was quantized, from any library.

        Returns
        -------
        array of matplotlib.axes.Axes
            Two, or three with the original, in a new figure.

        Examples
        --------
        >>> x = np.random.default_rng(0).standard_normal((64, 256), np.float32)
        >>> [ax.get_title() for ax in cuquant.quantize(x, "int4").plot(x)]
        ['codes', 'scales', 'error, 10.98% overall']
        """
        return plots.plot(self, original)


_multiply = keeps_type(products.multiply)


def _outline(leaf: Any) -> str:
    """An array's dtype and shape. JAX's tree functions put anything in the place of one."""
    if hasattr(leaf, "dtype") and hasattr(leaf, "shape"):
        return f"{leaf.dtype}{list(leaf.shape)}"
    return repr(leaf)


def _flatten(q: Quantized) -> tuple[dict[str, Any], dict[str, Any]]:
    sharing.note_flattened(q)
    # Counted from the back, the axis stays true when vmap or scan adds or takes a leading one.
    axis = q.axis if q.axis < 0 else q.axis - q.codes.ndim
    static = {name: getattr(q, name) for name in ("scheme", "dtype", "layout", "rotation", "_odd")}
    return {name: getattr(q, name) for name in ARRAYS}, {"axis": axis} | static


def _format(static: dict[str, Any]) -> str:
    """All that decides what the arrays stand for. Checkpoints hold this text, so it must never change."""
    scheme, rotation = static["scheme"], static["rotation"]
    block = "x".join(str(side or "all") for side in scheme.block or ["tensor"])
    words = [scheme.element, block, scheme.scale, static["layout"], f"axis_{static['axis']}"]
    if rotation is not None:
        words.append(f"rotation_{rotation.block}_seed_{rotation.seed}")
    return "-".join([*words, "odd"] if static["_odd"] else words)


pytree.register(Quantized, _flatten, _format, sharing.note_unflattened)
