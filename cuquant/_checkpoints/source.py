"""A model as a conversion takes it: its tensors by shard, and the files that go with them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .._storage.files import Stored
from . import contents, formats
from .checkpoint import Checkpoint, read_config, reader_in
from .contents import CONFIG, SETTINGS_FILES
from .errors import ModelError, Warn
from .locate import folder_of, locate_model
from .model import Model

# A quantized model's scales of activations and caches, which a new format does not declare.
_CALIBRATED = tuple(
    f".{what}_{part}"
    for what in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
    for part in ("scale", "global_scale", "zero_point")
)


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
        return [name for name in self.others if contents.is_companion(name) and name not in SETTINGS_FILES]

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
    checkpoint = Checkpoint(model, config, reader_in(folder, config))
    _check_tensors(name, may_be_quantized, checkpoint)
    dropped = _CALIBRATED if checkpoint.weights else ()
    if not (tensors := {key: x for key, x in checkpoint.tensors.items() if not key.endswith(dropped)}):
        raise ModelError(f"{name}: nothing to convert (it has no tensors)")
    return Source(name, folder, checkpoint, tensors, side_files, _other_files(model, folder, remote_files))


def _check_settings(name: str, may_be_quantized: bool, folder: Path) -> None:
    if not (folder / CONFIG).is_file():
        raise ModelError(f"{name}: has no {CONFIG}, which is where loaders learn the format")
    config = read_config(folder)
    if not may_be_quantized and (keys := [key for _, key in formats.mentions(config)]):
        raise _already_quantized(name, f"its {CONFIG} has {keys[0]}")
    reader_in(folder, config)


def _check_tensors(name: str, may_be_quantized: bool, checkpoint: Checkpoint) -> None:
    if checkpoint.weights and may_be_quantized:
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
