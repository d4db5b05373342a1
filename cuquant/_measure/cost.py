"""What one scheme costs one tensor."""

import math
from collections.abc import Iterable, Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np

from .._api.quantize import dequantize, quantize
from .._api.quantized import Quantized
from .._backends import to_numpy
from .._formats.rotations import Rotation
from .._spec import Array
from .hardware import Device
from .spot_check import require_match
from .sums import squared_distance

_GPU_WARM_UPS, _GPU_CALLS = 2, 10  # the first warm-up compiles and allocates, the second plans for out=
_NEARLY_SUBNORMAL = 2.0**-160  # a mean square


class Cost(NamedTuple):
    """Sums only, so that the costs of tensors add up to that of a model."""

    values: int
    input_bytes: int
    output_bytes: int  # codes, scales and zero points
    signal: float  # the sum of squared values
    noise: float  # the sum of squared errors
    seconds: float = math.nan  # unless it was timed

    @classmethod
    def of(cls, arrays: Sequence[Array], results: Sequence[Quantized], signal: float, noise: float) -> "Cost":
        stored = sum(q.nbytes for q in results)
        return cls(sum(x.size for x in arrays), sum(x.nbytes for x in arrays), stored, signal, noise)

    @classmethod
    def total(cls, costs: Iterable["Cost"]) -> "Cost":
        return cls._make(map(sum, zip(*costs, strict=True)))

    @property
    def bits_per_value(self) -> float:
        return 8 * self.output_bytes / self.values

    @property
    def relative_error(self) -> float:
        if not self.signal:  # a product can be zero, and yet have an error
            return math.inf if self.noise else 0.0
        return math.sqrt(self.noise / self.signal)

    @property
    def snr_db(self) -> float:
        return 0 - 20 * math.log10(error) if (error := self.relative_error) else math.inf  # never -0.0

    @property
    def gigabytes_per_second(self) -> float:
        return (self.input_bytes + self.output_bytes) / self.seconds / 1e9


def measure(
    device: Device,
    name: str,
    x: Array,
    scheme: str,
    rotation: Rotation | None,
    signal: float,
    tensor_scale: float | None = None,
) -> Cost:
    """`signal` is ``sum_of_squares(x)``, which all schemes share. A slab has its tensor's scale."""
    q, seconds = _timed(device, x, scheme, rotation)
    require_match(device, name, x, q, scheme)
    if tensor_scale is not None:
        q = quantize(x, scheme, rotation=rotation, tensor_scale=tensor_scale, out=q)
    return Cost.of([x], [q], signal, sum_of_squared_errors(x, q, signal))._replace(seconds=seconds)


def tensor_scale_of(q: Quantized) -> float:
    return float(to_numpy(q.scales if q.tensor_scale is None else q.tensor_scale))


def sum_of_squares(x: Array) -> float:
    """Finite exactly if all of `x` is: float64 has room for the square of any float32."""
    total = squared_distance(x, None, tiny=False)
    return squared_distance(x, None, tiny=True) if is_tiny(total, x) else total


def sum_of_squared_errors(x: Array, q: Quantized, signal: float) -> float:
    # To float32, so that the error is the scheme's alone, and not that of rounding to bfloat16 again.
    return squared_distance(x, dequantize(q, np.float32), is_tiny(signal, x))


def is_tiny(signal: float, x: Array) -> bool:
    """Whether flushing subnormals to zero would hide this tensor's values or its errors."""
    return bool(signal < _NEARLY_SUBNORMAL * x.size)


def _timed(device: Device, x: Array, scheme: str, rotation: Rotation | None) -> tuple[Quantized, float]:
    warm_ups, calls = (_GPU_WARM_UPS, _GPU_CALLS) if device.is_gpu else (0, 1)
    q = None
    for _ in range(warm_ups):
        q = quantize(x, scheme, rotation=rotation, out=q)
    device.synchronize()
    start = perf_counter()
    for _ in range(calls):
        q = quantize(x, scheme, rotation=rotation, out=q)
    device.synchronize()
    seconds = (perf_counter() - start) / calls
    assert q is not None
    return q, seconds
