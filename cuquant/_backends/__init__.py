"""Sends each operation to the back end that its arrays live on."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from .._ops import Operation
from .._spec import Array, Arrays, Specs
from .base import NO_OUTS, Addressable, Backend
from .device import Device
from .foreign import takes_foreign
from .host import HOST
from .probe import interpreting
from .regions import FROZEN, refuse_frozen

_CUDA: dict[int, Device] = {}


def cuda_backend(device: int) -> Device:
    if device in _CUDA:
        return _CUDA[device]
    from .cuda import Cuda

    return _CUDA.setdefault(device, Cuda(device))  # threads that race here must get the same one


@contextmanager
def private_jax() -> Iterator[None]:
    """Around imports that use private parts of JAX."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if not (version := getattr(sys.modules.get("jax"), "__version__", None)):
            raise
        raise ImportError(
            f"cuquant does not work with JAX {version} ({error}): upgrade cuquant, or install jax==0.11.2"
        ) from error


@cache
def _xla() -> Backend:
    with private_jax():
        from .xla import XLA
    return XLA


def backend_of(array: Array, name: str) -> Backend:
    cupy = sys.modules.get("cupy")  # whoever has a CuPy array has imported it
    if cupy is not None and isinstance(array, cupy.ndarray):
        device = array.data.device_id
        return _CUDA.get(device) or cuda_backend(device)
    if isinstance(array, (np.ndarray, np.generic)):
        return HOST
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(array, jax.Array):
        return _xla()
    kind = f"{type(array).__module__}.{type(array).__name__}"
    raise TypeError(f"{name} must be a NumPy, CuPy, JAX or DLPack array, got {kind}")


def common_backend(operands: Arrays) -> Backend:
    backend: Any = None
    for name, array in operands.items():
        other = backend_of(array, name)
        if backend is None:
            backend, first = other, name
        elif other is not backend:
            raise ValueError(f"{name} must be where {first} is, in {backend}, got an array in {other}")
    return backend  # type: ignore[no-any-return]


def check(operation: Operation, inputs: Arrays) -> Specs:
    """Raise what `run` would, or describe its results, and compute nothing."""
    return operation.results(common_backend(inputs).specs(inputs))


def run(operation: Operation, inputs: Arrays, outs: Arrays = NO_OUTS) -> Sequence[Array]:
    """The operation's results, in `outs` if there are any."""
    if outs or len(inputs) > 1 or "x" not in inputs:
        backend = common_backend({**inputs, **outs} if outs else inputs)
    else:  # most small calls, which the loop would slow by 2%
        backend = backend_of(inputs["x"], "x")
    if outs and FROZEN.by_owner and isinstance(backend, Addressable):
        for name, out in outs.items():
            refuse_frozen(backend, name.partition(".")[0], out)
    if backend is not HOST and interpreting():
        return backend.interpret(operation, inputs, outs)
    return backend.run(operation, inputs, outs)


@takes_foreign
def to_numpy(array: Array) -> np.ndarray[Any, Any]:
    """Bring an array to the host, keeping its dtype. A NumPy array is not copied.

    Examples
    --------
    >>> cuquant.to_numpy(cuquant.quantize(np.ones(2, np.float32)).codes).dtype
    dtype(float8_e4m3fn)
    """
    return backend_of(array, "array").to_numpy(array)
