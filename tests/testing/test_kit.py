"""The data, device helpers and marks of cuquant.testing."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import cuquant
from cuquant import testing
from cuquant._backends import probe
from cuquant.testing import _experts, _target, assert_equal, numpy_random, to_device
from cuquant.testing import create_per_token_group_quant_test_data as expert_data
from cuquant.testing.strategies import VIEWS, laid_out

from ..support.checks import BF16, E4M3, assert_same_bits, normal

FLAT = {"fuse_silu_and_mul": False, "masked_layout_mode": None}


def masked(mode):
    return FLAT | {"masked_layout_mode": mode}


@pytest.fixture
def interpreter(monkeypatch):
    monkeypatch.setenv("CUQUANT_INTERPRET", "1")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """A device's name, and the type of its arrays."""
    module = np if request.param == "cpu" else request.getfixturevalue("cupy")
    return SimpleNamespace(name=request.param, array_type=module.ndarray)


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def test_import_star_gives_all_but_the_names_that_the_manual_excepts():
    public = {name for name in vars(testing) if not name.startswith("_")} - {"TYPE_CHECKING", "import_module"}
    lazy = {"strategies", "requires_gpu", "requires_tma"}
    assert set(testing.__all__) == public - lazy
    manual = (Path(__file__).parents[2] / "docs/reference/testing.md").read_text("utf-8")
    (paragraph,) = (text for text in manual.split("\n\n") if "import *" in text)
    assert all(f"`{name}`" in paragraph and hasattr(testing, name) for name in lazy)


def test_optional_packages_load_only_when_a_part_needs_them():
    code = """
import sys, cuquant, cuquant.testing
from cuquant.testing import *
compute_sanitizer()(lambda: None)
print(*sys.modules)
sys.modules.update(pytest=None, hypothesis=None)
for name in "strategies", "requires_gpu":
    try:
        getattr(cuquant.testing, name)
    except ModuleNotFoundError as error:
        print(error)
"""
    loaded, strategies, marks = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert not {"cupy", "jax", "torch", "pytest", "hypothesis", "safetensors", "tqdm"} & set(loaded.split())
    assert strategies == "hypothesis is needed for cuquant.testing.strategies: pip install 'cuquant[test]'"
    assert marks.startswith("pytest is needed for cuquant.testing.requires_gpu")


@pytest.mark.parametrize(
    ("dtype", "constant", "largest"),
    [
        (ml_dtypes.float8_e5m2, testing.MAX_FINITE_FLOAT8E5, 57344),
        ("float8_e4m3fn", testing.MAX_FINITE_FLOAT8E4NV, 448),
        ("float8e4b8", testing.MAX_FINITE_FLOAT8E4B8, 240),
    ],
)
def test_actual_scale(anywhere, dtype, constant, largest):
    assert constant == largest
    for stored in BF16, E4M3, np.int8:
        x = anywhere.put(np.array([3, -128], stored))
        assert testing.compute_actual_scale(x, dtype) == 128 / largest
    assert testing.compute_actual_scale(np.ones(0), dtype) == 0
    assert np.isnan(testing.compute_actual_scale(np.array([1, np.nan]), dtype))


def test_flat_data_is_normal_with_half_of_it_ten_times_as_large():
    x, counts = expert_data(512, 256, None, FLAT | {"fuse_silu_and_mul": True})
    assert (x.shape, x.dtype, counts) == ((512, 512), BF16, None)
    assert isinstance(x, np.ndarray) == testing.is_interpreter()
    rng = np.random.default_rng(0)
    plain = rng.standard_normal(x.size) * np.where(rng.standard_normal(x.size) < 0.001, 10, 1)
    levels = [0.01, 0.1, 0.3, 0.7, 0.9, 0.99]
    np.testing.assert_allclose(np.quantile(testing.to_numpy(x), levels), np.quantile(plain, levels), 0.04)


def test_data_is_seeded_by_tokens_and_width():
    x, again, taller, wider = (
        testing.to_numpy(expert_data(*shape, 8, FLAT)[0]).ravel()[:500]
        for shape in [(8, 64), (8, 64), (9, 64), (8, 65)]
    )
    assert_equal(x, again)
    assert (x == taller).mean() < 0.05
    assert (x == wider).mean() < 0.05


@pytest.mark.parametrize("mode", ["balanced", "imbalanced", "extreme"])
@pytest.mark.parametrize(("tokens", "ranks"), [(0, 8), (1, 288), (100, 48), (8192, 8)])
def test_masked_data(mode, tokens, ranks):
    x, counts = expert_data(tokens, 2, ranks, masked(mode))
    assert type(counts) is type(x)
    assert (x.shape, x.dtype, counts.dtype) == ((288 // ranks, 768 * ranks, 2), BF16, np.int32)
    x, counts = testing.to_numpy(x), counts.tolist()
    assert (x.mean(), x.std()) == pytest.approx((0, 1), abs=0.01)
    assert (len(counts), sum(counts)) == (288 // ranks, tokens)
    assert min(counts) >= 0
    if mode == "balanced":
        assert counts == sorted(counts, reverse=True)
        assert counts[0] - counts[-1] <= 1
    elif mode == "extreme":
        assert counts[0] == tokens


def test_imbalanced_shares_are_uniform_draws_cubed():
    counts = testing.to_numpy(expert_data(10**6, 0, 1, masked("imbalanced"))[1])
    assert np.abs(np.sort(np.cbrt(counts / counts.max())) - np.linspace(0, 1, 288)).max() < 0.1


def test_data_does_not_depend_on_how_much_is_drawn_at_once(interpreter, monkeypatch):
    whole, _ = expert_data(7, 33, None, FLAT)
    monkeypatch.setattr(_experts, "_HOST_SLAB", 16)
    assert_same_bits(whole, expert_data(7, 33, None, FLAT)[0])


@pytest.mark.parametrize("flags", [FLAT, masked("imbalanced")])
def test_data_is_the_same_on_the_gpu_and_the_host(cupy, monkeypatch, flags):
    monkeypatch.setattr(_experts, "_GPU_SLAB", 2**17)
    on_gpu = expert_data(1001, 3, 48, flags)
    monkeypatch.setenv("CUQUANT_INTERPRET", "1")
    for ref, got in zip(expert_data(1001, 3, 48, flags), on_gpu, strict=True):
        if ref is not None:
            assert (type(ref), type(got)) == (np.ndarray, cupy.ndarray)
            assert_same_bits(ref, got)


@pytest.mark.parametrize("name", testing.integral_dtypes)
def test_random_integers(name):
    info = np.iinfo(name)
    ref = np.random.RandomState(17).randint(info.min, info.max, (30, 40), name)
    np.testing.assert_array_equal(numpy_random((30, 40), name), ref + (ref == 0), strict=True)
    assert set(numpy_random(999, name, low=-2, high=3).tolist()) == ({-2, -1, 1, 2} if info.min else {1, 2})
    assert_equal(numpy_random(9, name), numpy_random(9, name, low=-(2**70), high=2**70))


def test_other_random_values():
    draws = np.random.RandomState(17).normal(0, 1, 50)
    codes = np.random.RandomState(17).randint(20, 40, 50, np.int8)
    for name, ref in {
        **{name: draws.astype(name) for name in testing.float_dtypes},
        "bfloat16": (draws.astype(np.float32).view(np.uint32) >> 16 << 16).view(np.float32),
        **dict.fromkeys([*testing.float8_dtypes, "float8e4nv"], codes),
        **dict.fromkeys(["bool", "bool_", "int1"], draws > 0),
    }.items():
        np.testing.assert_array_equal(numpy_random(50, name), ref, name, strict=True)
    rs = np.random.RandomState(17)
    assert_equal(draws, np.concatenate([numpy_random(25, "float64", rs) for _ in range(2)]))


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_listed_dtype_reaches_the_device_and_returns(device, shape):
    for name in {*testing.dtypes_with_bfloat16, *testing.all_dtypes, *testing.float8_dtypes}:
        host = numpy_random(shape, name)
        x = to_device(host, device.name, name)
        assert isinstance(x, device.array_type)
        assert (testing.dtype_name(x.dtype), x.shape) == (name, shape)
        ref = host.view(name) if name in testing.float8_dtypes else host
        np.testing.assert_array_equal(testing.to_numpy(x), ref, name, strict=True)


@pytest.mark.parametrize("view", [*VIEWS, "broadcast"])
@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
def test_to_device_keeps_strides_and_alignment(device, view, dtype):
    values = normal((2, 3, 5), dtype)
    host = np.broadcast_to(values[:1], values.shape) if view == "broadcast" else laid_out(values, view)
    x = to_device(host, device.name)
    assert isinstance(x, device.array_type)
    assert address(x) != address(host)
    assert (x.strides, address(x) % 16) == (host.strides, address(host) % 16)
    assert_same_bits(host, x)


def test_the_gaps_of_a_view_hold_nan(device):
    x = to_device(np.ones(5, np.float32)[::2], device.name)
    whole = (
        np.lib.stride_tricks.as_strided(x, (5,), (4,)) if device.name == "cpu" else type(x)(5, "f", x.data)
    )
    np.testing.assert_array_equal(testing.to_numpy(whole), [1, np.nan, 1, np.nan, 1])


def test_to_the_host_from_anywhere(anywhere):
    x = normal((3, 5))
    np.testing.assert_array_equal(testing.to_numpy(anywhere.put(x.T)), x.T.astype(np.float32), strict=True)
    copy = to_device(anywhere.put(x), "cpu")
    assert type(copy) is np.ndarray
    assert_same_bits(x, copy)


def test_a_gpu_by_its_index(cupy):
    count = cupy.cuda.runtime.getDeviceCount()
    assert to_device(np.ones(2), f"cuda:{count - 1}").device.id == count - 1
    with pytest.raises(ValueError, match=f"to 'cuda:{count - 1}', got 'cuda:{count}'"):
        to_device(np.ones(2), f"cuda:{count}")


def test_dtype_lists_and_aliases():
    signed, floats = ["int8", "int16", "int32", "int64"], ["float16", "float32", "float64"]
    unsigned = ["u" + name for name in signed]
    assert (testing.int_dtypes, testing.uint_dtypes, testing.float_dtypes) == (signed, unsigned, floats)
    assert testing.integral_dtypes == signed + unsigned
    assert testing.dtypes == signed + unsigned + floats
    assert testing.dtypes_with_bfloat16 == [*testing.dtypes, "bfloat16"]
    assert testing.float8_dtypes == testing.torch_float8_dtypes == ["float8_e4m3fn", "float8_e5m2"]
    assert testing.all_dtypes == testing.torch_dtypes == ["bool", *signed, "uint8", *floats, "bfloat16"]
    assert (testing.to_triton, testing.torch_dtype_name) == (to_device, testing.dtype_name)


def test_dtype_names():
    like_torch = type("dtype", (), {"__str__": lambda self: "torch.bfloat16"})()
    for dtype in BF16, ml_dtypes.bfloat16, "bfloat16", like_torch:
        assert testing.dtype_name(dtype) == "bfloat16"
    assert [*map(testing.dtype_name, ["int1", "float8e5", ">f4"])] == ["bool", "float8_e5m2", "float32"]


def answers():
    """What the helpers say, and why each mark would skip."""
    marks = runpy.run_module("cuquant.testing._marks")
    skips = [
        marks[name].args[0] and marks[name].kwargs["reason"] for name in ("requires_gpu", "requires_tma")
    ]
    helpers = testing.is_interpreter, testing.is_cuda, testing.is_hip, testing.get_arch, testing.supports_tma
    return [helper() for helper in helpers], skips


@pytest.fixture
def unloaded_marks(monkeypatch):
    monkeypatch.delitem(sys.modules, "cuquant.testing._marks", raising=False)


def test_under_the_interpreter(interpreter, unloaded_marks):
    helpers, skips = answers()
    assert helpers == [True, False, False, "", False]
    assert all(reason.endswith(": CUQUANT_INTERPRET=1 is set") for reason in skips)
    assert testing.get_current_target() is None
    assert type(to_device(np.ones(2), "cuda:1")) is np.ndarray


@pytest.mark.parametrize(("arch", "tma"), [("89", False), ("90", True), ("100", True)])
def test_on_a_pretended_gpu(monkeypatch, unloaded_marks, arch, tma):
    gpu = SimpleNamespace(compute_capability=arch)
    cuda = SimpleNamespace(runtime=SimpleNamespace(is_hip=False), Device=lambda: gpu)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    for module in probe, _target:
        monkeypatch.setattr(module, "why_no_gpu", lambda: None)
    no_tma = not tma and "needs TMA (compute capability 9 or later): the GPU is sm_89"
    assert answers() == ([False, True, False, arch, tma], [False, no_tma])
    target = testing.get_current_target()
    assert (target.backend, target.arch) == ("cuda", int(arch))


def test_on_a_real_gpu(cupy, unloaded_marks):
    properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)
    major, minor = properties["major"], properties["minor"]
    helpers, skips = answers()
    assert helpers == [False, True, False, f"{major}{minor}", major >= 9]
    assert [*map(bool, skips)] == [False, major < 9]


@testing.requires_gpu
def test_requires_gpu_runs_only_where_there_is_one():
    assert not isinstance(cuquant.quantize(to_device(normal(128))).codes, np.ndarray)


@testing.requires_tma
def test_requires_tma_runs_only_where_there_is_one():
    assert testing.get_current_target().arch >= 90


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (testing.compute_actual_scale, (np.ones(2), "int8"), ValueError, "float8_e4m3fnuz, got int8"),
        (testing.compute_actual_scale, ([1], E4M3), TypeError, "x must be an array.*got list"),
        (expert_data, (1, 16, 7, masked("extreme")), ValueError, "num_ranks must divide 288.*got 7"),
        (expert_data, (1, 16, None, masked("extreme")), TypeError, "num_ranks must be an integer, got None"),
        (expert_data, (-1, 16, 8, FLAT), ValueError, "num_tokens must be at least 0, got -1"),
        (expert_data, (1, 16, 8, masked("even")), ValueError, "masked_layout_mode.*balanced.*got 'even'"),
        (expert_data, (1, 16, 8, None), TypeError, "flags must be a dict.*got None"),
        (numpy_random, (3, "half"), ValueError, "dtype_str must be one of .*float16.*got 'half'"),
        (numpy_random, (3, np.float16), TypeError, "dtype_str must be one of"),
        (numpy_random, (3.0, "int8"), TypeError, "shape must be an integer, got 3.0"),
        (numpy_random, (3, "int8", 17), TypeError, "rs must be a numpy.random.RandomState or None, got 17"),
        (numpy_random, (3, "int8", None, 200), ValueError, "-128 to 127 for int8, got low=200"),
        (to_device, (np.ones(2), "gpu"), ValueError, "device must be 'cuda'.*got 'gpu'"),
        (to_device, (np.ones(2), 0), TypeError, "device must be 'cuda'.*got 0"),
        (to_device, (np.ones(2), "cpu", E4M3), TypeError, "int8 or uint8 codes.*got dtype float64"),
        (to_device, (np.ones(2), "cpu", "fp8"), ValueError, "dst_type must be a dtype.*got 'fp8'"),
        (to_device, (np.array(["a"]),), TypeError, "x must hold numbers"),
        (testing.dtype_name, (None,), TypeError, "dtype must be a dtype or its name.*got None"),
        (getattr, (testing, "require_gpu"), AttributeError, "no attribute 'require_gpu'"),
    ],
)
def test_bad_arguments(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)
