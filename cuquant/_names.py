"""The dotted names of tensors: choosing among them, and sorting them."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase


def checked_patterns(patterns: Iterable[str], name: str) -> list[str]:
    """One pattern alone needs no list."""
    listed = (
        list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    )
    if not all(isinstance(pattern, str) for pattern in listed):
        raise TypeError(f"{name} must hold strings, got {patterns!r}")
    return listed


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """Those in which the pattern matches a run of whole parts."""
    return [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")]


def natural_order(name: str) -> list[str | tuple[int, str]]:
    """A key by which "layers.2" sorts before "layers.10"."""
    pieces = re.split("([0-9]+)", name)
    return [(len(piece), piece) if place % 2 else piece for place, piece in enumerate(pieces)]
