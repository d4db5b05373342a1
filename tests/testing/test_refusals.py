"""What a GPU would not compile or launch is refused on the CPU too."""

import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest

from cuquant.testing import KernelFault, RawKernel, RawModule, to_device
from cuquant.testing._emulator import nvrtc

from ..support import targets
from ..support.checks import BF16
from .test_false_passes import run, source


@pytest.fixture(autouse=True)
def _compiler():
    targets.need_compiler()


def shared(words):
    return source(f"__shared__ int s[{words}]; s[x[i] + t] = t; __syncthreads(); x[i] = s[63 - t];")


# The source, the launch, and the message with NVRTC and without it.
REFUSED = {
    "launch bounds": (source("x[i] = 1;", attributes="__launch_bounds__(32)"), {}, "__launch_bounds__"),
    "static shared memory": (shared(12289), {}, "shared (data|memory)"),
    "static and dynamic together": (shared(8192), {"shared_mem": 20_000}, "shared memory"),
    "more than a multiprocessor has": (shared(8192), {"reserved": 220_000}, "shared memory"),
    "a host function": (
        source("x[i] = one();", "__host__ int one() { return 1; } "),
        {},
        "__host__ function",
    ),
    "a variable-length array": (source("int a[t + 1]; a[t] = 1; x[i] = a[t];"), {}, "variable length"),
    "an initialized __shared__": (
        source("__shared__ int s = 0; x[i] = s;"),
        {},
        "cannot have an initializer",
    ),
    "one in braces": (source("__shared__ int s[2]{}; x[i] = *s;"), {}, "cannot have an initializer"),
    "constant memory": (source("x[i] = c[t];", "__constant__ int c[16385]; "), {}, "constant"),
    "a __device__ function": ('extern "C" __device__ void k(int* x) {}', {}, "no kernel 'k'"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_gpu_refuses_is_refused_even_without_nvrtc(name, monkeypatch):
    code, launch, message = REFUSED[name]
    monkeypatch.setattr(nvrtc, "findings", lambda *_: nvrtc.NO_FINDINGS)
    with pytest.raises((ValueError, KernelFault), match=message):
        run(code + "// without NVRTC", **launch)


@pytest.mark.parametrize("name", REFUSED)
def test_cupy_refuses_it_too(cupy, name):
    code, launch, _ = REFUSED[name]
    with pytest.raises((cupy.cuda.compiler.CompileException, cupy.cuda.driver.CUDADriverError)):
        run(code, cupy.RawKernel, to_device, **launch)


def test_launch_bounds_may_depend_on_a_template(monkeypatch):
    monkeypatch.setattr(nvrtc, "findings", lambda *_: nvrtc.NO_FINDINGS)
    code = "template <int N> __global__ void __launch_bounds__(\n32 * N) k() {\n}"
    kernel = RawModule(code=code, name_expressions=["k<2>"]).get_function("k<2>")
    kernel((1,), (64,), ())
    with pytest.raises(KernelFault, match="__launch_bounds__"):
        kernel((1,), (13, 5), ())


GREEDY = source(
    "int a[90];"
    + "".join(f"a[{j}] = ((volatile int*)x)[{j}];" for j in range(90))
    + "".join(f"((volatile int*)x)[{89 - j}] = a[{j}];" for j in range(90))
)
ONLY_BY_NVRTC = {
    "a header of the host's": (source("", "#include <stdint.h>\n"), {}, 'cannot open source file "stdint.h"'),
    "a name of the host's": (source("x[i] = INFINITY > t;"), {}, r'kernel.cu\(2\).*"INFINITY" is undefined'),
    "registers": (GREEDY, {"threads": 1024}, r"at most \d+ threads.*registers"),
}


@pytest.mark.parametrize("name", ONLY_BY_NVRTC)
@pytest.mark.parametrize("place", ["cpu", "gpu"])
def test_nvrtc_finds_the_rest(name, place):
    code, launch, message = ONLY_BY_NVRTC[name]
    if place == "gpu":
        cupy = targets.need_gpu()
        with pytest.raises((cupy.cuda.compiler.CompileException, cupy.cuda.driver.CUDADriverError)):
            run(code, cupy.RawKernel, to_device, **launch)
        return
    pytest.importorskip("cupy")
    with pytest.raises(ValueError, match=message):
        run(code, **launch)


@pytest.mark.parametrize("option", ["-arch=sm_80", "--gpu-architecture=compute_90a", "-D__CUDA_ARCH__=750"])
def test_nvrtc_compiles_for_the_architecture_that_is_asked_for(option):
    pytest.importorskip("cupy")
    kernel = RawKernel(source("x[i] = __reduce_add_sync(~0u, 1);"), "k", (option,))
    with pytest.raises(ValueError, match="__reduce_add_sync") if "750" in option else nullcontext():
        kernel.compile()


def test_a_source_that_only_nvrtc_takes_is_not_called_wrong():
    pytest.importorskip("cupy")
    with pytest.raises(NotImplementedError, match="NVRTC takes this source"):
        run(source("int concept = 1; x[i] = concept;"))  # a keyword of C++20, as which the CPU builds it


def test_without_nvrtc_it_says_once_what_is_not_checked():
    script = """import sys; sys.modules["cupy"] = None
import cuquant.testing
for name in "ab":
    cuquant.testing.RawKernel('extern "C" __global__ void %s() {}' % name, name)((1,), (1,), ())"""
    errors = subprocess.run(
        [sys.executable, "-W", "always", "-c", script], capture_output=True, text=True, check=True
    ).stderr
    assert (
        errors.count("UserWarning: cuquant.testing did not compile a kernel with NVRTC, because it is not")
        == 1
    )


# What each pointer takes, and what it does not.
POINTERS = {
    "const float": (["f4", "c8", "u4", "u1", "i4, f4"], ["f8", "f2", "i4", "c16", "?"]),
    "volatile double": (["f8", "c16"], ["f4", "i8"]),
    "int": (["i4", "u4", "i1"], ["i8", "i2", "f4", "?"]),
    "unsigned": (["i4", "f4", "f2", BF16], ["i8", "f8"]),
    "long long": (["i8", "M8[s]"], ["i4", "f8"]),
    "half": (["f2", "u2"], ["f4", BF16]),
    "__nv_bfloat162": ([BF16, "i2"], ["f2", "f4"]),
    "__nv_fp8_e4m3": (["u1", "float8_e4m3fn"], ["f4"]),
    "float4": (["f4", "f2", "c8", "i4"], ["f8"]),
    "int2": (["i4", "f2"], ["i8"]),
    "uint4": (["f8", "i8", "f2"], []),
    "complex<float>": (["c8", "f4"], ["c16"]),
    "void": (["f8", "i2"], []),
    "unsigned char": (["f8", "?"], []),
}


@pytest.mark.parametrize("pointee", POINTERS)
def test_a_pointer_takes_its_own_type_and_what_is_reinterpreted_on_purpose(pointee):
    names = [f"k{number}" for number in range(len(POINTERS))]
    kernels = (
        f'extern "C" __global__ void {name}({kind}* x) {{}}'
        for name, kind in zip(names, POINTERS, strict=True)
    )
    module = RawModule(code="#include <cuda_fp8.h>\n#include <cupy/complex.cuh>\n" + "\n".join(kernels))
    kernel, (taken, refused) = module.get_function(names[list(POINTERS).index(pointee)]), POINTERS[pointee]
    for dtype in taken:
        kernel((1,), (1,), (np.zeros(4, dtype),))
    for dtype in refused:
        with pytest.raises(TypeError, match=rf"args\[0\] points to \w+, got an array of {np.dtype(dtype)}"):
            kernel((1,), (1,), (np.zeros(4, dtype),))
