"""Launches compiled kernels through the CUDA driver.

CuPy's own launch cannot let a kernel start while the one before it drains (programmatic dependent launch),
which is worth a microsecond or two of every call on Hopper, and it has neither clusters nor tensor maps.
"""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

import cupy

from .._launch import Launch, TensorMap
from .._launch.entry import DESCRIPTOR_BYTES
from .device import Launcher

try:
    from cuda.bindings import driver as api
except ImportError as error:
    raise ImportError(
        "cuquant launches its kernels through NVIDIA's cuda-bindings: pip install 'cuquant[cuda12]' or "
        "'cuquant[cuda13]', to match CuPy"
    ) from error

# A kernel's parameters take at most 4 KiB, whether they are addresses or scalars.
_PARAMETER_BYTES, _ADDRESS_BYTES = 4096, 8
_DESCRIPTOR_ALIGNMENT = 64
_BOX_BYTES = 128  # of each row that TMA moves at once
_ANY_ADDRESS = 256  # for a descriptor that gets its array's address later
_STREAMS_REMEMBERED = 16  # by each launcher


def checked(answer: tuple[Any, ...]) -> tuple[Any, ...]:
    """Raise for the status that a function of the driver returns first, or return the rest."""
    if answer[0]:
        raise cupy.cuda.driver.CUDADriverError(int(answer[0]))
    return answer[1:]


def _call(device: int, function: Callable[..., tuple[Any, ...]], *arguments: Any) -> tuple[Any, ...]:
    """Call the driver from a thread that may have no context, because its arrays all came from the pool."""
    answer = function(*arguments)
    if answer[0] == api.CUresult.CUDA_ERROR_INVALID_CONTEXT:
        cupy.cuda.runtime.setDevice(device)
        cupy.cuda.runtime.free(0)
        answer = function(*arguments)
    return checked(answer)


def descriptors(maps: Sequence[TensorMap], device: int) -> bytes:
    """Encode tensor maps, end to end, with no addresses yet."""
    encoded = []
    for each in maps:
        (descriptor,) = _call(
            device,
            api.cuTensorMapEncodeTiled,
            api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            len(each.shape),
            _ANY_ADDRESS,
            [api.cuuint64_t(length) for length in reversed(each.shape)],
            [api.cuuint64_t(stride) for stride in reversed(each.strides)],
            [api.cuuint32_t(side) for side in (_BOX_BYTES, each.box_rows, 1)],
            [api.cuuint32_t(1)] * len(each.shape),
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        encoded.append(ctypes.string_at(descriptor.getPtr(), DESCRIPTOR_BYTES))
    return b"".join(encoded)


def allow_shared_bytes(function: int, shared_bytes: int, device: int) -> None:
    attribute = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _call(device, api.cuFuncSetAttribute, api.CUfunction(function), attribute, shared_bytes)


def largest_cluster(function: int, shared_bytes: int, device: int) -> int:
    """The most CTAs of a kernel, with so much shared memory each, that the device can run as one cluster."""
    allow_shared_bytes(function, shared_bytes, device)
    config = _config(ctas=1, threads=1, shared_bytes=shared_bytes)
    return int(checked(api.cuOccupancyMaxPotentialClusterSize(api.CUfunction(function), config))[0])


def _config(ctas: int, threads: int, shared_bytes: int, cluster: int = 1, overlap: bool = False) -> Any:
    attributes = []
    if cluster > 1:
        attributes.append(attribute := api.CUlaunchAttribute())
        attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        dimensions = attribute.value.clusterDim
        dimensions.x, dimensions.y, dimensions.z = cluster, 1, 1
    if overlap:
        attributes.append(attribute := api.CUlaunchAttribute())
        attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    config = api.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = ctas, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


class _Parameters:
    """Memory for a launch's parameters: the buffers' addresses, which end where the scalars begin."""

    def __init__(self) -> None:
        self.memory = ctypes.create_string_buffer(2 * _PARAMETER_BYTES + _DESCRIPTOR_ALIGNMENT)
        start = ctypes.addressof(self.memory)
        self.scalars_offset = _PARAMETER_BYTES + -start % _DESCRIPTOR_ALIGNMENT
        scalars = start + self.scalars_offset
        # The driver wants a pointer to each parameter. A launch passes the end of this list.
        pointers = range(scalars - _PARAMETER_BYTES, scalars + 1, _ADDRESS_BYTES)
        self._pointers = (ctypes.c_void_p * len(pointers))(*pointers)
        self.pointer_to_scalars = ctypes.addressof(self._pointers) + _PARAMETER_BYTES
        # Any descriptors open the scalars.
        places = range(scalars, scalars + _PARAMETER_BYTES, DESCRIPTOR_BYTES)
        self.descriptors = [api.CUtensorMap(_ptr=place) for place in places]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.parameters = _Parameters()  # the driver reads them while other threads run


_thread = _Thread()


def launcher(function: int, launch: Launch, device: int, overlap: bool) -> Launcher:
    """Do all the work of a launch that does not depend on its buffers' addresses or its stream."""
    slots, scalars = launch.reads + launch.writes, descriptors(launch.maps, device) + launch.scalars
    pack = struct.Struct(f"{len(slots)}P{len(scalars)}s").pack_into
    pick, address_bytes, handle = itemgetter(*slots), _ADDRESS_BYTES * len(slots), api.CUfunction(function)
    mapped_slots = [*enumerate(each.slot for each in launch.maps)]
    launch_kernel = api.cuLaunchKernelEx

    @lru_cache(maxsize=_STREAMS_REMEMBERED)
    def config_for(stream: int) -> Any:
        config = _config(launch.ctas, launch.threads, launch.shared_bytes, launch.cluster, overlap)
        config.hStream = api.CUstream(stream)
        return config

    def run(addresses: list[int], stream: Any) -> None:
        parameters, config = _thread.parameters, config_for(stream.ptr)
        pack(parameters.memory, parameters.scalars_offset - address_bytes, *pick(addresses), scalars)
        for index, slot in mapped_slots:
            _call(device, api.cuTensorMapReplaceAddress, parameters.descriptors[index], addresses[slot])
        pointers = parameters.pointer_to_scalars - address_bytes
        (status,) = launch_kernel(config, handle, pointers, 0)
        if not status:
            return
        if status != api.CUresult.CUDA_ERROR_INVALID_CONTEXT:
            checked((status,))
        _call(device, launch_kernel, config, handle, pointers, 0)

    return run
