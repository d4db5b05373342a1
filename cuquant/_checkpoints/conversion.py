"""All that a conversion will write."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._storage.files import Entry
from . import contents
from .contents import WEIGHTS
from .errors import ModelError
from .formats.base import Writer, entry
from .loaders import LOADERS, Limit
from .options import Options
from .source import Source


class Conversion(NamedTuple):
    source: Source
    options: Options
    writer: Writer | None  # None for bfloat16
    config: dict[str, Any]  # the new one
    left: dict[str, str]  # the reason, by tensor. A quantized one is still dequantized
    shards: dict[Path, list[str]]  # the tensors in each file of the source
    advice: Sequence[str] = ()  # how to convert more
    limits: Sequence[Limit] = ()  # those of any loader that this model meets

    @property
    def converted(self) -> list[str]:
        return [name for name in self.source.tensors if name not in self.left]

    @property
    def is_sharded(self) -> bool:
        return self.source.model.index is not None or len(self.shards) > 1

    @property
    def heeded_limits(self) -> list[Limit]:
        """The limits of the user's loader or, where none is named, of all."""
        return [limit for limit in self.limits if self.options.loader in (None, limit.loader)]

    @property
    def misreadings(self) -> list[Limit]:
        return [limit for limit in self.heeded_limits if limit.is_silent]

    def require_work(self) -> None:
        """Refuse a conversion that would do nothing, or whose model would give wrong values."""
        if not self.converted:
            problem = f"{self.source.name}: nothing to convert ({self.reasons(self.left)})"
            raise ModelError(". ".join([problem, *self.advice]))
        if self.misreadings:
            problems = "; ".join(map(str, self.misreadings))
            raise ModelError(
                f"{self.source.name}: {problems}. If you use another loader, add {self.loader_flag}"
            )

    @property
    def loader_flag(self) -> str:
        """The `--loader` arguments under which this model would be written."""
        misreaders = {limit.loader for limit in self.limits if limit.is_silent}
        return "--loader " + " or ".join(name for name in LOADERS if name not in misreaders)

    def reasons(self, names: Collection[str]) -> str:
        """Say why these tensors are left, with each reason once."""
        return "; ".join(dict.fromkeys(self.left[name] for name in names))

    def shard_name(self, file: Path) -> str:
        return file.relative_to(self.source.folder).as_posix() if self.is_sharded else f"model{WEIGHTS}"

    def entries(self, names: Collection[str]) -> dict[str, Entry]:
        """Describe what these tensors of the source become."""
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
        """The size of the new tensors, in bytes."""
        return sum(entry.size for entry in self.entries(self.source.tensors).values())

    def new_index(self) -> dict[str, Any]:
        old_index = self.source.model.index
        old_metadata = contents.read_json(old_index).get("metadata") if old_index else None
        # Servers load what an index names, or else every file. They must load the same files as before.
        unindexed = self.source.side_files if old_index else []
        shard_of: dict[str, str] = {}
        size = 0
        for file, names in self.shards.items():
            if file not in unindexed:
                entries = self.entries(names)
                shard_of |= dict.fromkeys(entries, self.shard_name(file))
                size += sum(entry.size for entry in entries.values())
        metadata = {**(old_metadata if isinstance(old_metadata, dict) else {}), "total_size": size}
        return {"metadata": metadata, "weight_map": dict(sorted(shard_of.items()))}
