"""Cuts the work into passes of a few fixed shapes, so that a new length or count seldom compiles anything."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._integers import ceil_pow2
from .layers import Batch

_MOST_SEQUENCES = 256  # in one batch
_SHORTEST_CHUNK, _CHUNK_RATIO = 16, 4  # chunks have 16, 64, 256, ... tokens
_LEAST_CAPACITY, _LEAST_CACHED_TOKENS = 128, 2048  # of each sequence, and of a whole batch
_FREE_PADDING = 4096  # tokens, which cost less than another batch would


class Buckets(NamedTuple):
    """The shapes that a back end runs."""

    most_tokens: int  # in one pass, which bounds the memory of activations
    are_exact: bool = False  # nothing is compiled, so nothing is padded

    def rows(self, sequences: int) -> int:
        return sequences if self.are_exact else ceil_pow2(sequences)

    def capacity(self, rows: int, length: int) -> int:
        """Of a cache: a power of two, or half way to the next. A conversation seldom outgrows that."""
        least = max(length, _LEAST_CAPACITY, 0 if self.are_exact else _LEAST_CACHED_TOKENS // rows)
        power = ceil_pow2(least)
        return power * 3 // 4 if least <= power * 3 // 4 else power

    def chunk_lengths(self, rows: int, count: int) -> list[int]:
        """Cover `count` tokens of each sequence, from its end. The final chunk may have room left."""
        longest = max(self.most_tokens // rows, 1)
        lengths = []
        while count > 0:
            lengths.append(min(count, longest) if self.are_exact else _chunk_length(count, longest))
            count -= lengths[-1]
        return lengths

    def chunks(self, sequences: Sequence[Sequence[int]], rows: int, cached: int = 0) -> list[Batch]:
        """Lay out the passes that feed these sequences, which all end with the last one.

        The first `cached` tokens are in the cache already. A first chunk that has room left feeds some of
        them again or, where there are none, padding.
        """
        longest = max(map(len, sequences))
        chunk_lengths = self.chunk_lengths(rows, longest - cached)[::-1]
        width = sum(chunk_lengths)
        tokens, lengths = np.zeros((rows, width), np.int32), np.zeros(rows, np.int32)
        for row, sequence in enumerate(sequences):
            tokens[row, -len(sequence) :] = sequence[-width:]
            lengths[row] = len(sequence)
        ends = np.cumsum(chunk_lengths).tolist()
        return [
            Batch(tokens[:, end - length : end].copy(), lengths - (width - end))
            for length, end in zip(chunk_lengths, ends, strict=True)
        ]


def _chunk_length(count: int, longest: int) -> int:
    """Take the longest bucket that `count` tokens fill more than half of."""
    length = _SHORTEST_CHUNK
    while length * _CHUNK_RATIO <= min(longest, 2 * count - 1):
        length *= _CHUNK_RATIO
    return length


def similar_lengths(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Group the indices of sequences into batches that are not mostly padding. Usually one takes all."""
    batch: list[int] = []
    total = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        padded = (len(batch) + 1) * lengths[batch[0]] if batch else 0
        if len(batch) == _MOST_SEQUENCES or padded > 2 * (total + lengths[index]) + _FREE_PADDING:
            yield batch
            batch, total = [], 0
        batch.append(index)
        total += lengths[index]
    if batch:
        yield batch
