"""Layers that loaders run as one, so that all of a set convert or none does."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from .._spec import Shape
from .structure import stack_of

_QKV = ("q_proj", "k_proj", "v_proj")
# Siblings that vLLM or SGLang joins into one matrix. A name may be in several sets.
_SETS = (
    _QKV,
    ("q", "k", "v"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("q_lin", "k_lin", "v_lin"),
    ("query_net", "key_net", "value_net"),
    ("key_proj", "value_proj"),
    (*_QKV, "output_gate_proj"),
    (*_QKV, "b_proj", "f_a_proj"),
    ("f_b_proj", "g_b_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),
    ("linear_q_down_proj", "linear_kv_proj"),
    ("wq_a", "wkv"),
    ("wkv", "wgate"),
    ("linear_wkv", "linear_wgate"),
    ("wk", "weights_proj"),
    ("index_q_proj", "index_k_proj", "index_v_proj"),
    ("key_value_projection", "key_gate_projection"),
    ("wq_du", "wk_dv", "wv_dv", "wr_du", "gate_attn", "attn_sink_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("input_mix_weight_down", "block_inject_weight"),
    ("gate_proj", "up_proj"),
    ("gate_proj", "dense_h_to_4h"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("fc1", "fc3"),
    ("c_fc_0", "c_fc_1"),
)
# These are joined only beside a certain layer. Other models use the same names for separate ones.
_SETS_BESIDE = {
    "b_proj": (*_QKV, "a_proj", "f_proj", "g_proj", "g_a_proj"),  # linear attention
    "c_proj": ("w1", "w2"),  # the first Qwen
}


def fused_sets(modules: Collection[str]) -> Iterator[set[str]]:
    experts: dict[str, set[str]] = defaultdict(set)
    for module in modules:
        if owner := experts_of(module):
            experts[owner].add(module)
    yield from experts.values()
    yield from joined_sets([module for module in modules if not experts_of(module)])


def joined_sets(modules: Collection[str]) -> Iterator[set[str]]:
    """Those that become one matrix. The sets may overlap."""
    children: dict[str, dict[str, str]] = defaultdict(dict)
    for module in modules:
        parent, _, leaf = module.rpartition(".")
        children[parent][leaf] = module
    for siblings in children.values():
        for leaves in *_SETS, *(leaves for sign, leaves in _SETS_BESIDE.items() if sign in siblings):
            if members := {siblings[leaf] for leaf in leaves if leaf in siblings}:
                yield members


def experts_of(name: str) -> str | None:
    """The module that holds all of a layer's experts, where the checkpoint names one."""
    before, found, _ = name.partition(".experts.")
    return f"{before}.experts" if found else None


def stacked_experts(name: str, shape: Shape) -> list[str]:
    """If a tensor holds a matrix for each expert, the names under which loaders may keep them."""
    module = name.removesuffix(".weight")
    if owner := experts_of(name):
        is_flat = len(shape) == 2 and name.endswith((".w1", ".v1", ".w2"))  # DBRX stacks along the rows
        return [owner] if len(shape) == 3 or is_flat else []
    is_weight = module != name or re.search(r"moe|mlp|ffn|feed_forward|expert", name)
    if len(shape) != 3 or 1 in shape[1:] or not is_weight or "conv" in name or stack_of(name) is None:
        return []
    # Loaders move them to a module named `experts`, and transformers may rename its parent.
    parent = module.rpartition(".")[0]
    return [module, f"{parent}.experts", re.sub(r"\.(moe|feed_forward)$", ".mlp", parent) + ".experts"]
