"""From a fault's addresses to the lines of the source."""

import linecache
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TypeAlias

from . import build
from .launch import Fault
from .library import FILE
from .program import Program

Index: TypeAlias = tuple[int, int, int]
# The mangled names of copy constructors and assignments, whose lines are only their struct's.
_COPYING = re.compile(r"(C[124]|aS)E(RK|O)S\w*_$")


class KernelFault(AssertionError):
    """What a kernel did that a GPU refuses, or leaves undefined. Its arrays are as they were before.

    Attributes
    ----------
    kind : str
        Such as "a race in shared memory".
    line : int or None
        In the kernel's source, counted from 1. Within an included file, it is the line of the call.
    block, thread : (int, int, int)
    """

    __module__ = "cuquant.testing"

    kind: str
    line: int | None = None
    block: Index
    thread: Index


class Line(NamedTuple):
    file: str  # empty for the source itself
    number: int

    def __str__(self) -> str:
        return f"line {self.number}" + f" of {self.file}" * bool(self.file)

    def shown(self, code: str) -> str:
        text = (
            linecache.getline(self.file, self.number) if self.file else code.split("\n")[self.number - 1 :][0]
        )
        return f"{self}: {text.strip()}"


def described(name: str, fault: Fault, place: str = "") -> KernelFault:
    """With no lines. `place` says where its address lies."""
    error = KernelFault()
    error.kind, error.block, error.thread = fault.kind.decode(), (*fault.block,), (*fault.thread,)
    where = f" ({place})" * bool(place)
    error.args = (f"{name}: {error.kind}{where}, in thread {error.thread} of block {error.block}",)
    return error


def located(error: KernelFault, fault: Fault, program: Program) -> KernelFault:
    """With the line, its callers, and that of the other thread in a race or at another barrier."""
    own, other = (_lines(program, sites) for sites in (fault.sites[: fault.count], fault.other_sites))
    code = program.code
    error.line = next((line.number for line in own if not line.file), None)
    rows = [f"  {'called from' if i else 'at'} {line.shown(code)}" for i, line in enumerate(own[:6])]
    elsewhere = f" of block {(*fault.other_block,)}" * (error.block != (*fault.other_block,))
    rows += (f"  thread {(*fault.other_thread,)}{elsewhere} was at {line.shown(code)}" for line in other[:1])
    error.args = ("\n".join([*error.args, *rows]),)
    return error


def _lines(program: Program, sites: Sequence[int | None]) -> list[Line]:
    """Those that the user wrote. A call ends just before its return address."""
    offsets = (site - program.base - 1 for site in sites if site)
    return _lines_at(program.path, tuple(offset for offset in offsets if 0 < offset < len(program.rights)))


@lru_cache(256)  # Hypothesis meets a fault many times as it shrinks
def _lines_at(path: Path, offsets: tuple[int, ...]) -> list[Line]:
    found = build.tool("addr2line", "-f", "-i", "-e", path, *map(hex, offsets), source="")
    frames = re.findall(r"^(\S+)\n(.+):([1-9]\d*)", found, re.M)
    places = ((Path(file), int(number)) for function, file, number in frames if not _COPYING.search(function))
    return [
        Line("" if file.name == FILE else str(file), number)
        for file, number in places
        if file.name != "name_expressions" and not file.is_relative_to(build.HERE)
    ]
