"""Casting along rows and down columns at once, and the product that sums the result by groups."""

import numpy as np
import pytest
from hypothesis import strategies as st

from cuquant import Scheme, _backends, quantize, to_numpy
from cuquant._api.products import multiply_in_ranges
from cuquant._formats.dtypes import FLOAT32
from cuquant._formats.schemes import SCHEMES
from cuquant._ops import BothWays
from cuquant._ops.matmul import tilings
from cuquant._reference import experts

from ..support import strategies
from ..support.checks import assert_same_bits
from ..support.products import _assert_sums, exact, operand, tiled, uneven
from ..support.properties import for_all

SIDES = st.sampled_from([16, 32, 64, 128])


def check_both_ways(target, x, along, down, sizes=None, height=0):
    cast, inputs, columns = BothWays(along, down, height), {"x": target.put(x)}, x
    assert cast.is_one_pass
    if sizes is not None:
        inputs["slabs"] = target.put(experts.slabs(np, np.array(sizes), len(x), height)[0])
        groups = np.split(x, np.cumsum(sizes))
        columns = np.concatenate(
            [np.pad(g, [(0, -len(g) % height if len(g) else height), (0, 0)]) for g in groups]
        )
        columns = np.pad(columns, [(0, len(inputs["slabs"]) * height - len(columns)), (0, 0)])
    first, second = quantize(x, along), quantize(columns, down, axis=-2)
    wanted = first.codes, first.scales, second.codes, second.scales
    for want, got in zip(wanted, _backends.run(cast, inputs), strict=True):
        assert_same_bits(want, got)


@pytest.mark.sampled("cpu90", "cpu75")
@pytest.mark.parametrize("shape", [(256, 384), (2, 131, 150)], ids=str)
@pytest.mark.parametrize("scheme", ["fp8", "fp8_block", "fp8_tensor", "mxfp8_up"])
def test_it_is_the_two_casts(kernels, scheme, shape):
    x = uneven(shape)
    if scheme != "fp8_tensor":
        x[..., 5, 7], x[..., 130, 140], x[..., 20, :] = np.nan, np.inf, 0
    check_both_ways(kernels, x, SCHEMES[scheme], SCHEMES[scheme])


@st.composite
def pairs(draw):
    elements, rules = (
        st.sampled_from(["e4m3", "e5m2", "int8"]),
        st.sampled_from(["float32", "pow2", "bfloat16"]),
    )
    height, narrow = draw(SIDES), SIDES | st.just(1)
    blocks = (draw(st.sampled_from([1, height])), draw(narrow)), (draw(narrow), height)
    along, down = (Scheme(draw(elements), block, draw(rules)) for block in blocks)
    return (along, down) if BothWays(along, down).is_one_pass else (SCHEMES["fp8"], down)


@for_all(pairs(), st.tuples(st.integers(1, 300), st.integers(1, 300)), st.sampled_from(strategies.FLOATS))
def test_any_pair_of_blocks(kernels, pair, shape, dtype):
    check_both_ways(kernels, uneven(shape, dtype), *pair)


@pytest.mark.parametrize(("scheme", "height"), [("fp8", 128), ("mxfp8_up", 256)])
def test_each_group_has_blocks_of_its_own(kernels, scheme, height):
    sizes = [0, 131, 3, 0, 256, 0]
    x = uneven((sum(sizes) + 9, 144))
    x[sum(sizes) :] = np.nan
    check_both_ways(kernels, x, SCHEMES[scheme], SCHEMES[scheme], sizes, height)


def check_ranges(target, left, right, m=136, n=200):
    ranges = np.int32([[0, 256], [256, 1536], [1536, 1792], [2048, 2560]])
    a, b = operand(target, (m, 2816), left), operand(target, (n, 2816), right)
    got, x, y = to_numpy(multiply_in_ranges(a, b.T, target.put(ranges), FLOAT32)), exact(a), exact(b.T)
    for sums, (first, end) in zip(got, ranges, strict=True):
        _assert_sums(sums, a, b.T, x[:, first:end], y[first:end], 0)


@pytest.mark.tensor_cores
@pytest.mark.sampled("cpu89", "cpu75")
@pytest.mark.parametrize(
    ("left", "right"), [("fp8", "fp8"), (None, None), ("nvfp4", "nvfp4"), (None, "mxfp8")]
)
def test_each_batch_sums_its_own_range(kernels, left, right):
    check_ranges(kernels, left, right, m=24 if kernels.name.startswith("cpu") else 136)


@pytest.mark.parametrize("place", ["cpu90", "gpu"])
@pytest.mark.parametrize("tiling", [(128, False, 2, 1), (256, False, 2, 1, True)], ids=str)
def test_ctas_that_share_an_operand_take_ranges(place, tiling):
    with tiled(place, tilings.TileConfig(*tiling)) as target:
        check_ranges(target, "fp8", "fp8")
