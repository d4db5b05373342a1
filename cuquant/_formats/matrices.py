"""Hadamard matrices and seeded signs. Stored data depends on them: they never change."""

import hashlib
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.int8]

ORDERS = (1, 12, 20, 28, 36, 44, 52, 60, 68, 76, 84, 100, 108, 140, 148, 172, 180, 684, 924)
WIDEST = 1 << 20

_WILLIAMSON_ROWS = {
    20: "+---- +---- ++--+ +-++-",
    28: "+------ ++----+ +-+--+- +--++--",
    52: "++++--++--+++ +-++++--++++- +++--+--+--++ ++-+-+--+-+-+",
    100: "++++-+-++--+--+--++-+-+++ +-++++-+-++----++-+-++++- "
    "+++-+-++--++--++--++-+-++ ++-+++----++++++----+++-+",
    172: "+++-+++++---++++---+----+---++++---+++++-++ +-+-+----+-++-++---++--++---++-++-+----+-+- "
    "+++---++-++++-+-++--+--+--++-+-++++-++---++ ++-++-++-+-+---+--++++++++--+---+-+-++-++-+",
}


def _circulant(row: Matrix) -> Matrix:
    return np.array([np.roll(row, shift) for shift in range(len(row))])


def _williamson(order: int) -> Matrix:
    rows = (
        np.array([1 if c == "+" else -1 for c in row], np.int8) for row in _WILLIAMSON_ROWS[order].split()
    )
    a, b, c, d = map(_circulant, rows)
    return np.block([[a, b, c, d], [-b, a, -d, c], [-c, d, a, -b], [-d, -c, b, a]])


def _bordered_characters(prime: int) -> Matrix:
    """The quadratic character of j - i, under a row and beside a column of ones that meet in a zero."""
    character = np.full(prime, -1, np.int8)
    character[np.arange(prime) ** 2 % prime] = 1
    character[0] = 0
    matrix = np.pad(_circulant(character), (1, 0), constant_values=1)
    matrix[0, 0] = 0
    return matrix


def _paley_1(order: int) -> Matrix:
    matrix = -_bordered_characters(order - 1)
    matrix[:, 0] = 1
    np.fill_diagonal(matrix, 1)
    return matrix


def _paley_2(order: int) -> Matrix:
    core, identity = _bordered_characters(order // 2 - 1), np.eye(order // 2)
    return (np.kron(core, [[1, 1], [1, -1]]) + np.kron(identity, [[1, -1], [-1, -1]])).astype(np.int8)


@cache
def core_matrix(order: int) -> Matrix:
    """M such that the Hadamard matrix of this order is kron(S, M), where S is Sylvester's or just 1."""
    if order == 1:
        return np.ones((1, 1), np.int8)
    if order == 40:
        return _paley_1(20)
    if order in _WILLIAMSON_ROWS:
        return _williamson(order)
    q = order // 2 - 1
    return _paley_2(order) if q % 4 == 1 and all(q % n for n in range(2, q)) else _paley_1(order)


def order_of(width: int) -> int | None:
    """The smallest order of which `width` is a multiple by a power of two."""
    return next((k for k in ORDERS if width % k == 0 and (width // k).bit_count() == 1), None)


def _sylvester(order: int) -> Matrix:
    matrix = np.ones((1, 1), np.int8)
    while len(matrix) < order:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix


class Transform(NamedTuple):
    """kron(H_order, Sylvester) @ diag(signs) for each block of a width, or its transpose. It has no scale."""

    order: int
    width: int
    transposed: bool = False
    seed: int | None = None

    @property
    def core(self) -> Matrix:
        return core_matrix(self.order).T if self.transposed else core_matrix(self.order)

    def top(self, size: int) -> Matrix:
        """The factor for the top radix of a position, of this size."""
        core, inner = self.core.astype(np.int8), size // self.order
        # Only the last product is large, so a matrix beyond all memory is refused at once.
        last = min(inner, 1024)
        factors = _sylvester(self.order // len(core)), core, _sylvester(inner // last), _sylvester(last)
        return reduce(np.kron, factors)

    def flips(self) -> NDArray[np.uint8]:
        """1 where a sign is -1."""
        assert self.seed is not None
        stream = hashlib.shake_128(self.seed.to_bytes(8, "little")).digest(-(-self.width // 8))
        return np.unpackbits(np.frombuffer(stream, np.uint8), count=self.width, bitorder="little")
