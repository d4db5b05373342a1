"""A model's tensors under the names and shapes of the unquantized model, whatever format holds them."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._spec import Array, DType
from .._storage.files import CODES, Stored
from . import assembly, kinds, side_tensors
from .config import model_dtype, model_types, read_config
from .contents import CONFIG
from .errors import Warn
from .formats import format_in, gpt_oss
from .formats.base import Format, Parts, Weight
from .formats.variants import fitting_weight
from .model import Model


def check_settings(folder: Path) -> None:
    """Refuse a model whose format cannot be read. This needs none of its weights."""
    format_in(folder, read_config(folder))


class Checkpoint:
    """Making one checks the name, dtype and shape of every part of every quantized weight."""

    def __init__(self, model: Model, config: dict[str, Any], format: Format | None) -> None:
        self.model = model
        self.config = config
        self.format = format or gpt_oss.undeclared_format(model.tensors)
        self.dtype = model_dtype(config, model.tensors)
        self.weights: dict[str, Weight] = {}  # those that are quantized
        self.tensors: dict[str, Stored] = {}  # for those, as if their values lay where their codes do
        self.parts: dict[str, set[str]] = {}  # and the tensors of the files that hold them

        owners, taken = self._find_weights(self.format) if self.format else ({}, set())
        taken |= side_tensors.fold_input_scales(model, self.weights)
        for key, stored in model.tensors.items():
            if key in owners:
                shape = self.weights[owners[key]].model_shape
                size = math.prod(shape) * self.dtype.itemsize
                self.tensors[owners[key]] = stored._replace(
                    dtype=CODES[self.dtype.name], shape=shape, size=size
                )
            elif key not in taken:
                self.tensors[key] = stored
        rest = {name: stored for name, stored in model.tensors.items() if name not in taken}
        self.strays, self._unknown = side_tensors.sort_leftovers(rest, self.weights, bool(self.format))

    def _find_weights(self, format: Format) -> tuple[dict[str, str], set[str]]:
        """Fill `weights`, and return the weight of each tensor of codes, and all the tensors in use."""
        owners, taken = {}, set()
        types = model_types(self.config)
        for codes, stored in self.model.tensors.items():
            name = format.owner(codes, stored)
            if name is None:
                continue
            parts = Parts(self.model, codes)
            weight = fitting_weight(format.variants, name, parts)
            if format.is_by_inputs and kinds.is_stored_by_inputs(name.removesuffix(".weight"), types):
                weight = weight._replace(transposed=True)
            owners[codes], self.weights[name] = name, weight
            self.parts[name] = parts.taken
            taken |= parts.taken
        return owners, taken

    def refuse_strays(self) -> None:
        if not self.strays:
            return
        if self.format:
            why = f"fits no weight in format {self.format.method!r}"
        else:
            why = f"no {CONFIG} names a format"
        raise self.model.refuse(self.strays[0], f"is part of a quantized weight, but {why}")

    def warn_of_unknowns(self, warn: Warn) -> None:
        """Name each key, and each kind of tensor, that may bear on the weights and is not understood."""
        risk = "if it changes what the codes mean, the weights are wrong"
        for key in self.format.unknown_keys if self.format else ():
            warn(f"{key} is unknown to cuquant, and was ignored; {risk}")
        for name in self._unknown:
            file = self.model.tensors[name].file
            warn(f"{file}: {name} and any like it are unknown to cuquant, and stay plain; {risk}")

    def slabs(self, name: str, xp: Any, size: int, dtype: DType | None = None) -> Iterator[Array]:
        """Read a tensor's values, about `size` at a time in C order, in whole blocks of any scheme.

        `dtype` is for a quantized one.
        """
        if name in self.weights:
            return assembly.slabs(self.weights[name], xp, dtype or self.dtype, size)
        return self.model.in_blocks(name, xp, size)
