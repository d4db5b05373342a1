"""Builds a user's source into a library that reports every access."""

import platform
import tempfile
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from subprocess import CalledProcessError
from typing import NamedTuple

from . import assembly, build, dialect, keywords

FILE = "kernel.cu"
DYNAMIC_SHARED = "emulator_shared"  # for which every `extern __shared__` is another name
MOST_SHARED_BYTES = 227 * 1024
IS_EDITED = platform.machine() == "x86_64"  # by assembly.py

_STANDARD = "assert", "float", "limits", "math", "stddef", "stdint", "stdio", "stdlib", "string"
# Each leads to C's header, if include/standard/ has it. The prelude has all that the others would give.
_ALIASES = {name: f"standard/{c}.h" for c in _STANDARD for name in (f"{c}.h", f"c{c}", f"cuda/std/c{c}")}
_ALIASES |= {f"{name}.h": "" for name in ("cuda", "cuda_runtime", "device_launch_parameters", "vector_types")}
_ALIASES |= {
    f"{folder}{name}": f"standard/{name}.hpp"
    for name in ("type_traits", "limits", "utility")
    for folder in ("", "cuda/std/")
}
_ALIASES |= {
    f"cub/{level}/{level}_{name}.cuh": f"libraries/cub_{level}.hpp"
    for level, names in {"warp": "reduce scan", "block": "reduce scan load store radix_sort"}.items()
    for name in names.split()
}
_ALIASES |= {"cub/cub.cuh": "libraries/cub_block.hpp", "cuda/functional": "standard/functional.hpp"}
_ALIASES |= {"cuda/std/functional": "standard/functional.hpp", "cupy/math_constants.h": "math_constants.h"}
_ALIASES |= {f"cooperative_groups/{name}.h": "cooperative_groups.h" for name in ("reduce", "scan")}

_PREPROCESSING = (
    "-E",
    "-x",
    "c++",
    "-nostdinc",
    "-Iheaders",
    "-include",
    "emulator/prelude.hpp",
    "-include",
    "options.h",
)
_FLAGS = [
    *build.FLAGS,
    "-Wno-narrowing",
    "-Wno-volatile",
    "-Werror=vla",
    "-fwrapv",
    "-fsigned-char",
    "-fno-builtin",
]
_FLAGS += "-fno-rtti", "-fno-threadsafe-statics", "-fno-extern-tls-init", "-fno-gnu-unique"
_INSTRUMENTED = (
    "-fsanitize=thread,alignment,integer-divide-by-zero,return,unreachable,bounds-strict,float-cast-overflow",
    "-fsanitize-coverage=trace-pc",
    "--param=tsan-instrument-func-entry-exit=0",
    "--param=tsan-distinguish-volatile=1",
    "-fno-elide-constructors",  # a struct that is passed straight from memory would go unreported
    "-fstack-protector-strong",
    "-Werror=frame-larger-than=524288",  # CUDA's limit too
    "-fdata-sections",
    "-fno-plt",
    *(assembly.FLAGS if IS_EDITED else ["-g1"]),
)
_LINKING = "-Wl,--wrap=__stack_chk_fail,--wrap=printf,-z,defs,--sort-section=alignment"


class Symbol(NamedTuple):
    name: str
    value: int
    size: int
    binding: str  # nm's letter
    type: str
    section: str

    @property
    def is_writable(self) -> bool:
        return self.section in (".bss", ".data")


def built(
    code: str, options: Sequence[str], expressions: Sequence[str], runtime: Path, skews: dict[str, int]
) -> Path:
    """It exports the name expressions by number, and the kernels that are extern "C" by name.

    `skews` has the bytes by which shared variables start past a vector's boundary.
    """
    settings = list(dialect.translated(options))
    includes = [f"-I{Path(value).absolute()}" for flag, value in settings if flag == "-I"]
    if not IS_EDITED:
        _say_unedited()

    def preprocessed(folder: Path, text: str) -> str:
        (folder / FILE).write_text(text, "utf-8")
        _write_headers(folder, settings)
        return _compile(folder, *_FLAGS, *includes, *_PREPROCESSING, FILE)

    def make(folder: Path) -> None:
        (folder / FILE).write_text(code, "utf-8")  # for the compiler's messages
        _compile_marked(folder, text, "-c", "-o", "plain.o")
        functions = (s.name for s in symbols_of(folder / "plain.o") if _is_extern_c(s))
        names = [*expressions, *(name for name in functions if keywords.is_kernel(name, text))]
        exporting = preprocessed(folder, code + _exports(names, len(expressions)))
        instructions = _compile_marked(folder, exporting, *_INSTRUMENTED, "-S", "-o", "-")
        _link(folder, assembly.as_on_a_gpu(instructions, skews) if IS_EDITED else instructions, runtime)

    with tempfile.TemporaryDirectory() as scratch:
        text = preprocessed(Path(scratch), code)  # so the key has what the source includes
    return build.cached((text, _FLAGS, _INSTRUMENTED, _editors(), expressions, runtime, skews), make)


def symbols_of(path: Path) -> list[Symbol]:
    rows = ([*map(str.strip, line.split("|"))] for line in build.tool("nm", "-f", "sysv", path).splitlines())
    return [
        Symbol(r[0], int(r[1] or "0", 16), int(r[4] or "0", 16), r[2], r[3], r[6])
        for r in rows
        if len(r) == 7
    ]


def _write_headers(folder: Path, settings: Sequence[tuple[str, str]]) -> None:
    (folder / "options.h").write_text("".join(dialect.directive(*setting) for setting in settings), "utf-8")
    for name, own in _ALIASES.items():
        (header := folder / "headers" / name).parent.mkdir(parents=True, exist_ok=True)
        header.write_text(f"#include <{own}>\n" if (build.HERE / "include" / own).is_file() else "")


def _compile(folder: Path, *arguments: str | Path, source: str | None = None) -> str:
    try:
        return build.tool(build.compiler(), *arguments, folder=folder, source=source)
    except CalledProcessError as error:
        raise dialect.explained(error.stderr) from None


def _compile_marked(folder: Path, text: str, *flags: str) -> str:
    return _compile(folder, *_FLAGS, *flags, "-x", "c++-cpp-output", "-", source=keywords.resolved(text))


def _link(folder: Path, instructions: str, runtime: Path) -> None:
    _compile(folder, "-c", "-x", "assembler", "-", "-o", "checked.o", source=instructions)
    needed = [s for s in symbols_of(folder / "checked.o") if s.binding == "U"]
    if any(s.name in ("_Znwm", "_Znam") for s in needed):
        raise NotImplementedError("the emulator lacks operator new")
    externs = (f"-Wl,--defsym={s.name}={DYNAMIC_SHARED}" for s in needed if s.type == "TLS")
    _compile(folder, "-shared", "checked.o", runtime, *externs, _LINKING, "-o", "new.so")


def _exports(names: Sequence[str], expressions: int) -> str:
    return "\n".join(
        [
            '\n\n#line 1 "name_expressions"',
            *(f"EXPORT({i if i < expressions else name}, {name})" for i, name in enumerate(names)),
            f"__shared__ char {DYNAMIC_SHARED}[{MOST_SHARED_BYTES}];",
            f"alignas(32768) thread_local char {assembly.SHARED_GAP}[32768];",
            f'extern "C" EMULATOR_API char* emulator_dynamic_shared() {{ return {DYNAMIC_SHARED}; }}\n',
        ]
    )


def _is_extern_c(symbol: Symbol) -> bool:
    return symbol.binding == "T" and not symbol.name.startswith("_Z")


@cache
def _editors() -> list[bytes]:
    """The code that shapes a library, so that one which an older version built is not used."""
    return [
        (build.HERE / f"{name}.py").read_bytes()
        for name in ("library", "keywords", "assembly", "frames", "variables", "nvrtc", "shared_layout")
    ]


@cache
def _say_unedited() -> None:
    warnings.warn(
        "cuquant.testing checks less on a CPU that is not x86-64. It misses variables that nothing set, "
        "writes to __constant__ variables, misaligned __shared__ arrays, and pointers just outside a "
        "variable. Casts, wide shifts and subnormal doubles may differ from a GPU's",
        stacklevel=1,
    )
