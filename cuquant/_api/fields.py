"""What a `Quantized` holds. The functions that its methods call know it by this class alone."""

from dataclasses import replace
from functools import lru_cache
from typing import Self

from .. import _backends
from .._backends.base import Backend
from .._formats.layouts import LAYOUTS
from .._formats.rotations import Rotation, resolved
from .._formats.schemes import Scheme, values_shape
from .._ops import Dequantize
from .._ops.cast.options import TENSOR_SCALE, ZERO_POINTS
from .._ops.common.masks import MASK
from .._spec import Array, DType, Shape
from .axes import inverse, to_last
from .memory import Memory, Overlap

ARRAYS = ("codes", "scales", "tensor_scale", "masked_m", "zero_points")
WRITTEN = ("codes", "scales", "tensor_scale", "zero_points")  # those that a cast writes
SHARING = ("_memory", "_overlap")  # what sharing.py knows of one object, and of no copy of it


class Fields:
    """Codes and scales, with what it takes to read them.

    These always hold:

    - The quantized axis is the last one of `codes`, and `axis` says where it stands among the values' axes.
    - `scales` has the shape that `layout` gives, unless vmap has stacked vectors. `zero_points` are in rows.
    - A scale for the whole array has no axes or, in a stack of matrices, the first axes of `codes`.
    - Either the codes and all the scales are views of another `Quantized`'s, or none of them is.
    """

    codes: Array
    scales: Array
    scheme: Scheme
    dtype: DType
    axis: int
    # The defaults also serve pickles from before a field existed.
    layout: str = "row"
    masked_m: Array | None = None
    tensor_scale: Array | None = None
    zero_points: Array | None = None
    rotation: Rotation | None = None
    _odd: bool = False  # the last half of each row's last byte is padding

    _memory: Memory | None = None  # made when it is first sliced, transposed, frozen or flattened
    _overlap: Overlap = Overlap.NOTHING

    @property
    def shape(self) -> Shape:
        """The shape of the original array."""
        shape = stored_shape(self)
        return shape if self.axis == -1 else tuple(shape[a] for a in inverse(to_last(self.axis, len(shape))))

    @property
    def ndim(self) -> int:
        return int(self.codes.ndim)

    def _twin(self) -> Self:
        """A new object with the same fields. If it stays a view or a slice, the caller tells `sharing`."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        for name in SHARING:
            vars(twin).pop(name, None)
        return twin


def backend_of(q: Fields) -> Backend:
    return _backends.backend_of(q.codes, "codes")


def stored_shape(q: Fields) -> Shape:
    """The shape of its values, with the quantized axis last."""
    return values_shape(q.codes.shape, q.scheme, q._odd)


def is_stacked(scale: Array, codes: Array) -> bool:
    """Whether a whole array's scale has the leading axes of the codes, and so differs among matrices."""
    _backends.backend_of(scale, "tensor_scale, or a whole array's scales,")
    return bool(scale.ndim and scale.shape == codes.shape[:-2][: scale.ndim])


def per_matrix(scale: Array, codes: Array) -> Array:
    """A view of a whole array's scale that has all the leading axes of the codes."""
    leading = codes.shape[:-2]
    if scale.shape == leading:
        return scale
    own = scale.shape if is_stacked(scale, codes) else ()
    padded = scale.reshape((*own, *[1] * (len(leading) - len(own))))
    return _backends.backend_of(codes, "codes").xp.broadcast_to(padded, leading)


def check_shapes(q: Fields) -> None:
    """Refuse what vmap stacked from vectors, whose scales need not be those of a matrix."""
    fits = q.scales.shape == _scales_shape(q.layout, stored_shape(q), q.scheme)
    if q.scheme.block is None:
        fits = fits or is_stacked(q.scales, q.codes)
    elif q.tensor_scale is not None:
        fits = fits and (q.tensor_scale.size == 1 or is_stacked(q.tensor_scale, q.codes))
    if not fits:
        raise ValueError(
            f"the scales do not fit the codes in {q}. If vmap stacked it from vectors, use it under vmap or "
            "scan, or take entry i with jax.tree.map(lambda a: a[i], q)"
        )


@lru_cache(maxsize=1024)  # every `w.T` asks
def _scales_shape(layout: str, values: Shape, scheme: Scheme) -> Shape:
    return LAYOUTS[layout].spec(values, scheme).shape


def dequantizing(
    q: Fields, dtype: DType, order: Shape | None = None, unrotate: bool = False
) -> tuple[Dequantize, dict[str, Array]]:
    """The operation that reads `q`, and its inputs."""
    inputs, scheme, scale_per_matrix = {"codes": q.codes, "scales": q.scales}, q.scheme, False
    if q.zero_points is not None:
        inputs[ZERO_POINTS] = q.zero_points
    if q.masked_m is not None:
        inputs[MASK.name] = q.masked_m
    if q.tensor_scale is not None:
        scale_per_matrix = is_stacked(q.tensor_scale, q.codes)
        inputs[TENSOR_SCALE.name] = (
            per_matrix(q.tensor_scale, q.codes) if scale_per_matrix else q.tensor_scale
        )
    elif scheme.block is None and is_stacked(q.scales, q.codes):
        scheme = replace(scheme, block=(None, None))  # each matrix is one block
        inputs["scales"] = per_matrix(q.scales, q.codes)[..., None, None]
        if q.zero_points is not None:
            _check_zero_points(q)
            inputs[ZERO_POINTS] = per_matrix(q.zero_points, q.codes)[..., None, None]
    rotation = q.rotation if unrotate else None
    return _reader(scheme, dtype, q.layout, order, rotation, q._odd, scale_per_matrix), inputs


@lru_cache(maxsize=1024)  # building an operation would be a tenth of a warm call
def _reader(
    scheme: Scheme,
    dtype: DType,
    layout: str,
    order: Shape | None,
    rotation: Rotation | None,
    odd: bool,
    scale_per_matrix: bool,
) -> Dequantize:
    undoing = None if rotation is None else resolved(rotation, 0)[1]._replace(transposed=True)
    return Dequantize(scheme, dtype, LAYOUTS[layout], order, undoing, odd, scale_per_matrix)


def _check_zero_points(q: Fields) -> None:
    """Check their shape before they are broadcast, which would hide a wrong one."""
    shape = _backends.backend_of(q.zero_points, "zero_points").spec(q.zero_points).shape
    if shape != q.scales.shape:
        raise ValueError(f"zero_points must have the scales' shape {q.scales.shape}, got {shape}")
