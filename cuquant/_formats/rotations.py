"""A rotation as a frozen value, and the transform that it stands for at a width."""

from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Literal

from .._checks import checked_seed
from .matrices import ORDERS, WIDEST, Transform, order_of

_NARROWEST_AUTO = 16


@dataclass(frozen=True)
class Rotation:
    """``H @ (signs * x) / sqrt(block)`` on each block of an axis, where H is ``hadamard_matrix(block)``.

    Parameters
    ----------
    block : int, "auto" or None
        A number must divide the width. None is the whole width, and "auto" its widest divisor that has a
        matrix, which must be 16 at least.
    seed : int, optional
        From 0 to 2^64 - 1. It chooses the signs, the same in every block. With None they are all 1.

    Examples
    --------
    >>> cuquant.quantize(np.ones(13696, np.float32), rotation=cuquant.Rotation("auto", seed=1)).rotation
    Rotation(block=128, seed=1)
    """

    __module__ = "cuquant"  # pickles must not depend on private names

    block: int | Literal["auto"] | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.block, str) and self.block != "auto":
            raise ValueError(f"block must be a number, 'auto' or None, got {self.block!r}")
        if self.block is not None and not isinstance(self.block, str):
            object.__setattr__(self, "block", checked_width(self.block, "block"))
        if self.seed is not None:
            object.__setattr__(self, "seed", checked_seed(self.seed, "seed"))


def checked_width(width: object, name: str) -> int:
    """A width that has a matrix."""
    if not isinstance(width, Integral) or isinstance(width, bool):
        raise TypeError(f"{name} must be an integer, got {width!r}")
    if (size := int(width)) < 1:
        raise ValueError(f"{name} must be at least 1, got {size}")
    if size > WIDEST or order_of(size) is None:
        rule = "be at most 2^20" if size > WIDEST else f"be a power of two times one of {ORDERS}"
        raise ValueError(
            f"{name} must {rule}, got {size}: the widest block that works for it is {widest_block(size)}"
        )
    return size


def widest_block(width: int) -> int:
    return max(k << n for k in ORDERS for n in range(21) if k << n <= WIDEST and width % (k << n) == 0)


def resolved(rotation: Rotation, width: int) -> tuple[Rotation, Transform]:
    """The rotation with its block as a number, and its transform."""
    if not isinstance(rotation, Rotation):
        raise TypeError(f"rotation must be a cuquant.Rotation, got {rotation!r}")
    return _resolved(rotation, width)


@lru_cache(maxsize=1024)
def _resolved(rotation: Rotation, width: int) -> tuple[Rotation, Transform]:
    block = rotation.block
    if isinstance(block, int):
        if width % block:
            raise ValueError(
                f"rotation.block must divide the width, got {block} for a width of {width}: "
                f"the widest block that works is {widest_block(width)}"
            )
    elif width == 0:
        block = 1
    elif block is None:
        block = checked_width(width, "the width, for a rotation with block=None,")
    elif (block := widest_block(width)) < _NARROWEST_AUTO:
        raise ValueError(
            f"rotation.block='auto' needs 16 or more, and the widest for a width of {width} is {block}"
        )
    return Rotation(block, rotation.seed), Transform(order_of(block) or 1, block, seed=rotation.seed)
