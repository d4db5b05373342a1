"""Dictionaries, lists and tuples of arrays, as named arrays and an outline in JSON.

In an outline an array is its name, None is null, and a container is an object with one key: "list" or
"tuple" with the outlines of its entries, or "dict" with a pair of a key and an outline for each.
"""

from collections import Counter
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

from .._api.fields import ARRAYS
from .._api.folded import is_quantized, matrices_of, unwrapped
from .files import METADATA

MOST_LEVELS = 100  # which also ends a container that holds itself


class Leaf(NamedTuple):
    place: str  # as Python would index it, for messages
    value: Any


def taken_apart(tree: Any) -> tuple[dict[str, Leaf], Any]:
    """The leaves by name, and the outline. That is None for a dictionary of arrays under those very names."""
    if not isinstance(tree, Mapping | list | tuple):
        raise TypeError(f"tree must be a dictionary, a list or a tuple of arrays, got {type(tree).__name__}")
    names = _Names()
    outline = _outline(tree, (), names)
    is_flat = outline == {"dict": [[name, name] for name in names.leaves]}
    return names.leaves, None if is_flat else outline


class _Names:
    """Gives each leaf its path, joined by dots. A number follows a name that is taken."""

    def __init__(self) -> None:
        self.leaves: dict[str, Leaf] = {}
        self._tensors = {METADATA}
        self._repeats = Counter[str]()

    def add(self, path: tuple[str | int, ...], value: Any) -> str:
        suffixes = [""]
        if is_quantized(value):
            suffixes = [f".{part}" for part in ARRAYS if getattr(matrices_of(value), part) is not None]
        name = wanted = ".".join(map(str, path))
        while name in self.leaves or any(name + suffix in self._tensors for suffix in suffixes):
            self._repeats[wanted] += 1
            name = f"{wanted}#{self._repeats[wanted] + 1}"
        self._tensors.update(name + suffix for suffix in suffixes)
        self.leaves[name] = Leaf(_place(path), value)
        return name


def _outline(node: Any, path: tuple[str | int, ...], names: _Names) -> Any:
    if len(path) > MOST_LEVELS:
        raise ValueError(f"tree must have at most {MOST_LEVELS} levels, got more under {_place(path[:3])}")
    node = unwrapped(node)
    if isinstance(node, Mapping):
        keys = sorted((_checked_key(key, path) for key in node), key=lambda key: (isinstance(key, str), key))
        return {"dict": [[key, _outline(node[key], (*path, key), names)] for key in keys]}
    if isinstance(node, list | tuple):
        entries = [_outline(entry, (*path, index), names) for index, entry in enumerate(node)]
        return {"list" if isinstance(node, list) else "tuple": entries}
    return None if node is None else names.add(path, node)


def _checked_key(key: Any, path: tuple[str | int, ...]) -> str | int:
    if isinstance(key, bool) or not isinstance(key, str | Integral):
        raise TypeError(f"{_place(path)} must have strings or integers as keys, got {key!r}")
    return key if isinstance(key, str) else int(key)


def _place(path: tuple[str | int, ...]) -> str:
    return "tree" + "".join(f"[{key!r}]" for key in path)


def put_together(outline: Any, arrays: Mapping[str, Any]) -> Any:
    unplaced = dict(arrays)
    tree = _filled(outline, unplaced, MOST_LEVELS)
    if unplaced:
        raise ValueError(f"is damaged: its tree has no place for {min(unplaced)!r}")
    return tree


def _filled(outline: Any, unplaced: dict[str, Any], levels: int) -> Any:
    match outline:
        case _ if levels < 0:
            pass
        case None:
            return None
        case str(name) if name in unplaced:
            return unplaced.pop(name)
        case {"list": list(entries)}:
            return [_filled(entry, unplaced, levels - 1) for entry in entries]
        case {"tuple": list(entries)}:
            return tuple(_filled(entry, unplaced, levels - 1) for entry in entries)
        case {"dict": list(pairs)} if all(map(_is_pair, pairs)):
            return {key: _filled(entry, unplaced, levels - 1) for key, entry in pairs}
    raise ValueError("is damaged: its tree does not fit its arrays")


def _is_pair(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str | int)
