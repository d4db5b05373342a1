"""Scale layouts, the gated activation and masked experts, through `quantize` and under SGLang's name."""

import itertools
import pickle
import random
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from cuquant import (
    Quantized,
    Scheme,
    dequantize,
    per_token_group_quant_8bit,
    quantize,
    sglang_per_token_group_quant_fp8,
    to_numpy,
)
from cuquant.testing import (
    assert_all_close_or_tiny_diff,
    assert_close,
    assert_equal,
    create_per_token_group_quant_test_data,
)

from ..support.checks import BF16, E4M3, assert_same_bits, normal
from ..support.properties import for_all
from ..support.strategies import arrays, laid_out, schemes, shapes, views

GATED = {"activation": "silu_and_mul"}
LAYOUTS = {
    "row": {},
    "row of powers of two": {"scale_ue8m0": True},
    "column": {"column_major_scales": True},
    "aligned column": {"column_major_scales": True, "scale_tma_aligned": True},
    "packed": {"column_major_scales": True, "scale_tma_aligned": True, "scale_ue8m0": True},
}


def layouts_for(scheme):
    if scheme.block is None:
        return st.just("row")
    return st.sampled_from(["row", "column", "packed"] if scheme.scale == "pow2" else ["row", "column"])


def with_exact_gate(x, view):
    """SiLU of these gates is 0 or the gate itself, however exp rounds."""
    gate = np.random.default_rng(x.size).choice([0, 0.0, 32, 40, 57, -200], x.shape).astype(x.dtype)
    return laid_out(np.concatenate([gate, x], axis=-1), view)


def live_rows(counts, capacity):
    return np.arange(capacity) < to_numpy(counts)[..., None]


@for_all(arrays(), schemes, st.data(), st.booleans(), views)
def test_layouts_and_the_gate_equal_the_reference(kernels, x, scheme, data, gated, view):
    options = {"layout": data.draw(layouts_for(scheme))} | (GATED if gated else {})
    x = with_exact_gate(x, view) if gated else x
    ref, got = quantize(x, scheme, **options), quantize(kernels.put(x), scheme, **options)
    assert_same_bits(ref.scales, got.scales)
    assert_same_bits(ref.codes, got.codes)
    plain = quantize(x, scheme, activation=options.get("activation"))
    assert_same_bits(dequantize(plain), dequantize(ref))
    assert_same_bits(dequantize(plain), dequantize(got))


@st.composite
def experts(draw):
    *_, capacity, width = (1, *draw(shapes(most=20_000)))
    count = draw(st.sampled_from([1, 3, 33, 70] if capacity * width < 3000 else [1, 3]))
    x = draw(arrays(st.just((count, capacity, width))))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    counts = rng.integers(-1, capacity + 3, count) * (rng.random(count) < draw(st.sampled_from([1, 0.5, 0])))
    return x, laid_out(counts.astype(draw(st.sampled_from([np.int32, np.int64]))), draw(views))


@for_all(experts(), schemes, st.data(), st.booleans(), views)
def test_masked_rows_equal_the_reference(kernels, case, scheme, data, gated, view):
    x, counts = case
    options = {"layout": data.draw(layouts_for(scheme))} | (GATED if gated else {})
    x = with_exact_gate(x, view) if gated else x
    ref = quantize(x, scheme, masked_m=counts, **options)
    got = quantize(kernels.put(x), scheme, masked_m=kernels.put(counts), **options)
    live = live_rows(counts, x.shape[1])
    assert_same_bits(ref.codes[live], to_numpy(got.codes)[live])
    if scheme.block and scheme.block[0] == 1:
        assert_same_bits(ref.scales[live], to_numpy(got.scales)[live])
    assert_same_bits(dequantize(ref), dequantize(got))


@pytest.mark.parametrize("scheme", ["fp8", "fp8_block", "fp8_tensor", Scheme(block=(None, 1))], ids=str)
def test_dead_rows_affect_nothing(anywhere, scheme):
    x, counts = normal((3, 40, 256)), np.array([0, 17, 99], np.int32)
    live = live_rows(counts, 40)[..., None]
    mask = anywhere.put(counts)
    q = quantize(anywhere.put(np.where(live, x, np.nan).astype(BF16)), scheme, masked_m=mask)
    assert q.masked_m is mask
    assert_equal(dequantize(quantize(np.where(live, x, 0).astype(BF16), scheme)), dequantize(q))


@pytest.mark.parametrize("layout", ["row", "column", "packed"])
def test_dead_rows_are_not_written(kernels, layout):
    x, counts, scheme = normal((3, 9, 640)), np.array([0, 5, 9], np.int64), Scheme(scale="pow2")
    out = quantize(kernels.put(x * 8), scheme, layout=layout)
    before, dead = [to_numpy(a).copy() for a in (out.codes, out.scales)], ~live_rows(counts, 9)
    quantize(kernels.put(-x), scheme, layout=layout, masked_m=kernels.put(counts), out=out)
    assert_same_bits(before[0][dead], to_numpy(out.codes)[dead])
    assert_same_bits(before[1][dead], to_numpy(out.scales)[dead])
    assert quantize(kernels.put(x), scheme, layout=layout, out=out).masked_m is None


@pytest.mark.parametrize("shape", [(0, 4, 32), (2, 0, 32), (2, 4, 0)])
@pytest.mark.parametrize("scheme", ["fp8", "fp8_row", "fp8_tensor"])
def test_nothing_to_mask(anywhere, shape, scheme):
    x, counts = anywhere.put(np.zeros(shape, BF16)), anywhere.put(np.ones(shape[0], np.int32))
    q = quantize(x, scheme, masked_m=counts, **GATED)
    assert_same_bits(np.zeros((*shape[:2], shape[2] // 2), BF16), dequantize(q))


@pytest.mark.parametrize("rows", [1, 2, 4, 7])
@pytest.mark.parametrize(("layout", "cols"), [("column", 5), ("packed", 2)])
def test_strides_and_padding(anywhere, layout, cols, rows):
    x, scheme, height = normal((2, rows, 640)), Scheme(scale="pow2"), -(-rows // 4) * 4
    anywhere.put(np.full(2 * cols * height, -1, np.int32))  # a pool hands this memory out again
    scales = quantize(anywhere.put(x), scheme, layout=layout).scales
    assert (scales.shape, scales.strides) == ((2, rows, cols), (4 * cols * height, 4, 4 * height))
    memory = anywhere.window(scales, (2, cols, height)).swapaxes(1, 2).copy()
    expected = np.pad(quantize(x, scheme).scales, [(0, 0), (0, height - rows), (0, 0)])
    if layout == "packed":
        exponents = (expected.view(np.uint32) >> 23).astype(np.uint8)
        expected = np.pad(exponents, [(0, 0), (0, 0), (0, 3)]).view("<i4")
    assert_same_bits(expected, memory)


def test_an_out_keeps_the_rows_below_it(anywhere):
    whole = quantize(anywhere.put(normal((8, 256))), layout="column")
    below = to_numpy(whole.scales)[5:].copy()
    top = Quantized(whole.codes[:5], whole.scales[:5], "fp8", layout="column")
    quantize(anywhere.put(normal((5, 256), seed=1)), layout="column", out=top)
    assert_equal(below, whole.scales[5:])


def test_the_ends_of_packed_exponents(anywhere):
    x = np.repeat(np.array([[np.inf, 0, 448, np.nan]], np.float32), 16, axis=1)
    scheme = Scheme(block=(1, 16), scale="pow2")
    assert_equal(
        [[255, 1, 127, 255]],
        to_numpy(quantize(anywhere.put(x), scheme, layout="packed").scales).view(np.uint8),
    )
    words = anywhere.put(np.array([[0, 1, 254, 255]], np.uint8).view(np.int32))
    y = dequantize(Quantized(anywhere.put(np.ones((1, 64), E4M3)), words, scheme, layout="packed"))
    assert_same_bits(np.array([[2**-127, 2**-126, 2.0**127, np.nan]], np.float32), to_numpy(y)[:, ::16])


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_silu_of_every_value(anywhere, dtype):
    gate = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(64, -1)
    q = quantize(anywhere.put(np.concatenate([gate, np.ones_like(gate)], 1)), Scheme(block=(1, 1)), **GATED)
    got = to_numpy(dequantize(q)).astype(np.float64)
    with np.errstate(all="ignore"):
        wide = gate.astype(np.float64)
        exact = (wide / (1 + np.exp(-wide))).astype(dtype).astype(np.float64)
    finite = np.isfinite(exact)
    assert_equal(~finite, np.isnan(got))
    usual = finite & (abs(exact) > 2.0**-117)  # below that, a scale is at its floor
    assert (abs(got[finite & ~usual]) <= 2.0**-117).all()
    got, exact, info = got[usual], exact[usual], ml_dtypes.finfo(dtype)
    assert (
        abs(got - exact) <= np.maximum(abs(exact) * float(info.eps), float(info.smallest_subnormal))
    ).all()
    assert (got != exact).mean() < 0.001


def test_sglangs_options(anywhere):
    x = anywhere.put(np.zeros((5, 1024), BF16))
    strides = {
        name: per_token_group_quant_8bit(x, 128, **flags)[1].strides for name, flags in LAYOUTS.items()
    }
    assert list(strides.values()) == [(32, 4), (32, 4), (4, 20), (4, 32), (4, 32)]
    for name in "e5m2", "float8_e5m2", ml_dtypes.float8_e5m2:
        codes, scales = per_token_group_quant_8bit(x, 64, name, eps=57344)
        assert codes.dtype == ml_dtypes.float8_e5m2
        assert_equal(np.full((5, 16), np.float32(57344) * np.float32(1 / 57344)), scales)


@pytest.mark.parametrize(
    ("flags", "layout", "strides"),
    [
        ((False, False, False), "row", (160, 32, 4)),
        ((False, False, True), "row", (160, 32, 4)),
        ((True, False, False), "row", (160, 4, 20)),
        ((True, True, False), "column", (256, 4, 32)),
        ((True, True, True), "packed", (64, 4, 32)),
    ],
)
def test_the_fp8_function_takes_its_arguments_in_sglangs_order(anywhere, flags, layout, strides):
    x = normal((2, 5, 1024))
    codes, scales = sglang_per_token_group_quant_fp8(anywhere.put(x), 128, 1e-10, *flags)
    ref = quantize(x, Scheme(scale="pow2" if flags[2] else "float32"), layout=layout)
    assert scales.strides == strides
    assert_same_bits(ref.codes, codes)
    assert_same_bits(ref.scales, scales)


def test_the_fp8_function_with_every_argument_in_jax(in_jax):
    def cast(x, counts):
        return sglang_per_token_group_quant_fp8(x, 32, 448, True, True, True, True, counts, True)

    x, counts = with_exact_gate(normal((2, 5, 128)), "whole"), np.int32([2, 5])
    codes, scales = jax.jit(cast)(in_jax.put(x), in_jax.put(counts))
    live, ref = live_rows(counts, 5), quantize(x, "fp8_tensor", tensor_scale=1.0, **GATED)
    assert_same_bits(ref.codes[live], to_numpy(codes)[live])
    assert_same_bits(np.full((7, 1), 0x7F7F7F7F, np.int32), to_numpy(scales)[live])  # eps makes them 2^0


@pytest.mark.parametrize("gated", [False, True])
def test_a_group_may_be_a_whole_row(anywhere, gated):
    x = with_exact_gate(normal((5, 600)), "whole") if gated else normal((5, 600))
    codes, scales = sglang_per_token_group_quant_fp8(anywhere.put(x), 600, fuse_silu_and_mul=gated)
    ref = quantize(x, "fp8_row", **(GATED if gated else {}))
    assert_same_bits(ref.codes, codes)
    assert_same_bits(ref.scales, scales)
    with pytest.raises(ValueError, match="or the width of a row, got 300"):
        sglang_per_token_group_quant_fp8(anywhere.put(x), 300, fuse_silu_and_mul=gated)


def check_rows(x, rows, *arguments, **options):
    """Rows are independent, so the reference needs only those that are compared."""
    codes, scales = (to_numpy(a[rows]) for a in per_token_group_quant_8bit(x, *arguments, **options))
    ref_codes, ref_scales = per_token_group_quant_8bit(
        to_numpy(x[rows]), *arguments, **options | {"masked_m": None}
    )
    if options["fuse_silu_and_mul"]:
        assert_all_close_or_tiny_diff(ref_codes, codes)
        assert (scales != ref_scales).sum() <= 1 + scales.size / 200
        if scales.dtype == np.float32 and not options.get("scale_ue8m0"):
            assert_close(ref_scales, scales, verbose=False)
    else:
        assert_same_bits(ref_codes, codes)
        assert_same_bits(ref_scales, scales)


TOKENS = [1, 4, 16, 64, 127, 128, 512, 1024, 4096, 8192]
WIDTHS = [512, 1024, 1536, 2048, 4096, 6144, 7168, 16384]
OPTIONS = list(itertools.product([16, 32, 64, 128, 256], ["e4m3", "e5m2", "int8"], LAYOUTS, [False, True]))
MODES = ["balanced", "imbalanced", "extreme"]


@pytest.mark.sampled("cpu75")
@pytest.mark.parametrize(("group", "dtype", "layout", "silu"), random.Random(0).sample(OPTIONS, 20))
def test_a_sample_of_the_serving_grid(kernels, group, dtype, layout, silu):
    rng = random.Random(f"{group}{dtype}{layout}{silu}")
    flags = {"fuse_silu_and_mul": silu, "masked_layout_mode": None}
    x, _ = create_per_token_group_quant_test_data(rng.choice(TOKENS[:5]), rng.choice(WIDTHS[:4]), 1, flags)
    check_rows(kernels.put(to_numpy(x)), slice(None), group, dtype, fuse_silu_and_mul=silu, **LAYOUTS[layout])


@pytest.mark.parametrize("share", range(15))
def test_the_serving_grid(cupy, share):
    """Every set of options meets a fifth of the shapes, and every shape a fifth of the options."""
    for i, (tokens, width) in enumerate(itertools.product(TOKENS, WIDTHS)):
        rng = np.random.default_rng(i)
        rows = np.unique([0, tokens - 1, *rng.permutation(tokens)[:126]])
        for group, dtype, layout, silu in OPTIONS[10 * share : 10 * share + 10][i % 5 :: 5]:
            flags = {"fuse_silu_and_mul": silu, "masked_layout_mode": None}
            x, _ = create_per_token_group_quant_test_data(tokens, width, 1, flags)
            check_rows(x, rows, group, dtype, fuse_silu_and_mul=silu, **LAYOUTS[layout])


@pytest.mark.parametrize("ranks", [8, 16, 32, 48])
def test_the_masked_serving_grid(cupy, ranks):
    for tokens, mode in itertools.product(TOKENS, MODES):
        rng = random.Random(f"{ranks}{tokens}{mode}")
        group, dtype, layout, silu = rng.choice([rng.choice(OPTIONS), (128, "e4m3", "packed", True)])
        flags = {"fuse_silu_and_mul": silu, "masked_layout_mode": mode}
        x, counts = create_per_token_group_quant_test_data(tokens, 2048, ranks, flags)
        live = np.argwhere(live_rows(counts, x.shape[1]))
        rows = tuple(live[np.unique([0, len(live) - 1, *rng.choices(range(len(live)), k=512)])].T)
        check_rows(x, rows, group, dtype, fuse_silu_and_mul=silu, masked_m=counts, **LAYOUTS[layout])
        del x
    cupy.get_default_memory_pool().free_all_blocks()


def test_a_pickle_from_before_layouts_and_masks():
    q = pickle.loads((Path(__file__).parents[1] / "storage/stored/quantized-0.1.pickle").read_bytes())
    assert (q.layout, q.masked_m) == ("row", None)
    assert_equal([127, -3], dequantize(q))
