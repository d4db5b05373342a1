"""The GPU and the software around it. Nothing here makes a CUDA context, which the workers may need alone."""

import os
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from importlib import metadata
from typing import NamedTuple

from ... import __version__
from .verdicts import Place, on_gpu

_MOST_PROCESSES = 8
_GPU_BYTES_PER_PROCESS = 2 << 30  # a context takes a quarter of this, and others may be using the GPU
_SHARED_MODE = 0  # of cudaComputeMode: in any other, only one process may have a context


class Machine(NamedTuple):
    facts: dict[str, str]  # that a bug report needs
    processes: int  # that may use the GPU at once
    place: Callable[[], AbstractContextManager[Place]]
    speeds: Callable[[], list[list[str]]]


def this_machine() -> Machine:
    """There must be a GPU."""
    import cupy

    from ..._backends import cublas
    from . import speeds

    device, runtime = cupy.cuda.Device(), cupy.cuda.runtime
    card = runtime.getDeviceProperties(device.id)
    driver, of_cublas = runtime.driverGetVersion(), cublas.version()
    cuda = [
        f"driver for {driver // 1000}.{driver % 1000 // 10}",
        "NVRTC {}.{}".format(*cupy.cuda.nvrtc.getVersion()),
        f"cuBLAS {of_cublas // 10000}.{of_cublas // 100 % 100}" if of_cublas else "no cuBLAS",
    ]
    facts = {
        "GPU": f"{card['name'].decode()}, compute capability {card['major']}.{card['minor']}, "
        f"{card['multiProcessorCount']} multiprocessors, {card['totalGlobalMem'] / 2**30:.0f} GiB",
        "CUDA": ", ".join(cuda),
        "packages": ", ".join([f"cuquant {__version__}", f"CuPy {cupy.__version__}", *_other_packages()]),
        "system": f"Python {platform.python_version()}, {platform.platform()}",
    }
    is_shared = device.attributes["ComputeMode"] == _SHARED_MODE
    contexts = max(card["totalGlobalMem"] // _GPU_BYTES_PER_PROCESS, 1) if is_shared else 1
    return Machine(facts, min(os.cpu_count() or 1, contexts, _MOST_PROCESSES), on_gpu, speeds.table)


def _other_packages() -> list[str]:
    found = []
    for name in "cuda-bindings", "NumPy", "ml_dtypes", "JAX":
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return found
