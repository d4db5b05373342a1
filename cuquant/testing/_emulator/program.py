"""A user's source, built and loaded: its kernels, and where its variables are."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from . import assembly, build, launch, library, nvrtc, shared_layout
from .arguments import Bytes
from .assembly import SHARED_GAP
from .library import DYNAMIC_SHARED, Symbol

_MOST_CONSTANT_BYTES = 64 * 1024


@dataclass(frozen=True)
class Program:
    code: str
    path: Path
    runtime: Path
    kernels: dict[str, launch.Kernel]
    most_threads: dict[str, int]  # of each kernel's blocks, where NVRTC has said
    symbols: list[Symbol]

    @cached_property
    def base(self) -> int:
        """The address at which it is loaded."""
        return self.dynamic_shared - self._value_of("emulator_dynamic_shared")

    @cached_property
    def dynamic_shared(self) -> int:
        """The function that finds it."""
        return launch.address_of(launch.loaded(self.path).emulator_dynamic_shared)

    @cached_property
    def shared_variables(self) -> list[launch.SharedVariable]:
        start, gap = self._value_of(DYNAMIC_SHARED), self._value_of(SHARED_GAP)
        return [
            launch.SharedVariable(s.value - start, s.size, s.name.startswith(assembly.GUARDS))
            for s in self.symbols
            if s.type == "TLS" and s.value not in (start, gap)
        ]

    @cached_property
    def variables(self) -> list[Symbol]:
        """Those in global and constant memory."""
        sections = ".bss", ".data", ".rodata", ".data.rel.ro", assembly.CONSTANT_SECTION
        return [
            s
            for s in self.symbols
            if s.type == "OBJECT" and s.section in sections and s.size and "." not in s.name
        ]

    @cached_property
    def writable_variables(self) -> list[Bytes]:
        return [self.bytes_of(variable) for variable in self.variables if variable.is_writable]

    @cached_property
    def rights(self) -> Bytes:
        """To each byte from `base` on. Literals have no symbols, so only the gaps cannot be read."""
        size = max(s.value + s.size for s in self.symbols if s.type != "TLS")
        rights = np.full(size, launch.READABLE, np.uint8)
        for variable in self.variables if library.IS_EDITED else ():
            rights[
                variable.value - assembly.GAP_BYTES : variable.value + variable.size + assembly.GAP_BYTES
            ] = 0
        for variable in self.variables:
            rights[variable.value :][: variable.size] = (
                launch.READABLE | launch.WRITABLE * variable.is_writable
            )
        return rights

    def bytes_of(self, variable: Symbol) -> Bytes:
        """Its own memory."""
        memory: Bytes = np.ctypeslib.as_array(
            (ctypes.c_ubyte * variable.size).from_address(self.base + variable.value)
        )
        memory.flags.writeable = variable.is_writable or variable.section == assembly.CONSTANT_SECTION
        return memory

    def _value_of(self, name: str) -> int:
        return next(symbol.value for symbol in self.symbols if symbol.name == name)


def built(code: str, options: Sequence[str], expressions: Sequence[str], with_nvrtc: bool) -> Program:
    """Its kernels are the name expressions, and those that are extern "C"."""
    launch.loaded(runtime := build.runtime())
    try:
        path = library.built(code, options, expressions, runtime, skews={})
    except ValueError as error:
        if with_nvrtc and nvrtc.takes(code, options, expressions):
            raise NotImplementedError(f"NVRTC takes this source, but for the CPU {error}") from None
        raise
    findings = nvrtc.findings(code, options, expressions, path.name) if with_nvrtc else nvrtc.NO_FINDINGS
    if findings.recurses:
        nvrtc.say_stack_is_unchecked()
    if any(placement.varies for placement in findings.skewed):
        nvrtc.say_alignment_is_unchecked()
    if skewed := [placement for placement in findings.skewed if not placement.varies]:
        skews = shared_layout.skews_of(library.symbols_of(path), skewed)
        path = library.built(code, options, expressions, runtime, skews)
    symbols = library.symbols_of(path)
    constant_bytes = sum(s.size for s in symbols if s.section == assembly.CONSTANT_SECTION)
    if constant_bytes > _MOST_CONSTANT_BYTES:
        raise ValueError(
            f"the source has {constant_bytes} bytes of __constant__ variables, "
            f"and a GPU holds {_MOST_CONSTANT_BYTES}"
        )
    labels = {name: str(number) for number, name in enumerate(expressions)}
    labels |= {name: name for s in symbols if (name := s.name.partition("emulator_entry_")[2]).isidentifier()}
    kernels = {name: launch.exported(path, label) for name, label in labels.items()}
    return Program(code, path, runtime, kernels, findings.most_threads, symbols)
