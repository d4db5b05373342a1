"""From a user's text to the windows of tokens that a model is calibrated on."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._checkpoints.errors import ModelError, Warn
from .._checkpoints.source import Source
from .._integers import floor_pow2
from .._models.arguments import checked_ids, is_listed
from .._models.config import Config
from .._models.layout import projections
from .._models.text import TOKENIZER, Tokenizer, read_text
from .._spec import Array

Calibration: TypeAlias = str | os.PathLike[str] | Sequence[str | Sequence[int]]

_FEWEST_TOKENS = 64
_TOKENS_PER_COLUMN = 8  # which is what the messages advise
# Windows are as long as they can be while there are this many, since their first tokens are unlike the rest.
_FEWEST_WINDOWS = 16
_SHORTEST_WINDOW, _LONGEST_WINDOW = 16, 2048
_HELD_OUT_SHARE, _MOST_HELD_OUT = 1 / 32, 4096


class Samples(NamedTuple):
    windows: Array  # (count, length)
    held_out: list[Array]  # the end of the text, as windows of (1, length). The last may be shorter


def sequences_in(calibration: Any) -> list[Any]:
    """List the texts, or the lists of token ids."""
    # A string is a path in `convert`'s other arguments, so this is an easy slip.
    if isinstance(calibration, str) and os.path.isfile(calibration):
        raise ValueError(
            f"calibration takes a string as the text itself, got a file's name: pass Path({calibration!r})"
        )
    if isinstance(calibration, os.PathLike):
        calibration = read_text(Path(calibration))
    sequences = [calibration] if isinstance(calibration, str) else calibration
    rule = "calibration must be a text, the Path of one, or a list of texts or of lists of token ids"
    if not isinstance(sequences, Iterable) or isinstance(sequences, bytes | dict):
        raise TypeError(f"{rule}, got {type(calibration).__name__}")
    sequences = list(sequences)
    for sequence in sequences:
        if not isinstance(sequence, str) and not is_listed(sequence):
            raise TypeError(f"{rule}, got a list that holds {type(sequence).__name__}")
    if not any(sequence.strip() if isinstance(sequence, str) else len(sequence) for sequence in sequences):
        raise ModelError("the text to calibrate on is empty")
    return sequences


def sampled(sequences: list[Any], source: Source, config: Config, warn: Warn) -> Samples:
    """Join the sequences end to end, and cut them into windows."""
    tokenizer = _tokenizer(source) if any(isinstance(sequence, str) for sequence in sequences) else None
    ids = np.concatenate([_ids_of(sequence, tokenizer, config) for sequence in sequences])
    _check_count(len(ids), config, warn)

    longest = floor_pow2(len(ids) // _FEWEST_WINDOWS)
    length = min(max(longest, _SHORTEST_WINDOW), _LONGEST_WINDOW, config.rope.context)
    # A model whose texts all begin with one token rests its attention on that, so every window gets it.
    opening = tokenizer.encode("")[:1] if tokenizer else []
    if opening == [ids[0]]:
        ids[::length] = ids[0]

    held_out = min(int(len(ids) * _HELD_OUT_SHARE), _MOST_HELD_OUT)
    end = (len(ids) - held_out) // length * length
    rest = (ids[None, start : start + length] for start in range(end, len(ids) - 1, length))
    return Samples(ids[:end].reshape(-1, length), list(rest))


def _tokenizer(source: Source) -> Tokenizer:
    if not (source.folder / TOKENIZER).is_file():
        raise ModelError(
            f"{source.name}: has no {TOKENIZER}, so it is calibrated on token ids and not on text"
        )
    return Tokenizer(source.folder / TOKENIZER)


def _ids_of(sequence: Any, tokenizer: Tokenizer | None, config: Config) -> Array:
    if not (tokenizer and isinstance(sequence, str)):
        return checked_ids(sequence, "each sequence of calibration", config.vocabulary)
    ids = np.array([token for piece, _ in tokenizer.encode_in_pieces(sequence) for token in piece], np.int32)
    if ids.max(initial=0) >= config.vocabulary:  # as where a token for padding was added after training
        spelling = f"{TOKENIZER} gives it the id {ids.max()}, and vocab_size is {config.vocabulary}"
        raise ModelError(f"the text to calibrate on has a token that the model lacks: {spelling}")
    return ids


def _check_count(tokens: int, config: Config, warn: Warn) -> None:
    enough_to_gain = max(_tokens_to_fill(config, layer) for layer in range(config.layers))
    advice = f"{_TOKENS_PER_COLUMN * enough_to_gain} or more suit this model"
    if tokens < _FEWEST_TOKENS:
        problem = f"it needs {_FEWEST_TOKENS} tokens, and has {tokens}"
        raise ModelError(f"the text to calibrate on is too short: {problem}; {advice}")
    if tokens < enough_to_gain:
        warn(f"the text to calibrate on has only {tokens} tokens, and will gain little; {advice}")


def _tokens_to_fill(config: Config, layer: int) -> int:
    """With this many, each of a layer's weights gets a token for each column. An expert gets only a share."""
    chosen = config.mixture.chosen if config.mixture else 1
    return max(
        projection.cols * projection.experts // chosen if projection.experts else projection.cols
        for projection in projections(config, layer).values()
    )
