"""`load` names the cause when a file is damaged, too large or too new."""

import errno
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from cuquant import Rotation, _cli, load, quantize, save

from ..support.checks import normal
from ..support.properties import THOROUGH
from .common import VERSION_1, X, assert_same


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
