"""Reads a model one layer at a time, from any mapping of tensors under a checkpoint's names."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._api.layers import Linear, parts_of
from .._api.quantize import dequantize
from .._api.quantized import Quantized
from .._backends import backend_of, to_numpy
from .._backends.moves import moved
from .._checkpoints.errors import ModelError
from .._checkpoints.side_tensors import is_of_activations
from .._checkpoints.stacks import GATE_UP
from .._formats.dtypes import BFLOAT16
from .._formats.schemes import Scheme
from .._spec import Array, DType, Shape
from .config import Config
from .layers import Attention, Layer, Mlp, Product, Tensor
from .layout import EMBEDDING, FINAL_NORM, HEAD, Projection, projections, tensor_shapes, vectors
from .products import joined, stacked
from .schemes import Schemes, quantized

_SAVED_FREQUENCIES = ".rotary_emb.inv_freq"  # old checkpoints have them, and transformers ignores them
_AS_STORED = Schemes()


class Reader:
    """Making one checks that the tensors are those that the config calls for, by their names alone."""

    def __init__(
        self, name: str, tensors: Mapping[str, Tensor], config: Config, xp: Any, dtype: DType
    ) -> None:
        self._name, self._tensors, self._config = name, tensors, config
        self._xp, self._dtype = xp, dtype
        self._has_stacks = any(key.endswith(GATE_UP) for key in tensors)
        self.shapes = tensor_shapes(config, self._has_stacks)
        if HEAD in tensors:  # a head that is stored is used, whatever the config says of tying it
            self.shapes[HEAD] = self.shapes[EMBEDDING]
        self._check_names()

    def _check_names(self) -> None:
        for key in self.shapes:
            if key not in self._tensors:
                raise ModelError(f"{self._name}: lacks {key}, which its config calls for")
        for key in self._tensors:
            if key not in self.shapes and not self._changes_nothing(key):
                model_type = self._config.model_type
                raise ModelError(
                    f"{self._name}: has {key}, which is no part of a {model_type} with its config"
                )

    def _changes_nothing(self, key: str) -> bool:
        if key.endswith(_SAVED_FREQUENCIES) or is_of_activations(key):
            return True
        # Some GPTQ writers give every layer a bias of zeros.
        return key.endswith(".bias") and not to_numpy(self._tensors[key]).astype(np.float32).any()

    @property
    def ties_head(self) -> bool:
        return HEAD not in self.shapes

    def embedding(self) -> Tensor:
        table = self._read(EMBEDDING)
        if isinstance(table, Quantized) and table.axis % 2 == 0:  # GPTQ's blocks run across tokens
            return dequantize(table, self._dtype)
        return table

    def frequencies(self) -> Array:
        return self._xp.asarray(np.array(self._config.rope.frequencies, np.float32))

    def final_norm(self) -> Array:
        return self._read(FINAL_NORM)

    def head(self, scheme: Scheme | None = None) -> Tensor:
        name = EMBEDDING if self.ties_head else HEAD
        return self._in_scheme(self._read(name), scheme, name)

    def layer(self, index: int, schemes: Schemes = _AS_STORED) -> Layer:
        vector = {role: self._read(name) for role, (name, _) in vectors(self._config, index).items()}
        product: dict[str, Any] = {
            kind: self._product(projection, schemes.of(kind, projection))
            for kind, projection in projections(self._config, index).items()
        }
        attention = Attention(
            vector["attention_norm"],
            product["qkv"],
            product["out"],
            vector.get("q_norm"),
            vector.get("k_norm"),
            vector.get("sinks"),
        )
        return Layer(
            attention, Mlp(vector["mlp_norm"], product["gate_up"], product["down"], product.get("router"))
        )

    def _product(self, projection: Projection, scheme: Scheme | None) -> Product:
        """Parts are quantized once they are joined, so that they share any tensor scale, as in `convert`."""
        if not projection.experts:
            product = joined([self._linear(name) for name in projection.names()])
        elif self._has_stacks:
            product = self._stack(projection.stack_name)
        else:
            names = zip(*(projection.names(expert) for expert in range(projection.experts)), strict=True)
            product = joined([stacked([self._linear(name) for name in part]) for part in names])
        parts = [
            part._replace(weight=self._in_scheme(part.weight, scheme, projection.module))
            for part in parts_of(product)
        ]
        return parts if len(parts) > 1 else parts[0]

    def _linear(self, name: str) -> Linear:
        return Linear(self._read(f"{name}.weight"), self._optional(f"{name}.bias"))

    def _stack(self, name: str) -> Linear:
        weight = self._read(name)
        if self._config.gate.interleaved:  # gpt-oss has its experts as (in, out)
            weight = weight.mT if isinstance(weight, Quantized) else weight.swapaxes(1, 2).copy()
        return Linear(weight, self._optional(f"{name}_bias"))

    def _in_scheme(self, weight: Tensor, scheme: Scheme | None, name: str) -> Tensor:
        if scheme is None:
            return weight
        if isinstance(weight, Quantized):
            raise already_quantized(self._name, f"as {name} shows")
        return quantized(weight, scheme)

    def _optional(self, name: str) -> Array | None:
        return self._read(name) if name in self.shapes else None

    def _read(self, name: str) -> Tensor:
        tensor, shape = self._tensors[name], self.shapes[name]
        self._check_tensor(name, tensor, shape)
        if isinstance(tensor, Quantized):
            return tensor.to(self._xp)
        return moved(tensor, self._xp).astype(self._dtype, copy=False)

    def _check_tensor(self, name: str, tensor: Any, shape: Shape) -> None:
        if not isinstance(tensor, Quantized):
            backend_of(tensor, f"{name}, unless it is a Quantized,")
        if tensor.shape != shape:
            raise ModelError(
                f"{self._name}: {name} must have shape {shape} by its config, got {tensor.shape}"
            )
        is_float = tensor.dtype == BFLOAT16 or (tensor.dtype.kind == "f" and tensor.dtype.itemsize > 1)
        if not is_float:
            raise ModelError(f"{self._name}: {name} must hold floats of 16 bits or more, got {tensor.dtype}")


def already_quantized(model: str, sign: str) -> ModelError:
    return ModelError(f"{model}: is already quantized, {sign}, and a scheme takes plain weights only")
