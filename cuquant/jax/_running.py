"""`with_quantized`: each product of a quantized weight becomes `matmul`."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .. import _backends
from .._api.folded import is_quantized
from .._api.matmul import matmul
from .._api.products import with_weights
from .._api.quantize import dequantize, quantize
from .._api.quantized import Quantized
from .._checks import check_choice
from .._formats.schemes import SCHEMES, Scheme, as_scheme, element_of
from .._ops.matmul.groupings import PICKED
from .._spec import Array, DType
from ._casts import Operand
from ._interpreter import Interpreter
from ._products import placed_as
from ._uses import Use
from ._views import View

_ROW_ALIGNMENT = 16  # bytes. A product copies an operand whose rows are not so aligned


def with_quantized(
    function: Callable[..., Any], *, activations: str | Scheme | None = "auto"
) -> Callable[..., Any]:
    """Make a function run on the parameters that `quantize_params` gives, with no change to its code.

    The function is traced, as by `jit`, and sees plain arrays. Each `dot_general` or `ragged_dot` of a
    quantized weight then becomes `cuquant.matmul`, and any other use of one gets its dequantized values.

    Parameters
    ----------
    function : callable
        Called as ``function(params, *arguments, **keywords)``.
    activations : str, Scheme or None
        The scheme that the other operand of each product is rounded to, or None to leave it plain. "auto" is
        "int8" beside int8 weights, "fp8" beside other 8-bit ones, and None beside 4-bit ones.

    Returns
    -------
    callable
        It takes the same arguments. It is differentiable in every plain array, and rounding an activation
        counts as the identity. Put it under `jax.jit`.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> def layer(params, x):
    ...     return x @ params["kernel"] + params["bias"]
    >>> params, x = {"kernel": jnp.full((128, 2), 0.5), "bias": jnp.arange(2.0)}, jnp.ones((1, 128))
    >>> small = cuquant.jax.quantize_params(layer, params, x)
    >>> cuquant.jax.with_quantized(layer)(small, x).round(2)
    Array([[64., 65.]], dtype=float32)
    """
    check_function(function)
    if not isinstance(activations, Scheme | None):
        check_choice("activations, unless it is None or a Scheme,", activations, ("auto", *SCHEMES))
    interpreter = Interpreter(partial(_multiply, activations))

    @wraps(function, updated=())
    def on_quantized(params: Any, /, *arguments: Any, **keywords: Any) -> Any:
        leaves, structure = jax.tree.flatten(params, is_leaf=is_quantized)
        leaves = [_view(leaf) if is_quantized(leaf) else leaf for leaf in leaves]

        def call(leaves: list[Any], arguments: Any, keywords: Any) -> Any:
            return function(jax.tree.unflatten(structure, leaves), *arguments, **keywords)

        return interpreter.call(call, leaves, arguments, keywords)

    return on_quantized


def check_function(function: object) -> None:
    if not callable(function):
        raise TypeError(f"function must be callable, as function(params, ...), got {type(function).__name__}")


def _view(weight: Any) -> View | Array:
    if getattr(weight, "masked_m", None) is not None:
        raise ValueError(f"params must hold weights with no masked_m, got {weight}")
    constant = jax.lax.stop_gradient(jax.tree.map(jnp.asarray, weight))
    return View.of(constant) if weight.size else dequantize(constant)


class _Method(NamedTuple):
    """How a product is computed."""

    activations: Scheme | None
    dtype: DType
    picks: bool  # the kernel finds its matrix in the stack


def _multiply(activations: str | Scheme | None, use: Use, is_linear: bool) -> Array | None:
    if not use.fits_source():
        return None
    stack, is_one_of_stack = use.weight.source, bool(use.weight.indices) and use.group_sizes is None
    picks = is_one_of_stack and use.x.size > 0 and _is_read_in_place(stack)
    method = _Method(_scheme_beside(stack.scheme, activations), use.result.dtype, picks)
    axes = use._replace(x=None, weight=None, group_sizes=None)  # type: ignore[arg-type]
    return placed_as(
        use.result, partial(_product, axes, method, is_linear), use.x, use.weight, use.group_sizes
    )


@partial(jax.jit, static_argnums=(0, 1, 2), inline=True)  # layers of one shape share a trace
def _product(
    axes: Use, method: _Method, is_linear: bool, x: Array, weight: View, sizes: Array | None
) -> Array:
    use = axes._replace(x=x, weight=weight, group_sizes=sizes)
    multiply = partial(_plain_product, method.dtype) if is_linear else partial(_rounded_product, method)
    return use.as_result(multiply(use.rows_of_x(), weight, sizes))


def _scheme_beside(weights: Scheme, activations: str | Scheme | None) -> Scheme | None:
    if activations != "auto":
        return None if activations is None else as_scheme(activations)
    element = element_of(weights)
    if element.per_byte > 1:
        return None
    return SCHEMES["int8" if element.is_integer else "fp8"]


def _plain_product(dtype: DType, x: Operand, weight: View, sizes: Array | None) -> Array:
    matrices = weight.matrices()
    if sizes is not None:
        matrices, sizes = matrices.reshape(len(sizes), *matrices.shape[-2:]), sizes.astype(jnp.int32)
    return matmul(x, matrices.mT, group_sizes=sizes, dtype=dtype)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _rounded_product(method: _Method, x: Array, weight: View, sizes: Array | None) -> Array:
    rows: Operand = x.reshape(1, -1, x.shape[-1]) if method.picks else x
    if method.activations:
        rows = quantize(rows, method.activations, rotation=weight.source.rotation)
    if method.picks:
        return _picked_product(method.dtype, rows, weight).reshape(*x.shape[:-1], -1)
    return _plain_product(method.dtype, rows, weight, sizes)


@_rounded_product.defjvp
def _straight_through(method: _Method, primals: Any, tangents: Any) -> tuple[Array, Array]:
    _, weight, sizes = primals
    linear: Callable[..., Array] = partial(_plain_product, method.dtype)
    if weight.indices:  # or a scan would keep a copy of each of its matrices for the backward pass
        linear = jax.checkpoint(linear, prevent_cse=False)
    return _rounded_product(method, *primals), linear(tangents[0], weight, sizes)


def _is_read_in_place(stack: Quantized) -> bool:
    """Whether a kernel can take one matrix of a stack as it lies. Else it would first copy all of them."""
    is_decoded = stack.scheme.block is None or stack.scheme.block[1] != 1
    is_aligned = stack.codes.shape[-1] % _ROW_ALIGNMENT == 0
    is_read_as_it_is = stack.ndim == 3 and not stack.rotation and is_decoded and is_aligned
    # Where a product gathers its weights from other devices, it would gather the whole stack for each layer.
    mesh = jax.typeof(stack.codes).sharding.mesh
    return is_read_as_it_is and (mesh.size <= 1 or mesh.are_all_axes_manual) and _has_ampere_or_later()


def _has_ampere_or_later() -> bool:
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8


def _picked_product(dtype: DType, x: Operand, weight: View) -> Array:
    """The kernel finds its matrix in the stack, where XLA would copy the slice out for it."""

    @jax.custom_batching.custom_vmap
    def product(x: Operand, weight: View) -> Array:
        picks = weight.indices[0].astype(jnp.int32).reshape(1)
        return _backends.run(*with_weights(x, weight.source, None, dtype, PICKED, picks))[0]

    @product.def_vmap
    def of_slices(_: int, is_mapped: Any, x: Operand, weight: View) -> tuple[Array, bool]:
        """Picks would make a loop of the calls, and each would read the weights again."""
        leaves, structure = jax.tree.flatten((x, weight))
        axes = [0 if flag else None for flag in jax.tree.leaves(is_mapped)]

        def one(*arrays: Array) -> Array:
            x, weight = jax.tree.unflatten(structure, arrays)
            return _plain_product(dtype, x, weight, None)

        return jax.vmap(one, axes)(*leaves), True

    return product(x, weight)
