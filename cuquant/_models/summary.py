"""The table that a model shows of itself: each kind of layer, with its scheme and its bytes."""

from collections import Counter

from .._api.layers import parts_of
from .._api.quantized import Quantized
from .._display import columns, html_paragraph, html_table, size_text
from .._formats.schemes import scheme_name
from .layers import Layer, Product, Tensor

_HEADINGS, _ALIGNMENTS = ("layers", "scheme", "size"), "<<>"
_KINDS = "embedding", "attention", "feed-forward", "experts", "routers", "norms and biases", "head"


class Summary:
    """It is told of the weights as they load, before a runner shards or decodes them."""

    def __init__(self) -> None:
        self.title = ""
        self.notes: list[str] = []
        self._bytes: Counter[tuple[str, str]] = Counter()  # by kind and scheme

    def add(self, kind: str, tensor: Tensor | None) -> None:
        if tensor is not None:
            scheme = scheme_name(tensor.scheme) if isinstance(tensor, Quantized) else tensor.dtype.name
            self._bytes[kind, scheme] += tensor.nbytes

    def add_tied_head(self) -> None:
        self._bytes["head", "the embedding"] = 0

    def add_layer(self, layer: Layer) -> None:
        attention, mlp = layer
        self._add_products("attention", attention.qkv, attention.out)
        self._add_products("experts" if mlp.router else "feed-forward", mlp.gate_up, mlp.down)
        if mlp.router:
            self._add_products("routers", mlp.router)
        for vector in attention.norm, attention.q_norm, attention.k_norm, attention.sinks, mlp.norm:
            self.add("norms and biases", vector)

    def _add_products(self, kind: str, *products: Product) -> None:
        for product in products:
            for part in parts_of(product):
                self.add(kind, part.weight)
                self.add("norms and biases", part.bias)

    def text(self) -> str:
        return "\n".join(
            [self.title, *(f"  {line}" for line in columns(self._cells(), _ALIGNMENTS)), *self.notes]
        )

    def html(self) -> str:
        title, *notes = map(html_paragraph, (self.title, *self.notes))
        return "\n".join([title, html_table(self._cells(), _ALIGNMENTS), *notes])

    def _cells(self) -> list[tuple[str, ...]]:
        keys = sorted(self._bytes, key=lambda key: _KINDS.index(key[0]))
        rows = [(*key, size_text(self._bytes[key]) if self._bytes[key] else "") for key in keys]
        return [_HEADINGS, *rows, ("total", "", size_text(self._bytes.total()))]
