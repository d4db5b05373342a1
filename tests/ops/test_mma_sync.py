"""What is particular to the product for GPUs without wgmma: its tiles, and the division of its last wave."""

from unittest import mock

import pytest

from cuquant import dequantize, matmul, to_numpy
from cuquant._ops.matmul import few_rows, mma_sync
from cuquant._ops.matmul.mma_sync import Tiles

from ..support import targets
from ..support.checks import BF16, normal
from ..support.plans import gpu_of, product
from ..support.products import assert_product, check_product, operand

PAIRS = [(None, None), (None, "uint4"), (None, "nvfp4"), ("int8_row", "int8_row"), ("fp8", "fp8_block")]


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
@pytest.mark.parametrize("n", [130, 8 * 128 + 4])
def test_a_divided_last_wave_gives_the_product(older, left, right, n):
    m, k = 40, 2560
    assert names(product(older.backend.gpu, left, right, m, n, k)) == ["mma_sync", "add_pieces"]
    check_product(operand(older, (m, k), left), operand(older, (n, k), right).T, bias=older.put(normal(n)))


def test_whole_waves_are_not_divided():
    gpu = gpu_of(89)
    (launch,) = product(gpu, None, "int4", 128 * gpu.multiprocessors, n=4096)
    assert launch.ctas % gpu.multiprocessors == 0


@pytest.mark.parametrize("place", ["cpu80", "gpu80"])
def test_many_rows_of_fp8_are_widened_once_where_tensor_cores_lack_it(place):
    with targets.get(place).active() as target:
        assert "dequantize" in names(product(target.backend.gpu, "fp8", "fp8_block", 512, 40, 256))
        assert "dequantize" not in names(product(target.backend.gpu, "fp8", "fp8_block", 256, 40, 256))
        a, w = operand(target, (520, 256), "fp8"), operand(target, (40, 256), "fp8_block")
        rounded_a, rounded_w = (to_numpy(dequantize(side, BF16)) for side in (a, w))
        assert_product(matmul(a, w.T), rounded_a, rounded_w.T)
