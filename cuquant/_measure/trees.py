"""The layers of a model, or of a tree of arrays."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from .._api.folded import is_quantized, unwrapped
from .._api.quantize import dequantize
from .._names import natural_order
from .._spec import Array

_FLOATS = "float16", "bfloat16", "float32", "float64"


def is_tree(x: Any) -> bool:
    jax = sys.modules.get("jax")
    if _is_array(x) or x is None:
        return False
    return isinstance(x, Mapping | list | tuple) or bool(jax and not jax.tree_util.all_leaves([x]))


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def layers_in(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Array]]:
    """The float arrays of two axes or more, by their dotted paths. A mapping is read one entry at a time."""
    if is_tree(tree):
        for key, child in _children(tree):
            yield from layers_in(child, (*path, str(key)))
    elif _is_array(tree) and len(tree.shape) > 1 and 0 not in tree.shape:
        tree = unwrapped(tree)
        if str(tree.dtype).rpartition(".")[2] in _FLOATS:
            yield ".".join(path), dequantize(tree) if is_quantized(tree) else tree


def _children(tree: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(tree, Mapping):
        return ((key, tree[key]) for key in sorted(tree, key=lambda key: natural_order(str(key))))
    if isinstance(tree, list | tuple):
        return zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    jax = sys.modules["jax"]
    children, _ = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    return ((jax.tree_util.keystr(path, simple=True), child) for path, child in children)
