"""Reads where each function keeps its variables, from the compiler's commented debugging information."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

_FRAME_BASE = 16  # from rbp
_ENTRY = re.compile(r"\(DIE \((\w+)\) DW_TAG_(\w+)\)")
_END_OF_CHILDREN = re.compile(r"end of children of DIE (\w+)")
_ATTRIBUTE = re.compile(r"^\t\.\w+\s+(\S+)\t# DW_AT_(\w+)$", re.M)
_IN_FRAME = re.compile(r"# DW_AT_location\n.*# DW_OP_fbreg\n\t\.sleb128 (-\d+)\n(?!.*DW_OP)")


class Variable(NamedTuple):
    offset: int  # from rbp
    size: int  # or 0, if it is not known
    is_parameter: bool
    is_array: bool  # or a struct that may hold one
    scope_end: str  # the label after its braces, if those are inner ones and their code is in one piece


@dataclass
class _Entry:
    """What is said of one function, scope, variable or type."""

    tag: str
    attributes: dict[str, str]
    offset: int | None
    ancestors: list["_Entry"]  # the nearest first
    lengths: list[int] = field(default_factory=list)  # of an array


def by_function(descriptions: str) -> defaultdict[str, list[Variable]]:
    """The keys are the labels at the functions' starts."""
    entries, variables = _entries(descriptions.partition("\t.section")[0]), defaultdict(list)
    for entry in entries.values():
        if entry.offset is None:
            continue
        function = next(ancestor for ancestor in entry.ancestors if ancestor.tag == "subprogram")
        scope, (size, tag) = entry.ancestors[0], _size_and_tag(entry, entries)
        is_array = size > 0 and (
            tag == "array_type" or (tag in ("structure_type", "class_type") and size > 8)
        )
        # Its size is written as the difference of two labels.
        scope_end = scope.attributes.get("high_pc", "").partition("-")[0] * (scope.tag == "lexical_block")
        variable = Variable(entry.offset, size, entry.tag == "formal_parameter", is_array, scope_end)
        variables[function.attributes["low_pc"]].append(variable)
    return variables


def _entries(descriptions: str) -> dict[str, _Entry]:
    parents = set(_END_OF_CHILDREN.findall(descriptions))
    _, *parts = _ENTRY.split(descriptions)
    entries: dict[str, _Entry] = {}
    ancestors: list[_Entry] = []
    for label, tag, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        attributes = {name: value for value, name in _ATTRIBUTE.findall(text)}
        place = _IN_FRAME.search(text)
        entries[label] = _Entry(tag, attributes, int(place[1]) + _FRAME_BASE if place else None, ancestors)
        if tag == "subrange_type":
            ancestors[0].lengths.append(int(attributes.get("upper_bound", "-1"), 0) + 1)
        if label in parents:
            ancestors = [entries[label], *ancestors]
        ancestors = ancestors[len(_END_OF_CHILDREN.findall(text)) :]
    return entries


def _size_and_tag(entry: _Entry, entries: dict[str, _Entry]) -> tuple[int, str]:
    """Of its type, behind any aliases and qualifiers."""
    if "byte_size" in entry.attributes:
        return int(entry.attributes["byte_size"], 0), entry.tag
    inner = entries.get(entry.attributes.get("type") or entry.attributes.get("abstract_origin", ""))
    if inner is None:
        return 0, entry.tag
    size, tag = _size_and_tag(inner, entries)
    return (size * prod(entry.lengths), entry.tag) if entry.tag == "array_type" else (size, tag)
