"""All that a conversion will write, worked out from the headers alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._storage.files import Entry
from . import contents
from .contents import CONFIG, INDEX, WEIGHTS
from .errors import ModelError
from .layers import BLOCK, choose
from .locate import locate
from .model import Model

SCALES = "_scale_inv"  # after a weight's name. Despite the name, they multiply
_QUANTIZED = (f".weight{SCALES}", ".weight_scale", ".weight_packed", ".qweight", ".SCB", ".codes")


@dataclass(frozen=True)
class Conversion:
    source: str
    folder: Path
    model: Model
    config: dict[str, Any]  # the new one
    left: dict[str, str]  # the reason, by tensor
    shards: dict[Path, list[str]]  # the tensors in each file of the source
    copied: list[str]
    not_copied: list[str]

    @property
    def converted(self) -> list[str]:
        return [name for name in self.model.tensors if name not in self.left]

    @property
    def is_sharded(self) -> bool:
        return self.model.index is not None or len(self.shards) > 1

    def shard_name(self, file: Path) -> str:
        return file.relative_to(self.folder).as_posix() if self.is_sharded else f"model{WEIGHTS}"

    def entries(self, names: Sequence[str]) -> dict[str, Entry]:
        """What these tensors of the source become."""
        entries = {}
        for name in names:
            stored = self.model.tensors[name]
            if name in self.left:
                entries[name] = Entry(stored.dtype, stored.shape, stored.size)
            else:
                blocks = tuple(side // BLOCK for side in stored.shape)
                entries[name] = Entry("F8_E4M3", stored.shape, math.prod(stored.shape))
                entries[name + SCALES] = Entry("F32", blocks, 4 * math.prod(blocks))
        return entries

    @property
    def size(self) -> int:
        """Of the new tensors, in bytes."""
        return sum(entry.size for entry in self.entries(list(self.model.tensors)).values())

    @property
    def source_size(self) -> int:
        return sum(stored.size for stored in self.model.tensors.values())

    def index(self) -> dict[str, Any]:
        old = contents.read_json(self.model.index).get("metadata") if self.model.index else None
        shard_of = {
            name: self.shard_name(file) for file, names in self.shards.items() for name in self.entries(names)
        }
        metadata = {**(old if isinstance(old, dict) else {}), "total_size": self.size}
        return {"metadata": metadata, "weight_map": dict(sorted(shard_of.items()))}


def prepare(source: str, skip: Sequence[str], warn: Callable[[str], object]) -> Conversion:
    path = locate(source, warn, with_companions=True)
    if not path.is_dir() and not path.name.endswith((WEIGHTS, INDEX)):
        raise ModelError(f"{source}: is not a model folder, a {WEIGHTS} file or an index")
    if not path.is_dir():
        contents.check_numbered_shards(source, [path.name])  # one of several would pass for a whole model
    folder = path if path.is_dir() else path.parent
    model = Model(path)
    config = contents.read_config(source, folder / CONFIG)
    shards: dict[Path, list[str]] = {}
    for name, stored in model.tensors.items():
        if stored.dtype.startswith(("F8_", "F6_", "F4")) or name.endswith(_QUANTIZED):
            raise ModelError(f"{source}: is already quantized (it holds {name}, as {stored.dtype})")
        shards.setdefault(stored.file, []).append(name)

    left, modules = choose(model.tensors, config, skip)
    if len(left) == len(model.tensors):
        reasons = "; ".join(dict.fromkeys(left.values())) or "it has no tensors"
        raise ModelError(f"{source}: nothing to convert ({reasons})")
    config.pop("transformers_weights", None)  # it names a file, and the new ones have the usual names
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": modules,
    }

    rewritten = {folder / CONFIG, model.index, *model.files}
    others = [name for name in contents.files_within(folder) if folder / name not in rewritten]
    others = [name for name in others if not name.startswith(".") and not (folder / name).is_dir()]
    copied = [name for name in others if contents.is_companion(name)]
    return Conversion(source, folder, model, config, left, shards, copied, sorted({*others} - {*copied}))
