"""Compiles with the NVRTC that CuPy uses. Only `loaded` needs a GPU."""

import re
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from .._launch.source import OPTIONS

CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")


def side_by_side(build: Callable[[_Job], _Result], jobs: Collection[_Job]) -> list[_Result]:
    """NVRTC releases the GIL, so a plan's kernels take as long as the slowest. It must be loaded already."""
    if len(jobs) < 2 or not threading.main_thread().is_alive():  # no pool starts once Python is exiting
        return [build(job) for job in jobs]
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(build, jobs))


def known_target(target: str) -> str:
    """`target` or, for a GPU that is newer than NVRTC, the nearest older one, whose PTX the driver takes."""
    from cupy.cuda import nvrtc

    arch = int(target.removesuffix("a"))
    nearest = max(known for known in nvrtc.getSupportedArchs() if known <= arch)
    return target if nearest == arch else str(nearest)


def for_driver(ptx: str, driver: int) -> str:
    """A driver refuses PTX of a later version than its own, though the kernels use nothing that it lacks."""
    major, minor = divmod(driver // 10, 100)
    newest = major - 4, minor - (major == 12 and minor > 5)  # CUDA 12.6 brought no new PTX
    return re.sub(
        r"(?m)^\.version (\d+)\.(\d+)",
        lambda found: ".version {}.{}".format(*min(newest, (int(found[1]), int(found[2])))),
        ptx,
    )


def loaded(code: str, name: str, target: str) -> Any:
    """A kernel on the current GPU, through CuPy's disk cache if that can be used."""
    import cupy

    nearest = known_target(target)
    if nearest == target:
        options = OPTIONS if target.isdigit() else (*OPTIONS, f"-arch=sm_{target}")
        # The cache folder may not be writable, and an old NVRTC refuses an -arch beside CuPy's own.
        with suppress(OSError, cupy.cuda.compiler.CompileException):
            return cupy.RawModule(code=code, options=options).get_function(name).kernel
    module = cupy.cuda.Module()
    module.load(compile_source(code, f"sm_{target}" if nearest == target else f"compute_{nearest}")[0])
    return module.get_function(name)


def compile_source(code: str, arch: str, options: Sequence[str] = ()) -> tuple[bytes, str]:
    """PTX for a compute_* architecture or else a cubin, with CuPy's options; and the warnings."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(code, "kernel.cu", [], [])
    try:
        try:
            nvrtc.compileProgram(program, [*OPTIONS, *CUPY_OPTIONS, f"-arch={arch}", *options])
        except nvrtc.NVRTCError as error:
            raise RuntimeError(f"NVRTC failed: {nvrtc.getProgramLog(program)}") from error
        output = nvrtc.getPTX(program) if arch.startswith("compute") else nvrtc.getCUBIN(program)
        return output, nvrtc.getProgramLog(program).strip("\0 \n")
    finally:
        nvrtc.destroyProgram(program)
