"""The emulator's CUDA against NumPy and ml_dtypes. On a GPU, the same cases hold NVIDIA's to them."""

import ml_dtypes
import numpy as np
import pytest

from cuquant import testing, to_numpy

from ..support import targets
from ..support.checks import BF16, E4M3, assert_same_bits

E5M2, F16, F32, U32 = np.dtype(ml_dtypes.float8_e5m2), np.float16, np.float32, np.uint32
EVERY_16 = np.arange(2**16, dtype=np.uint16)


@pytest.fixture(params=["cpu", "gpu"])
def evaluate(request):
    """Gives each expression's value for every `x`, one to a thread."""
    raw = targets.need_gpu() if request.param == "gpu" else targets.need_compiler() or testing

    def evaluated(x, x_type, y_type, dtype, expressions):
        lines = (f"y[{row} * n + i] = {expression};" for row, expression in enumerate(expressions))
        code = f"""#include <cuda_fp8.h>
        extern "C" __global__ void k(const {x_type}* xs, {y_type}* y, int n) {{
          int i = blockIdx.x * 64 + threadIdx.x, t = threadIdx.x; {x_type} x = xs[i]; {" ".join(lines)} }}"""
        arrays = x, np.zeros((len(expressions), len(x)), f"u{np.dtype(dtype).itemsize}")
        arrays = [testing.to_device(a) if request.param == "gpu" else a for a in arrays]
        raw.RawKernel(code, "k")((len(x) // 64,), (64,), (*arrays, np.int32(len(x))))
        return to_numpy(arrays[1]).view(dtype)

    def check(x, x_type, y_type, dtype, cases):
        for (expression, want), got in zip(
            cases.items(), evaluated(x, x_type, y_type, dtype, cases), strict=True
        ):
            try:
                assert_same_bits(np.broadcast_to(want, got.shape).astype(dtype), got)
            except AssertionError as error:
                raise AssertionError(f"{expression}: {error}") from None

    with np.errstate(all="ignore"):
        yield check


def floats():
    """bfloat16 values, and those on and beside ties. None is subnormal, since CuPy flushes those."""
    tops = EVERY_16[::3].astype(U32) << 16
    x = (tops[:, None] | U32([0, 0x1000, 0x8000, 0x8001])).ravel().view(F32)
    x = np.concatenate([F32([np.inf, -np.inf, 464, 465, 61440, 65520]), x[(x == 0) | ~(abs(x) < 2**-126)]])
    return x[: len(x) // 64 * 64]


@pytest.mark.parametrize(
    ("name", "kind", "dtype"), [("half", "half", F16), ("bfloat16", "__nv_bfloat16", BF16)]
)
def test_16_bit_floats(evaluate, name, kind, dtype):
    x = floats()
    near = x.astype(dtype)
    below, above = (np.nextafter(near, np.array(end, dtype)) for end in (-np.inf, np.inf))
    down, up = np.where(near.astype(F32) > x, below, near), np.where(near.astype(F32) < x, above, near)
    rounded = {"": near, "_rd": down, "_ru": up, "_rz": np.where(x > 0, down, up)}
    evaluate(x, "float", kind, dtype, {f"__float2{name}{mode}(x)": want for mode, want in rounded.items()})

    h, three = EVERY_16[::4].copy().view(dtype), f"__float2{name}(3)"
    wide = h.astype(np.float64)
    cases = {
        f"x * {three}": wide * 3,
        f"__hadd(x, {three})": wide + 3,
        f"__hmax(x, {three})": np.fmax(wide, 3),
    }
    cases |= {
        "__habs(x)": abs(wide),
        f"__high2{name}(__hsub2(__halves2{name}2({three}, x), __float2{name}2_rn(1)))": wide - 1,
    }
    evaluate(h.view(np.uint16), kind, kind, dtype, cases)


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", E4M3), ("e5m2", E5M2)])
def test_8_bit_floats(evaluate, name, dtype):
    x, most = floats(), float(ml_dtypes.finfo(dtype).max)
    cases = {
        f"__nv_fp8_{name}(x).__x": x.clip(-most, most),
        f"__nv_cvt_float_to_fp8(x, __NV_NOSAT, __NV_{name.upper()})": x,
    }
    cases[f"__nv_fp8x2_{name}(make_float2(1, x)).__x >> 8"] = x.clip(-most, most)
    evaluate(x, "float", "unsigned char", dtype, cases)
    codes = np.arange(256, dtype=np.uint8)
    evaluate(codes, f"__nv_fp8_{name}", "float", F32, {"float(x)": codes.view(dtype)})


def test_floats(evaluate):
    x = floats()[::7][: 64 * 150].copy()
    whole = {"rn": np.rint, "rz": np.trunc, "ru": np.ceil, "rd": np.floor}
    cases = {
        f"__float2int_{m}(x)": np.nan_to_num(f(x).astype(float)).clip(-(2**31), 2**31 - 1)
        for m, f in whole.items()
    }
    evaluate(x, "float", "int", np.int32, cases | {"isfinite(x) != 0": np.isfinite(x)})
    halved = np.where(abs(x) < 2**-125, 0 * x, x / 2)  # flushed
    cases = {"x / 2": halved, "max(x, 1.f)": np.fmax(x, 1), "sqrt(x)": np.sqrt(x), "floorf(x)": np.floor(x)}
    evaluate(x, "float", "float", F32, cases | {"__saturatef(x)": np.where(x > 0, np.fmin(x, 1), 0)})


INTEGERS = {"int": np.int32, "unsigned": U32, "long long": np.int64, "unsigned long long": np.uint64}
NARROW_INTEGERS = {
    "signed char": np.int8,
    "unsigned char": np.uint8,
    "short": np.int16,
    "unsigned short": np.uint16,
}


def saturated(x, dtype):
    """As Python's integers. A NaN gives the top bit if either type has 64 bits, and otherwise 0."""
    limits = np.iinfo(dtype)
    of_nan = 1 << (limits.bits - 1) if 64 in (limits.bits, 8 * x.itemsize) else 0
    return [of_nan if v != v else int(min(max(v, limits.min), limits.max)) for v in x.tolist()]


def wrapped(numbers, dtype):
    return np.array([n % 2**64 for n in numbers], np.uint64).astype(dtype)


@pytest.mark.parametrize(("kind", "dtype"), [("float", F32), ("double", np.float64), ("half", F16)])
def test_casts_to_integers_saturate(evaluate, kind, dtype):
    sizes = [
        0.5,
        2,
        127.5,
        200,
        300,
        40000,
        65504,
        2**31,
        3e9,
        2**32,
        2**63,
        1e19,
        2**64,
        1e30,
        np.inf,
        np.nan,
    ]
    x = np.tile([*sizes, *np.negative(sizes)], 2).astype(dtype)
    cases = {f"({name})x": wrapped(saturated(x, to), to) for name, to in (INTEGERS | NARROW_INTEGERS).items()}
    if kind != "half":  # whose narrow casts alone saturate at their own width
        for name, to in NARROW_INTEGERS.items():
            cases[f"({name})x"] = wrapped(saturated(x, U32 if "unsigned" in name else np.int32), to)
    for name, to in {"int": np.int32, "ll": np.int64}.items():
        cases[f"__{kind}2{name}_rz(x)"] = wrapped(saturated(x, to), to)
    evaluate(x, kind, "long long", np.int64, cases)


def test_wide_shifts_move_every_bit_out(evaluate):
    counts = [*range(62), 64, 1000]
    cases = {
        "1u << x": [(1 << n) % 2**32 for n in counts],
        "~0u >> x": [2**32 - 1 >> n for n in counts],
        "(-t - 9) >> x": [-t - 9 >> n for t, n in enumerate(counts)],
        "3ull << x": [(3 << n) % 2**64 for n in counts],
    }
    evaluate(
        U32(counts), "unsigned", "long long", np.int64, {c: wrapped(n, np.int64) for c, n in cases.items()}
    )


def test_floats_are_flushed_and_doubles_are_not(evaluate):
    x = np.arange(1.0, 65) * 2.0**-1070
    cases = {"x / 2": x / 2, "sqrt(x)": np.sqrt(x), "x > 0": 1, "float(t + 1) * 0x1p-70f * 0x1p-70f": 0}
    evaluate(x, "double", "double", np.float64, cases)


def test_bits_and_lanes(evaluate):
    x = np.random.default_rng(0).integers(2**32, size=128, dtype=U32) >> U32(np.arange(128) % 32)
    warps, lane, numbers = x.reshape(-1, 32), np.arange(128) % 32, x.tolist()
    first = np.arange(128) - lane

    def each(values):
        return np.repeat(values, 128 // len(values))

    evaluate(
        x,
        "unsigned",
        "unsigned",
        U32,
        {
            "__clz(x)": [32 - n.bit_length() for n in numbers],
            "__ffs(x)": [(n & -n).bit_length() for n in numbers],
            "__brev(x)": [int(f"{n:032b}"[::-1], 2) for n in numbers],
            "__umulhi(x, 77u)": [n * 77 >> 32 for n in numbers],
            "min(x, -1)": x,
            "__shfl_sync(~0u, x, 9, 8)": x[first + (lane & 24) + 1],
            "__shfl_up_sync(~0u, x, 3, 16)": x[first + np.where(lane % 16 < 3, lane, lane - 3)],
            "__shfl_down_sync(~0u, x, 3, 16)": x[first + np.where(lane % 16 > 12, lane, lane + 3)],
            "__shfl_xor_sync(~0u, x, 8, 8)": x[first + (lane & ~8)],
            "__shfl_xor_sync(~0u, (double)x, 5)": x[first + (lane ^ 5)],
            "__ballot_sync(~0u, x & 1)": each((warps % 2 << U32(lane[:32])).sum(1)),
            "2 * !!__any_sync(~0u, t == 40) + !!__all_sync(~0u, t != 40)": each([1, 2, 1, 2]),
            "__match_any_sync(~0u, t / 16)": 0xFFFF << (lane & 16),
            "__reduce_add_sync(~0u, x)": each(warps.sum(1, U32)),
            "__syncthreads_count(x & 1)": each((x % 2).reshape(2, 64).sum(1)),
        },
    )
