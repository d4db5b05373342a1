"""The table that a loaded model shows of its layers. No codes are read for it."""

from collections.abc import Hashable
from math import prod

import numpy as np

from .._display import html_paragraph, html_table, size_text
from .._names import natural_order
from .._storage.files import DTYPES, Stored
from .checkpoint import Checkpoint

_HEADINGS = "tensor", "count", "shape", "stored as", "bits a value", "size"


def as_html(title: str, checkpoint: Checkpoint) -> str:
    """Tensors that differ only in the numbers in their names share a row."""
    alike: dict[Hashable, list[str]] = {}
    for name in sorted(checkpoint.tensors, key=natural_order):
        stored = frozenset((part.dtype, part.shape) for part in _parts(checkpoint, name))
        alike.setdefault((_pattern(name), stored), []).append(name)
    rows = [_row(checkpoint, names) for names in alike.values()]
    total = "total", f"{len(checkpoint.tensors):,}", "", "", *_sizes(checkpoint, [*checkpoint.tensors])
    return html_paragraph(title) + "\n" + html_table([_HEADINGS, *rows, total], "<><<>>")


def _pattern(name: str) -> str:
    return ".".join("*" if part.isdecimal() else part for part in name.split("."))


def _parts(checkpoint: Checkpoint, name: str) -> list[Stored]:
    return [checkpoint.model.tensors[part] for part in checkpoint.parts.get(name, [name])]


def _row(checkpoint: Checkpoint, names: list[str]) -> tuple[str, ...]:
    first = names[0]
    label, shape = _pattern(first) if len(names) > 1 else first, checkpoint.tensors[first].shape
    return label, f"{len(names):,}", str(shape), _stored_as(checkpoint, first), *_sizes(checkpoint, names)


def _stored_as(checkpoint: Checkpoint, name: str) -> str:
    if name in checkpoint.weights:
        element, block, *_ = checkpoint.weights[name].scaling(np)
        if block is None:
            return f"{element} with one scale"
        return f"{element} in blocks of {' x '.join(str(side or 'all') for side in block)}"
    code = checkpoint.tensors[name].dtype
    return DTYPES[code].name if code in DTYPES else code


def _sizes(checkpoint: Checkpoint, names: list[str]) -> tuple[str, str]:
    nbytes = sum(part.size for name in names for part in _parts(checkpoint, name))
    values = sum(prod(checkpoint.tensors[name].shape) for name in names)
    return f"{8 * nbytes / values:.2f}" if values else "", size_text(nbytes)
