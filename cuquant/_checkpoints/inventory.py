"""The tensors of a model or a .npy file as a dataset to measure, and why some are unfit for that."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._measure.dataset import Dataset, Tensor, slab_shapes
from .._spec import Array, Shape
from .._storage.files import Stored
from .checkpoint import Checkpoint
from .config import read_config
from .contents import INDEX, NO_PICKLES, PICKLES, WEIGHTS
from .errors import ModelError, Warn
from .formats import format_in
from .locate import folder_of, locate
from .model import Model


def open_dataset(name: str, revision: str | None, warn: Warn) -> Dataset:
    path = locate(name, revision, warn, _check_settings).path
    if path.is_dir() or path.name.endswith((WEIGHTS, INDEX)):
        checkpoint = _checkpoint(path, warn)
        others = sorted(set(path.glob(f"*{WEIGHTS}")) - set(checkpoint.model.files))
        unread = [Tensor(file.name, (), lambda *_: (), "file beside the model's own") for file in others]
        return Dataset(name, [_from_model(checkpoint, key) for key in checkpoint.tensors] + unread)
    if path.suffix == ".npy":
        return Dataset(name, [_from_npy(path)])
    if path.suffix in PICKLES:
        raise ModelError(f"{name}: is named like a pickle: {NO_PICKLES}")
    raise ModelError(f"{name}: is not a {WEIGHTS} or .npy file")


def _check_settings(folder: Path) -> None:
    format_in(folder, _config(folder, lambda text: None))  # the warning comes when the model is opened


def _config(folder: Path, warn: Warn) -> dict[str, Any]:
    """Plain tensors can be measured without one."""
    try:
        return read_config(folder)
    except ModelError as error:
        warn(f"{error}; going on without it")
        return {}


def _checkpoint(path: Path, warn: Warn) -> Checkpoint:
    model, config = Model(path), _config(folder_of(path), warn)
    try:
        checkpoint = Checkpoint(model, config, format_in(folder_of(path), config))
        if checkpoint.format:
            checkpoint.refuse_strays()
    except ModelError as error:
        if path.is_dir() or model.index:
            raise
        # One file may be a shard, or have nothing to do with the settings beside it.
        warn(f"{error}; measuring the plain tensors alone")
        return Checkpoint(model, {}, None)
    checkpoint.warn_of_unknowns(warn)
    return checkpoint


def _from_model(checkpoint: Checkpoint, name: str) -> Tensor:
    stored = checkpoint.tensors[name]
    unfit = "part of a quantized weight" if name in checkpoint.strays else _unfit_in_model(stored)

    def slabs(xp: Any, size: int) -> Iterator[Array]:
        return checkpoint.slabs(name, np if stored.dtype == "F64" else xp, size)

    return Tensor(name, stored.shape, slabs, unfit)


def _unfit_in_model(stored: Stored) -> str | None:
    if stored.dtype not in ("F16", "BF16", "F32", "F64"):
        kinds = {"F8": "already float8", "I": "integer", "U": "integer", "BOOL": "bool"}
        known = (reason for start, reason in kinds.items() if stored.dtype.startswith(start))
        return next(known, f"dtype {stored.dtype}")
    # Norms and biases are small, and nobody quantizes them.
    return _unfit_shape(stored.shape) or ("vector" if len(stored.shape) == 1 else None)


def _unfit_shape(shape: Shape) -> str | None:
    return "scalar" if not shape else "empty" if 0 in shape else None


def _from_npy(path: Path) -> Tensor:
    try:
        # Mapping checks the file's length, and has no way to unpickle.
        mapped = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror or error}") from None
    except Exception as error:  # a damaged header fails in NumPy's tokenizer or parser, in many ways
        raise ModelError(f"{path}: is cut short, or is not a .npy file of numbers ({error})") from None
    unfit = _unfit_shape(mapped.shape)
    if mapped.dtype.type not in (np.float16, np.float32, np.float64):
        kinds = {"i": "integer", "u": "integer", "b": "bool"}
        kinds["V"] = "raw bytes or records; .npy cannot name bfloat16 or float8"
        unfit = kinds.get(mapped.dtype.kind, f"dtype {mapped.dtype}")

    def slabs(xp: Any, size: int) -> Iterator[Array]:
        start = 0
        for shape in slab_shapes(mapped.shape, size):
            # A new mapping each time, as the pages of one stay resident.
            values = np.lib.format.open_memmap(path, mode="r").flat[start : start + math.prod(shape)]
            yield np.ascontiguousarray(values, mapped.dtype.newbyteorder("=")).reshape(shape)
            start += values.size

    return Tensor(path.name, mapped.shape, slabs, unfit)
