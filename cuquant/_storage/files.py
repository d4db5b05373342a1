"""safetensors files, read and written piece by piece.

The library only checks them: its NumPy reader cannot give float8, and its writer needs all in memory.
"""

import errno
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import ml_dtypes  # noqa: F401  (gives NumPy the names below)
import numpy as np

from .._formats.dtypes import E2M1
from .._spec import Array, DType, Shape

_NAMES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn",
}
CODES = {name: code for code, name in _NAMES.items()}
DTYPES: dict[str, DType] = {code: np.dtype(name) for code, name in _NAMES.items()}
METADATA = "__metadata__"


class Entry(NamedTuple):
    """What a header says of a tensor."""

    dtype: str  # as safetensors spells it: "BF16", "F8_E4M3", "I64"
    shape: Shape
    size: int  # bytes


class Stored(NamedTuple):
    """An entry, and where its bytes are."""

    file: Path
    dtype: str
    shape: Shape
    start: int
    size: int


def library() -> Any:
    try:
        return import_module("safetensors")
    except ImportError:
        raise ImportError("save and load need safetensors: pip install 'cuquant[models]'") from None


def encoded(array: Array) -> tuple[Entry, Array]:
    """A NumPy array's entry, and the bytes that a file holds for it."""
    if array.dtype.name not in CODES:
        raise TypeError(f"its dtype must be one of {', '.join(CODES)}, got {array.dtype}")
    if not array.dtype.isnative:  # astype does not swap the types of ml_dtypes
        array = array.byteswap().view(array.dtype.newbyteorder("="))
    data = _as_bytes(array)
    if array.dtype == E2M1:
        if not array.ndim or array.shape[-1] % 2:
            raise ValueError(f"float4_e2m1fn needs an even width, got shape {array.shape}")
        data = data[::2] & 15 | data[1::2] << 4
    return Entry(CODES[array.dtype.name], array.shape, data.size), data


def decoded(name: str, stored: Stored, data: Array) -> Array:
    if (dtype := DTYPES.get(stored.dtype)) is None:
        raise ValueError(f"holds {name!r} as {stored.dtype}, a dtype that cuquant cannot read")
    if dtype == E2M1:
        data = np.stack([data & 15, data >> 4], axis=-1)
    return data.view(dtype).reshape(stored.shape)


def _as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Writer:
    def __init__(self, stream: BinaryIO, entries: Mapping[str, Entry], metadata: dict[str, str]) -> None:
        header: dict[str, object] = {METADATA: metadata}
        self._next, end = {}, 0
        # The roundest sizes go first, so that every tensor starts on a multiple of its element's size.
        for name, entry in sorted(entries.items(), key=lambda item: (-math.gcd(item[1].size, 8), item[0])):
            self._next[name] = start = end
            end += entry.size
            header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [start, end]}
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        stream.write(len(text).to_bytes(8, "little") + text)
        self._stream, self._start = stream, stream.tell()

    def append(self, name: str, piece: Array) -> None:
        """Add to what has been written of that tensor."""
        self._stream.seek(self._start + self._next[name])
        self._next[name] += self._stream.write(_as_bytes(piece))


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """A file that is on the disk once the block has ended."""
    with path.open("xb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())  # some file systems report a full disk only here


class Opened(NamedTuple):
    stream: BufferedReader
    metadata: dict[str, str]
    tensors: dict[str, Stored]  # in the order of their bytes


@contextmanager
def reading(path: Path) -> Iterator[Opened]:
    """Checks the header and the length. The message of a ValueError is to follow the file's name."""
    check_not_special(path)
    while True:
        with path.open("rb") as stream:
            names = _checked_names(path, stream.peek(1))
            # Otherwise a save came between the two openings, and another file was checked.
            if os.path.samestat(os.fstat(stream.fileno()), path.stat()):
                header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
                start = stream.tell()
                tensors = {name: _stored(path, start, name, header[name]) for name in names}
                yield Opened(stream, header.get(METADATA) or {}, tensors)
                return


def check_not_special(path: Path) -> None:
    """Before it is opened, since a pipe would wait for its other end."""
    if path.is_dir():
        raise OSError(errno.EISDIR, "Is a folder, not one safetensors file", str(path))
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "Not a regular file", str(path))


def _checked_names(path: Path, opening: bytes) -> list[str]:
    safetensors = library()
    try:
        return list(safetensors.safe_open(path, "numpy", backend="pread").offset_keys())
    except safetensors.SafetensorError as error:
        usual = f"is cut short or damaged, or is not a safetensors file ({error})"
        raise ValueError(_other_kind(path, opening) or usual) from None
    except MemoryError:  # the library maps the whole file, even to read its header
        problem = f"Its {path.stat().st_size:,} bytes do not fit in the address space; raise `ulimit -v`"
        raise OSError(errno.ENOMEM, problem, str(path)) from None


def _other_kind(path: Path, opening: bytes) -> str | None:
    """The healthy files that are taken for a model's weights."""
    if opening.startswith(b"version https:/"):
        return "is a Git LFS pointer; fetch the file with `git lfs pull`"
    if opening.lstrip().startswith(b"{") and b"\0" not in opening:  # a header's length has zeros
        if b'"weight_map"' in opening or path.name.endswith(".index.json"):
            return "is the index of a sharded model, and holds no tensors; give one of the shards it names"
        return "is JSON, not a safetensors file"
    return None


def _stored(path: Path, start: int, name: str, entry: Any) -> Stored:
    match entry:  # the library also passes a list of the three values, and a dtype in an object
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [first, last]}:
            return Stored(path, dtype, tuple(shape), start + first, last - first)
    raise ValueError(f"is damaged: the header's entry for {name!r} does not name a dtype, shape and offsets")


class Readable(Protocol):
    """What reading a tensor needs of a file."""

    def seek(self, offset: int, /) -> int: ...

    def readinto(self, data: Any, /) -> int: ...


def read_bytes(stream: Readable, name: str, start: int, size: int) -> Array:
    return read_into(np.empty(size, np.uint8), stream, name, start)


def read_into(data: Array, stream: Readable, name: str, start: int) -> Array:
    stream.seek(start)
    if stream.readinto(data) != data.size:
        raise ValueError(f"is cut short in {name!r}")
    return data
