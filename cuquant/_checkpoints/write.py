"""Writes a conversion: one shard at a time, and each tensor in slabs, so that memory stays constant."""

import json
import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from .._api.quantize import quantize
from .._api.quantized import Quantized
from .._backends import to_numpy
from .._formats.dtypes import BFLOAT16, FLOAT32
from .._formats.schemes import Scheme, rule_of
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
from .values import Values, not_finite

_SLAB = 1 << 22  # values
_FLOATS = ("F16", "BF16", "F32", "F64")
Advance = Callable[[int], object]  # called with each count of bytes done, as `Source.tensors` has them
Put = Callable[[str, Array, Quantized], None]  # takes a weight, or a stack's next matrix, and what it became
Calibrate = Callable[[Values, Put], None]  # puts every converted tensor, in any order


def write_model(
    plan: Conversion, device: Device, folder: Path, advance: Advance, calibrate: Calibrate | None = None
) -> dict[str, float]:
    """Fill a folder, and return the relative error of each converted tensor."""
    for name in *plan.source.copied, *map(plan.shard_name, plan.shards):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name in plan.source.copied:
        with (plan.source.folder / name).open("rb") as original, new_file(folder / name) as stream:
            shutil.copyfileobj(original, stream)
    tensors = _TensorWriter(plan, device, advance)
    # Calibration goes in the order of the layers, which need not be that of the shards.
    for files in [list(plan.shards)] if calibrate else ([file] for file in plan.shards):
        with ExitStack() as opened:
            shards = {file: opened.enter_context(_new_shard(plan, folder, file)) for file in files}
            tensors.write({name: shards[file] for file in files for name in plan.shards[file]}, calibrate)
    if plan.is_sharded:
        _write_json(folder / f"model{INDEX}", plan.new_index())
    _write_json(folder / CONFIG, plan.config)  # last, so that what a power cut leaves is no model
    return {name: tensors.relative_error(name) for name in plan.converted}


@contextmanager
def _new_shard(plan: Conversion, folder: Path, file: Path) -> Iterator[Writer]:
    # Some versions of transformers refuse a file that names no format.
    metadata = {"format": "pt", **plan.source.model.files[file]}
    metadata.pop(KEY, None)  # the checksums that `save` wrote are those of the old bytes
    with new_file(folder / plan.shard_name(file)) as stream:
        yield Writer(stream, plan.entries(plan.shards[file]), metadata)


class _TensorWriter:
    def __init__(self, plan: Conversion, device: Device, advance: Advance) -> None:
        self._plan = plan
        self._device = device
        self._advance = advance
        self._values = Values(plan.source, device, _SLAB)
        # The sums of squared values and of squared errors, of each tensor that was not simply copied.
        self._signals: dict[str, float] = {}
        self._noises: dict[str, float] = {}

    def relative_error(self, name: str) -> float:
        return math.sqrt(self._noises[name] / self._signals[name]) if self._noises.get(name) else 0.0

    def write(self, shard_of: Mapping[str, Writer], calibrate: Calibrate | None) -> None:
        def put(name: str, x: Array, q: Quantized) -> None:
            self._append(name, shard_of[name], x, sum_of_squares(x), q)

        if calibrate:
            calibrate(self._values, put)
        source = self._plan.source
        for name, shard in shard_of.items():
            is_as_stored = not (
                name in source.experts or source.is_quantized(name) or source.is_rewritten(name)
            )
            if name in self._plan.left and is_as_stored:
                self._copy(name, shard)
            elif name not in self._signals:
                self._convert(name, shard)

    def _copy(self, name: str, shard: Writer) -> None:
        source = self._plan.source
        dtype = source.tensors[name].dtype
        is_weight = name.endswith(("weight", ".bias")) or ".experts." in name  # a mask may well hold infinity
        for data in source.model.pieces(name, 8 * _SLAB):
            with np.errstate(invalid="ignore"):  # signalling NaNs
                if dtype in _FLOATS and is_weight and not np.isfinite(data.view(DTYPES[dtype])).all():
                    raise not_finite(source, name)
            shard.append(name, data)
            self._advance(data.size)

    def _convert(self, name: str, shard: Writer) -> None:
        plan, stored = self._plan, self._plan.source.tensors[name]
        writer = None if name in plan.left else plan.writer
        # Only gpt-oss's format takes a whole stack, which the model has as (experts, in, out).
        read = self._values.transposed_slabs if writer and len(stored.shape) == 3 else self._values.slabs
        for number, (x, squares) in enumerate(read(name)):
            if writer:
                new = self._quantize(name, x, writer.scheme, is_first=number == 0)
            else:
                new = x.astype(DTYPES[stored.dtype] if name in plan.left else BFLOAT16)
            self._append(name, shard, x, squares, new)

    def _append(self, name: str, shard: Writer, x: Array, squares: float, new: Quantized | Array) -> None:
        """Write what the next slab of a tensor became. `squares` is the sum of the slab's."""
        plan, stored = self._plan, self._plan.source.tensors[name]
        if plan.writer and isinstance(new, Quantized):
            pieces = plan.writer.pieces(name, new.to(np), stored.shape, is_first=name not in self._signals)
            noise = sum_of_squared_errors(x, new, squares)
        else:
            pieces = {name: to_numpy(new)}
            noise = squared_distance(x, new, is_tiny(squares, x))
        if not math.isfinite(noise):
            raise ModelError(f"{plan.source.name}: {name} holds values too large for its new dtype")
        for key, piece in pieces.items():
            shard.append(key, piece)
        self._signals[name] = self._signals.get(name, 0.0) + squares
        self._noises[name] = self._noises.get(name, 0.0) + noise
        self._advance(stored.size * x.size // math.prod(stored.shape))

    @cached_property
    def _tensor_scales(self) -> dict[str, float]:
        writer = self._plan.writer
        if writer and rule_of(writer.scheme).two_levels:
            return _tensor_scales(self._plan.converted, self._values, writer.scheme)
        return {}

    def _quantize(self, name: str, x: Array, scheme: Scheme, is_first: bool) -> Quantized:
        search = self._plan.options.search
        q = quantize(x, scheme, tensor_scale=self._tensor_scales.get(name), search=search)
        if is_first and self._device.is_gpu:  # a search's near ties may fall either way
            require_match(self._device, name, x, quantize(x, scheme) if search else q, scheme)
        return q


def _tensor_scales(names: list[str], values: Values, scheme: Scheme) -> dict[str, float]:
    """Choose one scale for all the layers that servers join, as they keep one and rescale nothing."""
    # The maxima are joined, and not their scales: that of a weight of zeros is 1, which may be the largest.
    maxima = {name: max(float(abs(x.astype(FLOAT32)).max()) for x, _ in values.slabs(name)) for name in names}
    modules = [name.removesuffix(".weight") for name in names]
    sets = [[f"{module}.weight" for module in joined] for joined in joined_sets(modules)]
    # Sets overlap, so raising one's maximum can unsettle another.
    while unequal := [members for members in sets if len({maxima[name] for name in members}) > 1]:
        for members in unequal:
            maxima |= dict.fromkeys(members, max(maxima[name] for name in members))
    return {
        name: tensor_scale_of(quantize(np.full(1, amax, FLOAT32), scheme)) for name, amax in maxima.items()
    }


def _write_json(path: Path, document: dict[str, Any]) -> None:
    with new_file(path) as stream:
        stream.write(json.dumps(document, indent=2).encode() + b"\n")
