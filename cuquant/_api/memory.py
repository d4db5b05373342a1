"""What a `Quantized` knows of the others that it shares memory with. sharing.py keeps it true."""

from enum import IntEnum
from typing import Any
from weakref import WeakSet, ref

from .._spec import Array


class Overlap(IntEnum):
    """What a view has in common with values that lie outside it."""

    NOTHING = 0
    TENSOR_SCALE = 1
    BLOCKS = 2  # the scale of a block that it has only part of, or a byte of 4-bit codes


class Memory:
    """The codes and scales that one `Quantized` and all its views lie in."""

    def __init__(self, codes: Array, sources: "tuple[ref[Array], ...]" = ()) -> None:
        self.codes = codes  # of the first array, so that they live for as long as any view does
        self.sources = sources  # the codes of the arrays that this one was sliced from, by copying
        self.arrays: WeakSet[Any] = WeakSet()
        self.is_frozen = False  # its arrays are among the back ends' FROZEN regions

    @property
    def live_sources(self) -> "tuple[ref[Array], ...]":
        return tuple(source for source in self.sources if source() is not None)
