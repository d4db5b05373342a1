"""Where the measuring is done: all that differs between NumPy and CuPy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._backends.probe import why_no_gpu


class Device(NamedTuple):
    xp: Any
    name: str
    why_no_gpu: str | None = None
    synchronize: Callable[[], None] = lambda: None

    @property
    def is_gpu(self) -> bool:
        return self.why_no_gpu is None


def choose_device() -> Device:
    if reason := why_no_gpu():
        return Device(np, "the NumPy reference", reason)
    import cupy

    gpu = cupy.cuda.Device()
    name = cupy.cuda.runtime.getDeviceProperties(gpu.id)["name"].decode()
    return Device(cupy, name, synchronize=gpu.synchronize)
