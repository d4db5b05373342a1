"""The facts about a converted model that decide whether a loader reads it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._formats.schemes import Scheme
from .._storage.files import Stored
from . import kinds
from .config import model_dtype, model_types
from .stacks import GATE_UP

_EXPERT = re.compile(r"\.experts\.\d+\.")


class Written(NamedTuple):
    scheme: str  # its name, whatever its group size and scales
    group_size: int | None
    dtype: str
    types: set[str]  # of the model and its parts
    names_a_class: bool  # under `architectures`, by which servers choose their code
    # These two are of experts that have a tensor for each matrix.
    has_converted_experts: bool
    has_plain_experts: bool
    has_stacks: bool  # of experts, which stay whole
    has_split_stacks: bool
    forced: set[str | None]  # the reasons to keep a layer plain that --include has overruled

    @classmethod
    def of(
        cls,
        scheme: Scheme | None,
        config: dict[str, Any],
        tensors: Mapping[str, Stored],
        left: Mapping[str, str],
        has_split_stacks: bool,
    ) -> "Written":
        """Gather them. A `scheme` of None is bfloat16."""
        matrices = [name for name, x in tensors.items() if len(x.shape) == 2 and name.endswith(".weight")]
        experts = [name for name in matrices if _EXPERT.search(name)]
        quantized = [name.removesuffix(".weight") for name in matrices if scheme and name not in left]
        return cls(
            scheme=_name_of(scheme) if scheme else "bfloat16",
            group_size=scheme.block[1] if scheme and scheme.block else None,
            dtype=model_dtype(config, tensors).name,
            types=model_types(config),
            names_a_class=bool(config.get("architectures")),
            has_converted_experts=any(name not in left for name in experts),
            has_plain_experts=any(name in left for name in experts),
            has_stacks=any(name.endswith(GATE_UP) for name in tensors),
            has_split_stacks=has_split_stacks,
            forced={kinds.kept_plain(module, tensors) for module in quantized},
        )

    def is_among(self, types: str) -> bool:
        """Tell whether the model, or a part of it, has one of these types, which spaces separate."""
        return not self.types.isdisjoint(types.split())


def _name_of(scheme: Scheme) -> str:
    match scheme.element:
        case "e4m3":
            return "fp8_row" if scheme.block == (1, None) else "fp8_block"
        case "int8":
            return "int8_row"
        case "e2m1":
            return "nvfp4" if scheme.scale == "nvfp4" else "mxfp4"
    return scheme.element
