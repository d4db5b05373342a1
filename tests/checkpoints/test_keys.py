"""Each key and side tensor of a quantized model is honoured, harmless, refused, or named in a warning."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

import cuquant
from cuquant import dequantize, load_model

from . import makers
from .makers import ALL, BF16, COLS, E4M3, MODULE, STACK, WEIGHT, Made
from .test_sources import hub  # noqa: F401  (each test works in an empty folder)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
OTHER = WEIGHT.replace("down", "up")
ONE = np.ones(1, np.float32)


def assert_loads(made, name=None):
    assert (dequantize(load_model("m")[name or made.name], np.float32) == made.values).all()


def beside(made, other):
    """One model of both, in which the second's layer is up_proj."""
    return made.adding({name.replace("down", "up"): x for name, x in other.tensors.items()})


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("stored", [0, 7, 8])
def test_symmetric_gptq_has_zero_points_of_8_whatever_it_stores(version, stored):
    assert_loads(makers.gptq(symmetric=True, version=version, stored_zero=stored).save())


def test_real_zero_points_count_though_the_config_says_symmetric():
    assert_loads(makers.gptq().declaring(sym=True).save())


@pytest.mark.parametrize(
    ("made", "packing"),
    [
        (makers.gptq, "auto_round:auto_gptq"),
        (lambda: makers.gptq(version="gptq_v2"), "auto_round"),
        (makers.awq, "auto_round:auto_awq"),
    ],
)
def test_auto_round(made, packing):
    assert_loads(makers.auto_round(made(), packing).declaring(iters=50, autoround_version="0.16").save())


@pytest.mark.parametrize(
    ("format", "data_type", "bits", "group"),
    [
        ("compressed NVFP4", "nv_fp", 4, 16),
        ("compressed MXFP4", "mx_fp", 4, 32),
        ("ModelOpt MXFP8", "mx_fp", 8, 32),
        ("compressed FP8 by tensor", "fp", 8, 0),
        ("block FP8", "fp", 8, [128, 128]),
    ],
)
def test_auto_round_with_floats(format, data_type, bits, group):
    made = makers.auto_round(ALL[format](), "auto_round:llm_compressor")
    assert_loads(made.declaring(data_type=data_type, bits=bits, group_size=group).save())


def test_modelopt_squeezes_the_scale_of_a_lone_block():
    settings = makers.modelopt("FP8_PB_WO")
    assert_loads(makers.eight_bits(settings, "_scale", (128, 128), scale_shape=(), shape=(64, 128)).save())


@pytest.mark.parametrize("method", ["gptq", "auto-round"])
@pytest.mark.parametrize("change", [{"group_size": 32}, {"bits": 8}], ids=str)
def test_some_layers_may_have_other_settings(method, change):
    usual, other = makers.gptq(), makers.gptq(change.get("group_size", 128), True, bits=change.get("bits", 4))
    made = beside(usual, other)
    if method == "gptq":
        made.declaring(dynamic={"-:.*gate": {}, "+:.*up_proj": change | {"sym": True}}).save()
    else:
        layers = {"lm_head": {"bits": 16, "data_type": "float"}, "up_proj": change | {"sym": True}}
        makers.auto_round(made, None).declaring(extra_config=layers).save()
    assert_loads(usual)
    assert_loads(other, OTHER)


def test_modelopt_mixes_algorithms():
    fp4, fp8 = ALL["ModelOpt NVFP4"](), ALL["ModelOpt FP8"]()
    layers = {MODULE: {"quant_algo": "W4A16_NVFP4", "group_size": 16}, "up_proj": {"quant_algo": "FP8"}}
    beside(fp4, fp8).declaring(quant_algo="MIXED_PRECISION", quantized_layers=layers).save()
    assert_loads(fp4)
    assert_loads(fp8, OTHER)


def test_groups_that_differ_only_in_symmetry():
    symmetric, other = makers.compressed_integers(), makers.compressed_integers(zeros="bytes")
    groups = {key: made.settings["config_groups"]["g"] for key, made in (("a", symmetric), ("b", other))}
    beside(symmetric, other).declaring(config_groups=groups).save()
    assert_loads(symmetric)
    assert_loads(other, OTHER)


def test_a_layer_that_fits_two_schemes_is_refused():
    makers.gptq().declaring(dynamic={"up_proj": {"group_size": 160}}).save()
    with pytest.raises(ValueError, match="qweight fits two of the config's schemes"):
        load_model("m")


def test_a_pattern_that_would_take_for_ever_is_never_run():
    made = makers.compressed_integers()
    made.settings["config_groups"]["g"]["targets"] = ["re:(.*.*)*!"]
    assert_loads(made.save())


def test_the_original_layout_of_gpt_oss():
    made, name = ALL["gpt-oss"](), "block.0.mlp.mlp1_weight"
    tensors = {key.replace(f"{STACK}_", f"{name}."): x for key, x in made.tensors.items()}
    assert_loads(Made({}, tensors, made.values.mT, name).save())


@pytest.mark.parametrize("module", ["h.0.attn.c_proj", "transformer.wte"])
def test_gptq_of_a_layer_that_the_model_stores_by_inputs(module):
    made = makers.gptq()
    tensors = {name.replace(MODULE, module): x for name, x in made.tensors.items()}
    made = Made(made.settings, tensors, made.values.T, f"{module}.weight").save(model_type="gpt2")
    assert_loads(made)
    cuquant.convert("m", "out", "bfloat16")
    assert (load_model("out")[made.name] == made.values.astype(np.float32).astype(BF16)).all()


@pytest.mark.parametrize("key", ["checkpoint_format", "format"])
@pytest.mark.parametrize("place", ["config.json", "quantize_config.json"])
def test_the_version_may_be_in_either_file(key, place):
    made = makers.gptq(version="gptq_v2")
    silent = made.settings | {"checkpoint_format": None}
    settings = dict.fromkeys(["config.json", "quantize_config.json"], silent)
    settings[place] = silent | {key: "gptq_v2"}
    made._replace(settings=settings["config.json"]).save()
    Path("m/quantize_config.json").write_text(json.dumps(settings["quantize_config.json"]))
    assert_loads(made)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"checkpoint_format": "gptq_v2"}, "checkpoint_format must be the same as m/config.json"),
        ({"format": "gptq_v2"}, "format must be the same as m/config.json"),
        ({"rotation": "random"}, "rotation must be empty"),
    ],
)
def test_the_second_file_is_heeded(second, message):
    makers.gptq().declaring(rotation=None).save()
    Path("m/quantize_config.json").write_text(json.dumps(second))
    with pytest.raises(ValueError, match=f"m/quantize_config.json: {message}"):
        load_model("m")


@pytest.mark.parametrize(
    ("format", "change", "key"),
    [
        ("GPTQ", {"rotation": "hadamard"}, "rotation"),
        ("GPTQ", {"adapter": {"name": "lora"}}, "adapter"),
        ("GPTQ", {"pack_dtype": "int16"}, "pack_dtype"),
        ("GPTQ", {"dynamic": {"x": {"bits": 2}}}, "dynamic.x.bits"),
        ("GPTQ", {"quant_method": "auto-round", "rotation_config": {"size": 32}}, "rotation_config"),
        ("GPTQ", {"quant_method": "auto-round", "data_type": "mx_fp"}, "data_type"),
        ("GPTQ", {"quant_method": "auto-round", "backend": "marlin"}, "backend"),
        ("AWQ", {"backend": "llm-awq"}, "backend"),
        ("AWQ", {"pack_method": "other"}, "pack_method"),
        ("block FP8", {"fmt": "e5m2"}, "fmt"),
        ("block FP8", {"expert_dtype": "int4"}, "expert_dtype"),
        ("block FP8", {"weight_scale_semantics": "direct"}, "weight_scale_semantics"),
        ("ModelOpt NVFP4", {"checkpoint_weight_scale_layout": "swizzled"}, "checkpoint_weight_scale_layout"),
        ("ModelOpt NVFP4", {"quantized_layers": {"x": {"lora_rank": 8}}}, "quantized_layers.x.lora_rank"),
        ("compressed INT4", {"moe_sparsity_config": {"method": "novice"}}, "moe_sparsity_config"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(format, change, key):
    ALL[format]().declaring(**change).save()
    with pytest.raises(ValueError, match=f"^m/config.json: quantization_config.{key} must be"):
        load_model("m")


def test_reordered_columns_need_their_order():
    made = makers.compressed_integers()
    made.settings["config_groups"]["g"]["weights"]["actorder"] = "group"
    made.save()
    with pytest.raises(ValueError, match="weight_g_idx, which is missing"):
        load_model("m")


def test_quarks_signed_zero_points_are_refused():
    makers.awq(zero_points=(-2, 2), signed=True).declaring(pack_method="reorder").save()
    with pytest.raises(ValueError, match="qzeros looks signed"):
        load_model("m")[WEIGHT]


@pytest.mark.parametrize("read", [load_model, lambda source: cuquant.convert(source, "out", "bfloat16")])
def test_each_unknown_key_and_kind_of_tensor_gets_one_warning(read):
    layers = {name: {"quant_algo": "FP8", "twist": 1} for name in "ab"}
    made = ALL["ModelOpt FP8"]().adding({f"{MODULE}.novelty": ONE, f"{MODULE}.bias": ONE})
    beside(made, made).declaring(quantized_layers=layers, sym=True, ignore=["lm_head"]).save("remote")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        read("owner/model")
    assert [str(warning.message).split()[1] for warning in caught] == [
        "quantization_config.sym",
        "quantization_config.quantized_layers.a.twist",
        f"{MODULE}.novelty",
    ]


@pytest.mark.parametrize("part", ["svdquant_lora_a", "lora_A.weight", "bias_scale", "input_rotation"])
def test_a_tensor_that_changes_a_layer_is_refused_by_name(part):
    makers.block_fp8().adding({f"{MODULE}.{part}": ONE}).save()
    with pytest.raises(ValueError, match=f"{MODULE}.{part} is part of a quantized weight"):
        load_model("m")


def test_a_stack_in_a_layout_that_is_not_read_is_refused():
    stack = {f"{STACK}_packed": np.ones((2, 4, 8), np.int32), f"{STACK}_scale": np.ones((2, 4, 1), BF16)}
    makers.compressed_integers().adding(stack).save()
    with pytest.raises(ValueError, match=f"{STACK}_scale is part of a quantized weight"):
        load_model("m")


def test_an_activation_that_awq_did_not_scale_keeps_the_codes():
    assert_loads(makers.awq().adding({"model.layers.0.mlp.act.scales": np.ones(COLS, np.float16)}).save())


def test_tensors_of_activations_load_and_do_not_survive_dequantization():
    attention = "model.layers.0.self_attn"
    calibrated = {f"{MODULE}.{part}": ONE for part in ("input_scale", "qscale_act", "act_max")}
    calibrated |= {f"{attention}.k_proj.k_bias": ONE, f"{STACK}_activation_scale": ONE}
    calibrated |= {f"{name}_zero_point": np.zeros(1, E4M3) for name in (f"{MODULE}.input", f"{attention}.k")}
    parameters = {f"{attention}.v_bias": ONE, f"{attention}.q_proj.input_max": ONE}
    ALL["compressed FP8 by row"]().adding(calibrated | parameters).save()
    assert set(load_model("m")) == {WEIGHT, "model.norm.weight", *calibrated, *parameters}
    cuquant.convert("m", "out", "bfloat16")
    assert set(load_model("out")) == {WEIGHT, "model.norm.weight", *parameters}


@pytest.mark.parametrize(
    ("named", "embedding", "dtype"),
    [
        ("FLOAT16", BF16, np.float16),
        ("torch.float16", BF16, np.float16),
        (None, np.float16, np.float16),
        ("auto", np.float32, np.float32),
        (None, BF16, BF16),
    ],
)
def test_the_models_dtype_is_the_configs_or_else_the_tensors(named, embedding, dtype):
    makers.gptq().adding({"model.embed_tokens.weight": np.ones((64, 64), embedding)}).save(dtype=named)
    assert load_model("m")[WEIGHT].dtype == dtype
