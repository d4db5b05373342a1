"""gpt-oss's replies, which are several messages: its reasoning, and then its answer.

Special tokens alone set them apart, as in ``<|channel|>analysis<|message|>...<|end|>``, and text has none of
those. So the reasoning is put between the tags that Qwen3 writes around its own.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any

from .text import Tokenizer

_ANSWER_CHANNEL = "final"
_OPENING, _CLOSING = "<think>\n", "\n</think>\n\n"
_REASONING = re.compile(f"{_OPENING}.*?{_CLOSING}", re.DOTALL)


class Channels:
    def __init__(self, tokenizer: Tokenizer, message: int, end: int) -> None:
        self._tokenizer = tokenizer
        self._message, self._end = message, end  # the tokens on either side of a message's text

    def decode(self, reply: Iterable[int]) -> Iterator[str]:
        ids, header = iter(reply), []
        for token in ids:
            if token != self._message:
                header.append(token)
                continue
            is_reasoning = _ANSWER_CHANNEL not in "".join(self._tokenizer.decode(header))
            if is_reasoning:
                yield _OPENING
            yield from self._tokenizer.decode(takewhile(lambda token: token != self._end, ids))
            if is_reasoning:
                yield _CLOSING
            header = []


def find_channels(tokenizer: Tokenizer) -> Channels | None:
    """A model writes in channels if its tokenizer has a token for each of their marks."""
    marks = (
        tokenizer.encode(f"<|{name}|>", add_special_tokens=False) for name in ("channel", "message", "end")
    )
    match list(marks):
        case [[_], [message], [end]]:
            return Channels(tokenizer, message, end)
    return None


def without_reasoning(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """The template takes all that the assistant said before for its answer."""
    if message["role"] != "assistant":
        return message
    return {**message, "content": _REASONING.sub("", message["content"])}
