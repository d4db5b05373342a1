"""The steps around a product that its kernel may take on. Each kernel says which it `fuses`."""

from typing import NamedTuple

from ..._formats.gates import Gate, gate_config
from ..._launch import Part, reads
from ..._launch.views import View


class RowNorm(NamedTuple):
    """RMSNorm of the rows of a."""

    weight: View
    eps: float

    def part(self) -> Part:
        """Describe the `RowNorm` of kernels/matmul/row_norm.cuh."""
        inverse_width = 1 / self.weight.shape[2]
        return Part({}, {"weight": reads(self.weight.slot), "eps": self.eps, "inverse_width": inverse_width})


class Fusion(NamedTuple):
    norm: RowNorm | None = None
    gate: Gate | None = None  # under which the result has half as many columns as b has rows
    residual: View | None = None

    def output_part(self, output: Part) -> Part:
        """Add the gate and the residual to an `Output`, of kernels/matmul/output.cuh."""
        config = {**output.config, "Gate": gate_config(self.gate), "ADDS_RESIDUAL": self.residual is not None}
        arguments = dict(output.arguments)
        if self.residual:
            arguments |= {"residual": reads(self.residual.slot), "residual_strides": self.residual.strides}
        return Part(config, arguments)
