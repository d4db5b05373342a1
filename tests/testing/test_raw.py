"""`RawKernel` and `RawModule`: what they take, what they refuse, and the faults that they survive."""

import _thread
import pickle
import signal
import threading

import numpy as np
import pytest
from hypothesis import find, settings
from hypothesis import strategies as st

from cuquant.testing import KernelFault, RawKernel, RawModule, assert_equal
from cuquant.testing._emulator import build

from ..support import targets

I32 = np.int32


@pytest.fixture(autouse=True)
def _compiler():
    targets.need_compiler()


def kernel(body, parameters="int* x", before="", options=()):
    """The body begins on line 2."""
    return RawKernel(
        f'{before}extern "C" __global__ void k({parameters}) {{ int t = threadIdx.x;\n{body}\n}}',
        "k",
        options,
    )


def run(body, threads=64, **options):
    kernel(body, **options)((1,), (threads,), (x := np.zeros(threads, I32),))
    return x


SHARED = "__shared__ int s[64]; "
DIVERGENT = "only some threads reach"
FAULTS = {
    "two values written": (SHARED + "s[0] = t;", "race", 2),
    "a write after others' reads": (
        SHARED + "s[t] = 0; __syncthreads(); x[t] = s[0];\nif (t == 63) s[0] = 1;",
        "race",
        3,
    ),
    "a read beside atomics": (
        SHARED + "s[t] = 0; __syncthreads(); atomicAdd(s, 1);\nx[t] = t == 63 ? s[0] : 0;",
        "race",
        3,
    ),
    "lanes that a barrier left out": (
        SHARED + "s[t] = t; __syncwarp(t & 16 ? ~0u << 16 : 0xffff);\nx[t] = s[t ^ 16];",
        "race",
        3,
    ),
    "half of a word written": ("__shared__ char s[4]; if (!t) s[0] = 1,\n*x = *(int*)s;", "nothing wrote", 3),
    "a loop on what nothing wrote": (SHARED + "while (s[t] < 0);", "nothing wrote", 2),
    "no dynamic shared memory": ("extern __shared__ int s[]; s[t] = 0;", "outside shared memory", 2),
    "two barriers": ("if (t < 32) __syncthreads();\nelse __syncthreads();", DIVERGENT, 2),
    "a barrier that some go round": ("if (t < 9) __syncthreads();\nx[t] = 1;", DIVERGENT, 2),
    "a shuffle that some go round": (
        "if (t % 2) x[t] = __shfl_sync(~0u, t, 0);\n__syncthreads();",
        DIVERGENT,
        3,
    ),
    "a misaligned atomic": ("atomicAdd((int*)((char*)x + 1), 1);", "misaligned", 2),
    "a null pointer": ("*(x - (size_t)x / 4) = 1;", "a null pointer", 2),
    "a write to a constant": ("static const int c[2] = {}; ((int*)c)[t % 2] = 1;", "read-only", 2),
    "a local array overrun": ("int a[2]; for (int i = 0; i < 99; i++) a[i] = 99 * t;", "local array", 2),
    "a recursion with no end": (
        "struct R { static int f(int n) { return f(n) + 1; } }; *x = R::f(t);",
        "stack overflow",
        2,
    ),
    "a copy too long": ("int a[4] = {};\nmemcpy(x + 62, a, 16);", "a write outside the arrays", 3),
    "a half passed from beyond": (
        "x[t] = __half2float(((half*)x)[t + 65]);",
        "a read outside",
        2,
    ),
    "a struct passed in a race": (
        "__shared__ int2 s[64]; struct F { static int f(int2 v) { return v.x; } };"
        "s[t] = {};\nx[t] = F::f(s[t / 2]);",
        "race",
        3,
    ),
    "a read past an array of structs": (
        "struct B { B() {} char c; }; __shared__ B s[8];\nx[t] = s[8].c;",
        "outside shared memory",
        3,
    ),
    "a write by the math library": ("modff(1.5f, (float*)x + 64);", "a write outside", 2),
    "a far index into a table": (
        "static const int c[4] = {1};\nx[t] = c[(1ull << 50) + t];",
        "an illegal address",
        3,
    ),
    "a division that overflows": ("int least = 1 << 31; x[t] = least / (t - 1);", "overflows", 2),
    "an assert": ("assert(t < 5);", "a failed assert", 2),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_has_its_kind_and_line_and_the_next_launch_works(name):
    body, kind, line = FAULTS[name]
    with pytest.raises(KernelFault, match=kind) as caught:
        run(body, before="#include <cuda_fp16.h>\n")
    assert caught.value.line == 1 + line, caught.value
    assert_equal(np.arange(64), run("x[t] = t;"))


def test_a_fault_names_its_thread_and_callers_and_changes_no_array():
    helper, x = "__device__ void put(int* x, int i) { x[i] = 1; }\n", np.zeros(47, I32)
    with pytest.raises(KernelFault) as caught:
        kernel("put(x, t + 4 * threadIdx.y + 8 * blockIdx.x + 16 * blockIdx.z);", before=helper)(
            (2, 1, 3), (4, 2), (x,)
        )
    fault = pickle.loads(pickle.dumps(caught.value))
    assert (fault.kind, fault.line, fault.block, fault.thread) == (
        "a write outside the arrays",
        1,
        (1, 0, 2),
        (3, 1, 0),
    )
    assert "offset 188 in args[0], which has 188 bytes" in str(fault)
    assert "called from line 3: put(x," in str(fault)
    assert not x.any()


def test_a_users_names_do_not_reach_the_headers():
    before = """#define T 64
    #include <cuda_fp8.h>
    #include <cuda_runtime.h>
    #include <math_constants.h>
    typedef long long int64_t;
    extern "C" __device__ int first(const int2& pair) { return pair.x; }
    """
    body = """__shared__ alignas(16) half s[T]; __shared__ alignas(int2) int e[T];
    s[t] = __float2half(CUDART_PI_F); s[t]++; frexpf(8, e + t);
    x[t] = first({(short)__nv_fp8_e4m3(s[t]), 0}) + e[t] + PI + Format;"""
    assert_equal(4 + 4 + 3 + 1, run(body, before=before, options=["-DPI=3", "-DFormat"]))


def test_threads_may_wait_for_one_another_in_memory():
    assert_equal(7, run("volatile int* v = x; if (t == 63) v[t] = 7; while (!v[63]); v[t] = v[63];"))


def test_views_keep_their_strides_their_alignment_and_what_they_share():
    copy, base = (
        kernel("y[t * step] = x[t * step] + (size_t)x % 16;", "int* x, int* y, int step"),
        np.zeros(12, I32),
    )
    copy((1,), (3,), (base[9::-3], base[10::-3], I32(-3)))
    assert_equal(I32([0, 0, 0, 0, 4, 0, 0, 4, 0, 0, 4, 0]), base)
    kernel("x[1] = 5; y[1] = y[0];", "int* x, int* y")((1,), (1,), (base, base[1:]))
    assert base[2] == 5
    with pytest.raises(KernelFault, match="a read outside"):  # between its elements
        copy((1,), (3,), (base[::2], base.copy(), I32(1)))
    with pytest.raises(KernelFault, match="read-only"):
        copy((1,), (1,), (base, np.broadcast_to(ONE, 12), I32(1)))


def test_hypothesis_shrinks_a_fault():
    clear = kernel("for (int i = 0; i < n; i += 4) *(int4*)(x + i) = {};", "int* x, int n")

    def faults(n):
        try:
            clear((1,), (1,), (np.ones(n, I32), I32(n)))
        except KernelFault:
            return True

    assert find(st.integers(0, 4096), faults, settings=settings(derandomize=True)) == 1


@pytest.mark.parametrize("loop", ["for (;;);", "while (!*(volatile int*)x) __syncthreads();"])
def test_a_kernel_that_never_ends_can_be_interrupted(loop, request):
    # A shell's background job ignores interrupts, and this test would then never end.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    (endless := kernel(loop)).compile()
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        endless((1,), (64,), (np.zeros(1, I32),))
    assert_equal(np.arange(64), run("x[t] = t;"))


ONE = np.zeros(1, I32)


@pytest.mark.parametrize(
    ("launch", "kind", "message"),
    [
        ({"args": (ONE,)}, TypeError, "takes 3 arguments, got 1"),
        ({"args": (ONE, I32(1), 1.0)}, TypeError, r"args\[2\].*Python float.*np.float32"),
        ({"args": (ONE, 1, np.float32(1))}, TypeError, "int64: pass np.int32"),
        ({"args": (ONE, I32(1), I32(1))}, TypeError, "a float of 4 bytes, got int32"),
        ({"args": ([0], I32(1), np.float32(1))}, TypeError, "a pointer.*got list"),
        ({"args": (ONE.astype(">i4"), I32(1), np.float32(1))}, TypeError, "native"),
        ({"args": ONE}, TypeError, "args must be a tuple"),
        ({"grid": 4}, TypeError, "grid must be a tuple"),
        ({"grid": (0,)}, ValueError, "grid must"),
        ({"block": (64, 32)}, ValueError, "1024 threads"),
        ({"shared_mem": 50_000}, ValueError, "max_dynamic_shared_size_bytes"),
    ],
)
def test_a_bad_launch_is_refused(launch, kind, message):
    fine = {"grid": (1,), "block": (1,), "args": (None, I32(1), np.float32(1))}
    (sound := kernel("", "int* x, int n, float f"))(**fine)
    with pytest.raises(kind, match=message):
        sound(**fine | launch)


@pytest.mark.parametrize(
    ("body", "options", "name"),
    [
        ('asm volatile("exit;");', {}, "inline PTX"),
        ("*x = __vadd4(1, 2);", {}, "__vadd4"),
        ("*x = tex1Dfetch<int>(0, 0);", {}, "tex1Dfetch"),
        ("", {"before": "#include <curand_kernel.h>\n"}, "curand_kernel.h"),
        (
            "cooperative_groups::this_grid().sync();",
            {"before": "#include <cooperative_groups.h>\n"},
            "across a grid",
        ),
        ("", {"options": ["-rdc=true"]}, "-rdc"),
        ("delete new int;", {}, "operator new"),
    ],
)
def test_what_it_lacks_is_named(body, options, name):
    with pytest.raises(NotImplementedError, match=f"lacks .*{name}"):
        run(body, **options)


def test_a_compile_error_shows_the_line():
    with pytest.raises(ValueError, match=r"kernel.cu:3:.*'widht'.*\n.*x\[t\] = widht;"):
        run("// asm, in a comment\nx[t] = widht;")
    with pytest.raises(ValueError, match='must be extern "C"'):
        RawModule(code="__global__ void k() {}").get_function("k")


def test_no_compiler_is_a_clear_error(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler"):
        run("x[t] = 12345;")


def test_a_module_shares_its_variables_among_its_kernels():
    code = """namespace own { __device__ int kept;
    template <class T, int N> __global__ void put(T v) { kept = N * v; } }
    extern "C" __global__ void get(int* x) { *x = own::kept; }"""
    module, x = RawModule(code=code, name_expressions=["own::put<short, 3>"]), ONE.copy()
    module.get_function("own::put<short, 3>")((1,), (1,), (np.int16(5),))
    module.get_function("get")((1,), (1,), (x,))
    assert x[0] == 15


def test_a_build_is_kept_until_a_header_changes(tmp_path, monkeypatch):
    def value(header):
        (tmp_path / "own.cuh").write_text(f"#define VALUE {header}")
        options = "--std=c++17", "-I", str(tmp_path), "-DMORE=10", "--use_fast_math"
        return run(
            "x[t] = VALUE + MORE;",
            before='#include <cuda/std/cstdint>\n#include "own.cuh"\n',
            options=options,
        )[0]

    assert (value(1), value(2)) == (11, 12)
    monkeypatch.setattr(build.Path, "replace", None)  # by which a new build would be kept
    assert value(1) == 11
