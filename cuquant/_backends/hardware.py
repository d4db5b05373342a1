"""Asks a GPU for what plans must know of it."""

from functools import cache

import cupy

from .._launch import Gpu
from .._launch.source import KERNELS
from . import driver, nvrtc
from .probe import why_too_old

_FIRST_WITH_CLUSTERS = 90
_LARGEST_PORTABLE_CLUSTER = 8
# These reach their full speed only through tcgen05, which our kernels do not use. 11.0 was once called 10.1.
_WITH_TENSOR_MEMORY = range(100, 120)


@cache
def describe(device: int) -> Gpu:
    with cupy.cuda.Device(device) as handle:
        arch, attributes = int(handle.compute_capability), handle.attributes
        if reason := why_too_old(arch):
            raise RuntimeError(reason)
        major, minor = cupy.cuda.nvrtc.getVersion()
        shared_bytes = attributes["MaxSharedMemoryPerBlockOptin"]
        has_clusters = arch >= _FIRST_WITH_CLUSTERS
        return Gpu(
            arch,
            multiprocessors=attributes["MultiProcessorCount"],
            shared_bytes=shared_bytes,
            cuda=min(cupy.cuda.runtime.driverGetVersion(), 1000 * major + 10 * minor),
            largest_cluster=_largest_cluster(device, arch, shared_bytes) if has_clusters else 1,
            prefers_library=arch in _WITH_TENSOR_MEMORY,
        )


def _largest_cluster(device: int, arch: int, shared_bytes: int) -> int:
    """Ask for CTAs that each fill a multiprocessor. The driver wants a kernel, and gets an empty one."""
    code = (KERNELS / "common/empty.cu").read_text(encoding="utf-8")
    kernel = nvrtc.loaded(code, "empty", str(arch))
    return min(driver.largest_cluster(kernel.ptr, shared_bytes, device), _LARGEST_PORTABLE_CLUSTER)
