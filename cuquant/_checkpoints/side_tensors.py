"""The tensors of a quantized model that are neither plain values nor a weight's codes and scales."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._backends.moves import moved
from .._storage.files import Stored
from .formats.base import FLOATS, Part, Parts, Scaling, Weight
from .formats.scaled import multipliers_in
from .model import Model

# What calibration found for a layer's inputs and outputs, or for the KV cache. No weight depends on these.
_OF_ACTIVATIONS = re.compile(
    r"(\.|_proj_)(input|output|activation|act|q|k|v|kv|prob)_(scale|global_scale|zero_point|amax)$"
    r"|\.(qscale_act|act_max|input_scale_ub|activation_global_scale_bits|k_proj\.k_bias|v_proj\.v_bias)$"
    r"|\.(input|output|[qkv]_bmm)_quantizer\._amax$"
)
# After a quantized layer's name, these show that it computes more than its product with the weight.
_CHANGES_THE_LAYER = re.compile(
    r"lora|rotation|transform|hadamard|had_K|perm|smooth|codebook|outlier|scale|zero|g_idx|weight_bias"
)
_PART_SUFFIXES = (
    *(f"weight_{part}" for part in ("scale", "scale_inv", "scale_2", "global_scale", "zero_point", "packed")),
    *(".qweight", ".qzeros", ".qscale_weight", ".pre_quant_scale", ".SCB", ".absmax"),
)
_SCALES_SUFFIX = re.compile(r"[._]_?scales?(_inv)?$")
_CODES_SUFFIXES = "", ".weight", ".qweight", ".codes", ".blocks", "_blocks", "_packed", "._data"
_AWQ_ACTIVATIONS = ".act.scales", ".gelu_impl.scales"


def is_of_activations(name: str) -> bool:
    return bool(_OF_ACTIVATIONS.search(name))


def fold_input_scales(model: Model, weights: dict[str, Weight]) -> set[str]:
    """Move into each weight what its layer multiplies or divides its inputs by, and name those tensors.

    The unquantized model has no such step, so its weight is the product of the two.
    """
    taken = set()
    by_parent_and_width = defaultdict(list)
    for name, weight in weights.items():
        module = name.removesuffix(".weight")
        by_parent_and_width[module.rpartition(".")[0], weight.shape[-1:]].append(name)
        factors = Parts(model, name).optional(f"{module}.pre_quant_scale", FLOATS, weight.shape[-1:])
        if factors:  # ModelOpt's
            weights[name] = _with_column_factors(weight, factors, divides=False)
            taken.add(factors.name)
    for key, stored in model.tensors.items():
        if key.endswith(_AWQ_ACTIVATIONS):  # they divide what goes into an MLP's last layer
            mlp = key.rsplit(".", 2)[0]
            match by_parent_and_width[mlp, stored.shape]:
                case [name]:
                    divisors = Parts(model, key).take(key, FLOATS, stored.shape)
                    weights[name] = _with_column_factors(weights[name], divisors, divides=True)
                    taken.add(key)
    return taken


def _with_column_factors(weight: Weight, part: Part, divides: bool) -> Weight:
    def scaling(xp: Any) -> Scaling:
        own, factors = weight.scaling(xp), multipliers_in(part, divides)
        if np.all(factors == 1):
            return own
        earlier = 1 if own.column_factors is None else own.column_factors
        return own._replace(column_factors=moved(factors, xp) * earlier)

    return weight._replace(scaling=scaling)


class Leftovers(NamedTuple):
    strays: list[str]  # which would pass for values, or leave a weight wrong
    unknown: list[str]  # beside quantized weights, one of each kind


def sort_leftovers(tensors: Mapping[str, Stored], weights: Collection[str], has_format: bool) -> Leftovers:
    """Look through the tensors that no quantized weight has claimed."""
    strays = []
    unknown: dict[str, str] = {}
    for name in tensors:
        if has_format and is_of_activations(name):
            continue
        suffix = _suffix_after_layer(name, weights)
        changes_a_layer = name in weights or (suffix and _CHANGES_THE_LAYER.search(suffix))
        if changes_a_layer or _is_codes_or_scales(name, tensors, has_format):
            strays.append(name)
        elif suffix and suffix != "bias":
            unknown.setdefault(suffix, name)
    return Leftovers(strays, list(unknown.values()))


def _suffix_after_layer(name: str, weights: Collection[str]) -> str | None:
    """Find what follows the name of a quantized layer or stack, if this tensor's name starts with one."""
    for separator in re.finditer(r"[._]", name):
        start = name[: separator.start()]
        is_layer = separator[0] == "." and f"{start}.weight" in weights
        if is_layer or start in weights:
            return name[separator.end() :]
    return None


def _is_codes_or_scales(name: str, tensors: Mapping[str, Stored], has_format: bool) -> bool:
    def holds_codes(name: str) -> bool:
        return name in tensors and tensors[name].dtype.startswith(("I", "U", "F8", "F4"))

    if name.endswith(_PART_SUFFIXES) or (has_format and name.endswith((".scales", "_scales"))):
        return True
    scales = _SCALES_SUFFIX.search(name)
    if scales and any(holds_codes(name[: scales.start()] + suffix) for suffix in _CODES_SUFFIXES):
        return True
    # A plain model may have integers under any name, and narrow floats that are no weight.
    is_weight, is_float = name.endswith("weight"), tensors[name].dtype.startswith("F")
    is_suspect = (is_weight or is_float) if has_format else (is_weight and is_float)
    return holds_codes(name) and is_suspect
