"""Which tensors of a checkpoint make each layer, and their shapes."""

from collections.abc import Iterator
from typing import NamedTuple

from .._spec import Shape
from .config import Config

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


class Projection(NamedTuple):
    """Linear layers that read the same input, and run as one: their rows follow one another."""

    module: str  # that they lie in, such as "model.layers.0.self_attn"
    parts: dict[str, int]  # the rows of each, by its name in the module
    cols: int
    has_bias: bool
    experts: int = 0  # how many copies of it are stacked, if it is the experts'

    @property
    def shape(self) -> Shape:
        matrix = sum(self.parts.values()), self.cols
        return (self.experts, *matrix) if self.experts else matrix

    def names(self, expert: int | None = None) -> dict[str, int]:
        """The rows of each part by its full name, which ".weight" or ".bias" follows in a checkpoint."""
        module = self.module if expert is None else f"{self.module}.{expert}"
        return {f"{module}.{part}": rows for part, rows in self.parts.items()}

    @property
    def stack_name(self) -> str:
        """The tensor that holds all the experts, in a checkpoint that has none for each.

        gpt-oss's is ``(experts, in, out)`` with gate and up interleaved, and its biases end in "_bias".
        """
        return f"{self.module}.{'gate_up_proj' if len(self.parts) > 1 else 'down_proj'}"


def projections(config: Config, layer: int) -> dict[str, Projection]:
    """A layer's "qkv", "out", "gate_up" and "down", and with experts its "router"."""
    attention, mlp = f"model.layers.{layer}.self_attn", f"model.layers.{layer}.mlp"
    hidden, mixture = config.hidden, config.mixture_in(layer)
    queries, keys = config.heads * config.head_width, config.kv_heads * config.head_width
    found = {}

    def add(kind: str, module: str, parts: dict[str, int], cols: int, experts: int = 0) -> None:
        found[kind] = Projection(module, parts, cols, kind in config.biased, experts)

    add("qkv", attention, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, hidden)
    add("out", attention, {"o_proj": hidden}, queries)
    inner, experts = config.inner, 0
    if mixture:
        add("router", mlp, {str(config.family.router): mixture.experts}, hidden)
        mlp, inner, experts = f"{mlp}.experts", mixture.inner, mixture.experts
    add("gate_up", mlp, {"gate_proj": inner, "up_proj": inner}, hidden, experts)
    add("down", mlp, {"down_proj": hidden}, inner, experts)
    return found


def vectors(config: Config, layer: int) -> dict[str, tuple[str, int]]:
    """The name and the length of each norm's weight in a layer, and of any sinks."""
    prefix = f"model.layers.{layer}"
    found = {
        "attention_norm": (f"{prefix}.input_layernorm.weight", config.hidden),
        "mlp_norm": (f"{prefix}.post_attention_layernorm.weight", config.hidden),
    }
    if config.family.has_head_norms:
        found["q_norm"] = f"{prefix}.self_attn.q_norm.weight", config.head_width
        found["k_norm"] = f"{prefix}.self_attn.k_norm.weight", config.head_width
    if config.family.has_sinks:
        found["sinks"] = f"{prefix}.self_attn.sinks", config.heads
    return found


def tensor_shapes(config: Config, stacked: bool = False) -> dict[str, Shape]:
    """Every tensor of a checkpoint. Experts have their own, unless they are `stacked` or gpt-oss's."""
    table = config.vocabulary, config.hidden
    shapes: dict[str, Shape] = {EMBEDDING: table, FINAL_NORM: (config.hidden,)}
    if not config.ties_head:
        shapes[HEAD] = table
    for layer in range(config.layers):
        shapes |= {name: (length,) for name, length in vectors(config, layer).values()}
        for projection in projections(config, layer).values():
            shapes.update(_tensors_of(config, projection, stacked))
    return shapes


def _tensors_of(config: Config, projection: Projection, stacked: bool) -> Iterator[tuple[str, Shape]]:
    if projection.experts and config.gate.interleaved:
        experts, rows, cols = projection.shape
        yield projection.stack_name, (experts, cols, rows)
        yield f"{projection.stack_name}_bias", (experts, rows)
    elif projection.experts and stacked:
        yield projection.stack_name, projection.shape
    else:
        for expert in range(projection.experts) or [None]:
            for name, rows in projection.names(expert).items():
                yield f"{name}.weight", (rows, projection.cols)
                if projection.has_bias:
                    yield f"{name}.bias", (rows,)
