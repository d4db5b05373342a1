"""What `load_model` returns."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._api.quantized import Quantized
from .._spec import Array, DType
from . import assembly, listing
from .checkpoint import Checkpoint, check_settings
from .config import read_config
from .errors import Warn
from .formats import format_in
from .hub import Check
from .locate import folder_of, locate_model
from .model import Model


class LoadedModel(Mapping[str, Quantized | Array]):
    """A model's tensors by name, each read when it is asked for, and its `config`."""

    def __init__(
        self, source: str, revision: str | None, namespace: Any, warn: Warn, check: Check = check_settings
    ) -> None:
        self._located = locate_model(source, revision, warn, check)
        model, folder = Model(self._located.path), folder_of(self._located.path)
        config = read_config(folder)
        self._checkpoint = Checkpoint(model, config, format_in(folder, config))
        self._checkpoint.refuse_strays()
        self._checkpoint.warn_of_unknowns(warn)
        self.source = source
        self._namespace = namespace
        self._warn = warn
        self._warned = False  # of weights that come back dequantized

    @property
    def config(self) -> dict[str, Any]:
        return self._checkpoint.config

    @property
    def dtype(self) -> DType:
        return self._checkpoint.dtype

    @property
    def is_quantized(self) -> bool:
        return bool(self._checkpoint.weights)

    @property
    def nbytes(self) -> int:
        """The size of its tensors, as they are stored."""
        return sum(stored.size for stored in self._checkpoint.model.tensors.values())

    def companion(self, name: str) -> Path | None:
        """Find a file beside the weights, such as the tokenizer's, and download it if need be."""
        path, remote_files, fetch = self._located
        if fetch and name in remote_files:
            return fetch(name)
        file = folder_of(path) / name
        return file if file.is_file() else None

    def __getitem__(self, name: str) -> Quantized | Array:
        checkpoint = self._checkpoint
        if name not in self:
            raise KeyError(name)
        if name not in checkpoint.weights:
            return checkpoint.model.read(name, self._namespace)
        weight = assembly.whole(checkpoint.weights[name], self._namespace, checkpoint.dtype)
        if not isinstance(weight, Quantized) and not self._warned:
            self._warned = True
            self._warn(
                f"{self.source}: {name} and any like it come back dequantized, as no Quantized holds "
                "reordered or rescaled columns, 8-bit zero points, or groups that are no multiple of 16"
            )
        return weight

    def __contains__(self, name: object) -> bool:
        return name in self._checkpoint.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._checkpoint.tensors))

    def __len__(self) -> int:
        return len(self._checkpoint.tensors)

    # Mapping's would read every tensor, and then fail to compare arrays.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __repr__(self) -> str:
        return f"<model {self.source!r}: {len(self)} tensors, {len(self._checkpoint.weights)} quantized>"

    def _repr_html_(self) -> str:
        return listing.as_html(self.source, self._checkpoint)
