"""Writes a conversion: one shard at a time, and each tensor in slabs, so that memory stays constant."""

import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .. import align, ceil_div, quantize, to_numpy
from .._measure.cost import sum_of_squared_errors, sum_of_squares
from .._measure.hardware import Device
from .._measure.spot_check import require_match
from .._spec import Array
from .._storage import KEY
from .._storage.files import DTYPES, Writer, new_file
from .contents import CONFIG, INDEX
from .conversion import Conversion
from .errors import ModelError

_SLAB = 1 << 22  # values
_FLOATS = ("F16", "BF16", "F32", "F64")
Advance = Callable[[int], object]  # called with each count of the source's bytes done


def write_model(plan: Conversion, device: Device, folder: Path, advance: Advance) -> dict[str, float]:
    """Returns the relative error of each converted tensor."""
    for name in *plan.copied, *map(plan.shard_name, plan.shards):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name in plan.copied:
        with (plan.folder / name).open("rb") as original, new_file(folder / name) as stream:
            shutil.copyfileobj(original, stream)
    errors = {}
    for file, names in plan.shards.items():
        # Some versions of transformers refuse a file that names no format.
        metadata = {"format": "pt", **plan.model.files[file]}
        metadata.pop(KEY, None)  # the checksums that `save` wrote are those of the old bytes
        with new_file(folder / plan.shard_name(file)) as stream:
            shard = Writer(stream, plan.entries(names), metadata)
            for name in names:
                if name in plan.left:
                    _copy(plan, name, shard, advance)
                else:
                    errors[name] = _convert(plan, name, shard, advance, device)
    if plan.is_sharded:
        _write_json(folder / f"model{INDEX}", plan.new_index())
    _write_json(folder / CONFIG, plan.config)  # last, so that what a power cut leaves is no model
    return errors


def _copy(plan: Conversion, name: str, shard: Writer, advance: Advance) -> None:
    dtype = plan.model.tensors[name].dtype
    is_weight = name.endswith(("weight", ".bias")) or ".experts." in name  # a mask may well hold infinity
    for data in plan.model.pieces(name, 8 * _SLAB):
        with np.errstate(invalid="ignore"):  # signalling NaNs
            if dtype in _FLOATS and is_weight and not np.isfinite(data.view(DTYPES[dtype])).all():
                raise _not_finite(plan, name)
        shard.append(name, data)
        advance(data.size)


def _convert(plan: Conversion, name: str, shard: Writer, advance: Advance, device: Device) -> float:
    stored = plan.model.tensors[name]
    dtype, width = DTYPES[stored.dtype], stored.shape[1]
    rows = align(ceil_div(_SLAB, width), plan.format.block)  # whole blocks quantize the same alone
    signal = noise = 0.0
    for number, data in enumerate(plan.model.pieces(name, rows * width * dtype.itemsize)):
        x: Array = device.xp.asarray(data.view(dtype).reshape(-1, width))
        if not math.isfinite(squares := sum_of_squares(x)):
            raise _not_finite(plan, name)
        q = quantize(x, plan.format.scheme)
        if number == 0:
            require_match(device, name, x, q, plan.format.scheme)
        shard.append(name, to_numpy(q.codes))
        shard.append(name + plan.format.scale_suffix, to_numpy(q.scales))
        signal += squares
        noise += sum_of_squared_errors(x, q, squares)
        advance(data.size)
    return math.sqrt(noise / signal) if noise else 0.0


def _not_finite(plan: Conversion, name: str) -> ModelError:
    return ModelError(f"{plan.source}: {name} holds NaN or infinity")


def _write_json(path: Path, document: dict[str, Any]) -> None:
    with new_file(path) as stream:
        stream.write(json.dumps(document, indent=2).encode() + b"\n")
