"""What a GPU refuses or gets wrong does not pass on the CPU, and what only looks like it does."""

import warnings

import numpy as np
import pytest

from cuquant import to_numpy
from cuquant.testing import KernelFault, RawKernel, RawModule, assert_equal, to_device
from cuquant.testing._emulator import nvrtc, runs

from ..support import targets

I32, RACE, UNSET = np.int32, "a race in global memory", "a variable that nothing set"


@pytest.fixture(autouse=True)
def _compiler():
    targets.need_compiler()


def source(body, before="", attributes="", parameters="int* x"):
    """The body begins on line 2."""
    head = f'{before}extern "C" __global__ void {attributes} k({parameters})'
    return f"{head} {{ int t = threadIdx.x, b = blockIdx.x, i = 64 * b + t;\n{body}\n}}"


def run(code, raw=RawKernel, put=np.array, threads=64, reserved=None, **options):
    kernel = raw(code, "k")
    if reserved:
        kernel.max_dynamic_shared_size_bytes = reserved
    kernel((2,), (threads,), (x := put(np.zeros(128, I32)),), **options)
    return to_numpy(x)


AT = "__device__ int at(const int* p, int i) { return p[i]; } "
FAULTS = {
    "a count with no atomic": (source("x[0] += 1;"), RACE, 2),
    "two blocks write one word": (source("x[t] = b + 1;"), RACE, 2),
    "a neighbour's word": (source("x[i] = t + 1;\nx[i] += x[i ^ 1];"), RACE, 3),
    "a barrier for another block": (source("x[i] = 1; __syncthreads();\nif (b) x[i] = x[t];"), RACE, 3),
    "one byte of another's word": (source("if (i == 0) *x = -1;\nif (i == 99) ((char*)x)[2] = 5;"), RACE, 3),
    "a sum that is cleared late": (source("if (i == 0) *x = 0;\natomicAdd(x, 1);"), RACE, 3),
    "a maximum that is read early": (source("atomicMax(x, i);\nif (i == 9) x[1] = *x;"), RACE, 3),
    "a volatile count": (source("*(volatile int*)x += 1;"), RACE, 2),
    "a block's atomic in two blocks": (source("atomicAdd_block(x, 1);"), RACE, 2),
    "a fence for the block alone": (
        source("if (!t) { x[2 + b] = 1; __threadfence_block();\nif (atomicAdd(x, 1)) x[1] = x[2] + x[3]; }"),
        RACE,
        3,
    ),
    "a fence with no signal": (source("x[i] = 1; __threadfence();\nif (b) x[i] = x[t];"), RACE, 3),
    "a wait for the wrong flag": (
        source(
            "if (i == 0) x[9] = 1, __threadfence(), atomicExch(x, 1);\n"
            "if (i == 64) { while (atomicAdd(x + 1, 0)); x[8] = x[9]; }"
        ),
        RACE,
        3,
    ),
    "a wait for an earlier stage": (
        source(
            "if (i == 0) for (int j = 0; j < 2; j++) x[8 + j] = 1, __threadfence(), atomicExch(x + j, 1);\n"
            "if (i == 64) { while (!atomicAdd(x, 0)); x[7] = x[9]; }"
        ),
        RACE,
        3,
    ),
    "a lock for each block": (
        source("if (!t) { while (atomicCAS(x + b, 0, 1));\nx[9]++; __threadfence(); atomicExch(x + b, 0); }"),
        RACE,
        3,
    ),
    "an __ldg of a result": (
        source("x[i] = 1; __syncthreads();\nint v = __ldg(x + (i ^ 1));"),
        "has written",
        3,
    ),
    "an __ldg of shared memory": (
        source("__shared__ int s[64]; s[t] = 1;\nx[i] = __ldg(s + t);"),
        "__ldg",
        3,
    ),
    "a shuffle of 12 lanes": (source("x[i] = __shfl_down_sync(~0u, t, 1, 12);"), "power of 2", 2),
    "a local that has ended": (
        source(
            "x[i] = *ended(t);", "__device__ int* ended(int t) { int a[4] = {}, *p = a; return p + t % 4; } "
        ),
        "a read outside a local",
        2,
    ),
    "one value, then another": (source("if (!t) *x = 1;\nif (i == 64) *x = 2;"), RACE, 3),
    "a __device__ variable": (source("total += t;", "__device__ int total; "), RACE, 2),
    "an unset sum": (source("float acc;\nacc += t;\nx[i] = acc;"), UNSET, 3),
    "an unset maximum": (source("float top;\ntop = fmaxf(top, t); x[i] = top;"), UNSET, 3),
    "an unset flag": (source("bool found; if (t == 3) found = true;\nif (found) x[i] = 1;"), UNSET, 3),
    "a value from the last round": (
        source("for (int j = 0; j < 2; j++) { int a; if (j == 0) a = 1;\nx[i] += a; }"),
        UNSET,
        3,
    ),
    "an unset element": (source("int a[4]; a[0] = a[1] = a[2] = 1;\nx[i] = at(a, t % 4);", AT), UNSET, 1),
    "a shuffle from a lane that has left": (
        source("if (t % 32 > 9) return;\nx[i] = fmaxf(t, __shfl_down_sync(1023, 1.f * t, 4));"),
        "a lane that takes no part",
        3,
    ),
    "a row of a tile overrun": (
        source("__shared__ int s[9][8]; s[t / 8][t % 8] = t; __syncthreads();\nx[i] = s[0][t % 9];"),
        "an index outside",
        3,
    ),
    "past a constant table": (source("const int c[3] = {1, 2, 3};\nx[i] = c[t % 4];"), "outside", 3),
    "past __constant__": (
        source("x[i] = at(c, t % 4);", f"__constant__ int c[3], d[3]; {AT}"),
        "a read outside",
        1,
    ),
    "before __device__": (
        source("x[i] = at(d, -1);", f"__device__ int c[3], d[3]; {AT}"),
        "a read outside",
        1,
    ),
    "into the next local": (
        source("int a[4] = {}, c[4] = {}; x[i] = at(a, 4) + at(c, 0);", AT),
        "local array",
        1,
    ),
    "into a local's padding": (source("char a[5] = {}, *p = a;\np[8] = 1;"), "a write outside a local", 3),
    "a write to __constant__": (source("c[0] = 1;", "__constant__ int c[1]; "), "read-only", 2),
    "an atomic on a local": (source("int a = 0; atomicAdd(&a, 1);"), "an atomic on a local", 2),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_has_its_kind_and_line(name):
    code, kind, line = FAULTS[name]
    with pytest.raises(KernelFault, match=kind) as caught:
        run(code)
    assert caught.value.line == line, caught.value


def test_a_race_names_both_lines_and_both_blocks():
    with pytest.raises(KernelFault) as caught:
        run(source("if (i == 5) x[3] = 1;\nif (i == 70) x[4] = x[3];"))
    assert "(offset 12 in args[0], which has 512 bytes), in thread (6, 0, 0) of block (1, 0, 0)" in str(
        caught.value
    )
    assert "at line 3: if (i == 70)" in str(caught.value)
    assert "thread (5, 0, 0) of block (0, 0, 0) was at line 2: if (i == 5)" in str(caught.value)


EACH = np.arange(128)
SOUND = {
    "one value from all": (source("x[t] = x[64 + t] = 7;"), 7),
    "one value, then read": (source("x[t] = 7; __syncthreads(); x[64 + t] = x[63 - t];"), 7),
    "a barrier": (
        source("x[i] = i; __syncthreads(); int v = x[i ^ 32]; __syncthreads(); x[i] = v;"),
        EACH ^ 32,
    ),
    "a warp's barrier": (
        source("x[i] = i; __syncwarp(); int v = x[i ^ 1]; __syncwarp(); x[i] = v;"),
        EACH ^ 1,
    ),
    "a warp reduces in place": (source("int v = x[i ^ 1] + 1; x[i] = __reduce_add_sync(~0u, v);"), 32),
    "a byte each": (source("for (int j = 0; j < 4; j++) ((char*)x)[128 * j + i] = 1;"), 0x01010101),
    "a chain of blocks": (
        source(
            "volatile int* v = x; if (!t) { while (v[0] < b); x[1] += 5; __threadfence(); v[0] = b + 1; }"
        ),
        np.pad([2, 10], (0, 126)),
    ),
    "the last to count resets": (source("if (atomicAdd(x, 1) == 127) x[0] = -1;"), np.pad([-1], (0, 127))),
    "an __ldg before the write": (source("x[i] = __ldg(x + i) + 1;"), 1),
    "a leader's value": (source("int v; if (t % 32 == 0) v = i; x[i] = __shfl_sync(~0u, v, 0);"), EACH & ~31),
    "data that looks unset": (source("int v = 0xfbfbfbfb; x[i] += v; atomicAdd(x + i, 0x04040406);"), 1),
    "an array's end": (source("int a[3] = {1, 2, 3}; for (int* p = a; p != &a[3]; p++) x[i] += *p;"), 6),
    "locals of many shapes": (
        source("""short h[3] = {4, 5, 6};
        auto inner = [=](int j) { char own[3] = {1, 2, 3}; return own[j] + h[j]; };
        union { int words[4]; char bytes[16]; }; words[3] = inner(2);
        for (int j = 0; j < 2; j++) { int last = 0, a[2][3] = {{1, 2, 3}}; auto [p, q] = a;
          do { float3 v = {1, 2, 3}; last += v.z; } while (last < 6); x[i] += last + p[2] + bytes[12]; }"""),
        36,
    ),
    "an aligned array": (source("alignas(64) int a[3] = {1, 2, 3}; x[i] = at(a, 2);", AT), 3),
    "a host and device function": (
        source("x[i] = one();", "__host__ __device__ int one() { return 1; } "),
        1,
    ),
    "launch bounds that hold": (source("x[i] = 1;", attributes="__launch_bounds__(2 * (16 + 16), 1)"), 1),
    "all the static shared memory": (source("__shared__ int s[12288]; s[t] = 1; x[i] = s[t];"), 1),
}


@pytest.mark.filterwarnings("ignore:.*signal one another")
@pytest.mark.parametrize("place", ["cpu", "gpu"])
@pytest.mark.parametrize("name", SOUND)
def test_there_is_no_false_alarm(name, place):
    code, want = SOUND[name]
    assert_equal(want, run(code, targets.need_gpu().RawKernel, to_device) if place == "gpu" else run(code))


def warnings_of(launch):
    runs._say_order_is_trusted.cache_clear()
    nvrtc.say_stack_is_unchecked.cache_clear()
    nvrtc.say_alignment_is_unchecked.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", ".*did not compile a kernel with NVRTC")
        launch()
        launch()
    return [str(warning.message) for warning in caught]


def test_a_flag_passes_on_what_its_writer_had_waited_for_and_the_wait_is_announced_once():
    code = source(
        "volatile int* v = x; if (t) return; while (b && !v[b - 1]);"
        "x[8 + b] = b ? x[8] + x[7 + b] : 1; __threadfence(); v[b] = 1;"
    )
    kernel, x = RawKernel(code, "k"), np.zeros(12, I32)
    (message,) = warnings_of(lambda: kernel((4,), (1,), (x,)))
    assert "has not checked that each waits" in message
    assert_equal([1, 2, 3, 4], x[8:])


def test_a_lock_that_is_not_waited_for_is_announced():
    code = source("if (!t) { atomicCAS(x, 0, 1); x[1]++; __threadfence(); atomicExch(x, 0); }")
    assert len(warnings_of(lambda: run(code))) == 1


def test_a_count_of_finished_blocks_needs_no_warning():
    code = source(
        "atomicMax(x + 2, i); __threadfence(); __syncthreads(); if (!t && atomicAdd(x, 1)) x[1] = x[2];"
    )
    assert warnings_of(lambda: run(code)) == []


@pytest.mark.parametrize(("result", "count"), [("n < 2 ? n : f(n - 1) + f(n - 2)", 1), ("n", 0)])
def test_recursion_is_announced(result, count):
    pytest.importorskip("cupy")
    code = source("x[i] = f(t % 5);", f"__device__ __noinline__ int f(int n) {{ return {result}; }} ")
    assert len(warnings_of(lambda: run(code))) == count


def vector_read(variables, function="__device__ int f"):
    before = f"""{function}(int t) {{ {variables}
    if (t < 3) odd[t] = 0; s[t] = t; __syncthreads();
    int4 v = ((int4*)s)[t % 16]; return v.x + v.y + v.z + v.w + odd[t % 3]; }}"""
    return source("x[i] = f(t);", before)


@pytest.mark.parametrize(
    "function", ["__device__ int f", "static __device__ int f", "template <class T = int> __device__ T f"]
)
def test_a_shared_array_is_as_misaligned_as_on_a_gpu(function):
    pytest.importorskip("cupy")
    with pytest.raises(KernelFault, match="lacks alignas") as caught:
        run(vector_read("__shared__ int odd[3], s[64];", function))
    assert caught.value.line == 3


@pytest.mark.parametrize("place", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "variables", ["__shared__ int s[64], odd[3];", "__shared__ int odd[3]; __shared__ alignas(16) int s[64];"]
)
def test_a_shared_array_that_a_gpu_aligns_may_be_read_in_vectors(variables, place):
    code = vector_read(variables)
    x = run(code, targets.need_gpu().RawKernel, to_device) if place == "gpu" else run(code)
    assert_equal(EACH % 16 * 16 + 6, x)


@pytest.mark.parametrize(("alignment", "count"), [("", 1), ("alignas(16)", 0)])
def test_a_shared_array_that_kernels_align_differently_is_announced(alignment, count):
    pytest.importorskip("cupy")
    other = f"""__shared__ {alignment} int s[64];
    extern "C" __global__ void other(int* x) {{
      __shared__ int odd[3]; int t = threadIdx.x;
      odd[t % 3] = s[t] = 1; __syncthreads(); x[t] = odd[x[t]] + s[x[t]]; }}
    """
    code = source("s[t] = t; __syncthreads(); x[i] = s[63 - t];", other)
    assert len(warnings_of(lambda: run(code))) == count


def test_a_structs_padding_may_be_unset():
    code = source(
        "Item item; item.flag = 1, item.value = i; x[i] = item;",
        "struct Item { char flag; int value; }; ",
        parameters="Item* x",
    )
    x = np.zeros(64, np.dtype("i1, i4", align=True))
    RawKernel(code, "k")((1,), (64,), (x,))
    assert_equal(EACH[:64], x["f1"])


def test_a_launch_that_is_repeated_prints_and_counts_once(capfd):
    body = 'int v; if (!t) v = ++count, printf("once "); x[i] = __shfl_sync(~0u, v, 0);'
    module = RawModule(code=source(body, "__device__ int count; "))
    module.get_function("k")((1,), (32,), (np.zeros(32, I32),))
    assert (module.get_global("count").view(I32)[0], capfd.readouterr().out) == (1, "once ")


@pytest.mark.parametrize("place", ["cpu", "gpu"])
def test_cupys_keywords_and_global_variables(place):
    xp = targets.need_gpu() if place == "gpu" else np
    code = source(
        "x[i] = table[t % 3]; atomicAdd(&calls, 1);", "__constant__ int table[3]; __device__ int calls; "
    )
    module = (xp.RawModule if place == "gpu" else RawModule)(
        code=code, backend="nvrtc", enable_cooperative_groups=False
    )
    table, calls = (
        xp.ndarray(shape, I32, module.get_global(name)) for name, shape in (("table", 3), ("calls", 1))
    )
    table[...], calls[...] = xp.arange(5, 8), 10
    module.get_function("k")((1,), (64,), (x := xp.zeros(64, I32),), shared_mem=0, stream=None)
    assert_equal(5 + EACH[:64] % 3, x)
    assert_equal(74, calls)


def test_a_fault_leaves_the_global_variables_as_they_were():
    module = RawModule(code=source("kept = 1; x[-1] = 0;", "__device__ int kept; "))
    with pytest.raises(KernelFault):
        module.get_function("k")((1,), (1,), (np.zeros(1, I32),))
    assert not module.get_global("kept").any()
    with pytest.raises(ValueError, match="no __device__ or __constant__ variable 'k'"):
        module.get_global("k")
