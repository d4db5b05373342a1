"""`load_model`, and `report` on quantized models."""

import json
import warnings
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import cuquant
from cuquant import dequantize, load_model, to_numpy
from cuquant._checkpoints import assembly
from cuquant._formats.schemes import as_scheme
from cuquant._storage import arrays

from . import makers
from .makers import ALL, BF16, DEQUANTIZED, HELD, MODULE, WEIGHT
from .test_convert import make_model
from .test_sources import cut, hub, read, refusal  # noqa: F401  (each test works in an empty folder)


@pytest.fixture
def with_kernels(monkeypatch):
    """Before `library`, which would take the hub's setting for the lack of a GPU."""
    monkeypatch.delenv("CUQUANT_INTERPRET")


@pytest.fixture
def namespace(with_kernels, library, monkeypatch):
    monkeypatch.setattr(arrays, "_CHUNK", 50_000)  # several, the last one short
    package = type(library.put(np.zeros(1))).__module__.partition(".")[0]
    return import_module(package if package in ("numpy", "cupy") else "jax.numpy")


@pytest.mark.sampled("jax")
@pytest.mark.parametrize("format", HELD)
def test_a_weight_keeps_the_files_own_values(namespace, format):
    make, scheme = HELD[format]
    made = make().save()
    model = load_model(Path("m"), namespace)
    assert {name for name in model if "input_scale" not in name} == {made.name, "model.norm.weight"}
    q = model[made.name]
    assert (q.scheme, q.dtype, q.shape) == (as_scheme(scheme), BF16, made.values.shape)
    assert isinstance(q.codes, namespace.ndarray)
    assert (to_numpy(dequantize(q, np.float32)) == made.values).all()


@pytest.mark.sampled("jax")
@pytest.mark.parametrize("format", DEQUANTIZED)
def test_what_no_quantized_holds_is_dequantized_with_one_warning(namespace, format, monkeypatch):
    monkeypatch.setattr(assembly, "_SLAB", 1)
    made, model = DEQUANTIZED[format]().save(dtype="float32"), load_model("m", namespace)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert isinstance(model[WEIGHT], namespace.ndarray)
        assert (to_numpy(model[WEIGHT]) == made.values).all()
    assert [(f"{WEIGHT} and any like it" in str(w.message), w.filename) for w in caught] == [(True, __file__)]


def test_plain_tensors_are_read_when_asked_for(namespace):
    tensors = make_model()
    model = load_model("m", namespace)
    assert (list(model), len(model), model.config["vocab_size"]) == (sorted(tensors), len(tensors), 256)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(
            to_numpy(model[name]).astype(np.float64), tensor.astype(np.float64), strict=True
        )
    cut(Path("m/model-00002-of-00002.safetensors"), 100)
    assert "mask" in model
    assert model.get("missing") is None
    assert model in [None, model]
    with pytest.raises(ValueError, match="is cut short"):
        dict(model)
    with pytest.raises(TypeError):
        model["mask"] = 0


def test_each_group_of_compressed_tensors_has_its_own_layers():
    narrow, wide = makers.compressed_integers(group=32), makers.compressed_integers(8, None)
    groups = {"a": wide.settings["config_groups"]["g"], "b": narrow.settings["config_groups"]["g"]}
    groups["b"]["targets"] = ["re:.*up_proj$"]
    tensors = wide.tensors | {name.replace("down", "up"): x for name, x in narrow.tensors.items()}
    wide._replace(settings=wide.settings | {"config_groups": groups}, tensors=tensors).save()
    model = load_model("m")
    for name, made in (WEIGHT, wide), (WEIGHT.replace("down", "up"), narrow):
        assert (dequantize(model[name], np.float32) == made.values).all()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("format", ["ModelOpt NVFP4", "GPTQ"])
def test_older_tools_declare_the_format_in_a_file_of_their_own(format, encoding):
    made = ALL[format]()
    made._replace(settings={}).save("remote")
    settings = {key: value for key, value in made.settings.items() if key != "quant_method"}
    file, document = ("quantize", settings) if format == "GPTQ" else ("hf_quant", {"quantization": settings})
    Path(f"remote/{file}_config.json").write_text(json.dumps(document), encoding)
    assert (dequantize(load_model("owner/model")[WEIGHT], np.float32) == made.values).all()


@pytest.mark.parametrize("format", ALL)
def test_every_missing_or_misshapen_part_is_named(format):
    made = ALL[format]()
    optional = "input_scale", "g_idx", "pre_quant_scale", "act.scales"
    needed = [name for name in made.tensors if not name.endswith(optional)]
    for number, name in enumerate(needed):
        others = {key: x for key, x in made.tensors.items() if key != name}
        grown = np.concatenate([np.atleast_1d(made.tensors[name])] * 9)
        for kind, tensors in ("missing", others), ("misshapen", others | {name: grown}):
            if kind == "misshapen" and name == made.name and made.tensors[needed[1]].size == 1:
                continue  # one scale fits any codes
            made._replace(tensors=tensors).save(folder := f"{kind}{number}")
            is_codes = made.tensors[name].size > made.values.size // 16 and "scale" not in name
            with pytest.raises(ValueError, match=made.name.removesuffix(".weight") if is_codes else name):
                load_model(folder)


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("AWQ", {"quant_method": "aqlm"}, "quantization_config.quant_method must be 'fp8' or .*, got 'aqlm'"),
        ("AWQ", {"version": "gemv"}, "version must be 'gemm', got 'gemv'"),
        ("GPTQ", {"bits": 3}, "bits must be 4 or 8, got 3"),
        ("GPTQ", {"checkpoint_format": "marlin"}, "checkpoint_format must be"),
        ("GPTQ", {"group_size": 0}, "group_size must be a positive integer"),
        ("block FP8", {"weight_block_size": [128]}, "weight_block_size must be two positive integers"),
        ("ModelOpt NVFP4", {"quant_algo": "NVFP4_SVD"}, "quant_algo must be"),
        (
            "compressed INT4",
            makers.compressed("int", 3, "channel"),
            "config_groups.g.weights.num_bits must be",
        ),
        ("compressed INT4", {"config_groups": {}}, "but the config quantizes no weights"),
        ("compressed INT4", {"config_groups": ["g"]}, "config_groups must be an object"),
        ("compressed INT4", {"format": "marlin-24"}, "format must be"),
        ("compressed INT4", {"transform_config": {"config_groups": {}}}, "transform_config must be empty"),
        ("compressed INT8", {"quant_method": "mxfp4"}, "fits no weight in format 'mxfp4'"),
    ],
)
def test_bad_settings_get_one_line(refusal, format, change, message):  # noqa: F811
    made = ALL[format]()
    made._replace(settings=made.settings | change).save()
    with pytest.raises(ValueError, match=message) as caught:
        load_model("m")
    assert refusal("m") == str(caught.value)


def test_an_unknown_method_is_refused_before_the_weights_come(hub):  # noqa: F811
    makers.awq()._replace(settings={"quant_method": "hqq"}).save("remote")
    with pytest.raises(ValueError, match="hqq"):
        load_model("owner/model")
    assert hub.downloaded == ["config.json"]


@pytest.mark.parametrize(
    ("format", "part", "value"),
    [
        ("GPTQ", "g_idx", np.full(makers.COLS, 3, np.int32)),
        ("compressed NVFP4", "weight_global_scale", np.float32([0])),
        ("compressed INT4", "weight_zero_point", np.ones((makers.ROWS, 3), np.int8)),
        ("compressed INT8", "weight_scale", np.ones((makers.ROWS, 1), np.uint8)),
    ],
)
def test_impossible_values_are_refused(format, part, value):
    made = ALL[format]()
    made._replace(tensors=made.tensors | {f"{MODULE}.{part}": value}).save()
    with pytest.raises(ValueError, match=part):
        load_model("m")[WEIGHT]


@pytest.mark.parametrize("format", ALL)
def test_codes_never_pass_for_values(read, format):  # noqa: F811
    made = ALL[format]()
    made._replace(settings={}, tensors=made.tensors | {"plain": np.ones((2, 2), np.float32)}).save()
    with pytest.raises(ValueError, match=r"part of a quantized weight, but no config\.json names a format"):
        load_model("m")
    assert list(read("m")[0]) == ["plain"]


@pytest.mark.parametrize("format", ["block FP8", "gpt-oss", "GPTQ, reordered", "compressed NVFP4"])
def test_a_report_measures_the_weights(read, format):  # noqa: F811
    made = ALL[format]().save(dtype="float32")
    cuquant.save("plain.safetensors", {made.name: made.values.astype(np.float32)})
    assert read("m")[0] == pytest.approx(read("plain.safetensors")[0], 1e-9)


def test_a_report_passes_over_scales_whose_codes_it_cannot_read(read):  # noqa: F811
    x = np.ones((128, 256), np.float32)
    cuquant.save("saved.safetensors", {"q": cuquant.quantize(x), "plain": x})
    assert list(read("saved.safetensors")[0]) == ["plain"]
    Path("config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    cuquant.save("shard.safetensors", {f"{WEIGHT}_scale_inv": x, "plain": x})
    assert list(read("shard.safetensors")[0]) == ["plain"]


def test_float8_weights_with_no_scale_and_no_format_are_refused():
    makers.Made({}, {WEIGHT: np.ones((2, 2), makers.E4M3)}, None).save()
    with pytest.raises(ValueError, match=f"{WEIGHT} is part of a quantized weight"):
        load_model("m")


@pytest.mark.parametrize("value", ["none", {"level": 1}], ids=str)
def test_a_key_that_names_no_method_declares_nothing(read, value):  # noqa: F811
    make_model()
    Path("m/config.json").write_text(json.dumps({"quantization": value}))
    assert "model.embed_tokens.weight" in read("m")[0]


def test_an_older_config_may_leave_the_strategy_out():
    made = makers.compressed_integers()
    made._replace(settings=makers.compressed("int", 4, None, group_size=128)).save()
    assert load_model("m")[WEIGHT].scheme == as_scheme("int4")


def test_bad_arguments():
    with pytest.raises(TypeError, match="namespace must be"):
        load_model("m", "cupy")
    with pytest.raises(TypeError, match="source must be a string or a path"):
        load_model(None)
