"""All that a conversion will write, worked out from the headers alone."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._formats.schemes import Scheme, factors_of
from .._storage.files import Entry
from . import advice, contents, formats
from .contents import WEIGHTS
from .errors import ModelError, Warn
from .formats import declarations
from .formats.base import Writer, entry
from .layers import choose, matching
from .source import Source, open_source


class Options(NamedTuple):
    scheme: str | Scheme = "fp8_block"
    skip: Sequence[str] = ()
    include: Sequence[str] = ()
    search: bool = False
    requantize: bool = False
    revision: str | None = None

    def writer(self) -> Writer | None:
        """None for bfloat16. This checks the options."""
        writer = formats.writer_for(self.scheme)
        if self.search:
            if writer is None:
                raise ValueError("search=True needs a 4-bit scheme, got 'bfloat16'")
            factors_of(writer.scheme)
        return writer


class Conversion(NamedTuple):
    source: Source
    shards: dict[Path, list[str]]  # the tensors in each file of the source
    writer: Writer | None
    search: bool
    config: dict[str, Any]  # the new one
    left: dict[str, str]  # the reason, by tensor. A quantized one is still dequantized
    advice: str | None = None  # how to convert those that are left for their shape

    @property
    def converted(self) -> list[str]:
        return [name for name in self.source.tensors if name not in self.left]

    @property
    def is_sharded(self) -> bool:
        return self.source.model.index is not None or len(self.shards) > 1

    def require_work(self) -> None:
        if not self.converted:
            advice = f". {self.advice}" if self.advice else ""
            raise ModelError(
                f"{self.source.name}: nothing to convert ({_reasons(self.left, self.left)}){advice}"
            )

    def shard_name(self, file: Path) -> str:
        return file.relative_to(self.source.folder).as_posix() if self.is_sharded else f"model{WEIGHTS}"

    def entries(self, names: Collection[str]) -> dict[str, Entry]:
        """What these tensors of the source become."""
        entries = {}
        for name in names:
            stored = self.source.tensors[name]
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
        return sum(entry.size for entry in self.entries(self.source.tensors).values())

    def new_index(self) -> dict[str, Any]:
        old = contents.read_json(self.source.model.index).get("metadata") if self.source.model.index else None
        # Servers load what an index names, or else every file. They must load the same files as before.
        files = [
            file for file in self.shards if not (self.source.model.index and file in self.source.side_files)
        ]
        entries = {self.shard_name(file): self.entries(self.shards[file]) for file in files}
        shard_of = {name: shard for shard, held in entries.items() for name in held}
        size = sum(entry.size for held in entries.values() for entry in held.values())
        metadata = {**(old if isinstance(old, dict) else {}), "total_size": size}
        return {"metadata": metadata, "weight_map": dict(sorted(shard_of.items()))}


def prepare(name: str, options: Options, warn: Warn) -> Conversion:
    writer = options.writer()
    source = open_source(name, options.revision, options.requantize or writer is None, warn)
    tensors, config = source.tensors, _plain_config(source.checkpoint.config, writer is None)
    aside = {key for key, stored in tensors.items() if stored.file in source.side_files}
    chosen = partial(choose, tensors, config, options.skip, include=options.include, aside=aside)
    left, modules = chosen(multiples=writer.multiples if writer else (1, 1))
    plan = Conversion(source, source.shards(), writer, options.search, config, left)
    if writer is None:
        plan = plan._replace(left=_left_by_bfloat16(source, left))
    else:
        unfit = [tensors[key] for key in left.keys() - chosen(multiples=(1, 1))[0]]
        plan = plan._replace(advice=advice.on_shapes(writer.scheme, unfit))
        matrices = {key.removesuffix(".weight") for key in tensors}
        config["quantization_config"] = writer.settings(modules, matrices)
        if caveat := advice.on_experts(
            writer.scheme, plan.converted, [key for key in left if len(tensors[key].shape) > 1]
        ):
            warn(f"{name}: {caveat}")
    for pattern in options.include:
        if plan.left.keys() >= set(names := matching(pattern, tensors)):
            warn(f"--include {pattern}: converts nothing ({_reasons(plan.left, names)})")
    return plan


def _left_by_bfloat16(source: Source, left: Mapping[str, str]) -> dict[str, str]:
    """No model mixes the two 16-bit dtypes, while some keep a few tensors in float32."""
    reasons = {}
    for name, stored in source.tensors.items():
        reason = left.get(name) or ("bfloat16 already" if stored.dtype == "BF16" else "")
        is_half = stored.dtype == "F16" and stored.size and name.endswith(("weight", ".bias"))
        if reason and name not in source.checkpoint.weights and (reason.startswith("--skip") or not is_half):
            reasons[name] = reason
    return reasons


def _plain_config(config: Mapping[str, Any], as_bfloat16: bool, depth: int = 1) -> dict[str, Any]:
    """transformers_weights names a file, and the new ones have the usual names."""
    plain = {}
    for key, value in config.items():
        if key != "transformers_weights" and not (key in declarations.KEYS and value):
            value = _plain_config(value, as_bfloat16, 0) if depth and isinstance(value, dict) else value
            plain[key] = "bfloat16" if as_bfloat16 and key in ("dtype", "torch_dtype") else value
    return plain


def _reasons(left: dict[str, str], names: Collection[str]) -> str:
    return "; ".join(dict.fromkeys(left[name] for name in names))
