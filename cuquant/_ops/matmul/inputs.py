"""The inputs that one operand of a product is made of."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..._formats.dtypes import float_dtype
from ..._formats.schemes import element_of
from ..._spec import Array, Arrays, Shape, Specs
from ..cast.dequantize import Dequantize

T = TypeVar("T")


class OperandInputs(NamedTuple):
    """A plain operand is the input "a" or "b". A quantized one has "a.codes", "a.scales" and so on."""

    name: str
    reader: Dequantize | None  # to float32

    @property
    def inputs(self) -> dict[str, str]:
        """The product's name for each array, by the reader's. A plain operand's values count as "codes"."""
        if self.reader is None:
            return {"codes": self.name}
        return {array: f"{self.name}.{array}" for array in self.reader.array_names}

    @property
    def per_byte(self) -> int:
        """How many values each element of its codes holds."""
        return element_of(self.reader.scheme).per_byte if self.reader else 1

    def among(self, operands: Mapping[str, T]) -> dict[str, T]:
        """Its own operands, by the reader's names."""
        return {array: operands[name] for array, name in self.inputs.items()}

    def shape(self, inputs: Specs) -> Shape:
        """Check its inputs, and give the shape of its values."""
        if self.reader:
            return self.reader.results(self.among(inputs))["out"].shape
        float_dtype(inputs[self.name].dtype, self.name)
        return inputs[self.name].shape

    def values(self, xp: Any, inputs: Arrays) -> Array:
        """What it stands for, in float32."""
        if self.reader:
            return self.reader.reference(xp, self.among(inputs))[0]
        return inputs[self.name].astype(np.float32, copy=False)
