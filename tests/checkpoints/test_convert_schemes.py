"""`convert` to each scheme, and from each format. On a GPU, these run there."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import cuquant
from cuquant import Scheme, _cli, dequantize, load_model, quantize
from cuquant._checkpoints import write

from ..support.checks import BF16, assert_same_bits, normal
from .makers import ALL, MODULE, WEIGHT, Made
from .test_convert import CONVERTED, contents, convert, make_model, stored  # noqa: F401

pytestmark = [
    pytest.mark.usefixtures("convert"),  # for its empty folder
    pytest.mark.filterwarnings("ignore:m. (vLLM|.* left for their shape)"),
]
SCHEMES = ["fp8_row", "int8_row", "int4", "uint4", "nvfp4", "mxfp4", Scheme("uint4", (1, 32), "bfloat16")]


@pytest.fixture(autouse=True)
def _several_slabs(monkeypatch):
    monkeypatch.setattr(write, "_SLAB", 1)


def plain(**tensors):
    Made({}, tensors, None).save()


def settings(folder="out"):
    return json.loads(Path(folder, "config.json").read_text()).get("quantization_config")


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_what_is_written_is_what_quantize_gives(scheme):
    x = normal((523, 256))
    plain(**{WEIGHT: x})
    errors = cuquant.convert("m", Path("out"), scheme)
    want, got = (dequantize(q, np.float32) for q in (quantize(x, scheme), load_model("out")[WEIGHT]))
    np.testing.assert_allclose(got, want, rtol=2**-22 * (scheme == "nvfp4"))  # two reciprocals
    exact = x.astype(np.float64)
    assert errors == {WEIGHT: pytest.approx(np.linalg.norm(want - exact) / np.linalg.norm(exact))}


@pytest.mark.parametrize(
    ("scheme", "format", "parts"),
    [
        ("fp8_row", "float", {"": ("F8_E4M3", 12, 256), "_scale": ("F32", 12, 1)}),
        ("int8_row", "int", {"": ("I8", 12, 256), "_scale": ("F32", 12, 1)}),
        ("int4", "pack", {"_packed": ("I32", 12, 32), "_scale": ("BF16", 12, 2), "_shape": ("I64", 2)}),
        ("mxfp4", "mxfp4-pack", {"_packed": ("U8", 12, 128), "_scale": ("U8", 12, 8)}),
        (
            "nvfp4",
            "nvfp4-pack",
            {"_packed": ("U8", 12, 128), "_scale": ("F8_E4M3", 12, 16), "_global_scale": ("F32", 1)},
        ),
    ],
)
def test_tensors_and_settings_are_as_loaders_want_them(scheme, format, parts):
    plain(**{WEIGHT: normal((12, 256))})
    cuquant.convert("m", "out", scheme)
    found = {name: (x["dtype"], *x["shape"]) for name, x in stored("out").items() if name.startswith(WEIGHT)}
    assert found == {WEIGHT + suffix: entry for suffix, entry in parts.items()}
    (group,) = settings()["config_groups"].values()
    assert settings()["format"] == group["format"] == f"{format}-quantized"
    assert settings()["quantization_status"] == "compressed"
    assert (group["input_activations"] or {}).get("dynamic") == ("" in parts or None)


def is_ignored(module):
    """As compressed-tensors matches."""
    entries = settings()["ignore"]
    return module in entries or any(re.match(entry[3:], module) for entry in entries if entry[:3] == "re:")


def test_ignore_covers_exactly_the_layers_that_are_left():
    tower = "vision_tower.blocks.0.qkv"
    make_model(changes={f"{tower}.weight": normal((128, 128))})
    cuquant.convert("m", "out", "int4", skip="layers.1.self_attn.k_proj")
    assert all(map(is_ignored, ["lm_head", tower, f"model.{tower}", "model.vision_tower.blocks.0.renamed"]))
    left = [name for name in CONVERTED if is_ignored(name.removesuffix(".weight"))]
    assert left == [f"model.layers.1.self_attn.{part}_proj.weight" for part in "qkv"]


@pytest.mark.parametrize(
    ("stored_as", "loaded_as"),
    [
        ("language_model.model.layers.1.gate", "model.language_model.layers.1.gate"),
        ("language_model.model.layers.1.attn.kv_b_proj", "model.layers.1.self_attn.kv_b_proj"),
        ("language_model.model.layers.1.block_sparse_moe.gate", "model.layers.1.mlp.router"),
        ("language_model.lm_head", "text_model.lm_head"),
        ("vit.blocks.0.qkv", "model.vision_tower.layers.0.q_proj"),
        ("output", "output"),
    ],
)
def test_ignore_covers_a_layer_that_a_loader_renames(stored_as, loaded_as):
    converted = [f"language_model.model.layers.{i}.output.dense" for i in (0, 1)]
    modules = *converted, stored_as, "language_model.model.embed_tokens"
    plain(**{f"{module}.weight": normal((8, 8)) for module in modules})
    assert list(cuquant.convert("m", "out", "fp8_row")) == [f"{module}.weight" for module in converted]
    assert is_ignored(loaded_as)
    assert not any(map(is_ignored, [*converted, "model.language_model.layers.1.output.dense"]))


@pytest.mark.parametrize(
    ("widths", "scheme", "group", "count"),
    [
        ((256, 384), "int4", 128, 2),
        ((576, 1536), "int4", 64, 2),
        ((96, 128), "uint4", 32, 2),
        ((100, 128), "int4", 128, 1),
        ((576, 1536), cuquant.SCHEMES["int4"], 128, 1),
    ],
)
def test_a_named_integer_scheme_takes_the_largest_group_that_fits(widths, scheme, group, count):
    layers = {f"layers.{i}.fc.weight": normal((8, width)) for i, width in enumerate(widths)}
    plain(**layers, **{"layers.0.router.weight": normal((8, 32))})
    assert len(cuquant.convert("m", "out", scheme)) == count
    assert load_model("out")["layers.1.fc.weight"].scheme.block == (1, group)


def test_scales_that_are_powers_of_two(convert):  # noqa: F811
    x, scheme = normal((384, 256)), Scheme("e4m3", (128, 128), "pow2")
    plain(**{WEIGHT: x})
    convert("m", "out", "--pow2-scales")
    cuquant.convert("m", "same", scheme)
    assert contents("out") == contents("same")
    assert settings()["scale_fmt"] == "ue8m0"
    got, want = load_model("out")[WEIGHT], quantize(x, scheme)
    assert_same_bits(got.codes, want.codes)
    assert_same_bits(got.scales, want.scales)


def test_layers_that_servers_join_share_a_tensor_scale():
    sets = [["attn.q_proj", "attn.k_proj", "attn.v_proj"], ["attn.o_proj"], ["experts.0.w2"]]
    sets += [[f"experts.{i}.w1", f"experts.{i}.w3"] for i in (0, 1)]
    modules = [module for members in sets for module in members]
    plain(
        **{f"layers.0.{m}.weight": np.full((4, 16), 2688 * 2**i, np.float32) for i, m in enumerate(modules)}
    )
    cuquant.convert("m", "out", "nvfp4", loader="vllm")
    model = load_model("out")
    for members in sets:
        found = [float(model[f"layers.0.{module}.weight"].tensor_scale) for module in members]
        assert found == pytest.approx([2 ** modules.index(members[-1])] * len(members))


def test_a_joined_layer_of_zeros_does_not_coarsen_the_others():
    small = normal((4, 16), np.float32) * 1e-4
    plain(**{"layers.0.mlp.gate_proj.weight": 0 * small, "layers.0.mlp.up_proj.weight": small})
    cuquant.convert("m", "out", "nvfp4")
    found = load_model("out")["layers.0.mlp.up_proj.weight"].tensor_scale
    assert float(found) == pytest.approx(abs(small).max() / 2688)


@pytest.mark.parametrize("scheme", ["int4", "nvfp4"])
def test_a_search_lowers_the_error(convert, scheme):  # noqa: F811
    plain(**{WEIGHT: normal((16, 256))})
    convert("m", "out", "--scheme", scheme, "--search")
    assert (
        cuquant.convert("m", "same", scheme, search=True)[WEIGHT]
        < cuquant.convert("m", "usual", scheme)[WEIGHT]
    )
    assert contents("out") == contents("same")


@pytest.mark.parametrize("format", ALL)
def test_bfloat16_dequantizes(format):
    made = ALL[format]().save(dtype="float16")
    Path("m/hf_quant_config.json").write_text("{}")
    cuquant.convert("m", "out", "bfloat16")
    model = load_model("out")
    assert (model.config, set(model)) == ({"dtype": "bfloat16"}, {made.name, "model.norm.weight"})
    assert (model[made.name] == made.values.astype(np.float32).astype(BF16)).all()


def test_bfloat16_narrows_plain_layers():
    tensors = make_model(dtype=np.float32)
    assert sorted(cuquant.convert("m", "out", "bfloat16")) == sorted(CONVERTED)
    assert_same_bits(tensors[CONVERTED[0]].astype(BF16), load_model("out")[CONVERTED[0]])
    with pytest.raises(ValueError, match=r"nothing to convert .*bfloat16 already"):
        cuquant.convert("out", "again", "bfloat16")


def test_bfloat16_leaves_no_float16_weight_and_drops_no_parameter():
    made, kept = ALL["AWQ"](), ["model.embed_tokens.weight", "model.layers.0.altup.correct_output_scale"]
    made._replace(
        tensors=made.tensors | dict(zip(kept, [np.ones((4, 4), "f2"), np.ones(4, "f4")], strict=True))
    ).save()
    cuquant.convert("m", "out", "bfloat16")
    assert [load_model("out")[name].dtype for name in kept] == [BF16, np.float32]


def test_a_plain_model_may_have_another_tools_settings_beside_it():
    make_model()
    Path("m/quantize_config.json").write_text('{"bits": 4, "group_size": 128}')
    assert sorted(cuquant.convert("m", "out")) == sorted(CONVERTED)


def test_a_quantized_source_needs_requantize(convert):  # noqa: F811
    made = ALL["compressed NVFP4"]()
    other = {name.replace("layers.0", "layers.1"): x for name, x in made.tensors.items()}
    made._replace(tensors=made.tensors | other).save()
    with pytest.raises(ValueError, match=r"is already quantized .*; --requantize"):
        cuquant.convert("m", "out", "int4")
    lines = convert("m", "out", "--scheme", "int4", "--requantize", "--skip", "layers.1")
    assert {"Left 1 tensor dequantized:", "Dropped 2 tensors:"} <= set(lines)
    model, values = load_model("out"), made.values.astype(np.float32)
    assert (dequantize(model[WEIGHT], np.float32) == dequantize(quantize(values, "int4"))).all()
    assert (model[WEIGHT.replace("layers.0", "layers.1")] == values.astype(BF16)).all()
    assert f"{MODULE}.input_scale" not in model


@pytest.mark.parametrize(
    ("scheme", "width", "flag"),
    [
        ("fp8_block", 576, "--scheme fp8_row"),
        ("int4", 48, "--group-size 16"),
        ("uint4", 100, "--scheme fp8_row"),
        ("mxfp4", 48, "--scheme nvfp4"),
    ],
)
def test_a_width_that_is_left_comes_with_what_would_take_it(convert, scheme, width, flag):  # noqa: F811
    narrow = {f"model.layers.0.{name}.weight": normal((128, width)) for name in ("fc", "router")}
    plain(**narrow, **{WEIGHT: normal((128, 128))})
    advice = f"{flag} would take the 1 left for their shape"
    assert f"{advice}." in convert("m", "out", "--scheme", scheme)
    with pytest.warns(UserWarning, match=advice):
        cuquant.convert("m", "warned", scheme)
    with pytest.raises(ValueError, match=f"nothing to convert .*{advice}"):
        cuquant.convert("m", "none", scheme, skip=["down_proj"])
    assert convert("m", "all", "--scheme", scheme, *flag.split())[0].startswith("Converted 2 tensors")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scheme": "mxfp8"}, ValueError, "scheme, unless it is a Scheme, must be"),
        ({"scheme": Scheme("e5m2")}, ValueError, "scheme must be among"),
        ({"search": True}, ValueError, "search=True needs a 4-bit"),
        ({"scheme": "bfloat16", "search": True}, ValueError, "search=True needs a 4-bit"),
        ({"loader": "llama.cpp"}, ValueError, "loader must be one of"),
        ({"skip": [1]}, TypeError, "skip must hold strings"),
    ],
)
def test_bad_arguments_come_before_any_file(options, error, message):
    with pytest.raises(error, match=message):
        cuquant.convert("./missing", "out", **options)


@pytest.mark.parametrize(
    "flags",
    [
        "--search",
        "--group-size 64",
        "--scheme int4 --group-size 48",
        "--scheme fp8",
        "--scheme int4 --pow2-scales",
        "--loader tgi",
    ],
)
def test_bad_flags(flags):
    with pytest.raises(SystemExit, match="2"):
        _cli.main(["convert", "m", "out", *flags.split()])
