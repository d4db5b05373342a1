"""Puts every tensor of a dataset through every scheme, one tensor at a time."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._spec import Shape
from . import MeasureError
from .cost import Cost, measure
from .dataset import Dataset, Tensor
from .hardware import Device
from .layer import Layer, typical_shape
from .subject import Subject, Unfit, narrowed, usual_rotation


class Trial(NamedTuple):
    scheme: str
    hadamard: bool


class Report(NamedTuple):
    dataset: Dataset
    device: Device
    costs: dict[Trial, dict[str, Cost]]  # then by tensor
    passed_over: dict[str, str]  # the reason, by tensor
    layer: Shape | None  # of the weights that are timed, on a GPU
    speed_ups: dict[Trial, list[float]]


def survey(
    dataset: Dataset, schemes: Sequence[str], device: Device, advance: Callable[[int], object]
) -> Report:
    """`advance` is called with each count of values done."""
    passed_over = {tensor.name: tensor.unfit for tensor in dataset.tensors if tensor.unfit}
    costs: dict[Trial, dict[str, Cost]] = {Trial(s, h): {} for s in schemes for h in (False, True)}
    report = Report(
        dataset, device, costs, passed_over, typical_shape(dataset) if device.is_gpu else None, {}
    )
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
    try:
        _time_layer(report)
    except MemoryError:  # the errors are worth having without it
        return report._replace(layer=None, speed_ups={})
    return report


def _time_layer(report: Report) -> None:
    if report.layer:
        layer, rotation = Layer(report.device.xp, report.layer), usual_rotation(report.layer[1], 1.0)
        for trial in report.costs:
            report.speed_ups[trial] = layer.speed_ups(trial.scheme, rotation if trial.hadamard else None)


def _add(report: Report, tensor: Tensor) -> None:
    """A function of its own, so that one tensor's arrays are freed before the next is read."""
    device = report.device
    x, signal = Subject.of(device.xp.asarray(narrowed(tensor.read())))  # narrowed first, to upload half
    rotation = usual_rotation(x.shape[-1], signal)
    for (scheme, rotated), costs in report.costs.items():
        costs[tensor.name] = measure(device, tensor.name, x, scheme, rotation if rotated else None, signal)
