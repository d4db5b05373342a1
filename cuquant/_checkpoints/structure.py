"""Where a layer lies in a model. Loaders quantize the main model's repeated blocks, and seldom the rest."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping

from .._spec import Shape

_BLOCK = re.compile(r"(|.*?\.)\d+\.")
_EMBEDDING = re.compile(r"emb|\bshared\b")
TOKEN_EMBEDDING = re.compile(
    r"\b(embed_tokens|embed_in|wte|word_embeddings?|tok_embeddings|token_embedding)\b"
)
TOWER = re.compile(
    r"vision|visual|image|video|audio|speech|(\b|_)(vit|vpm)(\b|_)"
    r"|tower|projector|resampler|connector|merger|qformer"
)
_DRAFT = re.compile(r"(\b|_)mtp(\b|_)")  # blocks like the main ones, which predict further tokens


def stack_of(name: str) -> str | None:
    """`model.layers.` for `model.layers.0.fc.weight`. `mlp.0.weight` is numbered too, but is in no block."""
    block = _BLOCK.match(name.removesuffix(".weight"))
    return block[1] if block else None


def block_and_towers(name: str) -> list[str]:
    """What a tensor in a block lies in. Not a plain `model`, into which a loader may move everything else."""
    block = re.sub(r"(\.\d+)\..*", r"\1", name)
    return [block, *filter(TOWER.search, (block[: dot.start()] for dot in re.finditer(r"\.", block)))]


def outside_main_blocks(weights: Mapping[str, Shape], vocabularies: Collection[int]) -> dict[str, str]:
    """Where each such weight lies instead. A model with no blocks has no outside."""
    stacks = {name: stack_of(name) for name in weights}
    sizes: Counter[str] = Counter()
    for name, stack in stacks.items():
        if stack is not None:
            sizes[stack] += math.prod(weights[name])
    if not sizes:
        return {}
    homes = [_parent(name) for name, shape in weights.items() if _embeds_tokens(name, shape, vocabularies)]
    main = _main_stacks(sizes, homes)
    return {
        name: "outside the repeated blocks" if stack is None else "outside the main model"
        for name, stack in stacks.items()
        if stack not in main
    }


def _embeds_tokens(name: str, shape: Shape, vocabularies: Collection[int]) -> bool:
    return bool(TOKEN_EMBEDDING.search(name) or (shape[0] in vocabularies and _EMBEDDING.search(name)))


def _parent(name: str) -> str:
    return re.sub(r"[^.]*$", "", name.removesuffix(".weight"))


def _main_stacks(sizes: Mapping[str, int], homes: Collection[str]) -> set[str]:
    """`homes` are the modules that embed tokens: a language model outranks even a larger tower."""
    roots = {home.partition(".")[0] for home in homes}

    def rank(stack: str) -> tuple[bool, bool, int, bool]:
        aside = TOWER.search(stack) or _DRAFT.search(stack)
        return bool(homes) and not aside, stack.partition(".")[0] in roots, sizes[stack], not aside

    first = max(sizes, key=rank)
    home = max(filter(first.startswith, homes), key=len, default=None)

    def is_main(stack: str) -> bool:
        if homes and TOWER.search(stack) and not TOWER.search(first):
            return False
        is_peer = home is not None and stack.startswith(home) and stack.count(".") == first.count(".")
        return is_peer or _family(stack) == _family(first) or bool(_DRAFT.search(stack))

    return set(filter(is_main, sizes))


def _family(stack: str) -> str:
    """The same for an encoder and its decoder, and for lists of layers that lie side by side."""
    return re.sub(r"\w*(layers?|blocks?)\.$", "layers.", re.sub(r"\w*(en|de)coder.*", "coder.", stack))
