"""What one scheme costs one tensor."""

import math
from collections.abc import Iterable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from .. import Quantized, Rotation, dequantize, quantize, to_numpy
from .._spec import Array
from .hardware import Device
from .spot_check import require_match

_SLAB = 1 << 20  # values widened to float64 at a time
_GPU_WARM_UPS, _GPU_CALLS = 2, 10  # the first warm-up compiles and allocates, the second plans for out=
_NEARLY_SUBNORMAL = 2.0**-160  # a mean square


class Cost(NamedTuple):
    """Sums only, so that the costs of tensors add up to that of a model."""

    values: int
    input_bytes: int
    output_bytes: int  # codes and scales
    signal: float  # the sum of squared values
    noise: float  # the sum of squared errors
    seconds: float

    @classmethod
    def total(cls, costs: Iterable["Cost"]) -> "Cost":
        return cls._make(map(sum, zip(*costs, strict=True)))

    @property
    def bits_per_value(self) -> float:
        return 8 * self.output_bytes / self.values

    @property
    def relative_error(self) -> float:
        return math.sqrt(self.noise / self.signal) if self.noise else 0.0

    @property
    def snr_db(self) -> float | None:
        """None where nothing is lost."""
        return 10 * math.log10(self.signal / self.noise) if self.noise else None

    @property
    def gigabytes_per_second(self) -> float:
        return (self.input_bytes + self.output_bytes) / self.seconds / 1e9


def measure(
    device: Device, name: str, x: Array, scheme: str, rotation: Rotation | None, signal: float
) -> Cost:
    """`signal` is ``sum_of_squares(x)``, which all schemes share."""
    q, seconds = _timed(device, x, scheme, rotation)
    noise = sum_of_squared_errors(x, q, signal)
    require_match(device, name, x, q, scheme)
    stored = sum(array.nbytes for array in (q.codes, q.scales, q.tensor_scale) if array is not None)
    return Cost(x.size, x.nbytes, stored, signal, noise, seconds)


def sum_of_squares(x: Array) -> float:
    """Finite exactly if all of `x` is: float64 has room for the square of any float32."""
    total = _squared_distance(x, None, on_host=False)
    return _squared_distance(x, None, on_host=True) if _is_tiny(total, x) else total


def sum_of_squared_errors(x: Array, q: Quantized, signal: float) -> float:
    # To float32, so that the error is the scheme's alone, and not that of rounding to bfloat16 again.
    return _squared_distance(x, dequantize(q, np.float32), on_host=_is_tiny(signal, x))


def _is_tiny(signal: float, x: Array) -> bool:
    """CuPy's own kernels flush subnormals to zero, which would hide such a tensor's values or its errors."""
    return bool(signal < _NEARLY_SUBNORMAL * x.size)


def _squared_distance(x: Array, y: Array | None, on_host: bool) -> float:
    def widened(array: Array, start: int) -> Array:
        slab = array.reshape(-1)[start : start + _SLAB]
        return (to_numpy(slab) if on_host else slab).astype(np.float64)

    total: Any = 0.0  # stays on the device, so that only the end waits for it
    with np.errstate(invalid="ignore"):  # signalling NaNs
        for start in range(0, x.size, _SLAB):
            slab = widened(x, start)
            if y is not None:
                slab -= widened(y, start)
            slab *= slab
            total = slab.sum() + total
    return float(total)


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
