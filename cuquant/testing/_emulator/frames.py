"""Edits each function's frame in x86-64 assembly, for the checks of runtime/locals.hpp.

A frame starts full of garbage, its arrays lie between gaps, and a load of garbage is reported.
"""

import re
from collections import defaultdict
from math import prod
from typing import NamedTuple

GARBAGE = 0xFB  # each byte, in a launch's first run
_GAP_WORD, _GAP_BYTES = 0xD5C3A917, 32  # a gap keeps the alignment of what lies below it
_FRAME_BASE = 16  # of the descriptions, from rbp

_FUNCTION = re.compile(r"^(?P<label>\.LFB\d+):\n.*?^\.LFE", re.M | re.S)
_COMMENTS = r"(?:\t?[.#].*\n)*"
_PROLOGUE = re.compile(
    rf"\tmovq\t%rsp, %rbp\n{_COMMENTS}(?P<saved>(?:\tpushq\t%\w+\n{_COMMENTS})*)"
    rf"(?:\tandq\t.*, %rsp\n{_COMMENTS})?\t(?:subq\t\$|addq\t\$-)\d+, %rsp\n"
)
_ACCESS = re.compile(
    r"^\t(?P<name>\w+)\t(?:\S+, )?(?P<offset>-\d+(?=\(%rbp)|\d*(?=\(%rsp))(?P<base>\(.*?\))(?P<rest>.*)$",
    re.M,
)
_ENTRY = re.compile(r"\(DIE \((\w+)\) DW_TAG_(\w+)\)")
_ATTRIBUTE = re.compile(r"^\t\.\w+\s+(\S+)\t# DW_AT_(\w+)$", re.M)
_IN_FRAME = re.compile(r"# DW_AT_location\n.*# DW_OP_fbreg\n\t\.sleb128 (-\d+)\n(?!.*DW_OP)")


class Variable(NamedTuple):
    offset: int  # from rbp
    size: int
    is_parameter: bool
    is_array: bool  # or a struct that may hold one


class _Entry(NamedTuple):
    """What the debugging information says of one function, variable or type."""

    tag: str
    attributes: dict[str, str]
    offset: int | None
    lengths: list[int]  # of an array


def guarded(code: str, descriptions: str) -> str:
    variables = _variables(descriptions)
    return _FUNCTION.sub(lambda found: _guarded_function(found[0], variables[found["label"]]), code)


def _guarded_function(code: str, variables: list[Variable]) -> str:
    if not (prologue := _PROLOGUE.search(code)):
        return code  # it has no locals
    saved = re.findall(r"pushq\t(%\w+)", prologue["saved"])
    borders = _borders(variables)
    # Garbage in a parameter was reported when the caller loaded it.
    parameters = {variable.offset for variable in variables if variable.is_parameter}

    def moved(offset: int) -> int:
        return offset - _GAP_BYTES * sum(border > offset for border in borders)

    def edited(access: re.Match[str]) -> str:
        old = int(access["offset"] or 0)
        offset = moved(old) if old < 0 else old
        start, end = (position - access.start() for position in access.span("offset"))
        check = "" if old in parameters else _garbage_check(access, offset)
        return f"{check}{access[0][:start]}{offset}{access[0][end:]}"

    entry = [f"subq ${_GAP_BYTES * len(borders)}, %rsp", f"leaq {-8 * len(saved)}(%rbp), %r11"]
    entry += ["call *emulator_spoil_frame@GOTPCREL(%rip)"]
    for top in map(moved, borders):
        whole_words = range(top - _GAP_BYTES + -top % 4, top - 3, 4)
        entry += (f"movl ${_GAP_WORD}, {offset}(%rbp)" for offset in whole_words)
    body = code[prologue.end() :]
    if borders and saved:  # the epilogue knows only the old size of the frame
        body = re.sub(rf"\tpopq\t{saved[-1]}\n", rf"\tleaq {-8 * len(saved)}(%rbp), %rsp\n\g<0>", body)
    return code[: prologue.end()] + "".join(f"\t{line}\n" for line in entry) + _ACCESS.sub(edited, body)


def _borders(variables: list[Variable]) -> set[int]:
    """Where the gaps go: at both ends of each array, unless that is inside another, as in a union."""
    arrays = [v for v in variables if v.is_array and not v.is_parameter]
    ends = {end for array in arrays for end in (array.offset, array.offset + array.size)}
    return {end for end in ends if not any(v.offset < end < v.offset + v.size for v in variables)}


def _garbage_check(access: re.Match[str], offset: int) -> str:
    """It must keep the flags, so it tests a value by bringing rcx to zero."""
    name = access["name"]
    if name.startswith("lea") or (name.startswith(("mov", "set")) and not access["rest"]):
        return ""  # it loads nothing
    size = _loaded_bytes(name)
    step = min(size, 4)
    load = {1: "movzbl", 2: "movzwl", 4: "movl"}[step]
    garbage = int.from_bytes(bytes([GARBAGE] * step), signed=step == 4)
    return "".join(
        f"""	movq %rcx, %r11
	{load} {offset + part}{access["base"]}, %ecx
	leal {-garbage}(%rcx), %ecx
	jrcxz 1f
	jmp 2f
1:	movl ${step}, %ecx
	call *emulator_meet_garbage@GOTPCREL(%rip)
2:	movq %r11, %rcx
"""
        for part in range(0, size, step)
    )


def _loaded_bytes(name: str) -> int:
    by_name = {r"mov[sz]b.|.*b": 1, r"mov[sz]w.|.*w": 2, r"movslq|cvtt?ss.*|.*ss|.*l|movd": 4, r".*sd|.*q": 8}
    return next((size for pattern, size in by_name.items() if re.fullmatch(pattern, name)), 16)


def _variables(descriptions: str) -> defaultdict[str, list[Variable]]:
    """By the label at the start of their function."""
    entries = _entries(descriptions)
    variables, function = defaultdict(list), ""
    for entry in entries.values():
        if entry.tag == "subprogram":
            function = entry.attributes.get("low_pc", function)
        elif entry.offset is not None:
            size, tag = _size_and_tag(entry, entries)
            is_array = tag == "array_type" or (tag in ("structure_type", "class_type") and size > 8)
            is_parameter = entry.tag == "formal_parameter"
            variables[function].append(Variable(entry.offset, size, is_parameter, is_array and size > 0))
    return variables


def _entries(descriptions: str) -> dict[str, _Entry]:
    _, *parts = _ENTRY.split(descriptions.partition("\t.section")[0])
    entries, lengths = {}, []
    for label, tag, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        attributes = {name: value for value, name in _ATTRIBUTE.findall(text)}
        if tag == "subrange_type":  # these follow their array
            lengths.append(int(attributes.get("upper_bound", "-1"), 0) + 1)
            continue
        place, lengths = _IN_FRAME.search(text), []
        entries[label] = _Entry(tag, attributes, int(place[1]) + _FRAME_BASE if place else None, lengths)
    return entries


def _size_and_tag(entry: _Entry, entries: dict[str, _Entry]) -> tuple[int, str]:
    """Of its type, behind any aliases and qualifiers. The size is 0 if it is not known."""
    if "byte_size" in entry.attributes:
        return int(entry.attributes["byte_size"], 0), entry.tag
    if not (
        inner := entries.get(entry.attributes.get("type") or entry.attributes.get("abstract_origin", ""))
    ):
        return 0, entry.tag
    size, tag = _size_and_tag(inner, entries)
    return (size * prod(entry.lengths), entry.tag) if entry.tag == "array_type" else (size, tag)
