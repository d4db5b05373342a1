"""Folds Hadamard rotations into a model's weights, as QuaRot does (Ashkboos et al., 2024).

A rotation keeps lengths, so it passes through an RMSNorm that has no weight. Each norm's weight therefore
moves into the layers that read it. Those layers then take a rotated residual stream, and the embedding and
the layers that add to the stream give one. Attention only averages a head's values, so these are rotated as
they are made, and the output layer takes them so.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from .._api.rotate import rotate
from .._backends import backend_of
from .._checkpoints.checkpoint import Checkpoint
from .._checkpoints.errors import ModelError
from .._checkpoints.source import Rewrite, Source
from .._formats.dtypes import FLOAT32
from .._formats.rotations import Rotation, widest_block
from .._models.config import Config
from .._models.layout import EMBEDDING, FINAL_NORM, HEAD, Projection, projections, vectors
from .._spec import Array

_NARROWEST_BLOCK = 16


class _Fold(NamedTuple):
    """What a linear layer takes in: first a norm's weight, and then a rotation on either side."""

    norm: str | None = None
    of_inputs: Rotation | None = None
    of_outputs: Rotation | None = None


def with_rotations_folded(source: Source, config: Config) -> Source:
    # Random signs keep a constant part of the values from gathering in the first one.
    stream, heads = (Rotation(widest_block(width), seed=0) for width in (config.hidden, config.head_width))
    if widest_block(config.hidden) < _NARROWEST_BLOCK:
        raise ModelError(
            f"{source.name}: cannot be rotated, as no Hadamard matrix of {_NARROWEST_BLOCK} rows or more "
            f"divides its hidden_size of {config.hidden}"
        )
    head = HEAD if HEAD in source.tensors else EMBEDDING
    rewrites = {
        EMBEDDING: _of_weight(source, EMBEDDING, _Fold(of_inputs=stream)),
        FINAL_NORM: _to_ones(FINAL_NORM),
        HEAD: _of_weight(source, head, _Fold(FINAL_NORM, stream)),
    }
    for layer in range(config.layers):
        rewrites.update(_of_layer(source, config, layer, stream, heads))
    return source._replace(
        tensors=source.tensors | {HEAD: source.tensors[head]},
        config=source.config | {"tie_word_embeddings": False},
        rewrites=rewrites,
    )


def _of_layer(
    source: Source, config: Config, layer: int, stream: Rotation, heads: Rotation
) -> Iterator[tuple[str, Rewrite]]:
    attention_norm, mlp_norm = (vectors(config, layer)[role][0] for role in ("attention_norm", "mlp_norm"))
    folds = {
        "qkv": _Fold(attention_norm, stream),
        "out": _Fold(of_inputs=heads, of_outputs=stream),
        "router": _Fold(mlp_norm, stream),
        "gate_up": _Fold(mlp_norm, stream),
        "down": _Fold(of_outputs=stream),
    }
    for norm in attention_norm, mlp_norm:
        yield norm, _to_ones(norm)
    for kind, projection in projections(config, layer).items():
        for weight, bias in _tensor_names(source, projection):
            fold = (
                folds[kind]._replace(of_outputs=heads) if weight.endswith(".v_proj.weight") else folds[kind]
            )
            is_transposed = bool(projection.experts) and config.gate.interleaved  # gpt-oss's are (in, out)
            yield weight, _of_weight(source, weight, fold, is_transposed)
            if fold.of_outputs and projection.has_bias:
                yield bias, Rewrite(bias, partial(rotate, rotation=fold.of_outputs), mixes_rows=False)


def _tensor_names(source: Source, projection: Projection) -> list[tuple[str, str]]:
    """Of each weight or stack, and of the bias that it would have."""
    if projection.experts and projection.stack_name in source.tensors:
        return [(projection.stack_name, f"{projection.stack_name}_bias")]
    modules = (name for expert in range(projection.experts) or [None] for name in projection.names(expert))
    return [(f"{module}.weight", f"{module}.bias") for module in modules]


def _to_ones(norm: str) -> Rewrite:
    return Rewrite(norm, lambda weight: backend_of(weight, norm).xp.ones_like(weight), mixes_rows=False)


def _of_weight(source: Source, name: str, fold: _Fold, is_transposed: bool = False) -> Rewrite:
    function = partial(_folded, source.checkpoint, fold, is_transposed)
    return Rewrite(name, function, mixes_rows=is_transposed or fold.of_outputs is not None)


def _folded(checkpoint: Checkpoint, fold: _Fold, is_transposed: bool, stored: Array) -> Array:
    weight = stored.swapaxes(-1, -2) if is_transposed else stored
    if fold.norm:
        weight = weight * checkpoint.model.read(fold.norm, backend_of(weight, "weight").xp).astype(FLOAT32)
    if fold.of_inputs:
        weight = rotate(weight, fold.of_inputs)
    if fold.of_outputs:
        weight = rotate(weight, fold.of_outputs, axis=-2)
    return weight.swapaxes(-1, -2) if is_transposed else weight
