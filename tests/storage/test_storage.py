"""`save` and `load`, and the file format that docs/reference/storage.md gives."""

import copy
import json
import pickle
import sys
import zlib

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

from cuquant import Quantized, Rotation, Scheme, dequantize, load, quantize, save
from cuquant._formats.schemes import SCHEMES
from cuquant._storage.files import DTYPES
from cuquant.testing import assert_close

from ..support.checks import assert_same_bits, normal, values
from ..support.products import placed
from .common import COUNTS, STORED, VERSION_1, X, assert_same

POW2 = Scheme(block=(1, 16), scale="pow2")
CASES = {name: {"scheme": name} for name in SCHEMES} | {
    "column": {"scheme": Scheme("e5m2", (1, 16)), "layout": "column"},
    "column of bytes": {"scheme": "mxfp8", "layout": "column"},
    "packed": {"scheme": POW2, "layout": "packed"},
    "packed MX": {"scheme": "mxfp4", "layout": "packed"},
    "swizzled": {"scheme": "nvfp4", "layout": "swizzled"},
    "swizzled tiles": {"scheme": Scheme("e4m3", (16, 16), "mx"), "layout": "swizzled"},
    "down columns": {"scheme": Scheme(block=(None, 1))},
}
ROTATION = Rotation(12, 2**64 - 1)


@pytest.fixture(scope="module")
def everything():
    """Every scheme and layout, at an odd width, and every other field."""
    arrays = {name: quantize(X, **options) for name, options in CASES.items()}
    arrays["rotated"] = quantize(normal((24, 5), np.float16), "int8", axis=0, rotation=ROTATION)
    arrays["one row"] = quantize(X[0, 0], "mxfp4", layout="swizzled")
    arrays["empty"] = quantize(X[:, :0], POW2, layout="column", masked_m=COUNTS)
    return arrays


def check_round_trip(target, arrays, path):
    """Saved from a target and loaded into its library, with the same file as from NumPy."""
    library = jnp if "jax" in target.name else sys.modules["cupy"] if target.name == "gpu" else np
    save(path, arrays)
    from_numpy = path.read_bytes()
    save(path, {name: placed(target, value) for name, value in arrays.items()})
    assert path.read_bytes() == from_numpy
    loaded = load(path, library)
    assert_same(arrays, loaded)
    assert all(isinstance(leaf, library.ndarray) for leaf in jax.tree.leaves(loaded))
    return loaded


def test_every_scheme_and_layout_comes_back(anywhere, everything, path):
    loaded = check_round_trip(anywhere, everything, path)
    for name in CASES:
        assert loaded[name].scales.strides == everything[name].scales.strides
        assert_same(dequantize(everything[name]), dequantize(loaded[name]))


def test_every_scheme_and_layout_comes_back_in_jax(in_jax, everything, path):
    loaded = check_round_trip(in_jax, everything, path)
    assert_same(dequantize(everything["swizzled"]), dequantize(loaded["swizzled"]))


def test_plain_arrays_come_back(anywhere, path):
    noise = np.random.default_rng(0).integers(0, 256, 192, np.uint8)
    bits = {"BOOL": noise & 1, "F4": noise & 15}
    arrays = {code: bits.get(code, noise).view(dtype)[:24].reshape(4, 6) for code, dtype in DTYPES.items()}
    arrays |= {"transposed": X.T, "reversed": X[::-1, :, ::2], "none": X[:0], "number": np.array(2.5)}
    if anywhere.name == "gpu":
        del arrays["F4"]  # CuPy has no such dtype
    check_round_trip(anywhere, arrays, path)


def test_foreign_arrays_and_files(path):
    x = normal(5, np.float32)
    save(path, {"dlpack": array_api_strict.asarray(x), "swapped": x.astype(">f4"), "scalar": x[0]})
    assert_same({"dlpack": x, "swapped": x, "scalar": x[0]}, load(path))
    safetensors.numpy.save_file(arrays := {"w.codes": X, "b": COUNTS}, path, {"format": "pt"})
    assert_same(arrays, load(path))


def test_the_order_of_the_names_does_not_change_the_file(everything, path):
    save(path, everything)
    before = path.read_bytes()
    save(path, dict(reversed(everything.items())))
    assert path.read_bytes() == before


def test_jax_narrows_only_what_keeps_its_value(path):
    save(path, {"n": np.array([7], np.int64)})
    assert_same({"n": np.int32([7])}, load(path, jnp))
    save(path, {"n": np.array([2**40])})
    with pytest.raises(ValueError, match="jax_enable_x64"):
        load(path, jnp)


@pytest.mark.parametrize("case", ["fp8_tensor", "fp8_block", "packed", "swizzled", "uint4"])
def test_what_a_mask_leaves_unwritten_is_saved_as_zeros(anywhere, case, path):
    files = []
    for byte in 0x11, 0x5A:
        out = quantize(X, masked_m=COUNTS, **CASES[case])
        out.codes.view(np.uint8)[...] = out.scales.view(f"u{out.scales.itemsize}")[...] = byte
        if out.zero_points is not None:
            out.zero_points[...] = byte
        out = placed(anywhere, out)
        quantize(anywhere.put(X), masked_m=out.masked_m, out=out, **CASES[case])
        before = copy.deepcopy(out.to(np))
        save(path, {"q": out})
        assert_same(before, out)
        files.append(path.read_bytes())
    assert files[0] == files[1]
    q = load(path)["q"]
    assert not q.codes.view(np.uint8)[np.arange(18) >= COUNTS[:, None]].any()
    assert not q.scales.ndim or not any(q.scales[0].tobytes())
    assert_same(COUNTS, q.masked_m)
    assert_same(dequantize(quantize(X, masked_m=COUNTS, **CASES[case])), dequantize(q))


def test_the_file_is_as_documented(path):
    q = quantize(normal((24, 5)), "nvfp4", axis=0, layout="column", rotation=ROTATION)
    save(path, {"w": q})
    tensors = {f"w.{part}": getattr(q, part).tobytes() for part in ("codes", "scales", "tensor_scale")}
    assert {key: bytes(t["data"]) for key, t in safetensors.deserialize(path.read_bytes())} == tensors
    record = {
        "scheme": {"element": "e2m1", "block": [1, 16], "scale": "nvfp4"},
        "shape": [24, 5],
        "dtype": "bfloat16",
        "axis": 0,
        "layout": "column",
        "rotation": {"block": 12, "seed": "18446744073709551615"},
        "tensors": ["codes", "scales", "tensor_scale"],
    }
    sums = {key: zlib.crc32(data) for key, data in tensors.items()}
    expected = {"version": 3, "quantized": {"w": record}, "crc32": sums}
    described = {"w.codes": ["U8", [5, 12]], "w.scales": ["F8_E4M3", [5, 2]], "w.tensor_scale": ["F32", []]}
    text = json.dumps([expected, described], sort_keys=True, separators=(",", ":"))
    contents = json.loads(safetensors.safe_open(path, "numpy").metadata()["cuquant"])
    assert contents == expected | {"header_crc32": zlib.crc32(text.encode())}


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_opens_for_ever(version):
    """Never write the stored files again. The .npz holds the values that each of them stands for."""
    file = STORED / f"version-{version}.safetensors"
    assert json.loads(safetensors.safe_open(file, "numpy").metadata()["cuquant"])["version"] == version
    loaded = load(file)
    with np.load(VERSION_1.with_suffix(".npz")) as expected:
        assert list(loaded) == sorted(expected)
        for name, value in loaded.items():
            if not isinstance(value, Quantized):
                assert_same(expected[name], value)
            elif value.rotation is None:
                assert_same(expected[name], dequantize(value, np.float32))
            else:  # the order of a rotation's sums is free
                assert_close(expected[name], dequantize(value, np.float32), 1e-5, 1e-6, verbose=False)
    assert (loaded["rotated"].dtype, loaded["rotated"].rotation) == (np.float16, ROTATION)


def test_stored_stacks_open():
    stored = load(STORED / "version-2-stacks.safetensors")
    for scheme in "nvfp4", "fp8_tensor":
        assert_same_bits(stored[f"{scheme} values"], values(stored[scheme]))


def test_version_3_and_its_pickles_open_for_ever():
    """Never write these again either."""
    loaded = load(STORED / "version-3.safetensors")
    assert_same(pickle.loads((STORED / "version-3.pickle").read_bytes()), loaded)
    with np.load(STORED / "version-3.npz") as expected:
        assert_same(dict(expected), {name: dequantize(q, np.float32) for name, q in loaded.items()})
    assert (loaded["int4"].scheme, loaded["uint4"].scheme) == (SCHEMES["int4"], SCHEMES["uint4"])


def test_a_header_may_be_written_out_differently(path):
    save(path, arrays := {"q": quantize(X, "int8"), "é": COUNTS})
    metadata = safetensors.safe_open(path, "numpy").metadata() | {"format": "pt"}
    metadata["cuquant"] = json.dumps(json.loads(metadata["cuquant"]), indent=1, ensure_ascii=False)
    safetensors.numpy.save_file(safetensors.numpy.load(path.read_bytes()), path, metadata)
    assert_same(arrays, load(path))
