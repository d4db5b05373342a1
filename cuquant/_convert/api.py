"""`convert`."""

import os
from collections.abc import Sequence
from contextlib import nullcontext

from .._checkpoints.api import checked_path, checked_revision
from .._checkpoints.destination import check_destination, creating
from .._checkpoints.errors import warn_caller
from .._checkpoints.options import Options
from .._checkpoints.signals import fatal_signals_deferred
from .._formats.schemes import Scheme
from .._measure.hardware import choose_device
from .._names import checked_patterns
from .._progress import progress
from .job import prepare
from .samples import Calibration


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    scheme: str | Scheme = "fp8_block",
    *,
    calibration: Calibration | None = None,
    rotate: bool = False,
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
    calibration : str, Path or list, optional
        A text, the `Path` of one, or a list of texts or of lists of token ids. Each layer is then rounded so
        that the model's outputs on it change little, and the KL divergence before and after is printed. It
        needs a model that `Model` runs, and any scheme but block FP8.
    rotate : bool
        First fold Hadamard rotations into the weights, which leaves the model's function as it was. It needs
        such a model too. It helps integers, but at 4 bits only together with `calibration`.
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
        If the source cannot be read, nothing would convert, a loader would give wrong values, or the text
        is too short.

    Examples
    --------
    >>> errors = cuquant.convert("HuggingFaceTB/SmolLM2-135M-Instruct", "small", "nvfp4")  # doctest: +SKIP
    """
    options = Options(
        scheme,
        skip=checked_patterns(skip, "skip"),
        include=checked_patterns(include, "include"),
        search=search,
        requantize=requantize,
        revision=checked_revision(revision),
        loader=loader,
        calibration=calibration,
        rotate=rotate,
    )
    path = check_destination(checked_path(destination, "destination"))  # before any download
    job = prepare(checked_path(source, "source"), options, warn_caller)
    plan = job.plan
    plan.require_work()
    for remark in (*plan.advice, *plan.heeded_limits):
        warn_caller(f"{plan.source.name}: {remark}")
    bar = progress(job.size, "B") if job.samples else nullcontext(lambda done: None)
    with fatal_signals_deferred(), creating(path, plan.size) as draft, bar as advance:
        errors, divergences = job.run(choose_device(), draft, advance)
    if divergences:
        print(divergences)
    return errors
