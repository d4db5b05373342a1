"""Puts every tensor of a dataset through every scheme, a slab at a time."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .._api.quantize import quantize
from .._formats.dtypes import FLOAT32
from .._formats.schemes import SCHEMES, tensor_scale_name
from .._spec import Shape
from . import MeasureError
from .cost import Cost, measure, tensor_scale_of
from .dataset import Dataset, Tensor
from .hardware import Device
from .layer import Layer, typical_shape
from .subject import Subject, Unfit, narrowed, usual_rotation

_SLAB = 1 << 22  # values
_GPU_SLAB = 1 << 26  # more than the L2 cache holds, which would flatter the throughput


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
    """A large tensor is read three times: for its norm, for the scales that span it, and to be measured."""
    device = report.device
    size = _GPU_SLAB if device.is_gpu else _SLAB

    def read() -> Iterator[Subject]:  # narrowed first, to upload half
        return (Subject.of(device.xp.asarray(narrowed(x))) for x in tensor.slabs(device.xp, size))

    whole = list(read()) if math.prod(tensor.shape) <= size else None
    rotation = usual_rotation(tensor.shape[-1], sum(slab.signal for slab in whole or read()))
    rotations = {trial: rotation if trial.hadamard else None for trial in report.costs}
    scales = {trial: 0.0 for trial in report.costs if not whole and tensor_scale_name(SCHEMES[trial.scheme])}
    for x, signal in read() if scales else ():
        if signal == 0:  # zeros get a scale of 1, which says nothing of the tensor's
            continue
        for trial, scale in scales.items():
            scales[trial] = max(scale, tensor_scale_of(quantize(x, trial.scheme, rotation=rotations[trial])))
    parts: dict[Trial, list[Cost]] = {trial: [] for trial in report.costs}
    for x, signal in whole or read():
        for trial, costs in parts.items():
            cost = measure(
                device, tensor.name, x, trial.scheme, rotations[trial], signal, scales.get(trial) or None
            )
            repeated = FLOAT32.itemsize * bool(costs and trial in scales)
            costs.append(cost._replace(output_bytes=cost.output_bytes - repeated))
    for trial, costs in parts.items():
        report.costs[trial][tensor.name] = Cost.total(costs)
