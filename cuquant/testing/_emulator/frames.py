"""Edits each function's frame in x86-64 assembly, for the checks of runtime/locals.hpp.

A frame starts full of garbage, and a variable becomes garbage again when its scope ends. Arrays lie between
gaps, and a load of garbage is reported.
"""

import re

from .variables import Variable, by_function

GARBAGE = 0xFB  # each byte, in a launch's first run
_GAP_WORD, _GAP_BYTES = 0xD5C3A917, 32  # a gap keeps the alignment of what lies below it
_STORES = {8: "movq %r11", 4: "movl %r11d", 2: "movw %r11w", 1: "movb %r11b"}  # by their sizes
_MOST_SPOILED_BYTES = 1024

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


def guarded(code: str, descriptions: str) -> str:
    variables = by_function(descriptions)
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
    body = _ACCESS.sub(edited, code[prologue.end() :])
    for variable in variables:
        if variable.scope_end and variable.size:  # for a loop's next round
            label = f"{variable.scope_end}:\n"
            body = body.replace(label, label + _spoiling(moved(variable.offset), variable.size))
    if borders and saved:  # the epilogue knows only the old size of the frame
        body = re.sub(rf"\tpopq\t{saved[-1]}\n", rf"\tleaq {-8 * len(saved)}(%rbp), %rsp\n\g<0>", body)
    return code[: prologue.end()] + "".join(f"\t{line}\n" for line in entry) + body


def _borders(variables: list[Variable]) -> set[int]:
    """Where the gaps go: at both ends of each array, unless that is inside another, as in a union."""
    arrays = [v for v in variables if v.is_array and not v.is_parameter]
    ends = {end for array in arrays for end in (array.offset, array.offset + array.size)}
    return {end for end in ends if not any(v.offset < end < v.offset + v.size for v in variables)}


def _spoiling(offset: int, size: int) -> str:
    """Of a large array, only the start: to write it all in every round would take too long."""
    step = next(step for step in _STORES if size % step == 0)
    starts = range(offset, offset + min(size, _MOST_SPOILED_BYTES), step)
    stores = "".join(f"\t{_STORES[step]}, {start}(%rbp)\n" for start in starts)
    return f"\tmovq emulator_garbage@GOTPCREL(%rip), %r11\n\tmovq (%r11), %r11\n{stores}"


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
