"""All that a conversion will write, worked out from the headers alone."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._formats.schemes import BLOCK_SIDES, Scheme, element_of, factors_of
from .._storage.files import Entry, Stored
from . import contents, formats
from .checkpoint import Checkpoint, read_config, reader_in
from .contents import CONFIG, SETTINGS_FILES, WEIGHTS
from .errors import ModelError, Warn
from .formats.base import Writer, entry
from .layers import choose, matching
from .locate import folder_of, locate_model
from .model import Model

# A quantized model's scales of activations and caches, which the new one does not declare.
_CALIBRATED = tuple(
    f"{what}_{part}"
    for what in ("input", "output", "activation", ".q", ".k", ".v", ".kv", ".prob")
    for part in ("scale", "global_scale", "zero_point")
)


class Options(NamedTuple):
    scheme: str | Scheme = "fp8_block"
    skip: Sequence[str] = ()
    include: Sequence[str] = ()
    search: bool = False
    requantize: bool = False

    def writer(self) -> Writer | None:
        """None for bfloat16. This checks the options."""
        writer = formats.writer_for(self.scheme)
        if self.search:
            if writer is None:
                raise ValueError("search=True needs a 4-bit scheme, got 'bfloat16'")
            factors_of(writer.scheme)
        return writer


class Conversion(NamedTuple):
    source: str
    folder: Path
    checkpoint: Checkpoint
    writer: Writer | None
    search: bool
    config: dict[str, Any]  # the new one
    left: dict[str, str]  # the reason, by tensor. A quantized one is still dequantized
    advice: str | None  # how to convert those that are left for their shape
    dropped: list[str]
    shards: dict[Path, list[str]]  # the tensors in each file of the source
    side_files: list[Path]  # those among them that lay beside the model's own
    copied: list[str]
    not_copied: list[str]

    @property
    def model(self) -> Model:
        return self.checkpoint.model

    @property
    def tensors(self) -> dict[str, Stored]:
        return {name: self.checkpoint.tensors[name] for names in self.shards.values() for name in names}

    @property
    def converted(self) -> list[str]:
        return [name for name in self.tensors if name not in self.left]

    @property
    def is_sharded(self) -> bool:
        return self.model.index is not None or len(self.shards) > 1

    def require_work(self) -> None:
        if not self.converted:
            advice = f". {self.advice}" if self.advice else ""
            raise ModelError(f"{self.source}: nothing to convert ({_reasons(self.left, self.left)}){advice}")

    def shard_name(self, file: Path) -> str:
        return file.relative_to(self.folder).as_posix() if self.is_sharded else f"model{WEIGHTS}"

    def entries(self, names: Collection[str]) -> dict[str, Entry]:
        """What these tensors of the source become."""
        entries = {}
        for name in names:
            stored = self.checkpoint.tensors[name]
            if name in self.left:
                entries[name] = Entry(stored.dtype, stored.shape, stored.size)
            elif self.writer:
                entries |= self.writer.entries(name, stored.shape)
            else:
                entries[name] = entry("BF16", *stored.shape)
        return entries

    @property
    def size(self) -> int:
        """Of the new tensors, in bytes."""
        return sum(entry.size for entry in self.entries(self.tensors).values())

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


def prepare(source: str, options: Options, warn: Warn) -> Conversion:
    writer = options.writer()
    check = partial(_check_settings, source, options.requantize or writer is None)
    path, remote_files = locate_model(source, warn, check, with_companions=True)
    folder, model = folder_of(path), Model(path)
    check(folder)
    side_files = _adopt_side_files(model, folder) if path.is_dir() else []
    checkpoint = _checkpoint(source, model, folder)
    tensors = dict(checkpoint.tensors)
    dropped = [name for name in checkpoint.tensors if checkpoint.method and name.endswith(_CALIBRATED)]
    for name in dropped:
        del tensors[name]
    shards: dict[Path, list[str]] = {}
    for name, stored in tensors.items():
        shards.setdefault(stored.file, []).append(name)
    if not shards:
        raise ModelError(f"{source}: nothing to convert (it has no tensors)")

    aside = {name for file in side_files for name in shards.get(file, ())}
    chosen = partial(choose, tensors, checkpoint.config, options.skip, include=options.include, aside=aside)
    left, modules = chosen(multiples=writer.multiples if writer else (1, 1))
    config, advice = _plain_config(checkpoint.config, writer is None), None
    if writer:
        matrices = {name.removesuffix(".weight") for name in tensors} | {"lm_head"}
        config["quantization_config"] = writer.settings(modules, matrices)
        advice = _advice(writer.scheme, [tensors[name] for name in left.keys() - chosen(multiples=(1, 1))[0]])
    else:
        left = {name: "bfloat16 already" for name, stored in tensors.items() if stored.dtype == "BF16"} | left
        left = {name: reason for name, reason in left.items() if name not in checkpoint.weights}
    for pattern in options.include:
        if left.keys() >= set(names := matching(pattern, tensors)):
            warn(f"--include {pattern}: converts nothing ({_reasons(left, names)})")

    others = _other_files(model, folder, remote_files)
    copied = [name for name in others if contents.is_companion(name) and name not in SETTINGS_FILES]
    files = shards, side_files, copied, sorted({*others} - {*copied})
    return Conversion(
        source, folder, checkpoint, writer, options.search, config, left, advice, dropped, *files
    )


def _check_settings(source: str, may_be_quantized: bool, folder: Path) -> None:
    if not (folder / CONFIG).is_file():
        raise ModelError(f"{source}: has no {CONFIG}, which is where loaders learn the format")
    if not may_be_quantized and formats.declared(folder, read_config(folder)):
        raise ModelError(f"{source}: is already quantized; --requantize rounds its weights a second time")
    reader_in(folder)


def _checkpoint(source: str, model: Model, folder: Path) -> Checkpoint:
    checkpoint = Checkpoint(model, read_config(folder), reader_in(folder))
    for name, stored in model.tensors.items() if checkpoint.method is None else ():
        if (
            stored.dtype.startswith(("F8_", "F6_", "F4"))
            or name.endswith(".codes")
            or name in checkpoint.strays
        ):
            raise ModelError(
                f"{source}: is already quantized (it holds {name}, as {stored.dtype}), and names no format"
            )
    checkpoint.refuse_strays()
    return checkpoint


def _plain_config(config: Mapping[str, Any], as_bfloat16: bool, depth: int = 1) -> dict[str, Any]:
    """transformers_weights names a file, and the new ones have the usual names."""
    plain = {}
    for key, value in config.items():
        if key != "transformers_weights" and not (key in formats.KEYS and value):
            value = _plain_config(value, as_bfloat16, 0) if depth and isinstance(value, dict) else value
            plain[key] = "bfloat16" if as_bfloat16 and key in ("dtype", "torch_dtype") else value
    return plain


def _advice(scheme: Scheme, unfit: Collection[Stored]) -> str | None:
    """For the layers that would convert but for a shape."""
    if not unfit:
        return None
    width, element = math.gcd(*(stored.shape[1] for stored in unfit)), element_of(scheme)
    group = max(side for side in BLOCK_SIDES if width % side == 0)
    if element.per_byte == 1 or group == 1:
        flag = "--scheme fp8_row"
    else:
        flag = f"--group-size {group}" if element.is_integer else "--scheme nvfp4"
    return f"{flag} would take the {len(unfit)} left for their shape"


def _reasons(left: dict[str, str], names: Collection[str]) -> str:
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
