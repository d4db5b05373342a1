"""What the tests are running on."""

from typing import NamedTuple

from .._backends.probe import why_no_gpu

TOOL_VARIABLE = "CUQUANT_SANITIZER_TOOL"  # is set in a process that runs under compute-sanitizer


class Target(NamedTuple):
    backend: str
    arch: int  # ten times the compute capability


def is_interpreter() -> bool:
    """Whether no GPU is in use: there is none that works, or ``CUQUANT_INTERPRET=1`` is set.

    Examples
    --------
    >>> cuquant.testing.is_interpreter() == (cuquant.testing.get_current_target() is None)
    True
    """
    return why_no_gpu() is not None


def get_current_target() -> Target | None:
    """The current GPU's `backend` ("cuda") and `arch` (90 for an H100), or None under the interpreter.

    Examples
    --------
    >>> target = cuquant.testing.get_current_target()
    >>> has_fp8 = target is not None and target.arch >= 89
    """
    if is_interpreter():
        return None
    import cupy

    return Target("hip" if cupy.cuda.runtime.is_hip else "cuda", int(cupy.cuda.Device().compute_capability))


def is_cuda() -> bool:
    """Whether an NVIDIA GPU is in use.

    Examples
    --------
    >>> device = "cuda" if cuquant.testing.is_cuda() else "cpu"
    """
    return (target := get_current_target()) is not None and target.backend == "cuda"


def is_hip() -> bool:
    """Whether an AMD GPU is in use. cuquant has no kernels for those, but ported tests ask.

    Examples
    --------
    >>> cuquant.testing.is_hip()
    False
    """
    return (target := get_current_target()) is not None and target.backend == "hip"


def get_arch() -> str:
    """The current GPU's architecture, such as "90", or "" under the interpreter.

    Examples
    --------
    >>> on_hopper = cuquant.testing.get_arch() == "90"
    """
    return "" if (target := get_current_target()) is None else str(target.arch)


def supports_tma() -> bool:
    """Whether the GPU in use has the tensor memory accelerator: compute capability 9 or later.

    Examples
    --------
    >>> loads = ["plain", "tma"] if cuquant.testing.supports_tma() else ["plain"]
    """
    return (target := get_current_target()) is not None and target.backend == "cuda" and target.arch >= 90
