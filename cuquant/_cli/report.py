"""Puts every tensor of a source through every scheme, one tensor at a time."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .. import hadamard_transform
from .._spec import Array
from .check import mismatch
from .device import Device
from .errors import CommandError
from .measure import Cost, measure, sum_of_squares
from .progress import progress
from .sources import Source, Tensor


class Trial(NamedTuple):
    scheme: str
    hadamard: bool


@dataclass
class Report:
    source: str
    device: Device
    costs: dict[Trial, dict[str, Cost]]  # then by tensor
    passed_over: dict[str, str] = field(default_factory=dict)  # the reason, by tensor


class _Unfit(Exception):
    """Why a tensor's values cannot be measured."""


def build_report(source: Source, schemes: Sequence[str], device: Device) -> Report:
    transforms = (False, True) if source.hadamard else (False,)
    report = Report(source.name, device, {Trial(s, h): {} for s in schemes for h in transforms})
    report.passed_over = {tensor.name: tensor.unfit for tensor in source.tensors if tensor.unfit}
    tensors = [tensor for tensor in source.tensors if not tensor.unfit]
    with progress(sum(math.prod(tensor.shape) for tensor in tensors)) as advance:
        for tensor in tensors:
            try:
                _add(report, tensor)
            except _Unfit as reason:
                report.passed_over[tensor.name] = str(reason)
            except MemoryError:  # CuPy's OutOfMemoryError is one
                raise CommandError(f"{source.name}: out of memory on {tensor.name}, {tensor.shape}") from None
            advance(math.prod(tensor.shape))

    if len(report.passed_over) == len(source.tensors):
        reasons = ", ".join(f"{n} ({reason})" for reason, n in Counter(report.passed_over.values()).items())
        detail = f"passed over {reasons}" if reasons else "it has no tensors"
        raise CommandError(f"{source.name}: nothing to measure: {detail}")
    return report


def _add(report: Report, tensor: Tensor) -> None:
    """A function of its own, so that one tensor's arrays are freed before the next is read."""
    x = report.device.xp.asarray(_narrowed(tensor.read()))
    for hadamard in sorted({trial.hadamard for trial in report.costs}):
        # The transform is orthogonal, so errors have the same size before and after it is undone.
        y = hadamard_transform(x, x.shape[-1] ** -0.5) if hadamard else x
        signal = sum_of_squares(y)
        if not math.isfinite(signal):
            raise _Unfit("NaN or infinity")
        for trial, costs in report.costs.items():
            if trial.hadamard == hadamard:
                costs[tensor.name] = _checked_cost(report.device, tensor.name, y, trial.scheme, signal)


def _checked_cost(device: Device, name: str, x: Array, scheme: str, signal: float) -> Cost:
    cost, q = measure(device, x, scheme, signal)
    if device.is_gpu and (problem := mismatch(x, q)):
        raise CommandError(
            f"{name}: MISMATCH between {device.name} and the reference in {scheme}: {problem}. "
            "This is a bug, so please report it. CUQUANT_INTERPRET=1 uses the reference alone"
        )
    return cost


def _narrowed(x: Array) -> Array:
    """float64 as the float32 that `quantize` takes it for."""
    if x.dtype != np.float64:
        return x
    with np.errstate(all="ignore"):
        narrow = x.astype(np.float32)
    overflowed = np.isinf(narrow).any() and np.isfinite(x).all()
    if overflowed or (x.any() and not narrow.any()):
        raise _Unfit("outside float32's range")
    return narrow
