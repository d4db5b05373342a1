"""The `ignore` list of compressed-tensors, which must cover every plain layer and no converted one.

Loaders match it against their own names for the layers, and often rename what lies above the blocks.
"""

import re
from collections.abc import Collection

from ..structure import TOWER, stack_of

# What transformers calls the towers and projectors of models that store them under other names.
_RENAMED_TOWERS = (
    *("vision_tower", "vision_model", "audio_tower"),
    *("multi_modal_projector", "mm_projector", "projector"),
)
# Layers that are plain throughout a model, whose parents transformers may rename, and its own names for them.
_PLAIN_THROUGHOUT = {
    "kv_b_proj": "kv_b_proj",
    "compressor": "compressor",
    "weights_proj": "weights_proj",
    "indexer.wk": "indexer.wk",
    "block_sparse_moe.gate": "router",
}


def ignore_list(left: Collection[str], converted: Collection[str]) -> list[str]:
    """List the modules that are left, and then patterns that find them under any parent."""
    main_stacks = {stack_of(f"{module}.weight") for module in converted}
    has_plain_towers = any(map(TOWER.search, left)) and not any(map(TOWER.search, converted))
    paths = {_tail(module, main_stacks) for module in left} | set(left)
    paths |= set(_RENAMED_TOWERS if has_plain_towers else ())
    within_left = {path for module in left for path in _paths_within(module)}
    paths |= {renamed for path, renamed in _PLAIN_THROUGHOUT.items() if path in within_left}

    # A pattern covers each module that has its path somewhere in its name.
    paths -= {path for module in converted for path in _paths_within(module)}
    needed = sorted(path for path in paths if paths.isdisjoint(_paths_within(path) - {path}))
    return sorted(left) + [rf"re:(.*\.)?{re.escape(path)}(\..*)?$" for path in needed]


def _tail(module: str, main_stacks: Collection[str | None]) -> str:
    """Drop what lies above a layer's blocks, or above a module that is in none."""
    stack = stack_of(f"{module}.weight")
    if stack is None:
        leaf = module.rpartition(".")[2]
        return leaf if leaf.endswith(("head", "projector")) else module
    if stack not in main_stacks:
        return module
    parent, dot, _ = stack.removesuffix(".").rpartition(".")
    return module.removeprefix(parent + dot)


def _paths_within(module: str) -> set[str]:
    parts = module.split(".")
    bounds = range(len(parts) + 1)
    return {".".join(parts[start:end]) for start in bounds for end in bounds[start + 1 :]}
