"""Writes a kernel's Config and entry point, from a plan's names. See kernels/common/entry.cuh."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._formats.elements import ELEMENTS

_RENAMED = {element.type: element.kernel_type for element in ELEMENTS.values() if element.kernel_type}


class Part(NamedTuple):
    """A kernel, or a struct that is one of its members.

    `config` is compiled in. A name in capitals is a constant, and any other is a type: a dtype, text, a
    nested config, or None for void.

    `arguments` name the members: numbers, pointers, maps, a tuple for a struct of integers, a list for an
    array and a dict for a struct. A member that is a Part, or None in its place, is also a type in `config`,
    by the same name in CamelCase.
    """

    config: Mapping[str, Any]
    arguments: Mapping[str, Any]


class Pointer(NamedTuple):
    slot: int
    read: bool
    written: bool


def reads(slot: int) -> Pointer:
    return Pointer(slot, read=True, written=False)


def writes(slot: int) -> Pointer:
    """What the buffer held before is lost, even where the kernel does not write."""
    return Pointer(slot, read=False, written=True)


def updates(slot: int) -> Pointer:
    """In place."""
    return Pointer(slot, read=True, written=True)


class TensorMap(NamedTuple):
    """A buffer as TMA sees it, in bytes. The kernel must have a pointer to it too."""

    slot: int
    shape: tuple[int, int, int]  # batches, rows, and the length of one
    strides: tuple[int, int]  # multiples of 16
    box_rows: int  # of 128 bytes


DESCRIPTOR_BYTES = 128


def fast_divmod(value: int) -> dict[str, int]:
    """The kernels' `FastDivmod`."""
    return {"value": max(value, 1), "inverse": (2**64 - 1) // max(value, 1)}


def index_type(count: int) -> str:
    """For numbering so many things, and the spare ones of a last CTA. Narrow division is faster."""
    return "u32" if count < 2**32 - 2**20 else "i64"


class Entry(NamedTuple):
    """The entry point takes the buffers that it reads, then those that it writes, then the scalars.

    An updated buffer is in both lists, as XLA passes an operand and the result that aliases it. A back end
    puts the descriptors of the `maps` in front of the scalars.
    """

    code: str
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    scalars: bytes
    maps: tuple[TensorMap, ...]


def entry_point(name: str, kernel: Part) -> Entry:
    words: list[int] = []
    maps: list[TensorMap] = []
    pointers: dict[str, Pointer] = {}

    def word(value: int) -> str:
        words.append(value % 2**64)
        return f"scalars.words[{len(words) - 1}]"

    def statement(member: str, value: Any) -> str:
        if isinstance(value, Pointer):
            pointers[parameter := member.replace(".", "_")] = value
            return f"bind(kernel.{member}, {parameter});"
        if isinstance(value, TensorMap):
            maps.append(value)
            return f"kernel.{member} = TENSOR_MAP({len(maps) - 1});"
        if isinstance(value, tuple):
            return f"kernel.{member} = {{{', '.join(map(word, value))}}};"
        if isinstance(value, float):
            return f"kernel.{member} = __uint_as_float({word(_float_bits(value))});"
        return f"kernel.{member} = {word(value)};"

    body = [statement(*leaf) for member, value in kernel.arguments.items() for leaf in _leaves(member, value)]
    read = {f"{n}_before" if p.written else n: p.slot for n, p in pointers.items() if p.read}
    written = {n: p.slot for n, p in pointers.items() if p.written}
    parameters = [*(f"const void* {n}" for n in read), *(f"void* {n}" for n in written)]
    if maps:
        words += [0] * (-len(words) % 8)  # to the descriptors' alignment
    head = f"ENTRY_WITH_MAPS({name}, {len(words)}, {len(maps)}" if maps else f"ENTRY({name}, {len(words)}"
    lines = [
        *_declaration("Config", kernel),
        f"{head}, {', '.join(parameters)}) {{",
        *(f"  {line}" for line in (f"{_type_name(name)}<Config> kernel = {{}};", *body, "kernel.run();")),
        "}\n",
    ]
    scalars = struct.pack(f"{len(words)}Q", *words)
    return Entry("\n".join(lines), (*read.values(),), (*written.values(),), scalars, tuple(maps))


def _leaves(member: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Part | dict):
        for name, item in (value.arguments if isinstance(value, Part) else value).items():
            yield from _leaves(f"{member}.{name}", item)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _leaves(f"{member}[{index}]", item)
    elif value is not None:
        yield member, value


def _declaration(name: str, value: Any) -> list[str]:
    if isinstance(value, Part):
        parts = {_type_name(n): part for n, part in value.arguments.items() if isinstance(part, Part | None)}
        value = {**value.config, **parts}
    if isinstance(value, dict):
        return [
            f"struct {name} {{",
            *(f"  {line}" for item in value.items() for line in _declaration(*item)),
            "};",
        ]
    if isinstance(value, np.dtype):
        value = _RENAMED.get(value, value)
    if value is None or not name.isupper():
        return [f"using {name} = {'void' if value is None else value};"]
    if isinstance(value, float):
        value = f"{float(np.float32(value))}f"  # NVRTC refuses one that would round to zero
    return [f"static constexpr auto {name} = {str(value).lower() if isinstance(value, bool) else value};"]


def _type_name(name: str) -> str:
    return name.title().replace("_", "")


def _float_bits(value: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(value).view(np.uint32))
