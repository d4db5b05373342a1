"""What a model is made from: its tensors, its config, and the files that lie beside them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from .._checkpoints.checkpoint import check_settings
from .._checkpoints.config import read_config, stated_dtype
from .._checkpoints.contents import CONFIG, read_json
from .._checkpoints.errors import ModelError, warn_caller
from .._checkpoints.loaded import LoadedModel
from .._formats.dtypes import float_dtype
from .._spec import DType
from .channels import Channels, find_channels, without_reasoning
from .chat import ChatTemplate, Messages, find_template
from .config import parse_config
from .layers import Tensor
from .layout import EMBEDDING
from .text import TOKENIZER, Tokenizer

_GENERATION_CONFIG = "generation_config.json"


class Source:
    def __init__(self, source: Any, xp: Any, revision: str | None) -> None:
        if not isinstance(revision, str | None):
            raise TypeError(f"revision must be a string or None, got {type(revision).__name__}")
        if isinstance(source, str | os.PathLike):
            source = LoadedModel(os.fspath(source), revision, xp, warn_caller, _check_folder)
        elif not isinstance(source, Mapping) or not hasattr(source, "config"):
            raise TypeError(
                "source must be a folder, a name on Hugging Face, or a mapping of tensors that has a config, "
                f"got {type(source).__name__}"
            )
        elif revision is not None:
            raise ValueError(
                f"revision needs a name on Hugging Face as the source, got {revision!r} and a mapping"
            )
        self.tensors: Mapping[str, Tensor] = source
        self.files = source if isinstance(source, LoadedModel) else None
        self.name = self.files.source if self.files else "the model"
        self._settings = source.config
        if self.files and not self.find(CONFIG):
            raise ModelError(f"{self.name}: has no {CONFIG}")
        self.config = parse_config(self._settings)

    def find(self, file: str) -> Path | None:
        return self.files.companion(file) if self.files else None

    def dtype(self) -> DType:
        if self.files:
            return self.files.dtype
        return stated_dtype(self._settings) or float_dtype(self.tensors[EMBEDDING].dtype, EMBEDDING)

    def stop_tokens(self) -> frozenset[int]:
        """Either file may name one that ends a sequence, or a list."""
        file, tokens = self.find(_GENERATION_CONFIG), []
        for name, settings in (CONFIG, self._settings), (file, read_json(file) if file else {}):
            named = settings.get("eos_token_id")
            listed = [] if named is None else named if isinstance(named, list) else [named]
            if not all(type(token) is int for token in listed):
                raise ModelError(f"{name}: eos_token_id must be an integer or a list of them, got {named!r}")
            tokens += listed
        return frozenset(tokens)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        file = self.find(TOKENIZER)
        if file is None:
            raise ModelError(f"{self.name}: has no {TOKENIZER}, so it takes token ids and no text")
        return Tokenizer(file)

    @cached_property
    def template(self) -> ChatTemplate | None:
        return find_template(self.name, self.find)

    @cached_property
    def _channels(self) -> Channels | None:
        return find_channels(self.tokenizer)

    def require_template(self) -> ChatTemplate:
        if self.template is None:
            raise ModelError(f"{self.name}: has no chat template, so it can continue a text but not chat")
        return self.template

    def chat_prompt(self, messages: Messages) -> list[int]:
        """A template writes all the special tokens itself."""
        template = self.require_template()
        text = template.render(list(map(without_reasoning, messages)) if self._channels else messages)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def chat_reply(self, ids: Iterable[int]) -> Iterator[str]:
        return (self._channels or self.tokenizer).decode(ids)

    def forget_tensors(self) -> None:
        """A caller's mapping may hold a whole plain model, which must not outlive the loading."""
        self.tensors = {}


def _check_folder(folder: Path) -> None:
    """Refuse a model before its weights are downloaded."""
    check_settings(folder)
    parse_config(read_config(folder))
