"""Which layers `cuquant convert` takes, and what it tells loaders of the rest."""

from pathlib import Path

import pytest

from cuquant._checkpoints.layers import choose
from cuquant._storage.files import Stored

SQUARE, RAGGED = (128, 128), (192, 128)
FUSED = "fused with a layer that is left"


def chosen(shapes, skip=(), dtype="BF16", include=(), **config):
    tensors = {name: Stored(Path(), dtype, shape, 0, 0) for name, shape in shapes.items()}
    return choose(tensors, config, skip, multiples=(128, 128), include=include)


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        ("model.layers.0.mlp.gate_proj", None),
        ("model.layers.0.mlp.shared_experts.up_proj", None),
        ("model.layers.0.mlp.c_fc", None),  # a true linear layer, outside GPT-2
        ("model.layers.0.mixer.in_proj", None),
        ("model.layers.0.linear_attn.out_proj", None),
        ("backbone.layers.0.mixer.out_proj", "Mamba reads it without its scales"),
        ("model.layers.0.mamba.dt_proj", "Mamba reads it without its scales"),
        ("model.layers.0.self_attn.kv_b_proj", "SGLang reads it directly"),
        ("model.layers.61.eh_proj", "servers keep it plain"),
        ("model.layers.0.self_attn.indexer.weights_proj", "transformers keeps it in float32"),
        ("embed_out", "output head"),
        ("model.embed_tokens", "embedding"),
        ("embeddings.position_embeddings", "embedding"),
        ("transformer.wpe", "embedding"),
        ("shared", "embedding"),
        ("lm_head", "output head"),
        ("language_model.lm_head", "output head"),
        ("cls.predictions.transform.dense", "output head"),
        ("model.layers.0.self_attn.q_norm", "norm"),
        ("model.layers.0.mlp.gate", "router"),
        ("model.layers.0.moe.router.layer", "router"),
        ("encoder.block.0.layer.1.DenseReluDense.wo", "transformers keeps it in float32"),
        ("qformer.encoder.layer.0.attention.output.dense", "transformers keeps it in float32"),
    ],
)
def test_kinds(module, reason):
    left, listed = chosen({f"{module}.weight": SQUARE})
    assert left.get(f"{module}.weight") == reason
    assert set(listed) == {"lm_head", module if reason else "lm_head"}


@pytest.mark.parametrize(
    ("name", "shape", "options", "reason"),
    [
        ("h.0.attn.c_proj.weight", SQUARE, {"decoder": {"model_type": "gpt2"}}, "transposed Conv1D"),
        ("output.weight", (256, 128), {"text_config": {"vocab_size": 256}}, "sized as the vocabulary"),
        ("layers.0.fc1.weight", (256, 128), {"vocab_size": 256}, None),
        ("fc.weight", RAGGED, {}, "a side is not a multiple of 128"),
        ("fc.weight", RAGGED[::-1], {}, "a side is not a multiple of 128"),
        ("fc.weight", (0, 128), {}, "empty"),
        ("fc.weight", SQUARE, {"dtype": "I8"}, "dtype I8"),
        ("conv.weight", (128, 128, 128), {}, "not a linear layer's weight"),
        ("attn.in_proj_weight", SQUARE, {}, "not a linear layer's weight"),
    ],
)
def test_shapes_and_settings(name, shape, options, reason):
    assert chosen({name: shape}, **options)[0].get(name) == reason


@pytest.mark.parametrize(
    "leaves",
    [
        "q_proj k_proj v_proj",
        "q k v",
        "gate_proj up_proj",
        "w1 w3",
        "q_a_proj kv_a_proj_with_mqa",
        "wk weights_proj",
        "wq_a wkv",
        "fc1 fc3",
        "q_proj k_proj v_proj f_a_proj b_proj",
        "q_proj k_proj v_proj b_proj f_a_proj",
        "q_proj k_proj v_proj b_proj f_a_proj g_proj",
    ],
)
def test_a_fused_set_converts_whole_or_not_at_all(leaves):
    *others, last = (f"layers.0.{leaf}.weight" for leaf in leaves.split())
    shapes = {f"layers.{i}.{leaf}.weight": SQUARE for i in (0, 1) for leaf in [*leaves.split(), "o_proj"]}
    for left, listed in chosen({**shapes, last: RAGGED}), chosen(shapes, [last]):
        assert {f"{module}.weight" for module in listed} == {*others, last, "lm_head.weight"}
        del left[last]
        assert left == dict.fromkeys(others, FUSED)


@pytest.mark.parametrize("leaves", ["q_proj k_proj v_proj g_proj", "w1 w3 w2", "fc1 fc2"])
def test_a_name_that_is_fused_only_in_other_models(leaves):
    *others, last = (f"layers.0.{leaf}.weight" for leaf in leaves.split())
    assert list(chosen(dict.fromkeys(others, SQUARE) | {last: RAGGED})[0]) == [last]


@pytest.mark.parametrize(("parameter", "reader"), [("D", "Mamba"), ("gru_rel_pos_const", "WavLM")])
def test_a_parameter_shows_that_a_module_reads_its_weights(parameter, reader):
    left, _ = chosen({f"h.0.a.{parameter}": (8,), "h.0.a.out_proj.weight": SQUARE})
    assert left["h.0.a.out_proj.weight"] == f"{reader} reads it without its scales"


@pytest.mark.parametrize(
    ("name", "shape", "modules"),
    [
        (
            "block_sparse_moe.input_linear.weight",
            (4, 256, 128),
            "block_sparse_moe.experts block_sparse_moe.input_linear",
        ),
        ("moe.up_proj.weight", (4, 256, 128), "mlp.experts moe.experts moe.up_proj"),
        ("feed_forward.up_proj", (4, 256, 128), "feed_forward.experts feed_forward.up_proj mlp.experts"),
        ("ffn.experts.mlp.w1", (1024, 128), "ffn.experts"),
        ("mixer.conv1d.weight", (256, 1, 4), ""),
    ],
    ids=["Granite", "Step", "bare parameter", "DBRX", "convolution"],
)
def test_stacked_experts_are_listed_as_loaders_name_them(name, shape, modules):
    left, listed = chosen({f"h.0.{name}": shape, "h.0.mlp.shared.up_proj.weight": SQUARE})
    assert left == {
        f"h.0.{name}": "experts stacked in one tensor" if modules else "not a linear layer's weight"
    }
    assert listed == [*(f"h.0.{module}" for module in modules.split()), "lm_head"]


def test_pytorchs_attention_is_left_whole():
    shapes = {"a.in_proj_weight": (384, 128), "a.out_proj.weight": SQUARE, "b.out_proj.weight": SQUARE}
    left, listed = chosen(shapes)
    assert (set(left), listed) == ({"a.in_proj_weight", "a.out_proj.weight"}, ["a.out_proj", "lm_head"])


def test_a_layers_experts_convert_together():
    shapes = {f"layers.{i}.experts.{e}.w{w}.weight": SQUARE for i in (0, 1) for e in (0, 1) for w in (1, 2)}
    stacked = {"layers.2.experts.down_proj": (4, 128, 128)}
    left, listed = chosen(shapes | stacked, ["layers.0.experts.1.w2"])
    assert set(left) == {name for name in shapes | stacked if not name.startswith("layers.1")}
    assert [module for module in listed if module.endswith("experts")] == [
        "layers.0.experts",
        "layers.2.experts",
    ]


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [("layers.1", [1]), ("layers.1*", [1, 11]), ("layers.[12]", [1, 2]), ("fc", [1, 2, 11]), ("*.2.*", [2])],
)
def test_a_pattern_matches_whole_parts_of_a_name(pattern, layers):
    left, _ = chosen({f"model.layers.{i}.fc.weight": SQUARE for i in (1, 2, 11)}, [pattern])
    assert left == {f"model.layers.{i}.fc.weight": f"--skip {pattern}" for i in layers}


def test_the_list_never_covers_a_converted_layer():
    shapes = {"proj.weight": RAGGED, "a.q_proj.weight": SQUARE, "proj.b.weight": SQUARE, "fc.weight": SQUARE}
    assert set(chosen(shapes)[0]) == set(shapes) - {"fc.weight"}


def test_a_tied_head_may_be_skipped():
    assert chosen({"fc.weight": SQUARE}, ["lm_head"]) == ({}, ["lm_head"])


def test_tied_heads_are_listed_though_no_file_holds_them():
    assert chosen({}, model_type="whisper")[1] == ["lm_head", "proj_out"]
    assert chosen({}, model_type="moonshine")[1] == ["lm_head", "proj_out"]
    assert chosen({"cls.predictions.bias": (9,)})[1] == ["cls.predictions.decoder", "lm_head"]
