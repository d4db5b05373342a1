"""Puts every tensor of a dataset through every scheme, one tensor at a time."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .. import Rotation
from .._formats.rotations import widest_block
from .._spec import Array
from . import MeasureError
from .cost import Cost, measure, sum_of_squares
from .dataset import Dataset, Tensor
from .hardware import Device

_SEED = 0
_SAFE_SIGNAL = 2.0**230  # a sum of squares under which no rotation's sums overflow


class Trial(NamedTuple):
    scheme: str
    hadamard: bool


class Report(NamedTuple):
    dataset: Dataset
    device: Device
    costs: dict[Trial, dict[str, Cost]]  # then by tensor
    passed_over: dict[str, str]  # the reason, by tensor


class _Unfit(Exception):
    """Why a tensor's values cannot be measured."""


def survey(
    dataset: Dataset, schemes: Sequence[str], device: Device, advance: Callable[[int], object]
) -> Report:
    """`advance` is called with each count of values done."""
    passed_over = {tensor.name: tensor.unfit for tensor in dataset.tensors if tensor.unfit}
    report = Report(dataset, device, {Trial(s, h): {} for s in schemes for h in (False, True)}, passed_over)
    for tensor in (tensor for tensor in dataset.tensors if not tensor.unfit):
        try:
            _add(report, tensor)
        except _Unfit as reason:
            passed_over[tensor.name] = str(reason)
        except MemoryError:  # CuPy's OutOfMemoryError is one
            raise MeasureError(f"{dataset.name}: out of memory on {tensor.name}, {tensor.shape}") from None
        advance(math.prod(tensor.shape))

    if len(passed_over) == len(dataset.tensors):
        reasons = ", ".join(f"{n} ({reason})" for reason, n in Counter(passed_over.values()).items())
        detail = f"passed over {reasons}" if reasons else "it has no tensors"
        raise MeasureError(f"{dataset.name}: nothing to measure: {detail}")
    return report


def _add(report: Report, tensor: Tensor) -> None:
    """A function of its own, so that one tensor's arrays are freed before the next is read."""
    device = report.device
    x = device.xp.asarray(_narrowed(tensor.read()))
    if not math.isfinite(signal := sum_of_squares(x)):
        raise _Unfit("NaN or infinity")
    rotation = Rotation(widest_block(x.shape[-1]) if signal < _SAFE_SIGNAL else 1, _SEED)
    for (scheme, rotated), costs in report.costs.items():
        costs[tensor.name] = measure(device, tensor.name, x, scheme, rotation if rotated else None, signal)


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
