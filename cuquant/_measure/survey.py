"""Puts every tensor of a dataset through every scheme, one tensor at a time."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from . import MeasureError
from .cost import Cost, measure
from .dataset import Dataset, Tensor
from .hardware import Device
from .subject import Subject, Unfit, narrowed, usual_rotation


class Trial(NamedTuple):
    scheme: str
    hadamard: bool


class Report(NamedTuple):
    dataset: Dataset
    device: Device
    costs: dict[Trial, dict[str, Cost]]  # then by tensor
    passed_over: dict[str, str]  # the reason, by tensor


def survey(
    dataset: Dataset, schemes: Sequence[str], device: Device, advance: Callable[[int], object]
) -> Report:
    """`advance` is called with each count of values done."""
    passed_over = {tensor.name: tensor.unfit for tensor in dataset.tensors if tensor.unfit}
    report = Report(dataset, device, {Trial(s, h): {} for s in schemes for h in (False, True)}, passed_over)
    for tensor in (tensor for tensor in dataset.tensors if not tensor.unfit):
        try:
            _add(report, tensor)
        except Unfit as reason:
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
    x, signal = Subject.of(device.xp.asarray(narrowed(tensor.read())))  # narrowed first, to upload half
    rotation = usual_rotation(x.shape[-1], signal)
    for (scheme, rotated), costs in report.costs.items():
        costs[tensor.name] = measure(device, tensor.name, x, scheme, rotation if rotated else None, signal)
