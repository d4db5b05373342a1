"""Whole models: loading the quantized ones that people have, and writing them in servers' formats."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backends.moves import name_of
from .._formats.schemes import Scheme
from .._measure.hardware import choose_device
from .destination import check_destination, creating
from .errors import warn_caller
from .loaded import LoadedModel
from .options import Options
from .planning import prepare
from .signals import fatal_signals_deferred
from .write import write_model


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
    return LoadedModel(_text(source, "source"), _revision(revision), namespace, warn_caller)


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    scheme: str | Scheme = "fp8_block",
    *,
    skip: Sequence[str] = (),
    include: Sequence[str] = (),
    search: bool = False,
    requantize: bool = False,
    revision: str | None = None,
    loader: str | None = None,
) -> dict[str, float]:
    """Write a model with its linear layers in one of servers' formats. It appears whole or not at all.

    Parameters
    ----------
    source : str or path
        As for `load_model`.
    destination : str or path
        A folder that does not exist yet.
    scheme : {"fp8_block", "fp8_row", "int8_row", "int4", "uint4", "nvfp4", "mxfp4", "bfloat16"} or Scheme
        "bfloat16" dequantizes. "int4" and "uint4" take the largest group of 128, 64 and 32 that fits the
        layers, and one such as ``Scheme("int4", (1, 64), "bfloat16")`` sets it.
        ``Scheme("e4m3", (128, 128), "pow2")`` is block FP8 with scales that are powers of two.
    skip, include : sequence of str
        Patterns for more layers to leave, and to convert.
    search : bool
        As in `quantize`.
    requantize : bool
        Take a source that is quantized already, and round its weights a second time.
    revision : str, optional
        As for `load_model`.
    loader : {"transformers", "vllm", "sglang", "cuquant"}, optional
        What will load the model. By default none of these may give wrong values for it.

    Returns
    -------
    dict of str to float
        The relative error of each weight that was converted.

    Raises
    ------
    ValueError
        If the source cannot be read, nothing would convert, or a loader would give wrong values.

    Examples
    --------
    >>> errors = cuquant.convert("HuggingFaceTB/SmolLM2-135M-Instruct", "small", "nvfp4")  # doctest: +SKIP
    """
    options = Options(
        scheme,
        skip=_patterns(skip, "skip"),
        include=_patterns(include, "include"),
        search=search,
        requantize=requantize,
        revision=_revision(revision),
        loader=loader,
    )
    path = check_destination(_text(destination, "destination"))  # before any download
    plan = prepare(_text(source, "source"), options, warn_caller)
    plan.require_work()
    for remark in (*plan.advice, *plan.heeded_limits):
        warn_caller(f"{plan.source.name}: {remark}")
    with fatal_signals_deferred(), creating(path, plan.size) as draft:
        return write_model(plan, choose_device(), draft, lambda done: None)


def _text(path: str | os.PathLike[str], name: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a string or a path, got {type(path).__name__}")
    return os.fspath(path)


def _revision(revision: str | None) -> str | None:
    if not isinstance(revision, str | None):
        raise TypeError(f"revision must be a string or None, got {type(revision).__name__}")
    return revision


def _patterns(patterns: Sequence[str], name: str) -> list[str]:
    listed = [patterns] if isinstance(patterns, str) else list(patterns)
    if not all(isinstance(pattern, str) for pattern in listed):
        raise TypeError(f"{name} must hold strings, got {patterns!r}")
    return listed
