"""NVRTC compiles every kernel, for every GPU."""

import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest

from cuquant import Scheme
from cuquant._backends import nvrtc
from cuquant._backends.xla import calls
from cuquant._formats.dtypes import FLOAT32
from cuquant._formats.elements import ELEMENTS
from cuquant._formats.matrices import Transform
from cuquant._formats.schemes import SCHEMES, factors_of
from cuquant._launch import Gpu
from cuquant._launch.source import KERNELS, source
from cuquant._ops import (
    CEIL_TO_POW2,
    COPY,
    BothWays,
    Cast,
    FakeQuantize,
    Feedback,
    Hadamard,
    Quantize,
    WritePlainRows,
    WriteRows,
)
from cuquant._ops.cast.cast import ScaleChoice
from cuquant._ops.matmul.groupings import GROUPED, MASKED
from cuquant._spec import Spec

from ..support import targets
from ..support.checks import BF16
from ..support.plans import (
    FLOAT16,
    SHARED_KB,
    attention_launches,
    down_columns,
    gpu_of,
    launches,
    layer_launches,
    producers,
    product,
    quantizing,
    round_trip,
    step_launches,
)
from ..support.properties import THOROUGH
from ..support.strategies import FLOATS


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
    block = {"values": dense((16, 64), FLOAT32), "factor": dense((16, 16), FLOAT32)}
    yield from launches(gpu, Feedback(SCHEMES["uint4"], factors_of(SCHEMES["uint4"])), **block)
    yield from launches(gpu, Feedback(SCHEMES["fp8_row"], None), **block, given_steps=block["values"])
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
    yield from launches(gpu, WritePlainRows(), x, rows=rows, cache=x)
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
    for rows in 1, 32:
        yield from layer_launches(gpu, "int4", rows)
    yield from step_launches(gpu)
    yield from attention_launches(gpu, "uint4", 16, 1, 8192, Transform(1, 128, seed=1), soft_cap=30.0)
    yield from attention_launches(gpu, "fp8_row", 1, 1024, 1024)
    yield from attention_launches(gpu, "nvfp4", 1, 4, 1024)
    yield from attention_launches(gpu, None, 1, 1024, 1024, dtype=FLOAT16)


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
        assert files == {kernel.file for every in kernels.values() for kernel in every}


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


@pytest.mark.parametrize(
    ("arch", "left", "right", "m"),
    [
        (80, None, None, 4096),
        (86, None, "int4", 4096),
        (89, "fp8", "fp8_block", 256),
        (89, "int8_row", "int8_row", 4096),
        (120, None, "nvfp4", 64),
        (120, None, "int4", 1),
    ],
)
def test_nvrtc_does_not_spill_a_product_on_other_gpus(arch, left, right, m):
    need_nvrtc()
    launch = product(Gpu(arch, 100, SHARED_KB.get(arch, 99) * 1024), left, right, m)[0]
    _, report = nvrtc.compile_source(source(launch.kernel), f"sm_{arch}", ["--ptxas-options=-v"])
    assert " 0 bytes spill stores" in report


@pytest.mark.parametrize("arch", [80, 86])
def test_nvrtc_does_not_spill_what_is_shortest_of_registers(arch):
    need_nvrtc()
    gpu = Gpu(arch, 100, SHARED_KB.get(arch, 99) * 1024)
    experts = product(gpu, None, "nvfp4", 8192, k=2880, batches=((), (32,)), grouping=GROUPED)
    stochastic = round_trip(gpu, SCHEMES["fp8"], Spec.dense((4096, 1024), FLOAT32), block=32, seed=1)
    for launch in experts[0], stochastic[0]:
        _, report = nvrtc.compile_source(source(launch.kernel), f"sm_{arch}", ["--ptxas-options=-v"])
        assert " 0 bytes spill stores" in report


@pytest.mark.parametrize("scheme", ["fp8_block", "int4"])
def test_nvrtc_does_not_spill_a_whole_layer(scheme):
    need_nvrtc()
    (launch,) = layer_launches(gpu_of(90), scheme, rows=1)
    _, report = nvrtc.compile_source(source(launch.kernel), "sm_90a", ["--ptxas-options=-v"])
    assert " 0 bytes spill stores" in report


@pytest.mark.parametrize(("scheme", "tokens"), [("fp8_row", 1), ("int4", 1), (None, 8192)])
def test_nvrtc_neither_spills_nor_serializes_attention(scheme, tokens):
    need_nvrtc()
    for launch in attention_launches(gpu_of(90), scheme, 16, tokens, 8192)[:2]:
        _, report = nvrtc.compile_source(source(launch.kernel), "sm_90a", ["--ptxas-options=-v"])
        assert " 0 bytes spill stores" in report
        assert "serialized" not in report


@pytest.mark.parametrize("arch", [80, 120])
def test_xla_can_edit_the_ptx_of_other_gpus(arch):
    """From compute capability 10.0 on, NVRTC has another code generator, which spells PTX its own way."""
    need_nvrtc()
    (launch,) = product(gpu_of(arch), None, "int4", 1)
    with mock.patch.object(calls, "gpu", return_value=gpu_of(arch)):
        text = calls._with_scalars(calls.ptx.__wrapped__(launch.kernel), launch.scalars)
    assert "[scalars" not in text
    assert "\n.maxntid" in text
    assert calls._with_static_shared(text, launch)[1] == 0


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


def test_the_covering_set_has_every_kernel():
    names = {kernel.name for arch in (89, 90) for kernel in covering_kernels(arch)}
    assert names == {path.stem for path in KERNELS.rglob("*.cu")} - {"empty"}  # which is never launched


def test_an_edited_header_changes_the_text_that_keys_the_cache(tmp_path):
    (launch,) = launches(gpu_of(90), COPY, Spec.dense((4,), BF16))
    (tmp_path / "common").mkdir()
    (tmp_path / "common/types.cuh").write_text((KERNELS / "common/types.cuh").read_text() + "// edited\n")
    assert "#include" not in source(launch.kernel)
    assert "// edited" in source(launch.kernel, [tmp_path, KERNELS])
