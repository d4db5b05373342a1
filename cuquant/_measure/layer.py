"""How much faster a scheme makes a linear layer than bfloat16 does."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from .._api.matmul import matmul
from .._api.quantize import quantize
from .._formats.dtypes import BFLOAT16, FLOAT32
from .._formats.rotations import Rotation
from .._formats.schemes import SCHEMES
from .._integers import clamp
from .._ops.matmul.paths import multiplies_codes
from .._spec import Array, Shape
from .dataset import Dataset

ROW_COUNTS = 16, 4096  # as in decoding, and in a prompt or in training
_BUILT_IN_SHAPE = 4096, 4096
_VALUES = 2**28  # of the weights that are taken in turn: more than a cache holds
_MOST_WEIGHTS, _REPLAYS = 32, 3


def typical_shape(dataset: Dataset) -> Shape | None:
    """Of the matrices that hold most of its values."""
    if dataset.built_in:
        return _BUILT_IN_SHAPE
    values = Counter[Shape]()
    for tensor in dataset.tensors:
        if not tensor.unfit and len(tensor.shape) == 2:
            values[tuple(tensor.shape)] += math.prod(tensor.shape)
    return max(values, key=values.__getitem__, default=None)


def activations_for(scheme: str) -> str | None:
    """Their scheme, or None where they stay as they are."""
    ours = "fp8" if scheme == "fp8_block" else scheme
    return ours if multiplies_codes(SCHEMES[ours], SCHEMES[scheme]) else None


class Layer:
    """Random weights of one shape, on a GPU."""

    def __init__(self, cupy: Any, shape: Shape) -> None:
        self.cupy, random = cupy, cupy.random.default_rng(0)
        cols = shape[1]
        rows = clamp(_VALUES // cols, 1, shape[0])
        count = clamp(_VALUES // (rows * cols), 1, _MOST_WEIGHTS)
        self.weights = [random.standard_normal((rows, cols), FLOAT32).astype(BFLOAT16) for _ in range(count)]
        self.inputs = [random.standard_normal((m, cols), FLOAT32).astype(BFLOAT16) for m in ROW_COUNTS]
        self.plain = [self._time(x, self.weights, lambda x, _: x) for x in self.inputs]

    def speed_ups(self, scheme: str, rotation: Rotation | None) -> list[float]:
        """For each of ROW_COUNTS."""
        weights, ours = (
            [quantize(w, scheme, rotation=rotation) for w in self.weights],
            activations_for(scheme),
        )

        def cast(x: Array, out: Any) -> Any:
            return quantize(x, ours, rotation=rotation, out=out) if ours else x

        return [
            plain / self._time(x, weights, cast) for x, plain in zip(self.inputs, self.plain, strict=True)
        ]

    def _time(self, x: Array, weights: Sequence[Any], cast: Callable[[Array, Any], Any]) -> float:
        """Of a graph of calls, so that Python's time does not count."""
        cuda = self.cupy.cuda
        a = cast(x, None)
        y = matmul(cast(x, a), weights[0].T)
        matmul(a, weights[0].T, out=y)
        cuda.Device().synchronize()
        with cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            for w in weights[: None if len(x) == ROW_COUNTS[0] else 2]:  # many rows do not wait for memory
                matmul(cast(x, a), w.T, out=y)
            graph, events = stream.end_capture(), [cuda.Event() for _ in range(_REPLAYS + 1)]
            for event in events:
                graph.launch()
                event.record()
            stream.synchronize()
        return float(min(map(cuda.get_elapsed_time, events, events[1:])))
