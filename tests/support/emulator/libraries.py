"""Builds cuquant's kernels for the CPU. The tests need thousands, so each build must be quick."""

import atexit
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from subprocess import CalledProcessError

from cuquant._launch import Kernel
from cuquant._launch.source import KERNELS, source
from cuquant.testing._emulator import build, launch

HERE = Path(__file__).parent
_TWIN_HEADER = (HERE / "twin.hpp").read_text()
# A kernel needs no warnings, no standard library and no tables for unwinding, and each of them takes time.
_FLAGS = "-w", "-nostdlib", "-fno-asynchronous-unwind-tables", "-fno-rtti", "-fno-use-linker-plugin"


@cache
def runtime_library():
    return build.runtime((HERE / "twin.cpp").read_text().replace('#include "twin.hpp"', _TWIN_HEADER))


@cache
def built(kernel, edit=None):
    """The loaded kernel. `edit` is a function that changes its source."""
    arch = kernel.target.removesuffix("a")
    flags = (*_FLAGS, f"-D__CUDA_ARCH__={arch}0")
    if kernel.target != arch:
        flags += (f"-D__CUDA_ARCH_FEAT_SM{arch}_ALL",)
    headers, entry = _headers(kernel.file), f'#line 1 "entry"\n{kernel.entry}\nEXPORT(0, {kernel.name})\n'
    if edit:
        headers, entry = edit(headers), edit(entry)

    def make(folder):
        if edit:  # no other kernel has these headers
            build.make_library(folder, headers + entry, *flags, runtime_library())
        else:
            build.make_library(
                folder, entry, *flags, "-include", _precompiled(headers, flags), runtime_library()
            )

    return launch.exported(build.cached((headers, entry, flags, runtime_library()), make))


@cache
def _headers(file):
    """All that comes before the Config and the entry point, with the twins in place of ptx*.cuh."""
    return f"{_TWIN_HEADER}\n{source(Kernel(file, entry='', target=''), [HERE, KERNELS])}\n"


@cache
def _precompiled(headers, flags):
    """A file with this text. It lasts only as long as this process, since its compiled form is megabytes."""
    folder = Path(tempfile.mkdtemp(prefix="cuquant-headers-"))
    atexit.register(shutil.rmtree, folder)
    (path := folder / "headers.hpp").write_text(headers, "utf-8")
    with suppress(CalledProcessError):  # the kernel's own build then reads the text, and reports the error
        build.tool(build.compiler(), *build.FLAGS, *flags, "-c", path, "-o", f"{path}.gch")
    return path
