"""The source of a conversion, as the layers of a model read it."""

from collections.abc import Iterator, Mapping

import numpy as np

from .._checkpoints.errors import ModelError
from .._checkpoints.formats.base import FLOATS
from .._checkpoints.source import Source
from .._checkpoints.values import Values
from .._formats.dtypes import FLOAT32
from .._measure.hardware import Device
from .._models.config import Config, parse_config
from .._models.loading import Reader
from .._spec import Array

_SLAB = 1 << 22  # values


class Tensors(Mapping[str, Array]):
    """Each is read when it is asked for, as float32 and with any rotation folded in."""

    def __init__(self, source: Source, values: Values) -> None:
        self._stored, self._values = source.tensors, values

    def __getitem__(self, name: str) -> Array:
        return self._values.whole(name)

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


def checked_config(source: Source) -> Config:
    """Refuse a model that `Model` would. A tensor that is not known might be left unrotated, or unused."""
    config = parse_config(source.config)
    on_host = Tensors(source, Values(source, Device(np, "NumPy"), _SLAB))
    reader = Reader(source.name, on_host, config, np, FLOAT32)  # making one checks the names

    # It checks the rest only as it reads, and by then each tensor has become float32.
    for name, shape in reader.shapes.items():
        stored, tensor = source.tensors[name], f"{source.name}: {name}"
        if stored.shape != shape:
            raise ModelError(f"{tensor} must have shape {shape} by its config, got {stored.shape}")
        if stored.dtype not in (*FLOATS, "F64"):
            raise ModelError(f"{tensor} must hold floats of 16 bits or more, got {stored.dtype}")
    return config
