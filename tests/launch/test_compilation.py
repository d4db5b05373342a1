"""What is compiled, and when."""

import itertools
import subprocess
import sys
import threading

import numpy as np
import pytest

from cuquant import Gate, Scheme
from cuquant._backends import nvrtc
from cuquant._formats.dtypes import FLOAT32
from cuquant._formats.elements import ELEMENTS
from cuquant._formats.gates import ACTIVATIONS
from cuquant._formats.layouts import LAYOUTS
from cuquant._formats.matrices import ORDERS, Transform, order_of
from cuquant._formats.schemes import SCHEMES, factors_of
from cuquant._launch import Gpu
from cuquant._launch.source import KERNELS, source
from cuquant._ops import (
    CEIL_TO_POW2,
    COPY,
    BothWays,
    Cast,
    Dequantize,
    FakeQuantize,
    Hadamard,
    Matmul,
    Quantize,
    RmsNorm,
    WriteRows,
    planned,
)
from cuquant._ops.cast.cast import Prologue, ScaleChoice
from cuquant._ops.cast.norm import Norm
from cuquant._ops.matmul.groupings import DENSE, GROUPED, MASKED
from cuquant._spec import Spec

from ..support import targets
from ..support.checks import BF16
from ..support.properties import THOROUGH
from ..support.strategies import FLOATS, SIDES

FLOAT16 = np.dtype(np.float16)
SHARED_KB = {75: 64, 80: 163, 89: 99, 90: 227, 100: 227, 120: 99}


def gpu_of(arch):
    return Gpu(arch, 100, SHARED_KB[arch] * 1024)


def launches(gpu, operation, x=None, **inputs):
    inputs = {"x": x, **inputs} if x else inputs
    return planned(operation, gpu, inputs | operation.results(inputs)).launches


def quantizing(scheme, layout="row", order=None, seed=None, choice=None, **prologue):
    cast = Cast(SCHEMES.get(scheme, scheme), Prologue(**prologue), choice or ScaleChoice(), seed)
    return Quantize(cast, LAYOUTS[layout], order)


def round_trip(gpu, scheme, x, layout="row", gated=False, masked=False, block=None, seed=None):
    mask = {"masked_m": Spec.dense(x.shape[:-2], np.dtype(np.int64))} if masked else {}
    transform = block and Transform(order_of(block), block, seed=1)
    gate = ACTIVATIONS["silu_and_mul"] if gated else None
    there = quantizing(scheme, layout, gate=gate, seed=seed, transform=transform)
    results = {name.removeprefix("out."): spec for name, spec in there.results({"x": x, **mask}).items()}
    back = Dequantize(
        scheme, x.dtype, LAYOUTS[layout], transform=block and transform._replace(transposed=True)
    )
    return launches(gpu, there, x, **mask) + launches(gpu, back, **results, **mask)


def product(gpu, left, right, m, n=4096, k=7168, dtype=BF16, batches=((), ()), grouping=DENSE):
    inputs, readers = {}, []
    for side, scheme, rows in ("a", left, (*batches[0], m)), ("b", right, (*batches[1], n)):
        x, scheme = Spec.dense((*rows, k), dtype), SCHEMES.get(scheme, scheme)
        own = quantizing(scheme).results({"x": x}) if scheme else {"out": x}
        inputs |= {name.replace("out", side): spec for name, spec in own.items()}
        readers.append(scheme and Dequantize(scheme, FLOAT32))
    if grouping.counts:
        inputs[grouping.counts] = Spec.dense(batches[1], np.dtype(np.int32))
    return launches(gpu, Matmul(*readers, dtype, dtype, grouping), **inputs, bias=Spec.dense((n,), dtype))


def down_columns(block):
    return Hadamard(Transform(order_of(block), block, seed=1), 1.0, order=(1, 0))


def producers(gpu, rows, width):
    x, norm = Spec.dense((rows, width), BF16), Norm(1e-6, 1.0)
    narrow, wide = (Transform(order_of(block), block, seed=1) for block in (128, width))
    more = {"weight": Spec.dense((width,), FLOAT32), "residual": x}
    yield from launches(gpu, RmsNorm(norm), x, **more)
    for transform in narrow, wide:
        yield from launches(gpu, quantizing("fp8", norm=norm, transform=transform), x, **more)
    yield from launches(gpu, quantizing("fp8", gate=Gate("gelu", 7, beta=1, interleaved=True)), x)
    yield from launches(gpu, FakeQuantize(quantizing("fp8", transform=narrow).cast, unrotate=True), x)


def covering_launches(gpu):
    """Every file, PTX function, dtype, element, access and source of scales."""
    dense = Spec.dense
    rules = ["pow2"] * 4 + ["float16", "bfloat16"]
    for element, rule, dtype in zip(ELEMENTS, rules, [*FLOATS, BF16, FLOAT16, BF16], strict=True):
        yield from round_trip(gpu, Scheme(element, scale=rule), dense((4, 1024), dtype))
    yield from round_trip(gpu, SCHEMES["fp8_row"], dense((4, 1001), FLOAT16))
    yield from round_trip(gpu, Scheme(block=(None, 1)), dense((512, 128), BF16))
    yield from launches(gpu, quantizing("fp8_block"), dense((256, 256), BF16, order=(1, 0)))
    given_scale = quantizing("fp8_tensor", choice=ScaleChoice(tensor_scale=1.0))
    yield from launches(gpu, given_scale, dense((4, 64), np.dtype(np.float64)))
    yield from round_trip(gpu, Scheme(scale="pow2"), dense((4, 8, 1024), BF16), "packed", True, True)
    yield from round_trip(gpu, SCHEMES["fp8_tensor"], dense((4, 8, 1024), BF16), masked=True)
    yield from round_trip(gpu, SCHEMES["nvfp4"], dense((4, 1024), BF16), "swizzled", block=32, seed=1)
    yield from round_trip(gpu, SCHEMES["mxfp8"], dense((4, 576), FLOAT16), block=576)
    for scheme in SCHEMES["nvfp4"], SCHEMES["int4"], Scheme("uint4", None, "float16"):
        searching = quantizing(scheme, choice=ScaleChoice(search=factors_of(scheme)))
        yield from launches(gpu, searching, dense((4, 1024), BF16))
    yield from launches(gpu, down_columns(32), dense((64, 64), BF16, order=(1, 0)))
    for block in 2048, 8192:
        yield from launches(gpu, down_columns(block), dense((64, block), BF16, order=(1, 0)))
    columns = FakeQuantize(Cast(SCHEMES["fp8"], seed=1), order=(1, 0))
    yield from launches(gpu, columns, dense((64, 256), BF16, order=(1, 0)))
    yield from producers(gpu, 4, 2048)
    slabs = dense((3, 2), np.dtype(np.int32))
    yield from launches(gpu, BothWays(Scheme(), Scheme(), 128), dense((256, 256), BF16), slabs=slabs)
    yield from launches(gpu, CEIL_TO_POW2, dense((4, 64), FLOAT32))
    yield from launches(gpu, COPY, dense((4, 64), BF16))
    yield from round_trip(gpu, SCHEMES["uint4"], dense((4, 1024), FLOAT32), block=32, seed=1)
    x, rows = dense((4, 8, 128), BF16), dense((4,), np.dtype(np.int32))
    for cast in Cast(SCHEMES["fp8"]), Cast(SCHEMES["uint4"]):
        cache = {
            name.replace("out", "cache"): spec for name, spec in Quantize(cast).results({"x": x}).items()
        }
        yield from launches(gpu, WriteRows(cast), x, rows=rows, **cache)
    given = {"tensor_scale": dense((), FLOAT32), "tensor_zero_point": dense((), np.dtype(np.uint8))}
    cache = {"cache.codes": cache["cache.codes"]}
    yield from launches(gpu, WriteRows(Cast(Scheme("uint4", None))), x, rows=rows, **given, **cache)
    for order, width, dtype in [
        (1, 137, FLOAT16),
        (12, 48, FLOAT32),
        (40, 1280, BF16),
        (1, 65536, BF16),
        (1, 1 << 19, BF16),
    ]:
        yield from launches(gpu, Hadamard(Transform(order, 0), 1.0), dense((4, width), dtype))
    yield from product(gpu, Scheme("e5m2"), "fp8_block", 4096)
    yield from product(gpu, "int8_row", "int8_row", 64)
    yield from product(gpu, None, None, 32)
    yield from product(gpu, "fp8", Scheme("e5m2"), 1, k=1001)
    yield from product(gpu, None, "uint4", 8, k=2880)
    yield from product(gpu, None, "mxfp4", 4, k=2880, batches=((), (128,)), grouping=GROUPED)
    yield from product(gpu, None, "nvfp4", 4096, dtype=FLOAT16)
    yield from product(gpu, None, "int8", 32)
    yield from product(gpu, None, None, 16, dtype=FLOAT32)
    yield from product(gpu, "fp8", "fp8_block", 256, batches=((8,), (8,)), grouping=MASKED)
    yield from product(gpu, None, "mxfp4", 64, k=2880, batches=((), (32,)), grouping=GROUPED)


def need_nvrtc():
    try:
        import cupy

        cupy.cuda.nvrtc.getVersion()
    except (ImportError, RuntimeError) as error:
        targets.unavailable(f"no NVRTC: {error}")


def share_of(kernels, arch, nvrtc_version):
    """CI has NVRTC 12 and 13, which take turns. Each gets every file for one architecture or another."""
    turn = nvrtc_version + list(SHARED_KB).index(arch)
    products = [kernel for kernel in kernels if kernel.file.startswith("matmul/")]
    others = [kernel for kernel in kernels if kernel not in products]
    # Only products differ after Hopper. The rest is Hopper's source, whose PTX every later GPU takes.
    step = 8 if arch > 90 else 2
    return (products if arch == 90 else products[turn % 2 :: 2]) + others[turn % step :: step]


def covering_kernels(arch):
    return list(dict.fromkeys(launch.kernel for launch in covering_launches(gpu_of(arch))))


@pytest.mark.parametrize("arch", SHARED_KB)
def test_nvrtc_compiles_without_a_warning(arch):
    need_nvrtc()
    import cupy

    kernels = covering_kernels(arch)
    for kernel in kernels if THOROUGH else share_of(kernels, arch, cupy.cuda.nvrtc.getVersion()[0]):
        cubin, warnings = nvrtc.compile_source(source(kernel), f"sm_{kernel.target}")
        assert not warnings
        assert kernel.name.encode() in cubin


def test_the_two_compilers_shares_leave_no_gap():
    kernels = {arch: covering_kernels(arch) for arch in (75, 80, 89, 90)}
    for arch, every in kernels.items():
        assert {*share_of(every, arch, 12), *share_of(every, arch, 13)} == {*every}
    for version in 12, 13:
        files = {kernel.file for arch, every in kernels.items() for kernel in share_of(every, arch, version)}
        assert files == {kernel.file for kernel in kernels[90]}


@pytest.mark.parametrize(
    ("left", "right", "m"),
    [
        ("fp8", "fp8_block", 1),
        ("fp8", "fp8_block", 4096),
        *((None, "int4", m) for m in (1, 16, 32)),
        (None, "nvfp4", 4096),
    ],
)
def test_nvrtc_neither_spills_nor_serializes_a_product(left, right, m):
    need_nvrtc()
    (launch,) = product(gpu_of(90), left, right, m)
    _, report = nvrtc.compile_source(source(launch.kernel), "sm_90a", ["--ptxas-options=-v"])
    assert " 0 bytes spill stores" in report
    assert "serialized" not in report


def test_a_plan_compiles_its_kernels_side_by_side():
    together = threading.Barrier(3, timeout=60)
    assert nvrtc.side_by_side(lambda job: (together.wait(), -job)[1], [1, 2, 3]) == [-1, -2, -3]
    with pytest.raises(ZeroDivisionError):
        nvrtc.side_by_side(lambda job: 1 / job, [1, 0])


def test_a_thread_that_outlives_the_main_one_can_compile():
    code = """from cuquant._backends.nvrtc import side_by_side, threading
def late():
    threading.main_thread().join()
    print(side_by_side(abs, [-1, -2]))
threading.Thread(target=late).start()"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[1, 2]\n"


@pytest.mark.parametrize(("rows", "count"), [(1, 1), (16, 1), (17, 2)])
def test_one_scale_for_one_tile_is_one_launch(rows, count):
    cast, x = quantizing("fp8_tensor"), Spec.dense((rows, 1024), BF16)
    assert sum(launch.ctas > 0 for launch in launches(gpu_of(90), cast, x)) == count


def test_the_covering_set_has_every_kernel():
    names = {launch.kernel.name for launch in covering_launches(gpu_of(90))}
    assert names == {path.stem for path in KERNELS.rglob("*.cu")} - {"empty"}  # which is never launched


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
    assert all(len(plan) == 1 and plan[0].shared_bytes <= gpu_of(arch).shared_bytes for plan in plans)
    assert len({plan[0].kernel for plan in plans}) <= 8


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


def test_an_edited_header_changes_the_text_that_keys_the_cache(tmp_path):
    (launch,) = launches(gpu_of(90), COPY, Spec.dense((4,), BF16))
    (tmp_path / "common").mkdir()
    (tmp_path / "common/types.cuh").write_text((KERNELS / "common/types.cuh").read_text() + "// edited\n")
    assert "#include" not in source(launch.kernel)
    assert "// edited" in source(launch.kernel, [tmp_path, KERNELS])
