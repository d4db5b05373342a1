"""`convert` writes no model that a loader in use would misread, and tells of those that would refuse it."""

import os
import warnings

import numpy as np
import pytest

import cuquant

from .makers import BF16, Made
from .test_convert import convert  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("convert")  # for its empty folder
DENSE = ["model.layers.0.self_attn.o_proj"]
EXPERTS = [*DENSE, "model.layers.0.mlp.experts.0.down_proj"]


def save(modules, model_type="llama", dtype="bfloat16"):
    tensors = {f"{module}.weight": np.ones((128, 128), BF16) for module in modules}
    Made({}, tensors, None).save(dtype=dtype, model_type=model_type)


@pytest.mark.parametrize(
    ("modules", "model_type", "options", "misreader", "other"),
    [
        (EXPERTS, "qwen3_moe", {"scheme": "nvfp4"}, "transformers", "vllm"),
        (EXPERTS, "qwen3_moe", {"scheme": "mxfp4"}, "SGLang", "transformers"),
        (EXPERTS, "gemma4_text", {}, "transformers", "sglang"),
        (DENSE, "nomic_bert", {}, "transformers", "vllm"),
        ([*DENSE, "lm_head"], "llama", {"include": "lm_head"}, "SGLang", "transformers"),
        (["h.0.mixer.out_proj"], "mamba", {"include": "out_proj"}, "transformers", "vllm"),
    ],
)
def test_a_misreading_fails_unless_another_loader_is_named(modules, model_type, options, misreader, other):
    save(modules, model_type)
    for loader in None, misreader.lower():
        with pytest.raises(ValueError, match=f"^m: {misreader} gives wrong values .* --loader .*{other}"):
            cuquant.convert("m", "out", **options, loader=loader)
    assert os.listdir() == ["m"]
    with warnings.catch_warnings(action="error"):
        for loader in other, "cuquant":
            assert len(cuquant.convert("m", loader, **options, loader=loader)) == len(modules)


def test_dequantized_experts_that_transformers_would_skip():
    save(EXPERTS, "llama4_text")
    cuquant.convert("m", "small", "fp8_row")
    with pytest.raises(ValueError, match="transformers gives wrong values"):
        cuquant.convert("small", "out", "bfloat16")


@pytest.mark.parametrize(
    ("modules", "model_type", "dtype", "flags", "sentence"),
    [
        (DENSE, "falcon", "bfloat16", "--scheme int4", "transformers fails for this architecture"),
        (DENSE, "llama", "float16", "--scheme nvfp4", "transformers fails on FP4 unless"),
        (DENSE, "llama", "bfloat16", "--scheme int4 --group-size 16", "SGLang fails on groups"),
        (DENSE, "llama", "bfloat16", "--scheme mxfp4", "vLLM also rounds activations to FP4"),
        (EXPERTS, "qwen3_moe", "bfloat16", "--scheme uint4", "transformers fails on experts"),
        (EXPERTS, "qwen3_moe", "bfloat16", "--scheme int8_row", "SGLang fails on experts"),
        (EXPERTS, "qwen3_moe", "bfloat16", "--scheme int4 --skip experts", "transformers fails on plain"),
        (EXPERTS, "qwen3_moe", "bfloat16", "--scheme nvfp4 --loader vllm", "transformers gives wrong values"),
    ],
)
def test_the_summary_tells_of_each_loaders_limit(convert, modules, model_type, dtype, flags, sentence):
    save(modules, model_type, dtype)
    lines = convert("m", "out", *flags.split())
    assert any(line.startswith(sentence) for line in lines)
    assert lines[-1] == "Wrote out"


def test_python_warns_of_a_refusal():
    save(DENSE, "falcon")
    with pytest.warns(UserWarning, match="m: transformers fails for this architecture"):
        cuquant.convert("m", "out", "int4")


def test_a_dry_run_foretells_the_failure(convert):
    save(EXPERTS)
    lines = convert("m", "out", "--scheme", "nvfp4", "--dry-run")
    assert "Without --loader vllm or sglang or cuquant, the command would fail." in lines


@pytest.mark.parametrize(
    ("model_type", "scheme", "is_told"),
    [("falcon", "fp8_block", True), ("zamba2", "int4", True), ("falcon", "fp8_row", False)],
)
def test_transformers_is_told_to_dequantize_where_it_would_lose_scales(convert, model_type, scheme, is_told):
    save(DENSE, model_type)
    lines = convert("m", "out", "--scheme", scheme)
    assert any(line.startswith("transformers is told to dequantize") for line in lines) == is_told
    assert cuquant.load_model("out").config["quantization_config"].get("dequantize", False) == is_told
