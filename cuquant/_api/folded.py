"""An array of any axes, held as the quantized matrices that a product reads."""

from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

from .._spec import Array, DType, Shape
from . import notebook, plots, pytree
from .axes import inverse
from .quantized import Quantized


class Folding(NamedTuple):
    """An array of `shape` is ``values.reshape(split).transpose(order).reshape(shape)``.

    The values have the shape `stored`. All four leave out any leading axes that are the same on both sides,
    so they stay true when `vmap` or `scan` adds or takes one.
    """

    stored: Shape
    split: Shape
    order: Shape
    shape: Shape

    def check(self) -> None:
        numbers_fit = all(type(number) is int and number >= 0 for field in self for number in field)
        is_permutation = numbers_fit and sorted(self.order) == [*range(len(self.split))]
        if not is_permutation or not prod(self.stored) == prod(self.split) == prod(self.shape):
            raise ValueError(f"folding must only split, reorder and join axes, got {self}")

    def leading_axes(self, values: Shape) -> Shape:
        """Of values that end in the stored shape."""
        count = len(values) - len(self.stored)
        if count < 0 or values[count:] != self.stored:
            raise ValueError(
                f"a Folded's matrices must end in the shape {self.stored}, got {values}: it can be cut along "
                "its leading axes only, so shard it under jit and not under shard_map"
            )
        return values[:count]

    def fold(self, array: Array) -> Array:
        """From the array's own shape to the stored one."""
        leading = array.shape[: array.ndim - len(self.shape)]
        reordered = tuple(self.split[axis] for axis in self.order)
        return _rearranged(array, leading, reordered, inverse(self.order), self.stored)

    def unfold(self, values: Array) -> Array:
        """From the stored shape to the array's own."""
        return _rearranged(values, self.leading_axes(values.shape), self.split, self.order, self.shape)


def _rearranged(array: Array, leading: Shape, split: Shape, order: Shape, joined: Shape) -> Array:
    whole_order = *range(len(leading)), *(len(leading) + axis for axis in order)
    return array.reshape((*leading, *split)).transpose(whole_order).reshape((*leading, *joined))


class Folded:
    """A quantized weight whose inputs or outputs have several axes, as attention's kernels do.

    `cuquant.jax.quantize_params` makes these. `dequantize`, `save` and `load` take them, and they are JAX
    pytrees.

    Attributes
    ----------
    matrices : Quantized
        Of shape ``(..., out, in)``, in which all the summed axes are one, and so are the others.
    shape, dtype
        Those of the original array.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> def project(kernel, x):
    ...     return jnp.einsum("bi,ihd->bhd", x, kernel)
    >>> kernel = cuquant.jax.quantize_params(project, jnp.ones((256, 4, 32)), jnp.ones((1, 256)))
    >>> kernel.matrices.shape, cuquant.dequantize(kernel).shape
    ((128, 256), (256, 4, 32))
    """

    __module__ = "cuquant"  # pickles must not depend on private names

    def __init__(self, matrices: Quantized, folding: Folding) -> None:
        self.matrices, self._folding = matrices, Folding(*map(tuple, folding))
        self._folding.check()
        self._folding.leading_axes(matrices.shape)

    @property
    def shape(self) -> Shape:
        return *self._folding.leading_axes(self.matrices.shape), *self._folding.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.matrices.size

    @property
    def dtype(self) -> DType:
        return self.matrices.dtype

    @property
    def nbytes(self) -> int:
        return self.matrices.nbytes

    def to(self, namespace: Any) -> "Folded":
        """As `Quantized.to`."""
        return Folded(self.matrices.to(namespace), self._folding)

    def plot(self, original: Array | None = None) -> Any:
        """As `Quantized.plot`, of the matrices. `original` has the weight's own shape."""
        if original is None:
            return self.matrices.plot()
        return self.matrices.plot(self._folding.fold(plots.on_host(original, self.shape)))

    def __getstate__(self) -> dict[str, Any]:
        return {"matrices": self.matrices, "_folding": tuple(self._folding)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.matrices, self._folding = state["matrices"], Folding(*state["_folding"])

    def __repr__(self) -> str:
        return f"Folded({self._folding.shape} as {self.matrices!r})"

    def _repr_html_(self) -> str | None:
        with suppress(AttributeError, LookupError, TypeError, ValueError):  # JAX may have given it any leaves
            return notebook.as_html(self.matrices, self.shape)
        return None


def matrices_of(value: Quantized | Folded) -> Quantized:
    return value.matrices if isinstance(value, Folded) else value


def unwrapped(leaf: Any) -> Any:
    """What a Flax parameter holds, which may be quantized. Any other leaf stays as it is."""
    return leaf.__jax_array__() if hasattr(leaf, "__jax_array__") else leaf


def is_quantized(value: object) -> bool:
    return isinstance(value, Quantized | Folded)


def _flatten(folded: Folded) -> tuple[dict[str, Any], dict[str, Any]]:
    return {"matrices": folded.matrices}, {"_folding": folded._folding}


def _format(static: dict[str, Any]) -> str:
    fields = static["_folding"]._asdict().items()
    return "-".join(f"{name}_{'x'.join(map(str, numbers))}" for name, numbers in fields)


pytree.register(Folded, _flatten, _format)
