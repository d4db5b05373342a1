"""`convert(rotate=True)`."""

import json

import numpy as np
import pytest

import cuquant
from cuquant import _cli
from cuquant._checkpoints import write

from ..models.makers import FAMILIES, random_ids, tensors_of, write_model

IDS = random_ids(2, 24)


def logits_of(source):
    return cuquant.to_numpy(cuquant.Model(source, np, dtype=np.float32).logits(IDS))


def distance(found, wanted):
    return np.linalg.norm(found.astype(np.float32) - wanted) / np.linalg.norm(wanted.astype(np.float32))


def rotated_in_float32(source, destination):
    """A layer that is skipped keeps its dtype, so that nothing is rounded but the one matrix that is not."""
    skip = ["[qkv]_proj", "mlp", "layers.0"]
    return cuquant.convert(source, destination, "bfloat16", rotate=True, skip=skip)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        ("qwen3_moe", {"stacked": True}),
        ("llama", {"hidden_size": 16 * 67, "head_dim": 48}),  # no one matrix spans the stream
    ],
)
def test_the_function_is_kept_and_every_layer_changes(tmp_path, monkeypatch, family, settings):
    monkeypatch.setattr(write, "_SLAB", 1)
    before = tensors_of(family, **settings)
    rotated_in_float32(write_model(tmp_path / "plain", before), tmp_path / "rotated")
    after = cuquant.load_model(tmp_path / "rotated")
    assert distance(logits_of(after), logits_of(before)) < 3e-3
    assert set(after) == {*before, "lm_head.weight"}
    assert after.config["tie_word_embeddings"] is False
    for name, tensor in before.items():
        if name.endswith(("layernorm.weight", "model.norm.weight")):
            assert (after[name] == 1).all()
        elif tensor.ndim > 1 and not name.endswith("gate_up_proj_bias"):
            assert distance(after[name], tensor) > 1, name


def test_it_spreads_outliers_of_the_stream(tmp_path):
    tensors = tensors_of("llama")
    tensors["model.embed_tokens.weight"][:, 3] = 400
    rotated_in_float32(write_model(tmp_path / "plain", tensors), tmp_path / "rotated")
    assert abs(cuquant.load_model(tmp_path / "rotated")["model.embed_tokens.weight"]).max() < 60


@pytest.mark.parametrize(("family", "scheme"), [("gpt_oss", "mxfp4"), ("qwen2", "uint4")])
def test_a_quantized_source(tmp_path, family, scheme):
    cuquant.convert(write_model(tmp_path / "plain", tensors_of(family)), tmp_path / "small", scheme)
    rotated = tmp_path / "rotated"
    cuquant.convert(tmp_path / "small", rotated, "bfloat16", rotate=True)
    assert (
        np.median(abs(logits_of(rotated) - logits_of(tmp_path / "small"))) < 0.02 * logits_of(rotated).std()
    )


@pytest.mark.parametrize("scheme", ["int8_row", "nvfp4"])
def test_split_stacks_are_rounded_from_their_rotated_values(tmp_path, scheme):
    source = write_model(tmp_path / "plain", tensors_of("qwen3_moe", stacked=True))
    rotated_in_float32(source, tmp_path / "rotated")
    cuquant.convert(source, tmp_path / "small", scheme, rotate=True, loader="cuquant")
    experts = "model.layers.1.mlp.experts"
    found = cuquant.load_model(tmp_path / "small")[f"{experts}.5.up_proj.weight"]
    wanted = cuquant.load_model(tmp_path / "rotated")[f"{experts}.gate_up_proj"][5, 32:]
    assert distance(cuquant.dequantize(found), wanted) < 0.11


def test_the_command_says_what_it_rotated_and_indexes_the_new_head(tmp_path, capsys):
    tensors = tensors_of("qwen2")
    source = write_model(tmp_path / "plain", tensors)
    index = {"weight_map": dict.fromkeys(tensors, "model.safetensors")}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    assert (
        _cli.main(["convert", str(source), str(tmp_path / "small"), "--scheme", "int8_row", "--rotate"]) == 0
    )
    assert "Left 9 tensors plain, with the rotation folded in" in capsys.readouterr().out
    assert "lm_head.weight" in (tmp_path / "small/model.safetensors.index.json").read_text()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors: tensors.config.update(model_type="gemma2"), "model_type must be one of"),
        (lambda tensors: tensors.update({"model.extra.weight": np.ones((4, 64))}), "has model.extra.weight"),
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda tensors: tensors.update({"model.norm.weight": np.ones(3)}), r"must have shape \(64,\)"),
        (lambda tensors: tensors.update({"model.norm.weight": np.ones(64, np.int8)}), "must hold floats.*I8"),
        (lambda tensors: tensors["model.norm.weight"].fill(np.nan), "holds NaN"),
    ],
)
def test_a_model_that_is_not_understood_is_refused(tmp_path, spoil, message):
    spoil(tensors := tensors_of("llama"))
    with pytest.raises(ValueError, match=message):
        cuquant.convert(write_model(tmp_path / "plain", tensors), tmp_path / "out", "int8_row", rotate=True)
    assert [path.name for path in tmp_path.iterdir()] == ["plain"]


def test_a_width_that_has_no_matrix(tmp_path):
    source = write_model(tmp_path / "plain", tensors_of("llama", hidden_size=2 * 67))
    with pytest.raises(ValueError, match=r"cannot be rotated.*hidden_size of 134"):
        cuquant.convert(source, tmp_path / "out", "int8_row", rotate=True)
