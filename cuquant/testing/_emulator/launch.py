"""Calls the runtime. runtime/launch.hpp explains its structs."""

import ctypes
import os
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from ctypes import POINTER, Structure, c_bool, c_char_p, c_int, c_long, c_size_t, c_ubyte, c_uint, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..._integers import align

READABLE, WRITABLE = 1, 2
_Index = c_uint * 3


def lock() -> AbstractContextManager[bool]:
    """One that a fork waits for, or the child would inherit half a launch."""
    new = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=new.acquire, after_in_parent=new.release, after_in_child=new.release)
    return new


ONE_GRID = lock()  # the runtime's state is global


class Region(Structure):
    _fields_ = ("start", c_void_p), ("size", c_size_t), ("rights", c_void_p)


class SharedVariable(Structure):
    _fields_ = ("offset", c_long), ("size", c_size_t), ("is_guard", c_bool)


class Fault(Structure):
    _fields_ = (
        ("kind", c_char_p),
        ("block", _Index),
        ("thread", _Index),
        ("sites", c_void_p * 24),
        ("count", c_int),
        ("address", c_void_p),
        ("other_sites", c_void_p * 2),
        ("other_block", _Index),
        ("other_thread", _Index),
    )


class Launch(Structure):
    _fields_ = (
        ("entry", c_void_p),
        ("parameters", c_void_p),
        ("grid", _Index),
        ("block", _Index),
        ("shared_bytes", c_uint),
        ("cluster", c_uint),
        ("seed", c_uint),
        ("flushes", c_bool),
        ("regions", POINTER(Region)),
        ("region_count", c_size_t),
        ("dynamic_shared", c_void_p),
        ("variables", POINTER(SharedVariable)),
        ("variable_count", c_size_t),
        ("static_shared_bytes", c_size_t),
        ("garbage", c_ubyte),
        ("repeats", c_bool),
        ("stop", c_bool),
        ("fault", Fault),
        ("garbage_read", Fault),
        ("trusts_order", c_bool),
    )


class Element(NamedTuple):
    """What a pointer points to. include/emulator/export.hpp explains this, and the kinds."""

    kind: str
    size: int
    lanes: int


class Parameter(NamedTuple):
    size: int
    kind: str
    element: Element


class Kernel(NamedTuple):
    entry: int
    parameters: tuple[Parameter, ...]


@cache
def loaded(path: Path) -> ctypes.CDLL:
    with ONE_GRID:  # an instrumented library calls the runtime as it loads
        return ctypes.CDLL(str(path))


def address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


def exported(path: Path, label: str = "0") -> Kernel:
    """By the first argument of its EXPORT."""
    describe = loaded(path)[f"emulator_signature_{label}"]
    describe.restype = POINTER(c_int)
    with ONE_GRID:
        table = describe()
    count = table[0]
    rows = (table[1 + i : 1 + 5 * count : count] for i in range(count))
    parameters = (
        Parameter(size, chr(kind), Element(chr(element_kind), *element))
        for size, kind, element_kind, *element in rows
    )
    return Kernel(address_of(loaded(path)[f"emulator_entry_{label}"]), tuple(parameters))


def run(
    runtime: Path, kernel: Kernel, values: Sequence[bytes], regions: Sequence[Region], launch: Launch
) -> Fault | None:
    """With a value for each parameter. `launch` has the rest."""
    # The pointers, and then the values, each aligned as any type needs.
    step = align(max([8 * len(values), *map(len, values)]), 64)
    size = step * (1 + len(values))
    memory = ctypes.create_string_buffer(size + 64)
    start = align(ctypes.addressof(memory), 64)
    for i, value in enumerate(values):
        c_void_p.from_address(start + 8 * i).value = start + step * (1 + i)
        ctypes.memmove(start + step * (1 + i), value, len(value))
    rights = ctypes.create_string_buffer(bytes([READABLE]) * size)
    if launch.dynamic_shared:  # an instrumented library reports reading its parameters too
        regions = [*regions, Region(start, size, ctypes.addressof(rights))]
    launch.entry, launch.parameters = kernel.entry, start
    launch.regions, launch.region_count = (Region * len(regions))(*regions), len(regions)
    with ONE_GRID:
        loaded(runtime).run_grid(ctypes.byref(launch))
    return launch.fault if launch.fault.kind else None


def stop(runtime: Path, launch: Launch) -> None:
    """Of one that another thread runs, or has yet to."""
    loaded(runtime).stop_grid(ctypes.byref(launch))
