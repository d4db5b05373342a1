"""Reads safetensors weights, one tensor at a time."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .._measure.dataset import slab_shapes
from .._spec import Array, Shape
from .._storage import metadata
from .._storage.arrays import read_array
from .._storage.checksums import CheckedTensor
from .._storage.files import Readable, Stored, read_bytes, reading
from .contents import INDEX, choose_files, files_within, read_index
from .errors import ModelError, import_extra


class Model:
    """The tensors of a file, an index or a folder. Making one checks every file's header and length."""

    def __init__(self, path: Path) -> None:
        self.tensors: dict[str, Stored] = {}
        self.files: dict[Path, dict[str, str]] = {}  # with their metadata
        self.index: Path | None = None
        self._checksums: dict[str, int] = {}  # of the tensors in files that `save` wrote
        files = [path]
        if path.is_dir():
            files = [path / name for name in choose_files(str(path), files_within(path), path.joinpath)]
        for file in files:
            if file.name.endswith(INDEX):
                self._add_shards(file)
            else:
                self._add(file)

    def adopt(self, file: Path) -> bool:
        """Add a file that lies beside the model's own, unless it only repeats their tensors."""
        names = Model(file).tensors.keys()
        if names <= self.tensors.keys():
            return False
        shared = names & self.tensors.keys()
        if shared:
            raise ModelError(
                f"{file}: has new tensors, but also the model's {min(shared)}; "
                "to leave it behind, give the path of the model's own file or index"
            )
        self._add(file)
        return True

    def refuse(self, name: str, problem: str) -> ModelError:
        return ModelError(f"{self.tensors[name].file}: {name} {problem}")

    def read(self, name: str, xp: Any = np, dtype: Any = None) -> Array:
        """With a `dtype`, the same bytes as that."""
        (array,) = self._in_turn(name, xp, [self.tensors[name].shape], dtype)
        return array

    def slabs(self, name: str, xp: Any, step: int, dtype: Any = None) -> Iterator[Array]:
        """So much of the first axis at a time."""
        length, *rest = self.tensors[name].shape
        shapes = ((min(step, length - at), *rest) for at in range(0, length, step))
        return self._in_turn(name, xp, shapes, dtype)

    def in_blocks(self, name: str, xp: Any, size: int) -> Iterator[Array]:
        return self._in_turn(name, xp, slab_shapes(self.tensors[name].shape, size))

    def _in_turn(self, name: str, xp: Any, shapes: Iterable[Shape], dtype: Any = None) -> Iterator[Array]:
        stored = self.tensors[name]
        start, count = stored.start, max(math.prod(stored.shape), 1)
        with self._opened(name) as stream:
            for shape in shapes:
                size = stored.size * math.prod(shape) // count
                piece = stored._replace(shape=shape, start=start, size=size)
                yield read_array(stream, name, piece, xp, dtype)
                start += size

    def pieces(self, name: str, most: int) -> Iterator[Array]:
        """A tensor's bytes, `most` at a time."""
        stored = self.tensors[name]
        with self._opened(name) as stream:
            for done in range(0, stored.size, most):
                yield read_bytes(stream, name, stored.start + done, min(most, stored.size - done))

    @contextmanager
    def _opened(self, name: str) -> Iterator[Readable]:
        """Open a tensor's file, to read that tensor from start to end."""
        stored, checksum = self.tensors[name], self._checksums.get(name)
        with _blaming(stored.file), stored.file.open("rb") as stream:
            yield stream if checksum is None else CheckedTensor(stream, name, stored, checksum)

    def _add_shards(self, index: Path) -> None:
        self.index = index
        shard_of = read_index(index)
        for shard in sorted(set(shard_of.values())):
            if not (index.parent / shard).is_file():
                raise ModelError(f"{index.parent / shard}: is missing, though {index.name} names it")
            self._add(index.parent / shard)
        for name, shard in shard_of.items():
            if name not in self.tensors:
                raise ModelError(f"{index.parent / shard}: lacks {name}, though {index.name} puts it there")

    def _add(self, file: Path) -> None:
        import_extra("safetensors", f"{file}: reading it")
        with _blaming(file), reading(file) as opened:
            self.files[file] = opened.metadata
            checksums = metadata.decoded(opened.metadata, opened.tensors).checksums
        self._checksums |= checksums
        for name, stored in opened.tensors.items():
            if name in self.tensors:
                raise ModelError(f"{file}: {name} is also in {self.tensors[name].file.name}; give one file")
            self.tensors[name] = stored


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"{file}: {error.strerror or error}") from None
    except ValueError as error:
        raise ModelError(f"{file}: {error}") from None
