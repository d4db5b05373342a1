"""What is particular to the product for GPUs without wgmma: its tiles, and the division of its last wave."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest

from cuquant import dequantize, matmul, to_numpy
from cuquant._formats.dtypes import FLOAT32
from cuquant._formats.schemes import SCHEMES
from cuquant._launch import Gpu
from cuquant._ops import planned
from cuquant._ops.matmul import few_rows, mma_sync
from cuquant._ops.matmul.mma_sync import Tiles

from ..support import targets
from ..support.checks import BF16, normal
from ..support.plans import FLOAT16, gpu_of, multiplying, product
from ..support.products import assert_product, check_groups, check_product, operand

PAIRS = [(None, None), (None, "uint4"), (None, "nvfp4"), ("int8_row", "int8_row"), ("fp8", "fp8_block")]

CARDS = {
    "T4": Gpu(75, 40, 64 * 1024),
    "A100": Gpu(80, 108, 163 * 1024),
    "RTX 3090": Gpu(86, 82, 99 * 1024),
    "L4": Gpu(89, 58, 99 * 1024),
    "B200": Gpu(100, 148, 227 * 1024),
    "RTX 5090": Gpu(120, 170, 99 * 1024),
}


def names(launches):
    return [launch.kernel.name for launch in launches]


@pytest.fixture(params=["cpu89", "gpu89", "gpu80"])
def older(request):
    with targets.get(request.param).active() as target:
        target.backend._program.cache_clear()
        yield target
        target.backend._program.cache_clear()


@pytest.mark.sampled("cpu89", "gpu80")
@pytest.mark.parametrize("tiles", [(32, 4, 3, 3), (64, 4, 2, 2), (64, 8, 3, 1), (128, 8, 2, 1)], ids=str)
@pytest.mark.parametrize(("left", "right"), PAIRS, ids=str)
def test_any_tiles_give_the_product(older, left, right, tiles):
    with (
        mock.patch.object(mma_sync, "choose_tiles", return_value=Tiles(*tiles)),
        mock.patch.object(few_rows, "takes", return_value=False),
    ):
        a, b = operand(older, (2, tiles[0] + 3, 1400), left), operand(older, (2, 264, 1400), right)
        check_product(a, b.mT if right else b.swapaxes(1, 2), bias=older.put(normal(264)))


@pytest.mark.parametrize(("left", "right"), [(None, "int4"), ("int8_row", "int8_row")], ids=str)
@pytest.mark.parametrize(("m", "n"), [(40, 130), (40, 8 * 128 + 4), (250, 600), (250, 1100)])
def test_a_divided_last_wave_gives_the_product(older, left, right, m, n):
    k = 2560
    assert names(product(older.backend.gpu, left, right, m, n, k)) == ["mma_sync", "add_pieces"]
    check_product(operand(older, (m, k), left), operand(older, (n, k), right).T, bias=older.put(normal(n)))


@pytest.mark.parametrize("place", ["jaxcpu89", "jaxgpu89"])
@pytest.mark.parametrize(("left", "right"), [(None, "int4"), ("fp8", "fp8_block")], ids=str)
def test_jax_runs_the_products_of_older_gpus(place, left, right):
    with targets.get(place).active() as target:
        weights = operand(target, (300, 2560), right)
        for rows in 3, 250:
            check_product(operand(target, (rows, 2560), left), weights.T, bias=target.put(normal(300)))
        experts = operand(target, (3, 136, 256), right)
        check_groups(target, operand(target, (90, 256), left), experts, [70, 0, 17])


def test_tiles_that_share_their_weights_are_divided_at_the_same_steps():
    gpu, tiles = CARDS["A100"], Tiles(128, 8, 3, 1)
    of_512_rows = mock.Mock(counts=None, ranges=None, steps=64, **{"a.rows": 512})
    stream_k = mma_sync.divide_last_wave(of_512_rows, tiles, jobs=4 * 16, room=gpu.multiprocessors)
    assert (stream_k.gang, stream_k.ctas) == (4, gpu.multiprocessors)


def test_whole_waves_are_not_divided():
    gpu = gpu_of(89)
    (launch,) = product(gpu, None, "int4", 128 * gpu.multiprocessors, n=4096)
    assert launch.ctas % gpu.multiprocessors == 0


@pytest.mark.parametrize("card", CARDS)
def test_tiles_and_their_pieces_fit_real_cards(card):
    gpu, k = CARDS[card], 7168
    pairs = [*PAIRS, *((None, scheme) for scheme in SCHEMES)]
    for pair, m, n in itertools.product(pairs, (17, 64, 200, 500), (264, 4096, 28672)):
        operation, inputs = multiplying(*pair, m, n, k, FLOAT16)
        plan = planned(operation, gpu, inputs | operation.results(inputs))
        assert next(name for name in names(plan.launches) if name != "dequantize") == "mma_sync"
        assert all(launch.shared_bytes <= gpu.shared_bytes for launch in plan.launches)
        widened_rows = [n, m][: names(plan.launches).count("dequantize")]
        pieces_bytes = sum(plan.temporaries) - sum(widened_rows) * k * FLOAT16.itemsize
        assert 0 <= pieces_bytes <= 256 * 1024 * gpu.multiprocessors


@pytest.mark.parametrize(
    ("left", "dtype", "kernel"),
    [
        (None, FLOAT16, "mma_sync"),
        (None, BF16, "fallback"),
        (None, FLOAT32, "fallback"),
        ("fp8", BF16, "fallback"),
    ],
    ids=str,
)
def test_turing_decodes_weights_only_beside_float16(left, dtype, kernel):
    working = FLOAT16 if dtype == FLOAT16 else BF16
    operation, inputs = multiplying(left, "int4", 64, dtype=dtype)
    plan = planned(replace(operation, working=working), CARDS["T4"], inputs | operation.results(inputs))
    assert kernel in names(plan.launches)
    assert ("dequantize" in names(plan.launches)) == (kernel == "fallback")


@pytest.mark.parametrize("place", ["cpu80", "gpu80"])
def test_many_rows_of_fp8_are_widened_once_where_tensor_cores_lack_it(place):
    with targets.get(place).active() as target:
        assert "dequantize" in names(product(target.backend.gpu, "fp8", "fp8_block", 256, 40, 256))
        assert "dequantize" not in names(product(target.backend.gpu, "fp8", "fp8_block", 255, 40, 256))
        a, w = operand(target, (260, 256), "fp8"), operand(target, (40, 256), "fp8_block")
        rounded_a, rounded_w = (to_numpy(dequantize(side, BF16)) for side in (a, w))
        assert_product(matmul(a, w.T), rounded_a, rounded_w.T)
