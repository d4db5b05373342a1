"""The size of a group, which other libraries take as one integer."""

from numbers import Integral

from .._formats.schemes import BLOCK_SIDES

GROUP_SIZES = BLOCK_SIDES[1:]


def checked_group(size: int, name: str, besides: str = "") -> int:
    if not isinstance(size, int | Integral) or size not in GROUP_SIZES:
        error = ValueError if isinstance(size, Integral) else TypeError
        raise error(f"{name} must be one of {GROUP_SIZES}{besides}, got {size!r}")
    return int(size)
