"""The `config_groups` of compressed-tensors: which layers have which scheme."""

import re
from typing import Any, NamedTuple

from ..._formats.schemes import Block, Scheme, element_of
from .base import Settings

FORMATS = ["dense", "mixed-precision"] + [
    f"{kind}-quantized" for kind in ("naive", "float", "int", "pack", "mxfp8", "nvfp4-pack", "mxfp4-pack")
]


class Group(NamedTuple):
    targets: list[str]  # names of modules or of classes, or patterns after "re:"
    is_float: bool
    bits: int
    block: Block
    symmetric: bool

    @classmethod
    def of(cls, settings: Settings) -> "Group":
        settings.choice("format", FORMATS, "dense")
        weights, targets = settings.within("weights"), settings.values.get("targets")
        if not isinstance(targets, list) or not all(map(_is_target, targets)):
            raise settings.refuse("targets", "a list of names and regular expressions")
        is_float = weights.choice("type", ["int", "float"], "int") == "float"
        bits = weights.choice("num_bits", [4, 8])
        implied = "group" if weights.values.get("group_size") else "tensor"
        block: Block
        match weights.choice("strategy", ["tensor", "channel", "group", "tensor_group", "block"], implied):
            case "tensor":
                block = None
            case "channel":
                block = 1, None
            case "block":
                block = weights.block("block_structure")
            case _:
                block = 1, weights.group("group_size")
        if is_float and bits == 4:
            block = 1, weights.choice("group_size", [16, 32])
        return cls(targets, is_float, bits, block, weights.choice("symmetric", [True, is_float], True))

    @classmethod
    def for_scheme(cls, scheme: Scheme) -> "Group":
        element = element_of(scheme)
        return cls(
            ["Linear"],
            not element.is_integer,
            8 // element.per_byte,
            scheme.block,
            not element.has_zero_point,
        )

    @property
    def format(self) -> str:
        if self.bits == 8:
            return "float-quantized" if self.is_float else "int-quantized"
        return (
            f"{'nvfp4' if self.is_nvfp4 else 'mxfp4'}-pack-quantized" if self.is_float else "pack-quantized"
        )

    @property
    def is_nvfp4(self) -> bool:
        return self.is_float and self.bits == 4 and self.block == (1, 16)

    def settings(self) -> dict[str, Any]:
        """For blocks of one row. Servers multiply 8-bit codes, and so round the activations as they come."""
        size = self.block and self.block[1]
        kind = {
            "type": "float" if self.is_float else "int",
            "num_bits": self.bits,
            "symmetric": self.symmetric,
        }
        strategy = "tensor_group" if self.is_nvfp4 else "group" if size else "channel"
        return {
            "targets": self.targets,
            "format": self.format,
            "weights": kind | {"strategy": strategy, "group_size": size, "dynamic": False},
            "input_activations": kind | {"strategy": "token", "dynamic": True} if self.bits == 8 else None,
        }

    def rank(self, module: str) -> int:
        """How closely it names a module. A checkpoint does not tell a module's class, so any may be it."""
        patterns = [target[3:] for target in self.targets if target.startswith("re:")]
        if module in self.targets or any(re.match(pattern, module) for pattern in patterns):
            return 3 + (module in self.targets)
        classes = [target for target in self.targets if target[:1].isupper()]
        return bool(classes) + (("Embedding" if "embed" in module else "Linear") in classes)


def _is_target(target: object) -> bool:
    try:
        return isinstance(target, str) and (not target.startswith("re:") or bool(re.compile(target[3:])))
    except re.error:
        return False
