"""Where a GPU puts __shared__ variables, by NVRTC's PTX.

They lie end to end, each aligned only as it is declared: first a kernel's own, and then those that it has in
common with others. So an array of floats that follows three floats cannot be read as float4.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..._integers import align
from ..._spec import VECTOR_BYTES
from . import build
from .library import Symbol

_DECLARATION = re.compile(
    r"^\s*(?:\.(?:visible|weak) )?\.shared \.align (\d+) \.[a-z]+(\d+) ([\w$]+)(?:\[(\d+)\])?;", re.M
)
_PRIVATE_NAMESPACE = re.compile(r"_INTERNAL_\w+::")  # in which NVRTC puts what is static


class Placement(NamedTuple):
    name: str  # mangled
    size: int
    skew: int  # its address, modulo the size of the widest vector
    varies: bool = False  # another kernel has it at another skew, and the CPU's library can have only one


def skewed_variables(ptx: str) -> list[Placement]:
    """Those that start off a vector's boundary in some kernel."""
    head, *kernels = ptx.split(".entry ")
    placements = set()
    for kernel in kernels:
        names = set(re.findall(r"[\w$]+", kernel))
        common = [declared for declared in _DECLARATION.findall(head) if declared[2] in names]
        end = 0
        for alignment, bits, name, count in [*_DECLARATION.findall(kernel), *common]:
            start, size = align(end, int(alignment)), int(bits) // 8 * int(count or 1)
            placements.add(Placement(name, size, start % VECTOR_BYTES))
            end = start + size
    places = Counter(placement.name for placement in placements)
    return sorted(p._replace(varies=places[p.name] > 1) for p in placements if p.skew)


def skews_of(symbols: Sequence[Symbol], skewed: Sequence[Placement]) -> dict[str, int]:
    """By their names for the CPU. Sizes must match too, since the storage of CUB is not the same here."""
    shared = [symbol for symbol in symbols if symbol.type == "TLS"]
    on_a_gpu = {(name, p.size): p.skew for name, p in zip(_source_names(skewed), skewed, strict=True)}
    return {
        symbol.name: skew
        for name, symbol in zip(_source_names(shared), shared, strict=True)
        if (skew := on_a_gpu.get((name, symbol.size)))
    }


def _source_names(variables: Sequence[Symbol | Placement]) -> list[str]:
    mangled = "".join(f"{variable.name}\n" for variable in variables)
    return _PRIVATE_NAMESPACE.sub("", build.tool("c++filt", source=mangled)).splitlines()
