"""All that a conversion will write, worked out from the headers alone."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._storage.files import Entry
from . import contents
from .block_fp8 import BlockFP8
from .contents import CONFIG, INDEX, WEIGHTS
from .errors import ModelError
from .layers import choose, matching
from .locate import locate
from .model import Model

_QUANTIZED = (".weight_scale_inv", ".weight_scale", ".weight_packed", ".qweight", ".SCB", ".codes")


class Conversion(NamedTuple):
    source: str
    folder: Path
    model: Model
    format: BlockFP8
    config: dict[str, Any]  # the new one
    left: dict[str, str]  # the reason, by tensor
    shards: dict[Path, list[str]]  # the tensors in each file of the source
    side_files: list[Path]  # those among them that lay beside the model's own
    copied: list[str]
    not_copied: list[str]

    @property
    def is_sharded(self) -> bool:
        return self.model.index is not None or len(self.shards) > 1

    def require_work(self) -> None:
        if len(self.left) == len(self.model.tensors):
            raise ModelError(f"{self.source}: nothing to convert ({_reasons(self.left, list(self.left))})")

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
                entries |= self.format.entries(name, stored.shape)
        return entries

    @property
    def size(self) -> int:
        """Of the new tensors, in bytes."""
        return sum(entry.size for entry in self.entries(list(self.model.tensors)).values())

    @property
    def source_size(self) -> int:
        return sum(stored.size for stored in self.model.tensors.values())

    def new_index(self) -> dict[str, Any]:
        old = contents.read_json(self.model.index).get("metadata") if self.model.index else None
        # Servers load what an index names, or else every file. They must load the same files as before.
        files = [file for file in self.shards if not (self.model.index and file in self.side_files)]
        entries = {self.shard_name(file): self.entries(self.shards[file]) for file in files}
        shard_of = {name: shard for shard, held in entries.items() for name in held}
        size = sum(entry.size for held in entries.values() for entry in held.values())
        metadata = {**(old if isinstance(old, dict) else {}), "total_size": size}
        return {"metadata": metadata, "weight_map": dict(sorted(shard_of.items()))}


def prepare(
    source: str,
    format: BlockFP8,
    skip: Sequence[str],
    warn: Callable[[str], object],
    include: Sequence[str] = (),
) -> Conversion:
    path, remote_files = locate(source, warn, with_companions=True)
    if not path.is_dir() and not path.name.endswith((WEIGHTS, INDEX)):
        raise ModelError(f"{source}: is not a model folder, a {WEIGHTS} file or an index")
    if not path.is_dir():
        contents.check_whole(source, path)
    folder = path if path.is_dir() else path.parent
    model = Model(path)
    config = contents.read_config(source, folder / CONFIG)
    side_files = _adopt_side_files(model, folder) if path.is_dir() else []
    shards: dict[Path, list[str]] = {}
    for name, stored in model.tensors.items():
        if stored.dtype.startswith(("F8_", "F6_", "F4")) or name.endswith(_QUANTIZED):
            raise ModelError(f"{source}: is already quantized (it holds {name}, as {stored.dtype})")
        shards.setdefault(stored.file, []).append(name)
    if not shards:
        raise ModelError(f"{source}: nothing to convert (it has no tensors)")

    aside = {name for file in side_files for name in shards[file]}
    left, modules = choose(model.tensors, config, skip, format.block, include, aside)
    for pattern in include:
        if left.keys() >= set(names := matching(pattern, model.tensors)):
            warn(f"--include {pattern}: converts nothing ({_reasons(left, names)})")
    config.pop("transformers_weights", None)  # it names a file, and the new ones have the usual names
    config["quantization_config"] = format.quantization_config(modules)

    others = _other_files(model, folder, remote_files)
    copied = [name for name in others if contents.is_companion(name)]
    not_copied = sorted({*others} - {*copied})
    return Conversion(source, folder, model, format, config, left, shards, side_files, copied, not_copied)


def _reasons(left: dict[str, str], names: Sequence[str]) -> str:
    return "; ".join(dict.fromkeys(left[name] for name in names))


def _adopt_side_files(model: Model, folder: Path) -> list[Path]:
    own = [file.relative_to(folder).as_posix() for file in model.files]
    names = contents.side_files(contents.files_within(folder), own)
    return [folder / name for name in names if model.adopt(folder / name)]


def _other_files(model: Model, folder: Path, remote_files: Sequence[str]) -> list[str]:
    """All that is not written anew, with the weights that lie deep down or were never downloaded."""
    deep = (file.relative_to(folder).as_posix() for file in folder.rglob("*"))
    names = {*contents.files_within(folder), *filter(contents.is_weights, (*deep, *remote_files))}
    rewritten = {folder / CONFIG, model.index, *model.files}
    visible = (name for name in sorted(names) if not name.startswith("."))
    return [name for name in visible if folder / name not in rewritten and not (folder / name).is_dir()]
