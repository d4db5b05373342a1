"""The block-FP8 checkpoint format: E4M3 weights, each beside a float32 scale for every square block."""

import math
from typing import Any, NamedTuple

from .._spec import Shape
from .._storage.files import Entry


class BlockFP8(NamedTuple):
    scheme: str = "fp8_block"
    block: int = 128  # the side of the scheme's blocks
    scale_suffix: str = "_scale_inv"  # after a weight's name. Despite the name, the scales multiply

    def entries(self, name: str, shape: Shape) -> dict[str, Entry]:
        """What a weight becomes."""
        blocks = tuple(side // self.block for side in shape)
        codes = Entry("F8_E4M3", shape, math.prod(shape))
        scales = Entry("F32", blocks, 4 * math.prod(blocks))
        return {name: codes, name + self.scale_suffix: scales}

    def quantization_config(self, modules_left: list[str]) -> dict[str, Any]:
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "weight_block_size": [self.block, self.block],
            "modules_to_not_convert": modules_left,
        }
