"""`save` and `load`, and the file format that docs/reference/storage.md gives."""

import copy
import errno
import json
import os
import pickle
import subprocess
import sys
import zlib
from pathlib import Path
from unittest import mock

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

from cuquant import Quantized, Rotation, Scheme, _cli, dequantize, load, quantize, save, to_numpy
from cuquant._api.fields import ARRAYS
from cuquant._formats.schemes import SCHEMES
from cuquant._storage.files import DTYPES
from cuquant.testing import assert_close

from ..support.checks import assert_same_bits, normal, values
from ..support.products import placed
from ..support.properties import THOROUGH

STORED = Path(__file__).with_name("stored")
VERSION_1 = STORED / "version-1.safetensors"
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
X = normal((3, 18, 67))
ROTATION = Rotation(12, 2**64 - 1)
COUNTS = np.array([-1, 16, 17], np.int32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "arrays.safetensors"


@pytest.fixture(scope="module")
def everything():
    """Every scheme and layout, at an odd width, and every other field."""
    arrays = {name: quantize(X, **options) for name, options in CASES.items()}
    arrays["rotated"] = quantize(normal((24, 5), np.float16), "int8", axis=0, rotation=ROTATION)
    arrays["one row"] = quantize(X[0, 0], "mxfp4", layout="swizzled")
    arrays["empty"] = quantize(X[:, :0], POW2, layout="column", masked_m=COUNTS)
    return arrays


def assert_same(ref, got):
    """Byte for byte, in arrays, `Quantized` or dictionaries of them."""
    if isinstance(ref, dict):
        assert list(got) == sorted(ref)
        for name in ref:
            assert_same(ref[name], got[name])
    elif isinstance(ref, Quantized):
        for field in "scheme", "shape", "dtype", "axis", "layout", "rotation":
            assert getattr(got, field) == getattr(ref, field)
        for part in ARRAYS:
            assert_same(getattr(ref, part), getattr(got, part))
    elif ref is None:
        assert got is None
    else:
        ref, got = to_numpy(ref), to_numpy(got)
        assert (got.dtype, got.shape, got.tobytes()) == (ref.dtype, ref.shape, ref.tobytes())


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


def write_header(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def rewrite(path, edit):
    """Let `edit` change cuquant's metadata."""
    raw = path.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:end])
    edit(contents := json.loads(header["__metadata__"]["cuquant"]))
    write_header(path, header | {"__metadata__": {"cuquant": json.dumps(contents)}}, raw[end:])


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


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda raw: b"", "cut short"),
        (lambda raw: raw[:40], "cut short"),
        (lambda raw: raw[:-1], "cut short"),
        (lambda raw: raw + b"0", "damaged"),
        (lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]), "do not match their checksum"),
        (lambda raw: raw.replace(b'"q.codes"', b'"q.nodes"'), "lacks the tensor 'q.codes'"),
        (lambda raw: raw.replace(b'"cuquant":"{', b'"cuquant":"['), "not that of any format version"),
        (lambda raw: raw.replace(b'"cuquant"', b'"cuquanu"'), "under the key 'cuquanu'"),
        (lambda raw: raw.replace(b'"F32"', b'"I32"'), "header does not match its checksum"),
        (lambda raw: raw.replace(b'version\\":3', b'version\\":1'), "header does not match its checksum"),
        (lambda raw: raw.replace(b"header_crc32", b"header_crc33"), "header does not match its checksum"),
        (lambda raw: b'{"metadata": {}, "weight_map": {"w": "1.safetensors"}}', "index of a sharded model"),
        (lambda raw: b'{"model_type": "llama"}', "is JSON, not a safetensors file"),
        (lambda raw: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_damaged_files(path, damage, problem):
    save(path, {"q": quantize(X)})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=problem) as caught:
        load(path)
    assert str(caught.value).startswith(f"{path}: ")


def test_a_changed_byte_of_the_header_is_an_error_or_changes_nothing(path):
    q = quantize(normal((16, 16)), "nvfp4", axis=0, rotation=Rotation(16, seed=7))
    save(path, arrays := {"q": q, "é": np.float32([[1, 2]]), "none": X[:0]})
    raw = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for at in range(8 + int.from_bytes(raw[:8], "little")):
            flips = (raw[at] ^ 1 << bit for bit in range(8))
            for byte in {*(range(256) if THOROUGH else flips), *b'0123456789 -.,"IU'} - {raw[at]}:
                os.pwrite(file.fileno(), bytes([byte]), at)
                try:
                    loaded = load(path)
                except ValueError:
                    continue
                assert_same(arrays, loaded)
            os.pwrite(file.fileno(), raw[at : at + 1], at)
    assert_same(arrays, load(path))


def test_a_header_may_be_written_out_differently(path):
    save(path, arrays := {"q": quantize(X, "int8"), "é": COUNTS})
    metadata = safetensors.safe_open(path, "numpy").metadata() | {"format": "pt"}
    metadata["cuquant"] = json.dumps(json.loads(metadata["cuquant"]), indent=1, ensure_ascii=False)
    safetensors.numpy.save_file(safetensors.numpy.load(path.read_bytes()), path, metadata)
    assert_same(arrays, load(path))


@pytest.mark.parametrize(
    "entry", [["F32", [2], [0, 8]], {"dtype": {"F32": None}, "shape": [2], "data_offsets": [0, 8]}]
)
def test_an_entry_in_a_form_that_only_the_library_takes(path, entry, capsys):
    write_header(path, {"w": entry}, bytes(8))
    with pytest.raises(ValueError, match="is damaged: the header's entry for 'w'") as caught:
        load(path)
    assert _cli.main(["report", str(path)]) == 1
    assert capsys.readouterr().err == f"cuquant: {caught.value}\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files, and a limit that is enforced")
def test_a_file_larger_than_the_address_space(path):
    write_header(path, {"w": {"dtype": "F32", "shape": [2**16, 2**16], "data_offsets": [0, 2**34]}})
    os.truncate(path, size := path.stat().st_size + 2**34)
    path.with_name("config.json").write_text("{}")
    code = f"""
import cuquant, cuquant._cli, resource
resource.setrlimit(resource.RLIMIT_AS, (2**34, 2**34))
print(cuquant._cli.main(["report", {str(path)!r}]))
print(cuquant._cli.main(["convert", {str(path.parent)!r}, {f"{path.parent}-out"!r}]))
cuquant.load({str(path)!r})
"""
    child = subprocess.run([sys.executable, "-Bc", code], capture_output=True, text=True)
    path.unlink()
    problem = f"Its {size:,} bytes do not fit in the address space; raise `ulimit -v`"
    lines = child.stderr.splitlines()
    assert (child.stdout.split(), lines[:2]) == (["1", "1"], [f"cuquant: {path}: {problem}"] * 2)
    assert lines[-1] == f"OSError: [Errno {errno.ENOMEM}] {problem}: {str(path)!r}"


@pytest.mark.parametrize("field", ["scheme", "shape", "dtype", "axis", "layout", "rotation", "tensors"])
@pytest.mark.parametrize("value", ["nonsense", 7, [3, 19, 67], {}])
def test_damaged_records(path, field, value):
    path.write_bytes(VERSION_1.read_bytes())  # which has no checksum to catch them first
    rewrite(path, lambda contents: contents["quantized"]["fp8"].update({field: value}))
    with pytest.raises(ValueError, match="is damaged"):
        load(path)


def test_a_newer_version(path):
    save(path, {"q": quantize(X)})
    rewrite(path, lambda contents: contents.update(version=5, quantized="in another form"))
    with pytest.raises(ValueError, match=r"format version 5.*upgrade cuquant"):
        load(path)


@pytest.mark.parametrize(
    ("arrays", "error", "problem"),
    [
        (X, TypeError, "dictionary"),
        ({"a": {1.5: X}}, TypeError, r"tree\['a'\] must have strings or integers as keys"),
        ({"a": X, "b": [1.0]}, TypeError, r"tree\['b'\]\[0\]"),
        ({"a": np.array(["text"])}, TypeError, "its dtype must be"),
        ({"\udc80": X}, ValueError, "cannot be written"),
    ],
)
def test_what_cannot_be_saved(path, arrays, error, problem):
    with pytest.raises(error, match=problem):
        save(path, arrays)
    assert not os.listdir(path.parent)


def test_bad_places(path):
    with pytest.raises(IsADirectoryError):
        save(path.parent, {})
    with pytest.raises(IsADirectoryError, match="Is a folder, not one safetensors file"):
        load(path.parent)
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(OSError, match=r"Not a regular file.*pipe"):
        load(pipe)
    with pytest.raises(FileNotFoundError, match="safetensors/inside"):
        save(path / "inside", {})
    with pytest.raises(TypeError, match="namespace must be"):
        load(VERSION_1, "numpy")


def test_a_failed_write_leaves_the_old_file(path):
    save(path, old := {"a": COUNTS})
    limit = "import cuquant, numpy, resource as r; r.setrlimit(r.RLIMIT_FSIZE, (4096, 4096))"
    code = f"{limit}; cuquant.save({str(path)!r}, {{'a': numpy.ones(4096)}})"
    child = subprocess.run([sys.executable, "-Bc", code], capture_output=True, text=True)
    assert f"{os.strerror(errno.EFBIG)}: {str(path)!r}" in child.stderr
    with mock.patch("os.fsync", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        save(path, {"a": X})
    assert os.listdir(path.parent) == [path.name]
    assert_same(old, load(path))


def test_permissions_and_links_are_kept(path):
    save(path, {})
    (usual := path.with_name("usual")).touch()
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    save(link, {"a": X})
    assert (link.is_symlink(), path.stat().st_mode & 0o777, list(load(path))) == (True, 0o640, ["a"])
