"""From text to token ids and back, with the model's own tokenizer."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .._checkpoints.errors import ModelError, import_extra

TOKENIZER = "tokenizer.json"
_PIECE = 1 << 16  # characters of a long text that are tokenized at a time
_MARGIN = 256  # characters on each side of a cut, which show whether a token would span it
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a character decode to
_WORD_END = re.compile(r"(?<=\w)\W")  # which is not always a space: Chinese has none


def read_text(file: Path) -> str:
    """Read UTF-8, with or without a byte order mark. Any system's ends of lines become line feeds."""
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(
            f"{file}: is not UTF-8 ({error.reason} at byte {error.start}); save it as that"
        ) from None
    if "\0" in text:
        raise ModelError(f"{file}: is not UTF-8 text (it holds a NUL, as UTF-16 does); save it as that")
    return text


class Tokenizer:
    def __init__(self, file: Path) -> None:
        tokenizers = import_extra("tokenizers", f"{file}: reading it")
        definition = read_text(file)
        try:
            tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library has no class of its own for these
            version = tokenizers.__version__
            raise ModelError(f"{file}: tokenizers {version} cannot read it ({error})") from None
        self._tokenizer = _for_whole_texts(tokenizer)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The special tokens are those that the model expects around any text, such as Llama's first."""
        text.encode()  # refuses half of a surrogate pair, and says where it is
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_in_pieces(self, text: str) -> Iterator[tuple[list[int], int]]:
        """Give the same ids in bounded memory. Each piece comes with the count of its characters."""
        start = 0
        while start < len(text):
            end = self._cut_after(text, start + _PIECE)
            # Many tokenizers treat the start of a text specially, so each piece follows what came before it.
            before = text[max(start - _MARGIN, 0) : start]
            ids = self.encode(before + text[start:end], add_special_tokens=not start)
            yield ids[len(self.encode(before, add_special_tokens=False)) :], end - start
            start = end

    def _cut_after(self, text: str, position: int) -> int:
        """Find the first end of a word at which cutting changes no token."""
        for word_end in _WORD_END.finditer(text, position):
            cut = word_end.start()
            before = self.encode(text[cut - _MARGIN : cut], add_special_tokens=False)
            around = self.encode(text[cut - _MARGIN : cut + _MARGIN], add_special_tokens=False)
            if around[: len(before)] == before:
                return cut
        return len(text)

    def decode(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Give pieces of whole characters as the ids come, and no special tokens.

        `after` is what the ids continue, which decides whether the first has a space before it.
        """
        held, given = list(after), len(after)  # the last piece's ids, and then those that are still to give
        text = known = self._tokenizer.decode(held)
        for token in ids:
            held.append(token)
            text = self._tokenizer.decode(held)
            if len(text) > len(known) and not text.endswith(_INCOMPLETE):
                yield text[len(known) :]
                del held[:given]
                given = len(held)
                text = known = self._tokenizer.decode(held)
        # The last token may have whole characters before the one that it leaves unfinished.
        if rest := text.rstrip(_INCOMPLETE)[len(known) :]:
            yield rest


def _for_whole_texts(tokenizer: Any) -> Any:
    """Turn off the padding and truncation that some files keep from their training.

    Version 1.0 of the library changed how, and transformers holds many installations below it.
    """
    if hasattr(tokenizer, "compile"):
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
