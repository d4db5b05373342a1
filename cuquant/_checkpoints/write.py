"""Writes a conversion: one shard at a time, and each tensor in slabs, so that memory stays constant."""

import json
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .._api.quantize import quantize
from .._backends import to_numpy
from .._formats.dtypes import BFLOAT16, FLOAT32
from .._formats.schemes import rule_of
from .._measure.cost import is_tiny, sum_of_squared_errors, sum_of_squares, tensor_scale_of
from .._measure.hardware import Device
from .._measure.spot_check import require_match
from .._measure.sums import squared_distance
from .._spec import Array
from .._storage import KEY
from .._storage.files import DTYPES, Writer, new_file
from .contents import CONFIG, INDEX
from .conversion import Conversion
from .errors import ModelError
from .fused import joined_sets

_SLAB = 1 << 22  # values
_FLOATS = ("F16", "BF16", "F32", "F64")
Advance = Callable[[int], object]  # called with each count of bytes done, as `Source.tensors` has them


def write_model(plan: Conversion, device: Device, folder: Path, advance: Advance) -> dict[str, float]:
    """Returns the relative error of each converted tensor."""
    for name in *plan.source.copied, *map(plan.shard_name, plan.shards):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name in plan.source.copied:
        with (plan.source.folder / name).open("rb") as original, new_file(folder / name) as stream:
            shutil.copyfileobj(original, stream)
    errors, scales = {}, _tensor_scales(plan, device)
    for file, names in plan.shards.items():
        # Some versions of transformers refuse a file that names no format.
        metadata = {"format": "pt", **plan.source.model.files[file]}
        metadata.pop(KEY, None)  # the checksums that `save` wrote are those of the old bytes
        with new_file(folder / plan.shard_name(file)) as stream:
            shard = Writer(stream, plan.entries(names), metadata)
            for name in names:
                if name in plan.left and name not in plan.source.checkpoint.weights:
                    _copy(plan, name, shard, advance)
                else:
                    errors[name] = _convert(plan, name, shard, advance, device, scales.get(name))
    if plan.is_sharded:
        _write_json(folder / f"model{INDEX}", plan.new_index())
    _write_json(folder / CONFIG, plan.config)  # last, so that what a power cut leaves is no model
    return {name: errors[name] for name in plan.converted}


def _copy(plan: Conversion, name: str, shard: Writer, advance: Advance) -> None:
    dtype = plan.source.model.tensors[name].dtype
    is_weight = name.endswith(("weight", ".bias")) or ".experts." in name  # a mask may well hold infinity
    for data in plan.source.model.pieces(name, 8 * _SLAB):
        with np.errstate(invalid="ignore"):  # signalling NaNs
            if dtype in _FLOATS and is_weight and not np.isfinite(data.view(DTYPES[dtype])).all():
                raise _not_finite(plan, name)
        shard.append(name, data)
        advance(data.size)


def _convert(
    plan: Conversion, name: str, shard: Writer, advance: Advance, device: Device, tensor_scale: float | None
) -> float:
    stored, signal, noise = plan.source.tensors[name], 0.0, 0.0
    for number, (x, squares) in enumerate(_slabs(plan, name, device)):
        if plan.writer and name not in plan.left:
            scheme = plan.writer.scheme
            q = quantize(x, scheme, tensor_scale=tensor_scale, search=plan.search)
            if number == 0 and device.is_gpu:  # a search's near ties may fall either way
                require_match(device, name, x, quantize(x, scheme) if plan.search else q, scheme)
            pieces = plan.writer.pieces(name, q.to(np), stored.shape, number == 0)
            noise += sum_of_squared_errors(x, q, squares)
        else:
            y = x.astype(plan.source.checkpoint.dtype if name in plan.left else BFLOAT16)
            pieces = {name: to_numpy(y)}
            noise += squared_distance(x, y, is_tiny(squares, x))
        if not math.isfinite(noise):
            raise ModelError(f"{plan.source.name}: {name} holds values too large for its new dtype")
        for key, piece in pieces.items():
            shard.append(key, piece)
        signal += squares
        advance(stored.size * x.size // math.prod(stored.shape))
    return math.sqrt(noise / signal) if noise else 0.0


def _slabs(plan: Conversion, name: str, device: Device) -> Iterator[tuple[Array, float]]:
    """Each with the sum of its squares. Dequantizing to float32 rounds nothing."""
    for x in plan.source.checkpoint.slabs(name, device.xp, _SLAB, FLOAT32):
        if not math.isfinite(squares := sum_of_squares(x)):
            raise _not_finite(plan, name)
        yield x, squares


def _tensor_scales(plan: Conversion, device: Device) -> dict[str, float]:
    """Servers keep one for the layers that they join, and rescale nothing."""
    if not (plan.writer and rule_of(scheme := plan.writer.scheme).two_levels):
        return {}
    scales = {}
    for name in plan.converted:
        largest = max(float(abs(x.astype(FLOAT32)).max()) for x, _ in _slabs(plan, name, device))
        scales[name] = tensor_scale_of(quantize(np.full(1, largest, FLOAT32), scheme))
    sets = [
        [f"{m}.weight" for m in modules]
        for modules in joined_sets([n.removesuffix(".weight") for n in scales])
    ]
    while unequal := [names for names in sets if len({scales[name] for name in names}) > 1]:
        for names in unequal:
            scales |= dict.fromkeys(names, max(scales[name] for name in names))
    return scales


def _not_finite(plan: Conversion, name: str) -> ModelError:
    return ModelError(f"{plan.source.name}: {name} holds NaN or infinity")


def _write_json(path: Path, document: dict[str, Any]) -> None:
    with new_file(path) as stream:
        stream.write(json.dumps(document, indent=2).encode() + b"\n")
