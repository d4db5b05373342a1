"""Gated activations: `function(gate) * up`, of the two halves of the last axis."""

from typing import NamedTuple

from .._spec import Shape


class Gate(NamedTuple):
    function: str  # the reference and kernels/formats/gates.cuh have it under this name
    title: str

    @property
    def type(self) -> str:
        return f"gates::{self.function}"

    def result_shape(self, shape: Shape) -> Shape:
        if shape[-1] % 2:
            raise ValueError(f"x must have an even width, gate then up, for {self.title}, got {shape}")
        return *shape[:-1], shape[-1] // 2


ACTIVATIONS = {"silu_and_mul": Gate("silu", "SiLU-and-multiply")}
