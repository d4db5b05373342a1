"""Tensors of a file as arrays of NumPy, CuPy or JAX."""

from typing import Any

import numpy as np

from .._backends import backend_of
from .._backends.moves import moved, name_of
from .._spec import Array
from .files import DTYPES, Readable, Stored, decoded, read_bytes, read_into

_CHUNK = 1 << 22  # bytes: they are still in the host's cache when the GPU fetches them


def read_array(stream: Readable, name: str, stored: Stored, namespace: Any, dtype: Any = None) -> Array:
    """With a `dtype`, the same bytes as that."""
    if name_of(namespace) == "cupy" and stored.size and stored.dtype in DTYPES.keys() - {"F4"}:
        data = _uploaded(stream, name, stored)
        shape = stored.shape if dtype is None else (*stored.shape[:-1], -1)
        return backend_of(data, name).typed(data, np.dtype(dtype or DTYPES[stored.dtype])).reshape(shape)
    array = decoded(name, stored, read_bytes(stream, name, stored.start, stored.size))
    array = held_by(namespace, array if dtype is None else array.view(dtype), name)
    if name_of(namespace) != "jax.numpy":
        return moved(array, namespace)
    import jax

    return jax.device_put(array)  # nobody else has it, so it can be on its way while the next is read


def _uploaded(stream: Readable, name: str, stored: Stored) -> Array:
    """Each chunk is on its way while the next is read."""
    import cupy
    import cupyx

    data, queue = cupy.empty(stored.size, np.uint8), cupy.cuda.get_current_stream()
    chunks = [cupyx.empty_pinned(_CHUNK, np.uint8) for _ in range(2)]
    try:
        for at in range(0, stored.size, _CHUNK):
            chunk = read_into(chunks[at // _CHUNK % 2][: stored.size - at], stream, name, stored.start + at)
            queue.synchronize()  # which frees the other one
            data[at : at + _CHUNK].set(chunk, queue)
    finally:
        queue.synchronize()
    return data


def held_by(namespace: Any, array: Array, key: str) -> Array:
    """JAX narrows 64-bit arrays unless told not to, and says nothing when that changes their values."""
    if name_of(namespace) != "jax.numpy" or array.itemsize < 8:
        return array
    from jax.dtypes import canonicalize_dtype

    with np.errstate(all="ignore"):
        narrow = array.astype(canonicalize_dtype(array.dtype), copy=False)
    if not np.array_equal(narrow, array, equal_nan=True):
        raise ValueError(
            f"holds {key!r} as {array.dtype}, whose values JAX would change: set jax_enable_x64, or use NumPy"
        )
    return narrow
