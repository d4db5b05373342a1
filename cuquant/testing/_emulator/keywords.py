"""Holds a preprocessed source to the rules of CUDA's keywords, which the host's compiler does not know.

include/emulator/prelude.hpp leaves a mark in place of each keyword.
"""

import re

_SPACES = re.compile(r"__marked_(?:host|device)\b(?:[^;{}]*?__marked_(?:host|device)\b)?")
_HOST_ONLY = '__attribute__((__error__("a kernel cannot call a __host__ function")))'
_ASSIGNED = r"[^;{]*?(?<![=!<>])=(?!=)"
_BRACED = r"(?![^;{]*\b(?:struct|union|class)\b)[^;{]*\{"
_INITIALIZED_SHARED = re.compile(rf"__marked_shared\b(?={_ASSIGNED}|{_BRACED})")
_SHARED_ERROR = 'static_assert(false, "a __shared__ variable cannot have an initializer");'
_LINE_MARKER = re.compile(r"^#.*\n?", re.M)


def resolved(text: str) -> str:
    """C++ with no marks and the same lines, which fails to compile or to run where CUDA would."""
    text = _SPACES.sub(_execution_space, text)
    text = _INITIALIZED_SHARED.sub(f";{_SHARED_ERROR}", text)
    while (start := text.rfind("__marked_bounds(")) >= 0:
        text = _with_bounds_checked(text, start)
    return re.sub(r"__marked_\w+", "", text)


def is_kernel(name: str, text: str) -> bool:
    return bool(re.search(rf"__marked_global\b[^;{{]*\b{re.escape(name)}\b[^;{{]*\(", text))


def _execution_space(found: re.Match[str]) -> str:
    return found[0] if "__marked_device" in found[0] else _HOST_ONLY + found[0]


def _with_bounds_checked(text: str, start: int) -> str:
    """The bounds may depend on a template's parameters, so they become a call at the top of the kernel."""
    opening = text.index("(", start)
    end = _next_outside_parentheses(text, opening, ")") + 1
    body = _next_outside_parentheses(text, end, "{;") + 1
    arguments = " ".join(_LINE_MARKER.sub("", text[opening:end]).split())
    check = f"emulator::check_launch_bounds{arguments};" * (text[body - 1] == "{")
    return text[:start] + "\n" * text.count("\n", start, end) + text[end:body] + check + text[body:]


def _next_outside_parentheses(text: str, start: int, wanted: str) -> int:
    depth = 0
    for position in range(start, len(text)):
        depth += {"(": 1, ")": -1}.get(text[position], 0)
        if depth == 0 and text[position] in wanted:
            return position
    return len(text) - 1  # the compiler will say what is missing
