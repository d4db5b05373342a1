"""Compiles a user's source with NVRTC as CuPy would, which needs no GPU, to learn what a GPU would refuse."""

import json
import re
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..._backends.nvrtc import CUPY_OPTIONS
from ..._integers import align
from . import build
from .shared_layout import Placement, skewed_variables

_DEFAULT_ARCH = "90"
_ARCH_OPTION = re.compile(r"--?(?:arch|gpu-architecture)[= ]*[a-z]+_(\w+)|-D *__CUDA_ARCH__=(\d+)0")
_MISSING_HEADER = re.compile(
    r'(?P<file>\S+)\(\d+\): catastrophic error: cannot open source file "(?P<name>.*)"'
)
# A function of PTX whose name is called before the brace that ends it.
_RECURSION = re.compile(r"\.func\s+(?:\(.*\) )?(\w+)\([^;{]*\{(?:.*\n(?!\}))*?\s*\1,")
_REGISTERS_OF_A_PARTITION, _PARTITIONS, _REGISTER_UNIT = 16384, 4, 8  # of a multiprocessor


class _Unchecked(Exception):
    """Why NVRTC cannot judge a source."""


class Findings(NamedTuple):
    most_threads: dict[str, int]  # of each kernel's blocks
    skewed: list[Placement]
    recurses: bool


NO_FINDINGS = Findings({}, [], False)


def findings(code: str, options: Sequence[str], expressions: Sequence[str], key: object) -> Findings:
    """Raises ValueError with NVRTC's errors."""

    def make(folder: Path) -> None:
        (folder / "new.json").write_text(json.dumps(_compiled(code, options, expressions)))

    try:
        kept = build.cached((code, options, key), make, ".json")
    except _Unchecked as reason:
        say_unchecked(str(reason))
        return NO_FINDINGS
    most_threads, skewed, recurses = json.loads(kept.read_text())
    return Findings(most_threads, [Placement(*fields) for fields in skewed], recurses)


def takes(code: str, options: Sequence[str], expressions: Sequence[str]) -> bool:
    """Whether it is known to."""
    try:
        _compiled(code, options, expressions)
    except (ValueError, _Unchecked):
        return False
    return True


@cache
def say_unchecked(reason: str) -> None:
    """Once for each reason."""
    warnings.warn(
        f"cuquant.testing did not compile a kernel with NVRTC, because {reason}. So it has not checked that "
        "CUDA's compiler takes the source and finds its headers and names, that a block's registers and "
        "stack fit a GPU, or that __shared__ arrays are aligned for the vectors in them",
        stacklevel=1,
    )


@cache
def say_stack_is_unchecked() -> None:
    warnings.warn(
        "cuquant.testing has not checked that a recursive function fits a thread's stack, which on a GPU has "
        "1 KiB by default",
        stacklevel=1,
    )


@cache
def say_alignment_is_unchecked() -> None:
    warnings.warn(
        "cuquant.testing has not checked the vectors in a __shared__ array that a GPU aligns differently in "
        "different kernels. Declare it alignas(16) if it holds any",
        stacklevel=1,
    )


def _compiled(code: str, options: Sequence[str], expressions: Sequence[str]) -> Findings:
    try:
        from cupy.cuda import nvrtc

        program = nvrtc.createProgram(code, "kernel.cu", [], [])
    except (ImportError, RuntimeError, OSError):
        raise _Unchecked(
            "it is not installed (cuquant's cuda12 or cuda13 extra has it, and needs no GPU)"
        ) from None
    try:
        for expression in expressions:
            nvrtc.addNameExpression(program, expression)
        try:
            nvrtc.compileProgram(program, _options(options))
        except nvrtc.NVRTCError:
            raise _explained(nvrtc.getProgramLog(program).strip("\0 \n")) from None
        names = {nvrtc.getLoweredName(program, expression): expression for expression in expressions}
        ptx = nvrtc.getPTX(program).decode()
        limits = _limits(nvrtc.getProgramLog(program), ptx)
        most_threads = {names.get(name, name): limit for name, limit in limits.items()}
        return Findings(most_threads, skewed_variables(ptx), bool(_RECURSION.search(ptx)))
    finally:
        nvrtc.destroyProgram(program)


def _options(given: Sequence[str]) -> list[str]:
    import cupy
    from cuda.pathfinder import find_nvidia_header_directory

    bundled = Path(cupy.__file__).parent / "_core/include"
    folders = [bundled / "cupy/_cccl" / name for name in ("cub", "thrust", "libcudacxx")]
    folders += bundled, find_nvidia_header_directory("cudart")
    own = [option for option in given if not _ARCH_OPTION.match(option)]
    arch = next((found[1] or found[2] for found in map(_ARCH_OPTION.match, given) if found), _DEFAULT_ARCH)
    standard = [] if any(re.match("--?std", option) for option in own) else ["--std=c++17"]
    includes = [f"-I{folder}" for folder in folders if folder]
    return [*own, *standard, *includes, *CUPY_OPTIONS, f"-arch=sm_{arch}", "-Xptxas=-v"]


def _explained(log: str) -> Exception:
    """A header that the toolkit should have is missing from this machine, and not from the source."""
    missing = _MISSING_HEADER.search(log)
    if missing and re.match(
        r"crt/|cuda\w*\.h|mma\.h|cooperative_groups|math_constants|vector_types", missing["name"]
    ):
        return _Unchecked(f"this installation of CUDA lacks {missing['name']}")
    messages = "\n".join(line for line in log.splitlines() if not line.startswith("ptxas info"))
    return ValueError(f"the source does not compile with NVRTC, and so not for a GPU:\n{messages[:4000]}")


def _limits(log: str, ptx: str) -> dict[str, int]:
    limits = {}
    for name, registers in re.findall(r"entry function '(\S+)'.*?Used (\d+) registers", log, re.S):
        warps = _REGISTERS_OF_A_PARTITION // (32 * align(max(int(registers), 1), _REGISTER_UNIT))
        limits[name] = 32 * warps * _PARTITIONS
    for name, bound in re.findall(r"\.entry (\S+)\([^{]*?\.maxntid (\d+)", ptx):
        limits[name] = min(limits.get(name, int(bound)), int(bound))
    return limits
