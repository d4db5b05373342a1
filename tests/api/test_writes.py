"""A write leaves every array that shares its memory true and reaches its source, or it is refused."""

import copy
import operator
import pickle

import numpy as np
import pytest

from cuquant import Quantized, Rotation, Scheme, matmul, quantize, rms_norm, stack, write_rows
from cuquant._api import sharing

from ..support import targets
from ..support.checks import assert_same_bits, normal, values


@pytest.fixture(params=["numpy", "gpu"])
def put(request):
    return targets.get(request.param).put


@pytest.mark.parametrize("function", [quantize, rms_norm])
def test_a_rotation_cannot_change_under_a_view(put, function):
    x, rotation = put(normal((4, 128))), Rotation(seed=1)
    q = quantize(x)
    before = values(q)
    with pytest.raises(ValueError, match="its rotation cannot change"):
        function(x[:2], scheme="fp8", rotation=rotation, out=q[:2])
    earlier = q.T
    with pytest.raises(ValueError, match="its rotation cannot change"):
        function(x, scheme="fp8", rotation=rotation, out=q)
    assert_same_bits(before, values(earlier.T))
    del earlier
    assert function(x, scheme="fp8", rotation=rotation, out=q).rotation == Rotation(128, seed=1)


def test_nor_can_the_mask_the_axis_or_the_width(put):
    x, counts = put(normal((2, 8, 8))), put(np.int32([8, 3]))
    q = quantize(x, "int4", masked_m=counts)
    quantize(x[1:], "int4", masked_m=counts[1:], out=q[1:])
    for name, values_given, options in [
        ("masked_m", x[1:], {"masked_m": counts[:1]}),
        ("masked_m", x[1:], {}),
        ("axis", x[1:], {"masked_m": counts[1:], "axis": 1}),
        ("width", x[1:, :, :7], {"masked_m": counts[1:]}),
    ]:
        with pytest.raises(ValueError, match=f"its {name} cannot change"):
            quantize(values_given, "int4", out=q[1:], **options)


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda tree: pickle.loads(pickle.dumps(tree))])
def test_copies_of_a_view_and_its_source_share_nothing(put, copier):
    q = quantize(put(normal((4, 64))), "nvfp4")
    whole, part, turned = copier([q, q[:2], q.T])
    quantize(put(100 * normal((4, 64), np.float32)), "nvfp4", rotation=Rotation(), out=whole)
    assert_same_bits(values(q)[:2], values(part))
    assert_same_bits(values(q).T, values(turned))


def test_a_cache_that_is_partly_read_only_is_not_half_written():
    cache = quantize(normal((4, 64)))
    before, cache.scales.flags.writeable = values(cache), False
    with pytest.raises(ValueError, match=r"cache\.scales must be writable"):
        write_rows(cache, np.arange(4), normal((4, 64), seed=1))
    assert_same_bits(before, values(cache))


@pytest.mark.parametrize(
    ("scheme", "index"),
    [("nvfp4", np.s_[:2]), ("fp8_tensor", np.s_[:2]), ("fp8_row", np.s_[:, :32]), ("fp8", np.s_[:, :32])],
)
def test_writing_to_a_slice_never_spoils_the_rest(scheme, index):
    q = quantize(normal((4, 64)), scheme)
    before = values(q)
    for part in q[index], q[index][...], q[index].T.T:
        with pytest.raises(ValueError, match="write_rows"):
            quantize(100 * normal(part.shape, np.float32), scheme, out=part)
    quantize(normal(part.shape, seed=1), scheme, out=copy.deepcopy(part))
    assert_same_bits(before, values(q))


@pytest.mark.parametrize("block", [None, (1, 1)], ids=str)
def test_writing_to_a_slice_never_spoils_the_rest_of_a_byte(block):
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
    ("scheme", "options", "take"),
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
def test_a_slice_that_copies_is_written_only_once_its_source_is_gone(put, scheme, options, take):
    def overwrite(written, size):
        x = put(size * normal(written.shape, np.float32, seed=1))
        quantize(x, scheme, out=written, **options)
        assert_same_bits(values(quantize(x, scheme, **options)), values(written))

    q = quantize(put(normal((3, 4, 64), np.float32)), scheme, **options)
    part = take(q)
    before = values(part)
    with pytest.raises(ValueError, match="would not reach"):
        overwrite(part, 0.01)
    overwrite(q, 100)
    assert_same_bits(before, values(part))
    del q
    overwrite(part, 0.01)


@pytest.mark.parametrize("layout", ["column", "packed", "swizzled"])
def test_a_new_layout_and_the_old_never_spoil_each_other(library, layout):
    x, rows = (
        library.put(normal((4, 64), np.float32) * np.float32([1, 4, 16, 64])[:, None]),
        np.int32([3, 2, 1, 0]),
    )
    q, rows = quantize(x, "mxfp8"), library.put(rows)
    before, other = values(q), q.with_layout(layout)
    if "jax" not in library.name:
        for cache in other, other[:], other.with_layout("row"):
            with pytest.raises(ValueError, match="deepcopy"):
                write_rows(cache, rows, x)
            with pytest.raises(ValueError, match="deepcopy"):
                quantize(x, "mxfp8", layout=cache.layout, out=cache)
    assert_same_bits(before[::-1], values(write_rows(copy.deepcopy(other), rows, x)))
    assert_same_bits(before, values(q))
    assert_same_bits(before[::-1], values(write_rows(q, rows, x)))
    assert_same_bits(before, values(other))


def test_a_slice_with_scales_of_its_own_can_be_written():
    x = normal((2, 4, 64), np.float32)
    for q, index, options in [
        (quantize(x * 0), np.s_[:, 1:3], {}),
        (stack([quantize(entry * 0, "nvfp4") for entry in x]), 1, {}),
        (shared := quantize(x * 0, "nvfp4", tensor_scale=0.01), 1, {"tensor_scale": shared.tensor_scale}),
    ]:
        quantize(x[index], q.scheme, out=q[index], **options)
        assert_same_bits(values(quantize(x[index], q.scheme, **options)), values(q)[index])


def test_nothing_writes_to_frozen_memory(put):
    x, rows = put(normal((4, 128))), put(np.int32([1]))
    q = quantize(x, "int4")
    earlier, before = q[:2], values(q)
    assert q.freeze() is q
    for frozen in q, earlier, q[2:], q.T.T, copy.copy(q):
        for write in (
            lambda out: quantize(-x[: len(out)], "int4", out=out),
            lambda out: rms_norm(x[: len(out)], scheme="int4", out=out),
            lambda out: write_rows(out, rows, x[:1]),
        ):
            with pytest.raises(ValueError, match="is frozen"):
                write(frozen)
    assert_same_bits(before, values(q))


def test_freezing_a_view_freezes_its_source(put):
    x = put(normal((4, 128)))
    q = quantize(x)
    q[:2].freeze()
    with pytest.raises(ValueError, match="is frozen"):
        quantize(x, out=q)


def test_copies_of_a_frozen_array_are_not_frozen(put):
    x = put(normal((4, 128)))
    q = quantize(x).freeze()
    before = values(q)
    for free in copy.deepcopy(q), pickle.loads(pickle.dumps(q)), stack([q, q])[0]:
        assert_same_bits(values(quantize(-x)), values(quantize(-x, out=free)))
    assert_same_bits(before, values(q))


def test_freezing_does_nothing_in_jax():
    jax = pytest.importorskip("jax")
    q = quantize(jax.numpy.asarray(normal((4, 128))))
    assert q.freeze() is q
    assert_same_bits(values(q), values(jax.jit(lambda q: q.freeze())(q)))


def test_frozen_memory_is_known_by_its_address(put):
    jax = pytest.importorskip("jax")
    x = put(normal((4, 128), np.float32))
    q = quantize(x).freeze()
    before = values(q)
    for write in (
        lambda: quantize(-x, out=Quantized(q.codes, q.scales, "fp8")),
        lambda: quantize(-x[0], out=jax.tree.map(lambda a: a[0], q)),
        lambda: write_rows(Quantized(q.codes, q.scales, "fp8"), put(np.int32([1])), x[:1]),
        lambda: matmul(x, x[:1].T, out=q.scales),
    ):
        with pytest.raises(ValueError, match="is frozen"):
            write()
    assert_same_bits(before, values(q))


def test_other_parts_of_an_allocation_are_not_frozen_and_nothing_outlives_its_array(put):
    x, codes, scales = (
        put(normal((2, 128))),
        put(np.zeros((4, 128), np.int8)),
        put(np.ones((4, 1), np.float32)),
    )
    frozen = Quantized(codes[:2], scales[:2], "int8").freeze()
    quantize(x, "int8", out=Quantized(codes[2:], scales[2:], "int8"))
    assert not values(frozen).any()
    del frozen
    assert values(quantize(x, "int8", out=Quantized(codes[:2], scales[:2], "int8"))).any()


def test_a_frozen_array_that_is_given_other_arrays_is_not_read_early(put):
    q, other = (quantize(put(normal((4, 128)))) for _ in range(2))
    assert sharing.is_frozen(q.freeze().T)
    q.scales = other.scales
    assert not sharing.is_frozen(q.T)


def test_what_jaxs_tree_functions_build_from_views_is_a_view(put):
    jax = pytest.importorskip("jax")
    x = put(normal((4, 128)))
    q = quantize(x)
    alias, free = jax.tree.map(lambda a: a[:2], q), jax.tree.map(lambda a: a.copy(), q)
    for out in q, alias:
        with pytest.raises(ValueError, match="its rotation cannot change"):
            quantize(x[: len(out)], rotation=Rotation(), out=out)
    assert quantize(x, rotation=Rotation(), out=free).rotation == Rotation(128)


def test_a_view_is_not_left_to_saturate_in_float16(put):
    q = quantize(put(normal((4, 128), np.float16)))
    with pytest.raises(ValueError, match="its dtype cannot change"):
        quantize(put(normal((2, 128), np.float32) * 1e6), out=q[:2])


def test_a_broadcast_tensor_scale_is_still_shared_after_a_second_slice(put):
    x = put(normal((2, 3, 4, 32)))
    q = Quantized(quantize(x, "fp8_tensor").codes, put(np.float32([1, 2])), "fp8_tensor")
    with pytest.raises(ValueError, match="shares scales or codes"):
        quantize(x[0, 1], "fp8_tensor", out=q[0][1])
