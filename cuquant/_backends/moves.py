"""Copies arrays between NumPy, CuPy and JAX. From one GPU library to the other, they stay on the GPU."""

from typing import Any

import numpy as np

from .._ops import COPY
from .._spec import Array, Spec
from . import backend_of, cuda_backend
from .host import HOST

_NAMES = ("numpy", "cupy", "jax.numpy")


def name_of(namespace: Any) -> str:
    if (name := getattr(namespace, "__name__", None)) not in _NAMES:
        raise TypeError(f"namespace must be the module numpy, cupy or jax.numpy, got {namespace!r}")
    return str(name)


def moved(array: Array, namespace: Any, spec: Spec | None = None) -> Array:
    """`array` in a namespace, laid out as `spec` says if it is not there yet."""
    name = name_of(namespace)
    if isinstance(array, namespace.ndarray):
        return array
    source, spec = backend_of(array, "array"), spec or Spec.dense(array.shape, array.dtype)
    if name == "numpy":
        return HOST.from_numpy(np.require(source.to_numpy(array), requirements="W"), spec)
    if name == "cupy":
        if source is not HOST and array.size and (device := min(array.devices(), key=str)).platform == "gpu":
            return _jax_to_cupy(array, device, spec)
        return cuda_backend(namespace.cuda.runtime.getDevice()).from_numpy(source.to_numpy(array), spec)
    return (
        namespace.array(source.to_numpy(array)) if source is HOST or not array.size else _cupy_to_jax(array)
    )


# Both copy, because JAX arrays must never change, and both wait, because neither library's allocator knows
# of the other's stream. They go as bytes: DLPack between the two has no float8.


def _jax_to_cupy(array: Array, device: Any, spec: Spec) -> Array:
    import cupy
    import jax

    from . import float8

    with cupy.cuda.Device(device.local_hardware_id) as current:
        raw = jax.device_put(array, device)
        view = cupy.from_dlpack(raw.view(np.uint8) if array.dtype.itemsize == 1 else raw)
        backend: Any = cuda_backend(current.id)
        result = backend.relaid(float8.typed(view, array.dtype), spec)
        cupy.cuda.get_current_stream().synchronize()
    return result


def _cupy_to_jax(array: Array) -> Array:
    import jax.numpy as jnp

    from . import float8

    (dense,) = backend_of(array, "array").run(COPY, {"x": array}, {})
    with array.device:
        return jnp.from_dlpack(float8.untyped(dense)).view(array.dtype).copy().block_until_ready()
