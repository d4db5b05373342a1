"""Launches compiled kernels through the CUDA driver.

CuPy's own launch cannot let a kernel start while the one before it drains (programmatic dependent launch),
which is worth a microsecond or two of every call on Hopper.
"""

import ctypes
import struct
import sys
import threading
from collections.abc import Callable
from operator import itemgetter

import cupy

from .._launch import Launch

_INVALID_CONTEXT = 201
_PROGRAMMATIC_STREAM_SERIALIZATION = 6

_CONFIG = "32sP16s"  # CUlaunchConfig: what comes before its stream, the stream, and what comes after
_MOST_PARAMETERS, _MOST_SCALAR_BYTES = 64, 4096
_OVERLAP = ctypes.create_string_buffer(struct.pack("I4xi", _PROGRAMMATIC_STREAM_SERIALIZATION, 1), 72)

CUDA = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
_launch_kernel = CUDA.cuLaunchKernelEx


def check(status: int) -> None:
    if status:
        raise cupy.cuda.driver.CUDADriverError(status)


class _Frame(threading.local):
    """One thread's memory for a launch: the configuration, the buffers' addresses, then the scalars."""

    def __init__(self) -> None:
        start = struct.calcsize(_CONFIG)
        memory = (ctypes.c_uint64 * ((start + _MOST_SCALAR_BYTES) // 8 + _MOST_PARAMETERS))()
        first = ctypes.addressof(memory) + start
        parameters = range(first, first + 8 * _MOST_PARAMETERS, 8)
        self.parts = memory, (ctypes.c_void_p * len(parameters))(*parameters)


_frame = _Frame()


def launcher(function: int, launch: Launch, device: int, overlap: bool) -> Callable[[list[int]], None]:
    """A function that launches on the current stream, given the address of every slot."""
    slots, scalars = launch.reads + launch.writes, launch.scalars
    assert len(slots) < _MOST_PARAMETERS
    geometry = struct.pack("7I", launch.ctas, 1, 1, launch.threads, 1, 1, launch.shared_bytes)
    attributes = struct.pack("PI", ctypes.addressof(_OVERLAP), overlap)  # and how many of them
    pack = struct.Struct(f"{_CONFIG}{len(slots)}P{len(scalars)}s").pack_into
    pick, handle, current_stream = itemgetter(*slots), ctypes.c_void_p(function), cupy.cuda.get_current_stream

    def run(addresses: list[int]) -> None:
        memory, parameters = _frame.parts
        pack(memory, 0, geometry, current_stream(device).ptr, attributes, *pick(addresses), scalars)
        status = _launch_kernel(memory, handle, parameters, None)
        if status == _INVALID_CONTEXT:  # a new thread, whose arrays all came from the pool
            cupy.cuda.runtime.setDevice(device)
            cupy.cuda.runtime.free(0)
            status = _launch_kernel(memory, handle, parameters, None)
        if status:
            check(status)

    return run
