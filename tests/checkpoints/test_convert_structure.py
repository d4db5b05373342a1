"""`cuquant convert` takes the main model's repeated blocks, and `--include` adds to them."""

import pytest

from .test_convert_layers import FUSED, RAGGED, SQUARE, chosen

LARGE = (1024, 1024)
LLAMA = {"model.embed_tokens.weight": SQUARE, "model.layers.0.mlp.up_proj.weight": SQUARE}


def converted(shapes, **options):
    left, listed = chosen(shapes, **options)
    assert {name.removesuffix(".weight") for name in left} <= set(listed)
    return {name.removesuffix(".weight") for name in shapes.keys() - left}


@pytest.mark.parametrize(
    "module", ["pooler.dense", "mlp1.1", "multi_modal_projector.patch_merger.merging_layer", "mtp.fc"]
)
def test_a_layer_in_no_block_is_left(module):
    left, listed = chosen(LLAMA | {f"{module}.weight": SQUARE})
    assert left == {
        "model.embed_tokens.weight": "embedding",
        f"{module}.weight": "outside the repeated blocks",
    }
    assert module in listed


@pytest.mark.parametrize("shape", [SQUARE, LARGE], ids=["alike", "larger"])
@pytest.mark.parametrize(
    "stack",
    [
        "vision_model.encoder.layers",
        "model.visual.blocks",
        "model.vision_layers",
        "encoder.layers",
        "eyes.blocks",
    ],
)
def test_a_tower_is_left_whatever_its_name_and_size(stack, shape):
    shapes = {f"{stack}.0.mlp.up_proj.weight": shape, "lm_head.weight": SQUARE} | LLAMA
    assert converted(shapes, vocab_size=128) == {"model.layers.0.mlp.up_proj"}
    assert chosen(shapes)[0][f"{stack}.0.mlp.up_proj.weight"] == "outside the main model"


@pytest.mark.parametrize(
    ("tower", "include", "whole"),
    [
        ("model.visual", [], "model.visual model.visual.h model.visual.h.0 model.visual.h.1"),
        ("model.visual", ["h.1"], "model.visual.h.0"),
        ("eyes", [], "eyes.h.0 eyes.h.1"),
    ],
)
def test_a_tower_is_also_listed_whole_for_loaders_that_split_its_layers(tower, include, whole):
    shapes = (
        {f"{tower}.h.{i}.qkv.weight": SQUARE for i in (0, 1)} | {"model.layers.0.fc.weight": LARGE} | LLAMA
    )
    left, listed = chosen(shapes, include=include)
    assert {module for module in listed if f"{module}.weight" not in left} == {"lm_head", *whole.split()}


def test_a_projector_is_also_listed_as_transformers_names_it():
    assert "model.multi_modal_projector" in chosen(LLAMA | {"model.projector.layers.weight": SQUARE})[1]


def test_a_tower_within_the_language_model():
    shapes = LLAMA | {"model.layers.0.mlp.up_proj.weight": LARGE, "model.eyes.layers.0.fc.weight": SQUARE}
    assert converted(shapes) == {"model.layers.0.mlp.up_proj"}


def test_a_tower_does_not_stand_in_for_a_language_model_that_cannot_convert():
    assert not converted(LLAMA | {"model.layers.0.mlp.up_proj.weight": RAGGED, "eyes.0.fc.weight": LARGE})


@pytest.mark.parametrize(
    ("embedding", "stacks"),
    [
        pytest.param("shared", "encoder.block decoder.block", id="T5"),
        pytest.param("model.decoder.embed_tokens", "model.encoder.layers model.decoder.layers", id="Whisper"),
        pytest.param("decoder.model.embed_tokens", "encoder.encoder.layer decoder.model.layers", id="TrOCR"),
        pytest.param("bert.embeddings.word_embeddings", "bert.encoder.layer", id="BERT"),
        pytest.param("transformer.embeddings", "transformer.attentions transformer.ffns", id="XLM"),
        pytest.param("model.embed_tokens", "model.H_module.layers model.L_module.layers", id="HRM"),
        pytest.param("model.embed_tokens", "model.layers mtp.layers", id="Qwen3-Next"),
        pytest.param("vision_model.position_embedding", "vision_model.encoder.layers", id="lone tower"),
        pytest.param("prompt_encoder.point_embed", "vision_encoder.layers mask_decoder.layers", id="SAM"),
    ],
)
def test_all_of_a_main_model_converts(embedding, stacks):
    rows = 7 if "vision" in stacks else 300  # positions or tokens
    modules = {f"{stack}.{i}.fc" for stack in stacks.split() for i in (0, 1)}
    shapes = {f"{module}.weight": SQUARE for module in modules} | {f"{embedding}.weight": (rows, 128)}
    assert converted(shapes, vocab_size=300) == modules


def test_a_convolutional_backbone_is_not_the_main_model():
    left, _ = chosen({"backbone.0.conv.weight": (*LARGE, 3, 3), "decoder.layers.0.fc.weight": SQUARE})
    assert list(left) == ["backbone.0.conv.weight"]


@pytest.mark.parametrize(
    ("include", "skip", "added"),
    [
        (["vis*"], [], "visual.blocks.0.q visual.blocks.0.k"),
        (["visual"], ["q"], ""),
        (["q"], [], ""),
        (["q", "k"], [], "visual.blocks.0.q visual.blocks.0.k"),
        (["blocks.*.gate"], [], "visual.blocks.0.gate"),
        (["lm_head"], [], "lm_head"),
        (["position_embedding", "fc"], [], ""),
    ],
)
def test_include(include, skip, added):
    shapes = LLAMA | {f"visual.blocks.0.{leaf}.weight": SQUARE for leaf in ("q", "k", "gate")}
    shapes |= {
        "visual.position_embedding.weight": SQUARE,
        "visual.fc.weight": RAGGED,
        "lm_head.weight": SQUARE,
    }
    assert converted(shapes, include=include, skip=skip) == {"model.layers.0.mlp.up_proj", *added.split()}
    assert set(added.split()).isdisjoint(chosen(shapes, skip, include=include)[1])


def test_half_of_a_fused_set_cannot_be_included():
    shapes = LLAMA | {f"visual.0.{leaf}.weight": SQUARE for leaf in ("fc1", "fc3")}
    assert chosen(shapes, include=["fc1"])[0]["visual.0.fc1.weight"] == FUSED
