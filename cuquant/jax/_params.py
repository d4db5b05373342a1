"""`quantize_params`: finds the weights of a function's products, and quantizes them."""

from collections.abc import Callable, Sequence
from itertools import compress, starmap
from typing import Any

import jax
import numpy as np

from .._api.folded import is_quantized
from .._api.quantize import dequantize
from .._calibration.rounding import checked_scheme
from .._formats.schemes import Scheme, as_scheme
from .._names import checked_patterns, matching
from .._spec import Array
from . import _factors as factors
from ._calibrating import calibrated, collect_inputs
from ._interpreter import Interpreter, split
from ._running import check_function
from ._storing import Storage, rounded
from ._uses import Use
from ._views import View, is_float


def quantize_params(
    function: Callable[..., Any],
    params: Any,
    *arguments: Any,
    scheme: str | Scheme = "fp8_block",
    skip: Sequence[str] = (),
    calibrate: bool = False,
) -> Any:
    """Quantize the weights of a function's products, for `with_quantized` to run it on.

    ``function(params, *arguments)`` is traced, as by `jit`. A leaf of `params` is a weight if it reaches a
    `dot_general` or a `ragged_dot` with no arithmetic on the way. It is quantized along the summed axes.

    Parameters
    ----------
    function : callable
    params : pytree
        Such as the state of a Flax model, or an Equinox model.
    *arguments
        Only their shapes and dtypes matter, unless it calibrates.
    scheme : str or Scheme
    skip : sequence of str
        Patterns of leaves to keep plain, such as ``"head"`` or ``"layers.*.router"``. A leaf's name is its
        path, joined by dots, and a pattern matches any run of whole parts of that.
    calibrate : bool
        Run the function on the arguments, and `cuquant.calibrate` each weight to its inputs. That needs a
        scheme of 4 bits, or with blocks one row high, and cannot be done under `jit`.

    Returns
    -------
    pytree
        Like `params`, with a `Quantized` or a `Folded` of the same shape in the place of each weight.

    Raises
    ------
    ValueError
        If it finds no weight, or a pattern matches no leaf.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> def layer(params, x):
    ...     return x @ params["kernel"] + params["bias"]
    >>> params = {"kernel": jnp.ones((128, 64)), "bias": jnp.zeros(64)}
    >>> small = cuquant.jax.quantize_params(layer, params, jnp.ones((1, 128)), scheme="int4")
    >>> small["kernel"].nbytes, small["bias"] is params["bias"]
    (4224, True)
    """
    check_function(function)
    if not isinstance(calibrate, bool):
        raise TypeError(f"calibrate must be True or False, got {calibrate!r}")
    scheme = checked_scheme(scheme) if calibrate else as_scheme(scheme)

    call = _FlatCall(function, params, arguments)
    skipped = _skipped(call.all_names, checked_patterns(skip, "skip"))
    storages = {
        place: found for place, found in _find_weights(call).items() if call.names[place] not in skipped
    }
    if not storages:
        raise ValueError(
            "params must hold a weight to quantize, got none: a float32, bfloat16 or float16 leaf that is "
            "not skipped, and that function multiplies by activations in a dot_general or a ragged_dot"
        )

    if calibrate and not call.has_values:
        raise TypeError("calibrate=True needs the values of params and the arguments: call it outside jit")

    samples = collect_inputs(call, call.arrays, storages) if calibrate else {}
    arrays = list(call.arrays)
    for place, storage in storages.items():
        weight = arrays[place]
        try:
            if calibrate:
                matrices = calibrated(storage, scheme, weight, samples.pop(place))
            else:
                matrices = rounded(storage, scheme, jax.lax.stop_gradient(weight))
        except ValueError as error:
            raise ValueError(f"{call.names[place]}: {error}") from None
        arrays[place] = storage.leaf(matrices.to(np) if isinstance(weight, np.ndarray) else matrices)
    return call.params_with(arrays)


class _FlatCall:
    """``function(params, *arguments)`` as a function of one list of arrays, with those of `params` first."""

    def __init__(self, function: Callable[..., Any], params: Any, arguments: tuple[Any, ...]) -> None:
        with_paths, self._params = jax.tree.flatten_with_path(params, is_leaf=is_quantized)
        others, self._arguments = jax.tree.flatten(arguments)
        leaves = [leaf for _, leaf in with_paths]
        self._function, self._leaf_count = function, len(leaves)
        self.arrays, self._with_arrays = split([*leaves, *others], _is_traced)
        self.all_names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in with_paths]
        self.names = list(compress(self.all_names, map(_is_traced, leaves)))  # of the arrays of `params`

    @property
    def has_values(self) -> bool:
        abstract = jax.core.Tracer, jax.ShapeDtypeStruct
        return not any(isinstance(array, abstract) for array in jax.tree.leaves(self.arrays))

    def params_with(self, arrays: list[Any]) -> Any:
        return jax.tree.unflatten(self._params, self._with_arrays(arrays)[: self._leaf_count])

    def __call__(self, arrays: list[Any]) -> Any:
        """The function sees the values of a weight that is quantized already, as under `with_quantized`."""
        arrays = [dequantize(array) if is_quantized(array) else array for array in arrays]
        arguments = jax.tree.unflatten(self._arguments, self._with_arrays(arrays)[self._leaf_count :])
        return self._function(self.params_with(arrays), *arguments)


def _is_traced(leaf: Any) -> bool:
    """Any other leaf, such as a flag or an activation function, reaches the function as it is."""
    is_numbers = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU"
    return is_numbers or is_quantized(leaf) or isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)


def _skipped(names: Sequence[str], patterns: Sequence[str]) -> set[str]:
    for pattern in patterns:
        if not matching(pattern, names):
            examples = ", ".join(map(repr, names[:3]))
            raise ValueError(f"skip must match leaves of params, such as {examples}, got {pattern!r}")
    return {name for pattern in patterns for name in matching(pattern, names)}


def _find_weights(call: _FlatCall) -> dict[int, Storage]:
    """By their places among the arrays. A weight is stored for the first product that uses it."""
    storages: dict[int, Storage] = {}

    def note(use: Use, is_linear: bool) -> None:
        if min(factors.length(use.inputs), factors.length(use.outputs)) > 1:  # a vector is not worth it
            storages.setdefault(use.weight.leaf, Storage.for_use(use))

    def view_of(place: int, array: Array) -> View | Array:
        is_plain_parameter = place < len(call.names) and not is_quantized(array)
        return View.of(array, place) if is_plain_parameter and is_float(array.dtype) and array.size else array

    def trace(arrays: list[Array]) -> None:
        Interpreter(note).call(call, list(starmap(view_of, enumerate(arrays))))

    jax.eval_shape(trace, call.arrays)
    return storages
