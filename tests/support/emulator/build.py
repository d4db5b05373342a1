"""Builds the runtime and the kernels with the host's C++ compiler, and keeps them between runs."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
COMPILER = shutil.which(os.environ.get("CXX", "g++")) or shutil.which("clang++")

_CACHE = HERE.parents[2] / ".emulator_cache"
_FLAGS = [
    "-std=c++20",
    "-shared",
    "-fPIC",
    "-pipe",
    "-w",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    f"-I{HERE}",
]
_HEADERS = "".join(path.read_text() for path in sorted(HERE.glob("*.hpp")))


def _library(code, *flags):
    path = _CACHE / f"{hashlib.sha1(repr((code, _HEADERS, flags, COMPILER)).encode()).hexdigest()}.so"
    if not path.exists():
        _CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            command = [COMPILER, *_FLAGS, *flags, "-x", "c++", "-", "-o", f"{folder}/new.so"]
            built = subprocess.run(command, input=code, text=True, capture_output=True)
            if built.returncode:
                raise RuntimeError(f"the CPU build failed:\n{built.stderr[:4000]}")
            os.replace(f"{folder}/new.so", path)
    return str(path)


@cache
def runtime():
    library = ctypes.CDLL(_library((HERE / "runtime.cpp").read_text(), "-O2"), ctypes.RTLD_GLOBAL)
    library.run_grid.restype = ctypes.c_char_p
    return library


@cache
def kernel(code, name, target):
    runtime()
    flags = ["-include", "builtins.hpp", "-fvisibility=hidden", "-nostdlib"]
    arch = target.removesuffix("a")
    flags += [f"-D__CUDA_ARCH__={arch}0", *[f"-D__CUDA_ARCH_FEAT_SM{arch}_ALL"] * (arch != target)]
    return ctypes.CDLL(_library(f"{code}\nEXPORT({name})\n", *flags, "-fno-exceptions"))
