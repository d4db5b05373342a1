"""Loads a whole model into a runner. Each layer is quantized as it comes, so the plain model need not fit."""

from .._api.layers import Linear
from .._display import size_text
from .._formats.schemes import scheme_name
from .._spec import DType
from .layers import Layer, Tensor, Weights
from .loading import Reader, already_quantized
from .memory import explaining_weights, weight_bytes
from .runners.base import Runner
from .schemes import Schemes
from .source import Source
from .summary import Summary


def assemble(source: Source, runner: Runner, schemes: Schemes, dtype: DType) -> Summary:
    """Give the runner its weights, and describe them."""
    if schemes.layers and source.files and source.files.is_quantized:
        raise already_quantized(source.name, "as its config.json says")
    reader, summary = Reader(source.name, source.tensors, source.config, runner.xp, dtype), Summary()

    def adopt(kind: str, tensor: Tensor) -> Tensor:
        summary.add(kind, tensor)
        return runner.adopt(tensor)

    def adopt_layer(layer: Layer) -> Layer:
        summary.add_layer(layer)
        return runner.adopt(layer)

    with explaining_weights(source, runner, schemes, dtype):
        embedding = adopt("embedding", reader.embedding())
        if reader.ties_head and not schemes.head:
            summary.add_tied_head()
            head = embedding
        else:
            head = adopt("head", reader.head(schemes.head))
        layers = [adopt_layer(reader.layer(index, schemes)) for index in range(source.config.layers)]
        norm = adopt("norms and biases", reader.final_norm())
        runner.keep(Weights(embedding, runner.adopt(reader.frequencies()), layers, norm, Linear(head)))

    config = source.config
    summary.title = f"{source.name}: {config.model_type} of {config.layers} layers, in {runner}"
    summary.notes = _notes(runner, dtype)
    return summary


def _notes(runner: Runner, dtype: DType) -> list[str]:
    config, cache = runner.config, runner.cache_format
    scheme = scheme_name(cache.scheme) if cache.scheme else dtype.name
    notes = [
        f"Activations are {dtype.name}. The cache is {'rotated ' if cache.rotation else ''}{scheme}, "
        f"and takes {size_text(cache.bytes_for(config, 1))} a token for up to {config.rope.context} tokens."
    ]
    if runner.decoded_dtype:
        size = size_text(weight_bytes(config, Schemes(), runner.decoded_dtype))
        notes.append(f"{runner} holds what the weights stand for as {runner.decoded_dtype}, in {size}.")
    return notes
