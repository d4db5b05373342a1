"""`save` and `load`: trees of arrays in safetensors files."""

import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._api.folded import is_quantized
from .._backends import to_numpy
from .._backends.moves import moved, name_of
from .._spec import Array
from . import files, metadata, records, trees
from .arrays import held_by
from .checksums import CheckedTensor
from .metadata import KEY as KEY
from .metadata import Contents
from .replace import replacing


def save(path: str | os.PathLike[str], tree: Mapping[Any, Any] | list[Any] | tuple[Any, ...]) -> None:
    """Write quantized and plain arrays to a safetensors file, which appears whole or not at all.

    Parameters
    ----------
    path : str or path
        A file that is there already is replaced, and keeps its permissions.
    tree : dict, list or tuple
        Nested in any way, with strings or integers as keys. Its leaves are None, or arrays from any library
        and device, each named by its path. A `Quantized` named ``w`` is stored as ``w.codes``, ``w.scales``
        and, if it has them, ``w.tensor_scale``, ``w.zero_points`` and ``w.masked_m``. Rows beyond its
        `masked_m` are saved as zeros.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     q = cuquant.quantize(np.ones((4, 64), np.float32), "mxfp4")
    ...     cuquant.save(f"{folder}/layer.safetensors", {"weight": q, "bias": np.zeros(4)})
    ...     list(cuquant.load(f"{folder}/layer.safetensors"))
    ['bias', 'weight']
    """
    path = _as_path(path)
    leaves, outline = trees.taken_apart(tree)
    files.library()
    tensors: dict[str, tuple[files.Entry, Array]] = {}
    quantized = {}
    for name, (place, value) in leaves.items():
        try:
            if is_quantized(value):
                quantized[name], parts = records.taken_apart(value)
                tensors |= {f"{name}.{part}": files.encoded(array) for part, array in parts.items()}
            else:
                tensors[name] = files.encoded(to_numpy(value))
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{place} cannot be saved: {error}") from None
    sums = {key: zlib.crc32(data) for key, (_, data) in tensors.items()}
    entries = {key: entry for key, (entry, _) in tensors.items()}
    with replacing(path) as stream:
        writer = files.Writer(stream, entries, metadata.encoded(Contents(quantized, sums, outline), entries))
        for key, (_, data) in tensors.items():
            writer.append(key, data)


def load(path: str | os.PathLike[str], namespace: Any = np) -> Any:
    """Read what `save` wrote, or any other safetensors file as plain arrays.

    Parameters
    ----------
    path : str or path
    namespace : {numpy, cupy, jax.numpy}
        The library of the results. They are on its current device.

    Returns
    -------
    dict, list or tuple
        Nested as it was saved, with each dictionary sorted by key. Scales have the strides of their layout.

    Raises
    ------
    ValueError
        If the file is damaged, is not safetensors, or has a newer version of the format.
    OSError
        If `path` is a folder, or the file cannot be opened.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     cuquant.save(f"{folder}/q.safetensors", {"q": cuquant.quantize(np.float32([0.5, -7.0, 3.3]))})
    ...     cuquant.dequantize(cuquant.load(f"{folder}/q.safetensors")["q"])
    array([ 0.5 , -7.  ,  3.25], dtype=float32)
    """
    path = _as_path(path)
    name_of(namespace)  # a wrong one is refused before anything is read
    try:
        with files.reading(path) as file:
            return _read(file, namespace)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, got {type(path).__name__}")
    return Path(path)


def _read(file: files.Opened, namespace: Any) -> Any:
    quantized, sums, outline = metadata.decoded(file.metadata, file.tensors)
    unread, result = set(file.tensors), {}

    def take(key: str) -> Array:
        if key not in unread:
            raise ValueError(f"is damaged: it lacks the tensor {key!r}")
        unread.remove(key)
        stored = file.tensors[key]
        stream = CheckedTensor(file.stream, key, stored, sums[key]) if key in sums else file.stream
        data = files.read_bytes(stream, key, stored.start, stored.size)
        return held_by(namespace, files.decoded(key, stored, data), key)

    # One at a time, so that the host never holds more than one of a GPU's arrays.
    for name, record in quantized.items():
        parts = {part: take(f"{name}.{part}") for part in record["tensors"]}
        try:
            q = records.put_together(record, parts)
        except (LookupError, TypeError, ValueError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"is damaged: in the record of {name!r}, {reason}") from None
        result[name] = q.to(namespace)
    for key in sorted(unread):
        if key in result:
            raise ValueError(f"is damaged: {key!r} names both a tensor and a quantized array")
        result[key] = moved(take(key), namespace)
    return dict(sorted(result.items())) if outline is None else trees.put_together(outline, result)
