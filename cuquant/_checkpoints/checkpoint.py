"""A model's tensors under the names and shapes of the unquantized model, whatever format holds them."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._formats.dtypes import BFLOAT16, FLOAT16, FLOAT32
from .._spec import Array, DType
from .._storage.files import CODES, Stored
from . import assembly, formats
from .contents import CONFIG, read_json
from .formats.base import Parts, Reader, Weight
from .model import Model

_PARTS = (
    *(f"weight_{part}" for part in ("scale", "scale_inv", "scale_2", "global_scale", "zero_point", "packed")),
    *(".qweight", ".qzeros", ".SCB", ".absmax"),
)
_CODES_OF_SCALES = ".qweight", ".codes", "_blocks", ".weight"


def read_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}


def reader_in(folder: Path, config: dict[str, Any] | None = None) -> Reader | None:
    settings = formats.declared(folder, read_config(folder) if config is None else config)
    return settings and formats.reader_for(settings)


class Checkpoint:
    """Making one checks the name, dtype and shape of every part of every quantized weight."""

    def __init__(self, model: Model, config: dict[str, Any], reader: Reader | None) -> None:
        self.model, self.config, self.dtype = model, config, _dtype_of(config)
        self.weights: dict[str, Weight] = {}  # those that are quantized
        self.tensors: dict[str, Stored] = {}  # for those, as if their values lay where their codes do
        self.method = reader.METHOD if reader else None
        owners, taken = {}, set[str]()
        for codes, stored in model.tensors.items():
            if reader and (name := reader.owner(codes, stored)):
                parts = Parts(model, codes)
                owners[codes], self.weights[name] = name, reader.weight(name, parts)
                taken |= parts.taken
        for key, stored in model.tensors.items():
            if name := owners.get(key):
                shape = self.weights[name].model_shape
                size = math.prod(shape) * self.dtype.itemsize
                self.tensors[name] = stored._replace(dtype=CODES[self.dtype.name], shape=shape, size=size)
            elif key not in taken:
                self.tensors[key] = stored
        rest = {name: stored for name, stored in model.tensors.items() if name not in taken}
        self.strays = [name for name in rest if name in self.weights or _is_stray(name, rest, bool(reader))]

    def refuse_strays(self) -> None:
        """They would pass for values."""
        for name in self.strays:
            why = (
                f"fits no weight in format {self.method!r}" if self.method else f"no {CONFIG} names a format"
            )
            raise self.model.refuse(name, f"is part of a quantized weight, but {why}")

    def slabs(self, name: str, xp: Any, size: int, dtype: DType | None = None) -> Iterator[Array]:
        """A tensor's values, about `size` at a time in C order, in whole blocks of any scheme.

        `dtype` is for a quantized one.
        """
        if name in self.weights:
            return assembly.slabs(self.weights[name], xp, dtype or self.dtype, size)
        return self.model.in_blocks(name, xp, size)


def _dtype_of(config: dict[str, Any]) -> DType:
    parts = (part for part in (config, *config.values()) if isinstance(part, dict))
    named = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    return next(
        (dtype for name in named for dtype in (FLOAT16, BFLOAT16, FLOAT32) if dtype.name == name), BFLOAT16
    )


def _is_stray(name: str, tensors: Mapping[str, Stored], is_quantized: bool) -> bool:
    """Whether this is codes or scales, though no weight has claimed it."""

    def holds_codes(name: str) -> bool:
        return name in tensors and tensors[name].dtype.startswith(("I", "U", "F8", "F4"))

    if name.endswith((".scales", "_scales")):
        return is_quantized or any(holds_codes(name[: -len(".scales")] + end) for end in _CODES_OF_SCALES)
    # A plain model may have integers under any name, and narrow floats that are no weight.
    is_weight, is_float = name.endswith("weight"), tensors[name].dtype.startswith("F")
    is_suspect = (is_weight or is_float) if is_quantized else (is_weight and is_float)
    return name.endswith(_PARTS) or (holds_codes(name) and is_suspect)
