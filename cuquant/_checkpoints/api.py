"""`load_model`, which opens the models that people have, quantized or not."""

import os
from typing import Any

import numpy as np

from .._backends.moves import name_of
from .errors import warn_caller
from .loaded import LoadedModel


def load_model(
    source: str | os.PathLike[str], namespace: Any = np, *, revision: str | None = None
) -> LoadedModel:
    """Open a Hugging Face model, quantized or not, under the names and shapes of the unquantized one.

    Parameters
    ----------
    source : str or path
        A folder, or a name on Hugging Face. The format is block FP8, compressed-tensors, gpt-oss's MXFP4,
        ModelOpt, GPTQ, AWQ or AutoRound.
    namespace : {numpy, cupy, jax.numpy}
        The library of the tensors. They are on its current device.
    revision : str, optional
        A branch, tag or commit of a model on Hugging Face. All files come from one commit in any case.

    Returns
    -------
    mapping of str to Quantized or array
        It has the model's ``config``, and reads a tensor each time that it is asked for one.

    Raises
    ------
    ValueError
        If a file is missing or cut, a scale is missing or misshapen, or the method is unknown.

    Examples
    --------
    >>> model = cuquant.load_model("RedHatAI/Qwen3-8B-FP8-dynamic", cupy)  # doctest: +SKIP
    >>> y = x @ model["model.layers.0.mlp.down_proj.weight"].T  # doctest: +SKIP
    """
    name_of(namespace)
    return LoadedModel(checked_path(source, "source"), checked_revision(revision), namespace, warn_caller)


def checked_path(path: str | os.PathLike[str], name: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a path, got {type(path).__name__}")
    return os.fspath(path)


def checked_revision(revision: str | None) -> str | None:
    if not isinstance(revision, str | None):
        raise TypeError(f"revision must be a string or None, got {type(revision).__name__}")
    return revision
