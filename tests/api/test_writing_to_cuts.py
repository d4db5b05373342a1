"""Writes to a cut or a new layout, which must never spoil the array that it came from."""

import copy
import operator

import numpy as np
import pytest

from cuquant import Scheme, quantize, stack, write_rows

from ..support import targets
from ..support.checks import assert_same_bits, normal, values


@pytest.mark.parametrize(
    ("scheme", "index"),
    [("nvfp4", np.s_[:2]), ("fp8_tensor", np.s_[:2]), ("fp8_row", np.s_[:, :32]), ("fp8", np.s_[:, :32])],
)
def test_writing_to_a_cut_never_spoils_the_rest(scheme, index):
    q = quantize(normal((4, 64)), scheme)
    before = values(q)
    for cut in q[index], q[index][...], q[index].T.T:
        with pytest.raises(ValueError, match="write_rows"):
            quantize(100 * normal(cut.shape, np.float32), scheme, out=cut)
    quantize(normal(cut.shape, seed=1), scheme, out=copy.deepcopy(cut))
    assert_same_bits(before, values(q))


@pytest.mark.parametrize("block", [None, (1, 1)], ids=str)
def test_writing_to_a_cut_never_spoils_the_rest_of_a_byte(block):
    x, scheme = normal((4, 7), np.float32), Scheme("e2m1", block)
    q = quantize(x, scheme)
    before, options = values(q), {} if block else {"tensor_scale": q.scales}
    with pytest.raises(ValueError, match="share"):
        quantize(x[:, :5], scheme, out=q[:, :5], **options)
    with pytest.raises(ValueError, match="share"):
        write_rows(q[:, :5], np.arange(4), x[:, :5])
    write_rows(q[:, 2:], np.arange(4), x[:, 2:])  # the rest of this byte is padding
    assert_same_bits(before, values(q))


@pytest.mark.parametrize(
    ("scheme", "options", "cut"),
    [
        *[
            (scheme, {}, operator.itemgetter(index))
            for scheme in ("nvfp4", "fp8_tensor", Scheme(block=(None, 1)))
            for index in ([1, 2], np.s_[:, [0, 1], :32], np.s_[1, np.array(2)])
        ],
        ("nvfp4", {"layout": "swizzled"}, operator.itemgetter(np.s_[:, 1:3])),
        ("nvfp4", {"layout": "swizzled"}, operator.itemgetter(np.s_[..., :21])),
        ("nvfp4", {"layout": "swizzled", "axis": 0}, operator.attrgetter("mT")),
        ("mxfp4", {"layout": "packed"}, operator.itemgetter(np.s_[..., :21])),
    ],
)
@pytest.mark.parametrize("place", ["numpy", "gpu"])
def test_a_cut_that_copies_shares_nothing(place, scheme, options, cut):
    put = targets.get(place).put
    q = quantize(put(normal((3, 4, 64), np.float32)), scheme, **options)
    part = cut(q)
    for written, other, size in (q, part, 100), (part, q, 0.01):
        before, x = values(other), put(size * normal(written.shape, np.float32, seed=1))
        quantize(x, scheme, out=written, **options)
        assert_same_bits(values(quantize(x, scheme, **options)), values(written))
        assert_same_bits(before, values(other))


@pytest.mark.parametrize("layout", ["column", "packed", "swizzled"])
def test_a_new_layout_never_spoils_the_old(library, layout):
    x, rows = library.put(normal((4, 64), np.float32)), library.put(np.int32([3, 2, 1, 0]))
    q = quantize(x, "mxfp8")
    before, other = values(q), q.with_layout(layout)
    if "jax" not in library.name:
        for cache in other, other[:], other.with_layout("row"):
            with pytest.raises(ValueError, match="deepcopy"):
                write_rows(cache, rows, x)
            with pytest.raises(ValueError, match="deepcopy"):
                quantize(x, "mxfp8", layout=cache.layout, out=cache)
        other = copy.deepcopy(other)
    assert_same_bits(before[::-1], values(write_rows(other, rows, x)))
    assert_same_bits(before, values(q))


def test_a_cut_with_scales_of_its_own_can_be_written():
    x = normal((2, 4, 64), np.float32)
    for q, index, options in [
        (quantize(x * 0), np.s_[:, 1:3], {}),
        (stack([quantize(entry * 0, "nvfp4") for entry in x]), 1, {}),
        (shared := quantize(x * 0, "nvfp4", tensor_scale=0.01), 1, {"tensor_scale": shared.tensor_scale}),
    ]:
        quantize(x[index], q.scheme, out=q[index], **options)
        assert_same_bits(values(quantize(x[index], q.scheme, **options)), values(q)[index])
