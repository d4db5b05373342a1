"""How many kernels and launches a plan needs, and that they fit the GPU."""

import itertools

import pytest

from cuquant import Scheme
from cuquant._formats.dtypes import FLOAT32
from cuquant._formats.matrices import ORDERS, Transform, order_of
from cuquant._formats.schemes import SCHEMES
from cuquant._ops import (
    Hadamard,
)
from cuquant._spec import Spec

from ..support.checks import BF16
from ..support.plans import (
    FLOAT16,
    SHARED_KB,
    attention_launches,
    down_columns,
    gpu_of,
    launches,
    producers,
    product,
    quantizing,
    round_trip,
)
from ..support.strategies import SIDES


@pytest.mark.parametrize(("rows", "count"), [(1, 1), (16, 1), (17, 2)])
def test_one_scale_for_one_tile_is_one_launch(rows, count):
    cast, x = quantizing("fp8_tensor"), Spec.dense((rows, 1024), BF16)
    assert sum(launch.ctas > 0 for launch in launches(gpu_of(90), cast, x)) == count


@pytest.mark.parametrize("width", [24, 137, 7168, 65536, 100_000])
def test_a_new_row_count_needs_no_new_kernel(width):
    def kernels(rows):
        x, gpu = Spec.dense((*rows, width), BF16), gpu_of(90)
        plans = [
            round_trip(gpu, Scheme(block=block), x) for block in [None, *itertools.product(SIDES, SIDES)]
        ]
        experts = Spec.dense((3, *rows, 2 * width), BF16)
        for layout, block, masked in itertools.product(
            ["column", "packed"], [(1, 128), (128, 128)], [False, True]
        ):
            plans.append(round_trip(gpu, Scheme("e4m3", block, "pow2"), experts, layout, True, masked))
        for scheme in SCHEMES.values() if width in (7168, 65536) else ():
            plans += [round_trip(gpu, scheme, x, block=block, seed=1) for block in (None, 32, width)]
        plans += [
            launches(gpu, Hadamard(Transform(order, 0), 1.0), x) for order in (1, 12, 40) if width < 10_000
        ]
        return [[launch.kernel for launch in plan] for plan in plans]

    first = kernels([1])
    for rows in [2], [3], [128], [1001], [70_000], [5, 7]:
        assert kernels(rows) == first


@pytest.mark.parametrize("arch", SHARED_KB)
@pytest.mark.parametrize("width", [128, 2048, 5120, 7168, 11008, 14336])
def test_a_producer_is_one_kernel_for_all_row_counts(arch, width):
    plans = [[launch.kernel for launch in producers(gpu_of(arch), rows, width)] for rows in (1, 3, 70_000)]
    assert len(plans[0]) == 5
    assert plans[0] == plans[1] == plans[2]


@pytest.mark.parametrize("arch", SHARED_KB)
@pytest.mark.parametrize(("n", "k"), [(576, 7168), (4096, 7168), (28672, 4096), (50257, 768)])
@pytest.mark.parametrize("pair", [("fp8", "fp8_block"), (None, "int4")], ids=str)
def test_a_layer_has_a_handful_of_kernels_for_all_row_counts(arch, n, k, pair):
    counts = [5, *range(1, 300, 7), *range(300, 20_000, 397)]
    plans = [product(gpu_of(arch), *pair, m, n, k, FLOAT16) for m in counts]
    launches = [launch for plan in plans for launch in plan]
    assert all(launch.shared_bytes <= gpu_of(arch).shared_bytes for launch in launches)
    beside = {"add_pieces"} | ({"dequantize"} if arch == 80 and pair[0] else set())
    assert all(sum(launch.kernel.name not in beside for launch in plan) == 1 for plan in plans)
    assert len({launch.kernel for launch in launches if launch.kernel.name not in beside}) <= 8


@pytest.mark.parametrize("batches", [((64, 8), (1, 8)), ((4, 8, 2), (4, 8, 1)), ((8,), (64, 8))], ids=str)
def test_a_broadcast_operand_is_not_copied(batches):
    assert len(product(gpu_of(90), "fp8", "fp8_block", 16, batches=batches)) == 1


@pytest.mark.parametrize("largest", [1, 3, 6])
def test_a_products_clusters_are_within_the_devices_largest(largest):
    gpu = gpu_of(90)._replace(largest_cluster=largest)
    sizes = {
        launch.cluster for m in (64, 256, 4096) for launch in product(gpu, "fp8", "fp8_block", m, 576, 16384)
    }
    assert max(sizes) <= largest < 2 * max(sizes)


def test_batches_become_rows_only_as_far_as_an_int_counts():
    (launch,) = product(gpu_of(90), "fp8_row", "fp8_row", 32769, 128, 16, batches=((65536,), ()))
    assert launch.maps[0].shape == (65536, 32769, 16)


@pytest.mark.parametrize("arch", [80, 89, 90])
@pytest.mark.parametrize("right", SCHEMES)
def test_no_weight_is_dequantized_into_memory(arch, right):
    assert len(product(gpu_of(arch), None, right, 16)) == 1
    assert [launch.kernel.name for launch in product(gpu_of(arch), "mxfp4", right, 16)].count(
        "dequantize"
    ) == 1


@pytest.mark.parametrize("counts", [(8, 16, 64, 128, 4096), (3, 9, 1001)], ids=["aligned", "odd"])
def test_nor_does_a_new_number_of_columns(counts):
    specs = [Spec.dense((count, 256), BF16, order=(1, 0)) for count in counts]
    assert len({launch.kernel for x in specs for launch in launches(gpu_of(90), down_columns(128), x)}) == 1


@pytest.mark.parametrize("arch", SHARED_KB)
def test_transforms_keep_within_shared_memory(arch):
    gpu = gpu_of(arch)
    for order, log, dtype in itertools.product([*ORDERS, 40], range(21), [BF16, FLOAT32]):
        if (width := order << log) <= 2**20:
            x = Spec.dense((5, width), dtype)
            plan = launches(gpu, Hadamard(Transform(order, width), 1.0), x)
            ctas = 8 if arch >= 90 and order == 1 else 1
            assert len(plan) == (1 if 4 * width <= ctas * gpu.shared_bytes else 2)
            cast = launches(gpu, quantizing("fp8", transform=Transform(order, width)), x)
            assert len(cast) == 1 or 4 * width + 2048 > gpu.shared_bytes
            assert all(launch.shared_bytes <= gpu.shared_bytes for launch in plan + cast)


@pytest.mark.parametrize("arch", SHARED_KB)
@pytest.mark.parametrize("dtype", [BF16, FLOAT32], ids=str)
def test_columns_take_one_launch_where_a_sector_of_each_row_fits(arch, dtype):
    gpu = gpu_of(arch)
    for block in (order << log for order in (1, 12, 20, 28) for log in range(1, 14)):
        plan = launches(gpu, down_columns(block), Spec.dense((1000, block), dtype, order=(1, 0)))
        # A cluster of eight takes two sectors.
        room = gpu.shared_bytes * (4 if arch >= 90 and order_of(block) == 1 else 1)
        strips = arch >= 80 and dtype == BF16 and order_of(block) == 1 and 32 * block <= gpu.shared_bytes
        assert (len(plan) == 1) == (strips or 4 * block * 32 // dtype.itemsize <= room)
        assert all(launch.shared_bytes <= gpu.shared_bytes for launch in plan)


@pytest.mark.parametrize(
    ("batch", "tokens", "keys", "names"),
    [
        (1, 1, 2048, ["warp_attention"]),
        (64, 1, 8192, ["warp_attention", "merge_splits"]),
        (1, 4096, 4096, ["gather_cache", "hopper_attention"]),
        (64, 32, 2**17, ["warp_attention", "merge_splits"]),
        (1, 32, 2**20, ["warp_attention", "merge_splits"]),
    ],
)
def test_attention_keeps_the_gpu_busy_in_few_launches(batch, tokens, keys, names):
    planned = attention_launches(gpu_of(90), "fp8_row", batch, tokens, keys)
    assert [launch.kernel.name for launch in planned] == names
    assert max(launch.ctas for launch in planned) >= 64
