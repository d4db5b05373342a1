"""The tensors of a model or a .npy file as a dataset to measure, and why some are unfit for that."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from .._measure.dataset import Dataset, Tensor
from .._spec import Shape
from .._storage.files import Stored
from .contents import INDEX, NO_PICKLES, PICKLES, WEIGHTS
from .errors import ModelError
from .locate import locate
from .model import Model


def open_dataset(name: str, warn: Callable[[str], object]) -> Dataset:
    path = locate(name, warn).path
    if path.is_dir() or path.name.endswith((WEIGHTS, INDEX)):
        model = Model(path)
        others = sorted(set(path.glob(f"*{WEIGHTS}")) - set(model.files))
        unread = [Tensor(file.name, (), file.read_bytes, "file beside the model's own") for file in others]
        return Dataset(name, [_from_model(model, key) for key in model.tensors] + unread)
    if path.suffix == ".npy":
        return Dataset(name, [_from_npy(path)])
    if path.suffix in PICKLES:
        raise ModelError(f"{name}: is named like a pickle: {NO_PICKLES}")
    raise ModelError(f"{name}: is not a {WEIGHTS} or .npy file")


def _from_model(model: Model, name: str) -> Tensor:
    stored = model.tensors[name]
    return Tensor(name, stored.shape, partial(model.read, name), _unfit_in_model(stored))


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
    read = partial(np.ascontiguousarray, mapped, mapped.dtype.newbyteorder("="))
    return Tensor(path.name, mapped.shape, read, unfit)
