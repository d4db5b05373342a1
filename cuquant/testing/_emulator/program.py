"""A user's source as a library that reports every access: building it, and reading its symbols."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from subprocess import CalledProcessError
from typing import NamedTuple

from . import build, dialect, launch

FILE = "kernel.cu"
_SHARED = "emulator_shared"  # the dynamic shared memory, for which every `extern __shared__` is another name
_GAP = "emulator_gap"  # which the linker sorts between the shared variables and their guards
_GUARDS = "_ZGV", "__tls_guard"
MOST_SHARED_BYTES = 227 * 1024
_STANDARD = "assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib", "string"
# Each leads to C's header, if include/standard/ has it. The prelude has all that the others would give.
_ALIASES = {name: f"standard/{c}.h" for c in _STANDARD for name in (f"{c}.h", f"c{c}", f"cuda/std/c{c}")}
_ALIASES |= {f"{name}.h": "" for name in ("cuda", "cuda_runtime", "device_launch_parameters", "vector_types")}
_FLAGS = [*build.FLAGS, "-x", "c++", "-nostdinc", "-Iheaders", "-include", "emulator/prelude.hpp"]
_FLAGS += "-include", "options.h", "-Wno-narrowing", "-fwrapv", "-fsigned-char", "-fno-builtin", "-fno-rtti"
_FLAGS += "-fno-threadsafe-statics", "-fno-extern-tls-init", "-fno-gnu-unique"
_INSTRUMENTED = (
    "-fsanitize=thread,alignment,integer-divide-by-zero,return,unreachable",
    "-fsanitize-coverage=trace-pc",
    "--param=tsan-instrument-func-entry-exit=0",
    "-fno-elide-constructors",  # a struct that is passed straight from memory would go unreported
    "-fstack-protector-strong",
    "-Werror=frame-larger-than=524288",  # CUDA's limit too
    "-fdata-sections",
    "-g1",
)


class Symbol(NamedTuple):
    name: str
    value: int
    size: int
    binding: str  # nm's letter
    type: str
    section: str


@dataclass(frozen=True)
class Program:
    path: Path
    runtime: Path
    kernels: dict[str, launch.Kernel]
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
        own = (
            s for s in self.symbols if s.type == "TLS" and s.value not in map(self._value_of, (_SHARED, _GAP))
        )
        return [
            launch.SharedVariable(s.value - self._value_of(_SHARED), s.size, s.name.startswith(_GUARDS))
            for s in own
        ]

    @cached_property
    def rights(self) -> bytearray:
        """To each byte from `base` on, where its constants and its __device__ variables are."""
        rights = bytearray([launch.READABLE]) * max(s.value + s.size for s in self.symbols if s.type != "TLS")
        for s in self.symbols:
            if s.section in (".bss", ".data"):
                rights[s.value : s.value + s.size] = [launch.READABLE | launch.WRITABLE] * s.size
        return rights

    def _value_of(self, name: str) -> int:
        return next(symbol.value for symbol in self.symbols if symbol.name == name)


def built(code: str, options: Sequence[str], expressions: Sequence[str]) -> Program:
    """Its kernels are the name expressions, and the functions that are extern "C"."""
    settings = list(dialect.translated(options))
    flags = *_FLAGS, *(f"-I{Path(value).absolute()}" for flag, value in settings if flag == "-I")

    def compiled(folder: Path, text: str, *more: str) -> str:
        (folder / "options.h").write_text(
            "".join(dialect.directive(*setting) for setting in settings), "utf-8"
        )
        for name, own in _ALIASES.items():
            (header := folder / "headers" / name).parent.mkdir(parents=True, exist_ok=True)
            header.write_text(f"#include <{own}>\n" if (build.HERE / "include" / own).is_file() else "")
        (folder / FILE).write_text(text, "utf-8")
        try:
            return build.tool(build.compiler(), *flags, *more, FILE, folder=folder)
        except CalledProcessError as error:
            raise dialect.explained(error.stderr) from None

    def make(folder: Path) -> None:
        compiled(folder, code, "-c", "-o", "plain.o")
        names = [*expressions, *(s.name for s in _symbols(folder / "plain.o") if _is_extern_c(s))]
        compiled(folder, code + _exports(names, len(expressions)), *_INSTRUMENTED, "-c", "-o", "checked.o")
        needed = [s for s in _symbols(folder / "checked.o") if s.binding == "U"]
        if any(s.name in ("_Znwm", "_Znam") for s in needed):
            raise NotImplementedError("the emulator lacks operator new")
        externs = (s.name for s in needed if s.type == "TLS")
        links = (
            *(f"-Wl,--defsym={name}={_SHARED}" for name in externs),
            "-Wl,--wrap=__stack_chk_fail,-z,defs,--sort-section=alignment",
        )
        try:
            build.tool(
                build.compiler(), "-shared", "checked.o", runtime, *links, "-o", "new.so", folder=folder
            )
        except CalledProcessError as error:
            raise dialect.explained(error.stderr) from None

    launch.loaded(runtime := build.runtime())
    with tempfile.TemporaryDirectory() as scratch:  # the key has what the source includes
        path = build.cached(
            (compiled(Path(scratch), code, "-E"), flags, _INSTRUMENTED, expressions, runtime), make
        )
    symbols = _symbols(path)
    numbers = {name: str(number) for number, name in enumerate(expressions)}
    numbers |= {
        name: name for s in symbols if (name := s.name.partition("emulator_entry_")[2]).isidentifier()
    }
    return Program(path, runtime, {name: launch.exported(path, n) for name, n in numbers.items()}, symbols)


def _exports(names: Sequence[str], expressions: int) -> str:
    return "\n".join(
        [
            '\n\n#line 1 "name_expressions"',
            *(f"EXPORT({i if i < expressions else name}, {name})" for i, name in enumerate(names)),
            f"__shared__ char {_SHARED}[{MOST_SHARED_BYTES}];",
            f"alignas(32768) thread_local char {_GAP}[32768];",
            f'extern "C" EMULATOR_API char* emulator_dynamic_shared() {{ return {_SHARED}; }}\n',
        ]
    )


def _is_extern_c(symbol: Symbol) -> bool:
    return symbol.binding == "T" and not symbol.name.startswith("_Z")


def _symbols(path: Path) -> list[Symbol]:
    rows = ([*map(str.strip, line.split("|"))] for line in build.tool("nm", "-f", "sysv", path).splitlines())
    return [
        Symbol(r[0], int(r[1] or "0", 16), int(r[4] or "0", 16), r[2], r[3], r[6])
        for r in rows
        if len(r) == 7
    ]
