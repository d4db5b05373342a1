"""`convert` takes experts that are stacked in one tensor. On a GPU, these run there."""

import numpy as np
import pytest

import cuquant
from cuquant import dequantize, fake_quantize, load_model
from cuquant._checkpoints import write

from ..support.checks import assert_same_bits
from . import makers
from .makers import BF16, WEIGHT, Made
from .test_checksums import flip_a_bit
from .test_convert import convert, stored  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("convert")  # for its empty folder
EXPERTS, HIDDEN, INNER = 2, 128, 384
LAYER = "model.layers.{}.mlp.experts"
STACKS = [f"{LAYER.format(0)}.{stack}" for stack in ("gate_up_proj", "down_proj")]


@pytest.fixture(autouse=True)
def _several_slabs(monkeypatch):
    monkeypatch.setattr(write, "_SLAB", 1)


def save(model_type="qwen3_5_moe", is_transposed=False, layers=1, more=()):
    """Returns each expert's matrices, as (out, in)."""
    rng, tensors, matrices = np.random.default_rng(0), {WEIGHT: np.ones((128, 128), BF16), **dict(more)}, {}
    for layer in map(LAYER.format, range(layers)):
        gate, up = rng.standard_normal((2, EXPERTS, INNER, HIDDEN)).astype(BF16)
        down = rng.standard_normal((EXPERTS, HIDDEN, INNER)).astype(BF16)
        for name, stack in ("gate_up_proj", np.concatenate([gate, up], 1)), ("down_proj", down):
            tensors[f"{layer}.{name}"] = stack.mT if is_transposed else stack
        for name, stack in ("gate_proj", gate), ("up_proj", up), ("down_proj", down):
            matrices |= {f"{layer}.{expert}.{name}.weight": x for expert, x in enumerate(stack)}
    Made({}, tensors, None).save(model_type=model_type, architectures=["Class"])
    return matrices


@pytest.mark.parametrize(("scheme", "is_transposed"), [("fp8_block", False), ("int4", True)])
def test_each_expert_gets_tensors_of_its_own(scheme, is_transposed):
    matrices = save(is_transposed=is_transposed)
    assert set(cuquant.convert("m", "out", scheme)) == {WEIGHT, *matrices}
    model = load_model("out")
    assert set(model) == {WEIGHT, "model.norm.weight", *matrices}
    for name, x in matrices.items():
        assert_same_bits(dequantize(model[name]), fake_quantize(x, scheme))


def test_an_experts_gate_and_up_share_a_tensor_scale():
    matrices = save()
    cuquant.convert("m", "out", "nvfp4", loader="vllm")
    model = load_model("out")
    for expert in range(EXPERTS):
        pair = [f"{LAYER.format(0)}.{expert}.{name}_proj.weight" for name in ("gate", "up")]
        largest = max(abs(matrices[name].astype(np.float32)).max() for name in pair)
        assert [model[name].tensor_scale for name in pair] == pytest.approx([largest / (6 * 448)] * 2)


def test_a_skipped_layer_is_split_too_and_keeps_its_values():
    matrices = save(layers=2)
    converted = cuquant.convert("m", "out", skip="layers.1.*.gate_up_proj")
    model = load_model("out")
    for name, x in matrices.items():
        assert (name in converted) == ("layers.0" in name)
        if name not in converted:
            assert_same_bits(model[name], x)


@pytest.mark.parametrize("pattern", ["experts", "experts.1.up_proj"])
def test_stacks_stay_whole_where_none_converts(pattern):
    save()
    assert list(cuquant.convert("m", "out", skip=pattern)) == [WEIGHT]
    assert all(stored("out")[name] == stored("m")[name] for name in STACKS)


def test_llama_4s_stacks_are_split_for_compressed_tensors_even_if_plain():
    matrices = save("llama4_text", is_transposed=True)
    assert list(cuquant.convert("m", "out", "fp8_row", skip="experts")) == [WEIGHT]
    assert matrices.keys() <= set(load_model("out"))


@pytest.mark.parametrize(("model_type", "loader"), [("gemma4_text", "vllm"), ("unheard_of", "cuquant")])
def test_stacks_stay_unless_every_loader_in_use_reads_them_split(convert, model_type, loader):
    matrices = save(model_type)
    with pytest.warns(UserWarning, match=f"--loader {loader}.* would take the stacked experts"):
        assert list(cuquant.convert("m", "out")) == [WEIGHT]
    assert all(stored("out")[name] == stored("m")[name] for name in STACKS)
    lines = convert("m", "split", "--loader", loader)
    assert "The experts in 2 stacks get a tensor for each of their matrices." in lines
    assert matrices.keys() <= set(load_model("split"))


def test_quantized_stacks_are_split():
    down = makers.block_fp8(shape=(EXPERTS, HIDDEN, INNER))
    gate_up = makers.block_fp8(shape=(EXPERTS, 2 * INNER, HIDDEN))
    tensors = {}
    for stack, made in zip(STACKS, [gate_up, down], strict=True):
        tensors |= {name.replace(WEIGHT, stack): x for name, x in made.tensors.items()}
    down._replace(tensors=tensors).save()
    cuquant.convert("m", "out", "fp8_row", requantize=True)
    up = load_model("out")[f"{LAYER.format(0)}.1.up_proj.weight"]
    want = fake_quantize(gate_up.values[1, INNER:].astype(np.float32), "fp8_row")
    assert_same_bits(dequantize(up, np.float32), want)


def test_a_damaged_stack_is_noticed():
    save()
    with pytest.raises(ValueError, match=flip_a_bit(STACKS[0])):
        cuquant.convert("m", "out")


def test_gpt_oss_gets_its_own_format():
    save("gpt_oss", is_transposed=True, more={f"{STACKS[0]}_bias": np.ones((EXPERTS, 2 * INNER), BF16)})
    assert list(cuquant.convert("m", "out", "mxfp4")) == STACKS
    source, model = load_model("m"), load_model("out")
    assert (model.config["quantization_config"]["quant_method"], set(model)) == ("mxfp4", set(source))
    for name in STACKS:
        assert_same_bits(dequantize(model[name]).mT, fake_quantize(source[name].mT, "mxfp4"))
    with pytest.warns(UserWarning, match="--scheme mxfp4 would take the stacked experts"):
        assert list(cuquant.convert("m", "fp8")) == [WEIGHT]
