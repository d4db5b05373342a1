"""A model as a conversion takes it: its tensors by shard, and the files that go with them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .._storage.files import Stored
from . import contents
from .checkpoint import Checkpoint
from .config import read_config
from .contents import CONFIG, SETTINGS_FILES
from .errors import ModelError, Warn
from .formats import declarations, format_in
from .locate import folder_of, locate_model
from .model import Model
from .side_tensors import is_of_activations

_OF_THE_OLD_FORMAT = (*SETTINGS_FILES, "quantization_config.json", "quant_config.json")


class Source(NamedTuple):
    name: str
    folder: Path
    checkpoint: Checkpoint
    tensors: dict[str, Stored]  # the checkpoint's, but for those that are dropped
    side_files: list[Path]  # of tensors, which lay beside the model's own
    others: list[str]  # all other files

    @property
    def model(self) -> Model:
        return self.checkpoint.model

    @property
    def size(self) -> int:
        """Of its tensors, in bytes."""
        return sum(stored.size for stored in self.model.tensors.values())

    @property
    def dropped(self) -> list[str]:
        return [name for name in self.checkpoint.tensors if name not in self.tensors]

    @property
    def copied(self) -> list[str]:
        companions = filter(contents.is_companion, self.others)
        return [name for name in companions if name not in _OF_THE_OLD_FORMAT]

    @property
    def not_copied(self) -> list[str]:
        return sorted({*self.others} - {*self.copied})

    def shards(self) -> dict[Path, list[str]]:
        shards: dict[Path, list[str]] = {}
        for name, stored in self.tensors.items():
            shards.setdefault(stored.file, []).append(name)
        return shards


def open_source(name: str, revision: str | None, may_be_quantized: bool, warn: Warn) -> Source:
    check = partial(_check_settings, name, may_be_quantized)
    path, remote_files = locate_model(name, revision, warn, check, with_companions=True)
    folder, model = folder_of(path), Model(path)
    check(folder)
    side_files = _adopt_side_files(model, folder) if path.is_dir() else []
    config = read_config(folder)
    checkpoint = Checkpoint(model, config, format_in(folder, config))
    _check_tensors(name, may_be_quantized, checkpoint)
    checkpoint.warn_of_unknowns(warn)
    tensors = checkpoint.tensors
    if checkpoint.format:  # the new format would not declare the old one's scales of activations
        tensors = {key: stored for key, stored in tensors.items() if not is_of_activations(key)}
    if not tensors:
        raise ModelError(f"{name}: nothing to convert (it has no tensors)")
    return Source(name, folder, checkpoint, tensors, side_files, _other_files(model, folder, remote_files))


def _check_settings(name: str, may_be_quantized: bool, folder: Path) -> None:
    if not (folder / CONFIG).is_file():
        raise ModelError(f"{name}: has no {CONFIG}, which is where loaders learn the format")
    config = read_config(folder)
    keys = [key for key, _ in declarations.mentions(config)]
    if keys and not may_be_quantized:
        raise _already_quantized(name, f"its {CONFIG} has {keys[0]}")
    format_in(folder, config)


def _check_tensors(name: str, may_be_quantized: bool, checkpoint: Checkpoint) -> None:
    if checkpoint.format and may_be_quantized:
        checkpoint.refuse_strays()
        return
    suspects = {*checkpoint.strays, *checkpoint.weights}
    for key, stored in (checkpoint.tensors | checkpoint.model.tensors).items():
        if key in suspects or key.endswith(".codes") or stored.dtype.startswith(("F8_", "F6_", "F4")):
            raise _already_quantized(name, f"it holds {key}, as {stored.dtype}")


def _already_quantized(name: str, sign: str) -> ModelError:
    return ModelError(f"{name}: is already quantized ({sign}); --requantize takes what load_model can read")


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
