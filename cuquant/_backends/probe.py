"""Finds out whether the kernels can run here. Importing this module does not import CuPy."""

import os
import sys
from typing import Any

_INSTALL = "pip install 'cuquant[cuda12]' or 'cuquant[cuda13]', to match the driver"
_OLDEST_ARCH = 75
_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100  # of cudaError_t


def interpreting() -> bool:
    """Whether the user has asked for the reference in place of the kernels."""
    return os.environ.get("CUQUANT_INTERPRET") == "1"


def why_no_gpu() -> str | None:
    """Why the current GPU cannot be used, in one line, or None if it can."""
    if interpreting():
        return "CUQUANT_INTERPRET=1 is set"
    return _why_unusable()


def require_gpu(user: str) -> Any:
    """CuPy, or an error that says what to install."""
    if reason := _why_unusable():
        raise RuntimeError(f"{user} needs cuquant's kernels, but {reason}")
    return sys.modules["cupy"]


def _why_unusable() -> str | None:
    try:
        import cupy
    except Exception as error:  # a broken installation raises more than ImportError
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return f"CuPy is not installed ({_INSTALL})"
        return f"CuPy cannot be imported: {_last_line(error)} ({_INSTALL})"

    runtime = cupy.cuda.runtime
    try:
        if not runtime.driverGetVersion():
            return "no NVIDIA driver was found"
        if not runtime.getDeviceCount():
            return "no CUDA device is visible"
        arch = int(cupy.cuda.Device().compute_capability)
    except Exception as error:
        status = getattr(error, "status", None)
        if status == _NO_DEVICE:
            return "no CUDA device is visible"
        if status == _INSUFFICIENT_DRIVER:
            return f"the NVIDIA driver is too old for this CuPy (update it, or {_INSTALL})"
        return f"CUDA cannot start: {_last_line(error)}"
    if reason := why_too_old(arch):
        return reason
    try:
        import cuda.bindings.driver  # noqa: F401
    except ImportError:
        return f"NVIDIA's cuda-bindings, which launches the kernels, is not installed ({_INSTALL})"

    try:
        major, _ = cupy.cuda.nvrtc.getVersion()
    except Exception:  # CuPy loads the library on first use, and each version fails in its own way
        return f"NVRTC, which compiles the kernels, was not found ({_INSTALL})"
    if runtime.driverGetVersion() < 1000 * major:
        return f"the NVIDIA driver is too old for NVRTC {major} (update it, or {_INSTALL})"
    return None


def why_too_old(arch: int) -> str | None:
    if arch >= _OLDEST_ARCH:
        return None
    return f"the GPU has compute capability {arch / 10}, and cuquant needs {_OLDEST_ARCH / 10} or later"


def _last_line(error: Exception) -> str:
    """CuPy frames pages of advice in rules of '=', and puts the cause last."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip("= ")]
    return lines[-1] if lines else type(error).__name__
