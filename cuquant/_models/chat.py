"""Renders a conversation with a model's own chat template. That is a program, so it runs in a sandbox."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from .._checkpoints.contents import read_json
from .._checkpoints.errors import ModelError, import_extra
from .text import read_text

Messages: TypeAlias = Sequence[Mapping[str, Any]]
FindFile: TypeAlias = Callable[[str], Path | None]

# This tag of transformers' marks the assistant's text for training, and renders its body as it is.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def checked_messages(messages: str | Messages) -> list[dict[str, Any]]:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    rule = 'messages must be a string or a list of {"role": string, "content": string}'
    if not isinstance(messages, list | tuple):
        raise TypeError(f"{rule}, got {type(messages).__name__}")
    if not messages:
        raise ValueError(f"{rule}, got an empty list")
    for message in messages:
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise TypeError(f"{rule}, got {message!r:.100} among them")
    return [dict(message) for message in messages]


def find_template(model: str, find: FindFile) -> "ChatTemplate | None":
    """A file of its own comes before one that the tokenizer's settings hold."""
    settings: dict[str, Any] = {}
    for name in "special_tokens_map.json", "chat_template.json", "tokenizer_config.json":
        if file := find(name):
            settings |= {key: value for key, value in read_json(file).items() if value is not None}
    file = find("chat_template.jinja")
    source = read_text(file) if file else _default_template(settings.get("chat_template"))
    return None if source is None else ChatTemplate(model, source, settings)


class ChatTemplate:
    def __init__(self, model: str, source: str, settings: Mapping[str, Any]) -> None:
        self._model = model
        self._source = _GENERATION_TAG.sub(r"\1\2with\3", source)
        self._special_tokens = {
            key: token.get("content") if isinstance(token, dict) else token
            for key, token in settings.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }
        self._environment = _environment(model)

    def render(self, messages: Messages) -> str:
        """The conversation so far, and the opening of the assistant's reply."""
        try:
            template = self._environment.from_string(self._source)
            return str(
                template.render(
                    messages=messages,
                    add_generation_prompt=True,
                    tools=None,
                    documents=None,
                    **self._special_tokens,
                )
            )
        except Exception as error:  # a template's expressions can raise anything
            raise ModelError(f"{self._model}: its chat template failed: {error}") from None


def _default_template(templates: Any) -> str | None:
    """A model may list several by name, such as one for tools."""
    if isinstance(templates, list):
        named = {each.get("name"): each.get("template") for each in templates if isinstance(each, dict)}
        templates = named.get("default")
    return templates if isinstance(templates, str) else None


def _environment(model: str) -> Any:
    """Give templates what transformers does."""
    sandbox = import_extra("jinja2.sandbox", f"{model}: chatting")
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise, "strftime_now": _now}
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _now(format: str) -> str:
    return datetime.now().strftime(format)
