"""`compare`, which takes an array, a tree of them, or a model in any of its forms."""

import os
from collections.abc import Iterable
from typing import Any

from ._checkpoints.api import load_model
from ._formats.rotations import Rotation
from ._formats.schemes import Scheme
from ._measure.by_layer import LayerComparison
from ._measure.compare import Trials, compare_array, compare_layers
from ._measure.comparison import Comparison
from ._measure.hardware import choose_device
from ._measure.trees import is_tree
from ._models.model import Model
from ._spec import Array


def compare(
    x: Any,
    *,
    weight: Array | None = None,
    schemes: Iterable[str | Scheme] | str | Scheme | None = None,
    rotations: Iterable[Rotation | None] | Rotation | None = None,
    search: bool = False,
    axis: int = -1,
) -> Comparison | LayerComparison:
    """Measure the size and the error of an array, or of each layer of a model, in each scheme and rotation.

    The work is done on the device of `x`, and the call waits for it, so JAX cannot trace it.

    Parameters
    ----------
    x : array, model or tree
        An array is float16, bfloat16 or float32, finite and not empty. float64 is rounded to float32 first.
        A model is a `Model`, or what `load_model` takes or gives. A tree is dictionaries, lists and tuples,
        or any JAX pytree. Their layers are the float arrays of two axes or more.
    weight : array, optional
        Of shape ``(in, out)``, on the device of `x`. It is rotated and quantized too, along its first axis.
        The error is then that of ``x @ weight``, and the bits are those of both arrays together.
    schemes : sequence of str or Scheme, optional
        By default all of `SCHEMES` or, for layers, "fp8_block", "nvfp4" and "int4". One alone needs no list.
    rotations : sequence of Rotation or None, optional
        By default, None and the widest block that divides the width, with seed 0, if there is such a block.
        For layers, None alone.
    search : bool
        Search for the scales of the 4-bit schemes, as in `quantize`.
    axis : int
        The axis that blocks and rotations run along. For Flax's kernels, which are ``(in, out)``, give -2.

    Returns
    -------
    sequence of records
        For each scheme, and within it for each rotation: `scheme` and `rotation` as given, `bits` for a value
        with its share of the scales, `relative_error`, and `snr_db`, which is infinite where nothing is lost.
        For layers, those of each in turn, with its name as `layer`.
        It prints as a table, shows as HTML in a notebook, and has ``plot(ax=None)``.

    Examples
    --------
    >>> x = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    >>> x[:, ::128] *= 30
    >>> table = cuquant.compare(x, schemes=["int8", "mxfp4"])
    >>> table
    scheme  rotation                     bits/value  rel. error      SNR
    int8    None                              8.250       2.38%  32.5 dB
    int8    Rotation(block=256, seed=0)       8.250       0.41%  47.8 dB
    mxfp4   None                              4.250      16.82%  15.5 dB
    mxfp4   Rotation(block=256, seed=0)       4.250      11.05%  19.1 dB
    >>> min(table, key=lambda record: record.relative_error).rotation
    Rotation(block=256, seed=0)
    """
    trials = Trials.checked(schemes, rotations, search, axis)
    is_model = isinstance(x, Model | str | os.PathLike)
    if not is_model and not is_tree(x):
        return compare_array(x, weight, trials)
    if weight is not None:
        raise ValueError(f"weight needs an array as x, got a {type(x).__name__}")
    return compare_layers(_tensors_of(x) if is_model else x, trials)


def _tensors_of(model: Model | str | os.PathLike[str]) -> Any:
    """As its files hold them."""
    if not isinstance(model, Model):
        return load_model(model, choose_device().xp)
    if model._source.files is None:
        raise ValueError("x must be a Model that was read from files, got one made from a mapping: give that")
    return model._source.files
