"""A model as a conversion takes it: its tensors by shard, and the files that go with them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._formats.dtypes import FLOAT32
from .._spec import Array
from .._storage.files import Stored
from . import contents
from .checkpoint import Checkpoint, check_settings
from .config import read_config
from .contents import CONFIG, SETTINGS_FILES
from .errors import ModelError, Warn
from .formats import declarations, format_in
from .locate import folder_of, locate_model
from .model import Model
from .side_tensors import is_of_activations
from .stacks import ExpertMatrix, expert_matrices

_OF_THE_OLD_FORMAT = (*SETTINGS_FILES, "quantization_config.json", "quant_config.json")


class Rewrite(NamedTuple):
    """Makes a tensor from one of the checkpoint's, a piece at a time and in float32."""

    original: str
    function: Callable[[Array], Array]
    mixes_rows: bool  # so that a piece must be a whole matrix


class Source(NamedTuple):
    name: str
    folder: Path
    checkpoint: Checkpoint
    tensors: dict[str, Stored]  # the checkpoint's, less those dropped, and with `experts` for their stacks
    dropped: list[str]
    side_files: list[Path]  # of tensors, which lay beside the model's own
    others: list[str]  # all other files
    experts: Mapping[str, ExpertMatrix]  # those that are cut from stacks
    config: dict[str, Any]
    rewrites: Mapping[str, Rewrite]  # by the name of a tensor or a stack

    @property
    def model(self) -> Model:
        return self.checkpoint.model

    @property
    def size(self) -> int:
        """The size of its tensors, in bytes."""
        return sum(stored.size for stored in self.model.tensors.values())

    @property
    def copied(self) -> list[str]:
        companions = filter(contents.is_companion, self.others)
        return [name for name in companions if name not in _OF_THE_OLD_FORMAT]

    @property
    def not_copied(self) -> list[str]:
        return sorted({*self.others} - {*self.copied})

    def is_quantized(self, name: str) -> bool:
        return self._stored_name(name) in self.checkpoint.weights

    def is_rewritten(self, name: str) -> bool:
        return self._stored_name(name) in self.rewrites

    def _stored_name(self, name: str) -> str:
        return self.experts[name].stack if name in self.experts else name

    def slabs(self, name: str, xp: Any, size: int) -> Iterator[Array]:
        """Read a tensor or a stack as the checkpoint's `slabs` does, and rewrite it if that is due."""
        if name not in self.rewrites:
            return self.checkpoint.slabs(name, xp, size, FLOAT32)
        original, function, mixes_rows = self.rewrites[name]
        if mixes_rows:
            size = math.prod(self.checkpoint.tensors[original].shape[-2:])
        return (function(slab.astype(FLOAT32)) for slab in self.checkpoint.slabs(original, xp, size, FLOAT32))

    def shards(self) -> dict[Path, list[str]]:
        """List the tensors in each file."""
        shards = defaultdict(list)
        for name, stored in self.tensors.items():
            shards[stored.file].append(name)
        return dict(shards)

    def with_stacks_split(self) -> "Source":
        """Split all of them, as SGLang takes every expert for a stack once it has met one."""
        experts = expert_matrices(self.tensors)
        stacks = {matrix.stack for matrix in experts.values()}
        tensors = {name: stored for name, stored in self.tensors.items() if name not in stacks}
        tensors |= {name: matrix.stored for name, matrix in experts.items()}
        return self._replace(tensors=tensors, experts=experts)


def open_source(
    name: str,
    revision: str | None,
    may_be_quantized: bool,
    warn: Warn,
    check_config: Callable[[dict[str, Any]], object] | None = None,
) -> Source:
    def check(folder: Path) -> None:
        """Refuse a model before its weights are downloaded."""
        _check_settings(name, may_be_quantized, folder)
        if check_config:
            check_config(read_config(folder))

    path, remote_files, _ = locate_model(name, revision, warn, check, with_companions=True)
    folder, model = folder_of(path), Model(path)
    check(folder)
    side_files = _adopt_side_files(model, folder) if path.is_dir() else []
    config = read_config(folder)
    checkpoint = Checkpoint(model, config, format_in(folder, config))
    _check_tensors(name, may_be_quantized, checkpoint)
    checkpoint.warn_of_unknowns(warn)

    # The new format would not declare the old one's scales of activations.
    dropped = dict.fromkeys(filter(is_of_activations, checkpoint.tensors if checkpoint.format else ()))
    tensors = {key: stored for key, stored in checkpoint.tensors.items() if key not in dropped}
    if not tensors:
        raise ModelError(f"{name}: nothing to convert (it has no tensors)")
    others = _other_files(model, folder, remote_files)
    return Source(
        name,
        folder,
        checkpoint,
        tensors,
        list(dropped),
        side_files,
        others,
        experts={},
        config=config,
        rewrites={},
    )


def _check_settings(name: str, may_be_quantized: bool, folder: Path) -> None:
    if not (folder / CONFIG).is_file():
        raise ModelError(f"{name}: has no {CONFIG}, which is where loaders learn the format")
    keys = [key for key, _ in declarations.mentions(read_config(folder))]
    if keys and not may_be_quantized:
        raise _already_quantized(name, f"its {CONFIG} has {keys[0]}")
    check_settings(folder)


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
