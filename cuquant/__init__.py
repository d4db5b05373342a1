"""Low-precision quantization, Hadamard transforms and matrix products for NVIDIA GPUs."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from ._api.attention import attention
from ._api.caches import write_rows
from ._api.experts import mixture_of_experts
from ._api.folded import Folded
from ._api.joins import concatenate, stack
from ._api.matmul import matmul
from ._api.norm import rms_norm
from ._api.quantize import dequantize, fake_quantize, quantize
from ._api.quantized import Quantized
from ._api.rotate import hadamard_matrix, rotate
from ._api.zeros import zeros
from ._backends import to_numpy
from ._calibration.api import calibrate
from ._checkpoints.api import load_model
from ._compare import compare
from ._compat.deepgemm import (
    ceil_to_ue8m0,
    per_block_cast_to_fp8,
    per_channel_cast_to_fp8,
    per_custom_dims_cast_to_fp8,
    per_token_cast_to_fp8,
)
from ._compat.hadamard import (
    hadamard_transform,
    hadamard_transform_12n,
    hadamard_transform_20n,
    hadamard_transform_28n,
    hadamard_transform_40n,
)
from ._compat.sglang import per_token_group_quant_8bit, sglang_per_token_group_quant_fp8
from ._convert.api import convert
from ._formats.gates import Gate
from ._formats.rotations import Rotation
from ._formats.schemes import SCHEMES, Scheme
from ._integers import align, ceil_div
from ._models.model import Model
from ._storage import load, save

if _TYPE_CHECKING:
    from . import testing

__version__ = "0.2.0"

__all__ = [
    "SCHEMES",
    "Folded",
    "Gate",
    "Model",
    "Quantized",
    "Rotation",
    "Scheme",
    "align",
    "attention",
    "calibrate",
    "ceil_div",
    "ceil_to_ue8m0",
    "compare",
    "concatenate",
    "convert",
    "dequantize",
    "fake_quantize",
    "hadamard_matrix",
    "hadamard_transform",
    "hadamard_transform_12n",
    "hadamard_transform_20n",
    "hadamard_transform_28n",
    "hadamard_transform_40n",
    "load",
    "load_model",
    "matmul",
    "mixture_of_experts",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp8",
    "per_token_group_quant_8bit",
    "quantize",
    "rms_norm",
    "rotate",
    "save",
    "sglang_per_token_group_quant_fp8",
    "stack",
    "testing",
    "to_numpy",
    "write_rows",
    "zeros",
]


def __getattr__(name: str) -> _Any:
    """`cuquant.jax` imports JAX, and `cuquant.testing` is large, so each waits until it is used."""
    if name not in ("jax", "testing"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _import_module(f".{name}", __name__)


# A pickle names a function by its module, which must be the public one.
for _name in __all__:
    if callable(_value := globals().get(_name)):
        _value.__module__ = __name__
