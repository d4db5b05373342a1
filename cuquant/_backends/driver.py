"""Launches compiled kernels through the CUDA driver.

CuPy's own launch cannot let a kernel start while the one before it drains (programmatic dependent launch),
which is worth a microsecond or two of every call on Hopper, and it has neither clusters nor tensor maps.
"""

import ctypes
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from ctypes import c_uint32, c_uint64, c_void_p
from functools import cache
from itertools import starmap
from operator import itemgetter
from typing import Any

import cupy

from .._integers import align
from .._launch import Launch, TensorMap
from .._launch.entry import DESCRIPTOR_BYTES
from .device import Launcher

_INVALID_CONTEXT = 201
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_UINT8, _SWIZZLE_128_BYTES, _PROMOTE_128_BYTES = 0, 3, 2

_CONFIG = "32sP16s"  # CUlaunchConfig: what comes before its stream, the stream, and what comes after
_ATTRIBUTE = struct.Struct("I4x3I52x")
_MOST_BUFFERS, _SCALARS_START, _MOST_SCALAR_BYTES = 16, 192, 4096
_DESCRIPTOR_ALIGNMENT = 64

CUDA = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
_launch_kernel = CUDA.cuLaunchKernelEx


def check(status: int) -> None:
    if status:
        raise cupy.cuda.driver.CUDADriverError(status)


def _with_context(device: int, call: Callable[..., int], *arguments: Any) -> None:
    if status := call(*arguments):
        _retry_or_raise(status, device, call, *arguments)


def _retry_or_raise(status: int, device: int, call: Callable[..., int], *arguments: Any) -> None:
    if status == _INVALID_CONTEXT:  # a new thread, whose arrays all came from the pool
        cupy.cuda.runtime.setDevice(device)
        cupy.cuda.runtime.free(0)
        status = call(*arguments)
    check(status)


def descriptors(maps: Sequence[TensorMap], device: int) -> bytes:
    """With no addresses yet."""
    memory = ctypes.create_string_buffer(DESCRIPTOR_BYTES * len(maps) + _DESCRIPTOR_ALIGNMENT)
    start = align(ctypes.addressof(memory), _DESCRIPTOR_ALIGNMENT)
    for index, (_, shape, strides, box_rows) in enumerate(maps):
        _with_context(
            device,
            CUDA.cuTensorMapEncodeTiled,
            *(c_void_p(start + index * DESCRIPTOR_BYTES), _UINT8, len(shape), c_void_p(256)),
            *((c_uint64 * len(sizes))(*reversed(sizes)) for sizes in (shape, strides)),
            *((c_uint32 * 3)(128, box_rows, 1), (c_uint32 * 3)(1, 1, 1)),
            *(0, _SWIZZLE_128_BYTES, _PROMOTE_128_BYTES, 0),
        )
    return ctypes.string_at(start, DESCRIPTOR_BYTES * len(maps))


class _Frame(threading.local):
    """One thread's memory for a launch: the configuration, the buffers' addresses, then the scalars."""

    def __init__(self) -> None:
        size = _SCALARS_START + _MOST_SCALAR_BYTES
        memory = ctypes.create_string_buffer(size + _DESCRIPTOR_ALIGNMENT)
        frame = (ctypes.c_char * size).from_buffer(memory, -ctypes.addressof(memory) % _DESCRIPTOR_ALIGNMENT)
        scalars = ctypes.addressof(frame) + _SCALARS_START
        # The addresses end where the scalars begin. For each count of them, the driver's list of parameters.
        lists = [(c_void_p * (n + 1))(*range(scalars - 8 * n, scalars + 8, 8)) for n in range(_MOST_BUFFERS)]
        self.parts = frame, lists, scalars


_frame = _Frame()


@cache
def _attributes(cluster: int, overlap: bool) -> tuple[bytes, object]:
    """The end of a CUlaunchConfig, and the memory that it points to."""
    wanted = [(_CLUSTER_DIMENSION, cluster, 1, 1)] * (cluster > 1)
    wanted += [(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)] * overlap
    memory = ctypes.create_string_buffer(b"".join(starmap(_ATTRIBUTE.pack, wanted)))
    return struct.pack("PI", ctypes.addressof(memory), len(wanted)), memory


def launcher(function: int, launch: Launch, device: int, overlap: bool) -> Launcher:
    slots, scalars = launch.reads + launch.writes, descriptors(launch.maps, device) + launch.scalars
    count = len(slots)
    assert count < _MOST_BUFFERS
    geometry = struct.pack("7I", launch.ctas, 1, 1, launch.threads, 1, 1, launch.shared_bytes)
    attributes = _attributes(launch.cluster, overlap)
    gap = _SCALARS_START - struct.calcsize(_CONFIG) - 8 * count
    pack = struct.Struct(f"{_CONFIG}{gap}x{count}P{len(scalars)}s").pack_into
    pick, handle = itemgetter(*slots), c_void_p(function)
    mapped = [(index * DESCRIPTOR_BYTES, each.slot) for index, each in enumerate(launch.maps)]

    def run(addresses: list[int], stream: Any) -> None:
        frame, parameters, descriptor = _frame.parts
        pack(frame, 0, geometry, stream.ptr, attributes[0], *pick(addresses), scalars)
        for offset, slot in mapped:
            address = c_void_p(addresses[slot])
            _with_context(device, CUDA.cuTensorMapReplaceAddress, c_void_p(descriptor + offset), address)
        if status := _launch_kernel(frame, handle, parameters[count], None):
            _retry_or_raise(status, device, _launch_kernel, frame, handle, parameters[count], None)

    return run
