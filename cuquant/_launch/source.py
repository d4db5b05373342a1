"""Turns a kernel into one string of CUDA: CuPy's disk cache is keyed by that string, and misses headers."""

import re
from collections.abc import Sequence
from pathlib import Path

from .plan import Kernel

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the sources inside the package, and a checkout beside it.
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

OPTIONS = ("-std=c++20",)


def source(kernel: Kernel, folders: Sequence[Path] = (KERNELS,)) -> str:
    """The kernel's file and entry point, with each include taken once from the first folder that has it."""
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        path = next((folder / name for folder in folders if (folder / name).is_file()), folders[-1] / name)
        lines = [f'#line 1 "{name}"']
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            if include := re.fullmatch(r'#include "(.+)"', line):
                lines += [expand(include[1]), f'#line {number + 1} "{name}"']
            else:
                lines.append("" if line == "#pragma once" else line)
        return "\n".join(lines)

    return "\n".join(
        [expand(f"{kernel.file}.cu"), expand("common/entry.cuh"), '#line 1 "entry"', kernel.entry]
    )
