"""Every kernel family, under each of compute-sanitizer's tools."""

import numpy as np
import pytest

import cuquant
from cuquant import Rotation, Scheme, dequantize, fake_quantize, quantize
from cuquant._formats.schemes import SCHEMES
from cuquant.testing import ComputeSanitizerTool, compute_sanitizer, to_device

from ..formats.test_search import check_as_good
from ..support.attention import cache, check_attention, shuffled_pages
from ..support.checks import (
    BF16,
    TRANSFORMS,
    assert_same_bits,
    check_fused,
    check_rotation,
    check_transform,
    normal,
)
from ..support.products import check_groups, check_masked, check_product, operand, uneven
from ..support.targets import get
from .test_both_ways import check_both_ways, check_ranges
from .test_expert_layer import check_layer, check_route
from .test_feedback import GIVEN, TRIED, check_feedback
from .test_gates import GPT_OSS, check_gate
from .test_linear import check_linear, layer_of
from .test_rms_norm import check_fused_norm, check_norm
from .test_rotary import check_plain, check_quantized
from .test_tokens import check_embed, check_sample
from .test_write_rows import check as check_write


def casts():
    for shape in (130, 384), (37, 1001):
        for scheme in *SCHEMES, Scheme(block=(128, 1)), Scheme(block=(None, 1)):
            yield normal(shape), scheme, {}
    yield normal((3, 384)), "fp8_tensor", {}
    yield normal((130, 384)), "fp8", {"axis": 0}
    yield normal((3, 5, 2, 64)).transpose(2, 1, 0, 3), "fp8", {}
    for layout in "column", "packed":
        yield normal((2, 7, 640)), Scheme(scale="pow2"), {"layout": layout}
    yield normal((2, 7, 100)), "nvfp4", {"layout": "swizzled", "stochastic_seed": np.array([3])}
    gated = np.concatenate([np.full((40, 9, 256), 32, np.float16), normal((40, 9, 256), np.float16)], -1)
    for scheme in "fp8", "fp8_block", "fp8_tensor":
        yield gated, scheme, {"activation": "silu_and_mul", "masked_m": np.arange(40) % 11}


def run_casts_and_rotations(tool):
    for x, scheme, options in casts():
        there = {k: to_device(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
        y = dequantize(quantize(to_device(x), scheme, **there))
        assert_same_bits(dequantize(quantize(x, scheme, **options)), y)
    for scheme in "uint4", "nvfp4", Scheme("int4", (1, None)), Scheme("uint4", None):
        x = normal((37, 1001), np.float32)
        check_as_good(x, quantize(x, scheme, search=True), quantize(to_device(x), scheme, search=True))
    for shape, scheme, layout in (
        ((8, 128), "fp8", "row"),
        ((256,), "uint4", "row"),
        ((100,), "nvfp4", "swizzled"),
    ):
        check_write(
            get("gpu"), normal((9, *shape)), np.array([8, 9, -1]), normal((3, *shape)), scheme, layout=layout
        )
    for operation in TRIED["uint4"], TRIED["nvfp4"], GIVEN["fp8_row"]:
        check_feedback(get("gpu"), operation, 45, 70)
    x = normal((3, 100))
    assert_same_bits(cuquant.ceil_to_ue8m0(x), cuquant.ceil_to_ue8m0(to_device(x)))
    for order in TRANSFORMS:
        for width in order * 64 - 1, order * 1024:
            check_transform(get("gpu"), normal((3, width)), order)
    for block in 32, 2880, 7168, 10944, 180 << 9:
        check_rotation(get("gpu"), normal((3, block)), Rotation(block, 1), inverse=block > 7000)
    for block, cols in (32, 136), (448, 67), (1024, 40):
        check_rotation(get("gpu"), normal((3 * block, cols)), Rotation(block, 1), block == 448, axis=0)
    for block, scheme in (
        (32, "mxfp4"),
        (128, "nvfp4"),
        (4096, "fp8_row"),
        (12288, "fp8_row"),
        (14336, "fp8"),
        (1792, "fp8"),
        (1792, "fp8_tensor"),
    ):
        check_fused(get("gpu"), normal((5, max(block, 384))), scheme, Rotation(block, 1), stochastic_seed=1)
    check_fused(get("gpu"), normal((40, 30, 1792)), "fp8", Rotation(), masked_m=np.arange(40))
    check_fused(get("gpu"), normal((128, 40)), "fp8_block", Rotation(), axis=0)
    with get("gpu75").active() as turing:
        check_transform(turing, normal((2, 32768)), 1)  # in two passes


def run_producers(tool):
    gpu = get("gpu")
    for width, block in (100, 4), (7168, 128), (4096, None), (1376, None), (40_000, 32):
        x, weight, residual = normal((5, width)), normal(width, seed=1), normal((5, width), seed=2)
        check_norm(gpu, x, weight, residual)
        check_fused_norm(gpu, x, "fp8", weight, residual, rotation=Rotation(block, 1))
    check_fused_norm(gpu, normal((260, 16384)), "mxfp4", normal(16384))
    for block in 64, 2304:
        check_gate(gpu, normal((3, 2 * 2304)), "fp8", GPT_OSS, rotation=Rotation(block, 1))
    x = normal((130, 384))
    for scheme in "fp8", "fp8_block", "nvfp4":
        assert_same_bits(fake_quantize(x, scheme, axis=0), fake_quantize(to_device(x), scheme, axis=0))
        check_fused(gpu, x.T.copy(), scheme, Rotation(128, 1), axis=0)
    for scheme in map(SCHEMES.get, ["fp8", "fp8_block", "fp8_tensor"]):
        check_both_ways(gpu, x, scheme, scheme)
    check_both_ways(gpu, x, Scheme(), Scheme(), [0, 129, 1], 128)
    for block in 11008, 18944, 25600, 65536:
        check_rotation(gpu, normal((3, block)), Rotation(block, 1))
    check_fused(gpu, normal((3, 11008)), "fp8", Rotation(seed=1))
    for block in 4096, 8192:
        check_rotation(gpu, normal((8192, 40)), Rotation(block, 1), axis=0)
    x = normal((300, 72))  # in staged tiles
    for scheme in "fp8", "nvfp4":
        there, want = to_device(x), dequantize(quantize(x, scheme, axis=0, stochastic_seed=1))
        assert_same_bits(want, dequantize(quantize(there, scheme, axis=0, stochastic_seed=1)))
        assert_same_bits(want, fake_quantize(there, scheme, axis=0, stochastic_seed=1))


def run_products(tool, place):
    # initcheck counts all 16 bytes of a cp.async that stops short. The CPU build checks each byte.
    ragged = 1120 if place != "gpu" and tool == ComputeSanitizerTool.INITCHECK else 1100
    many_rows = 250 if place == "gpu80" else 500  # from 256 rows on, 8.0 dequantizes FP8 first
    with get(place).active() as target:
        for left, right, m, n, k in [
            ("fp8", "fp8_block", 20, 200, ragged),
            ("fp8_row", "fp8_row", 40, 129, 1024),
            ("int8_row", "int8_row", 300, 264, 1024),
            ("fp8", "fp8", many_rows, 9200, 256),
            (None, "uint4", 19, 200, 2304),
            (None, "nvfp4", 140, 136, ragged),
        ]:
            a, b = operand(target, (m, k), left), operand(target, (n, k), right)
            out = target.put(normal((m, n)))  # initcheck takes what TMA stores for unwritten
            check_product(a, b.T, bias=target.put(normal(n)), out=out)
        for left, right, counts in ("fp8", "fp8_block", [0, 290, 7, 0]), (None, "mxfp4", [3, 0, 1, 9]):
            w, m = operand(target, (4, 136, 320), right), sum(counts) + 3
            a, out = operand(target, (m, 320), left), target.put(normal((m, 136)))
            check_groups(target, a, w, counts, bias=normal((4, 136)), out=out)
            a, out = operand(target, (4, m, 320), left), target.put(normal((4, m, 136)))
            check_masked(target, a, w, counts, out=out)
        check_ranges(target, "fp8", "fp8", n=201)  # whose result TMA does not store


def run_products_of_few_rows(tool):
    gpu, ragged = get("gpu"), 1120 if tool == ComputeSanitizerTool.INITCHECK else 1101
    for left, right, m, n, k in [
        ("fp8", "fp8_block", 3, 200, ragged),
        (None, None, 1, 2300, 4096),
        (None, "int4", 1, 20_000, 1024),
        (None, "uint4", 7, 5000, 5120),
        (None, "nvfp4", 13, 2300, ragged),
    ]:
        a, b = operand(gpu, (m, k), left), operand(gpu, (n, k), right)
        check_product(a, b.T, bias=gpu.put(normal(n)))
        if right:
            check_product(a, b.freeze().T)
    w = operand(gpu, (40, 72, 320), "mxfp4")
    check_groups(gpu, operand(gpu, (20, 320), None), w, [0, 11, 1] + [0] * 36 + [2], bias=normal((40, 72)))
    check_masked(
        gpu, operand(gpu, (40, 12, 320), None), w, np.arange(40) % 13, out=gpu.put(normal((40, 12, 72)))
    )


def run_layers(tool):
    gpu = get("gpu")
    for scheme, rows, shape in (None, 3, (140, 200)), ("int4", 1, (9000, 1536)), ("nvfp4", 13, (172, 512)):
        check_linear(gpu, uneven((rows, shape[1])), layer_of(shape, scheme), GPT_OSS)
    check_route(gpu, normal((5, 37), np.float32), 3, renormalize=False)
    check_layer(gpu, "mxfp4", 3, 20, GPT_OSS)
    with get("gpu89").active() as ada:  # initcheck takes what TMA stores for unwritten
        check_layer(ada, "mxfp4", 400, 5, GPT_OSS)
    check_plain(gpu, 80, BF16, normalizes=True)
    for scheme in "fp8_row", "uint4":
        check_quantized(gpu, scheme)
        check_embed(gpu, scheme, 133)
    check_sample(gpu, 6001)


def run_attention(tool):
    """In one CTA, in clusters, in splits, and as a prompt."""
    gpu = get("gpu")
    for scheme, tokens, each in (None, 3, 4), ("fp8_row", 1, 40), ("uint4", 2, 700), ("nvfp4", 200, 20):
        options = {"rotation": Rotation(seed=1)} if scheme else {}
        k, v = (cache((2 * each, 16, 2, 64), scheme, seed=seed, **options) for seed in (1, 2))
        pages = {"lengths": np.int32([each * 16 - 3, 21]), "page_table": shuffled_pages(2, each, 2 * each)}
        check_attention(gpu, normal((2, tokens, 14, 64)), k, v, **pages, sinks=normal(14))
    x = normal((3, 2, 64))
    assert_same_bits(x[::-1], cuquant.write_rows(gpu.put(x), gpu.put(np.array([2, 1, 0])), gpu.put(x)))


@pytest.mark.parametrize("tool", ComputeSanitizerTool)
@pytest.mark.parametrize(
    "run",
    [
        run_casts_and_rotations,
        run_producers,
        run_products_of_few_rows,
        run_layers,
        run_attention,
    ],
)
def test_the_kernels_are_clean(cupy, run, tool, request):
    compute_sanitizer(tools_to_check=[tool])(run)(tool, request=request)


@pytest.mark.parametrize("tool", ComputeSanitizerTool)
@pytest.mark.parametrize("place", ["gpu", "gpu89", "gpu80", "gpu75"])
def test_the_products_are_clean(cupy, place, tool, request):
    compute_sanitizer(tools_to_check=[tool])(run_products)(tool, place, request=request)
