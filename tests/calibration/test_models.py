"""`convert(calibration=)`, which runs on the GPU if there is one."""

import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import cuquant
from cuquant import Quantized, _cli
from cuquant._checkpoints.options import Options
from cuquant._convert import job
from cuquant._measure.hardware import choose_device

from ..checkpoints.test_convert import contents
from ..models.makers import FAMILIES, WORDS, random_ids, tensors_of, write_model
from ..support.checks import assert_same_bits

IDS, UNSEEN = random_ids(16, 128), random_ids(512, seed=1)
TEXT = "".join(f"Line {number} of a café's menu costs {number**3 % 977}.\n" for number in range(20))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model(family="llama", **settings):
    return write_model(Path("plain"), tensors_of(family, **settings))


def divergence(folder, ids=UNSEEN):
    small, plain = (cuquant.Model(each, np, dtype=np.float32) for each in (folder, "plain"))
    return small.evaluate(ids, plain, window=128).kl


def printed_divergences(text):
    return map(float, re.search(r"kept aside: (\S+) before calibration, (\S+) after", text).groups())


def outline(folder):
    return {name: (type(x), x.shape, x.dtype) for name, x in cuquant.load_model(folder).items()}


@pytest.mark.parametrize(
    ("family", "scheme", "options"),
    [
        *((family, "int4", {"rotate": True}) for family in FAMILIES),
        ("llama", "uint4", {"skip": ["o_proj", "layers.0.mlp.up_proj"]}),
        ("qwen3", "fp8_row", {"include": ["lm_head"]}),
        ("qwen3_moe", "nvfp4", {"include": ["mlp.gate"]}),
        ("gpt_oss", "mxfp4", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*would take the stacked experts")
def test_the_same_format_holds_a_closer_model(capsys, family, scheme, options):
    source = model(family, stacked=scheme == "nvfp4")
    nearest = cuquant.convert(source, "nearest", scheme, loader="cuquant", **options)
    errors = cuquant.convert(source, "calibrated", scheme, calibration=IDS, loader="cuquant", **options)
    assert errors.keys() == nearest.keys()
    assert all(0 < error < 0.3 for error in errors.values())
    assert outline("calibrated") == outline("nearest")
    assert Path("calibrated/config.json").read_text() == Path("nearest/config.json").read_text()

    assert divergence("calibrated") < 0.85 * divergence("nearest")
    if scheme != "fp8_row":  # for which Model rounds the activations too
        kept_aside = [divergence(folder, IDS[-1]) for folder in ("nearest", "calibrated")]
        tolerance = 0.3 if choose_device().is_gpu else 0.01  # in bfloat16 some tokens go to other experts
        assert list(printed_divergences(capsys.readouterr().out)) == pytest.approx(kept_aside, rel=tolerance)


def test_what_is_left_keeps_its_bytes_and_joined_layers_share_a_tensor_scale():
    cuquant.convert(model("qwen3_moe"), "small", "nvfp4", calibration=IDS, loader="cuquant")
    plain, small = map(cuquant.load_model, ("plain", "small"))
    for name, tensor in small.items():
        if not isinstance(tensor, Quantized):
            assert_same_bits(plain[name], tensor)
    for module, parts in ("self_attn", "q k v"), ("mlp.experts.3", "gate up"):
        scales = [small[f"model.layers.1.{module}.{part}_proj.weight"].tensor_scale for part in parts.split()]
        assert len({scale.item() for scale in scales}) == 1


def test_an_expert_that_no_token_reaches_is_searched():
    tensors = tensors_of("gpt_oss")
    tensors["model.layers.1.mlp.router.bias"][2] = -1000
    cuquant.convert(write_model(Path("plain"), tensors), "small", "mxfp4", calibration=IDS)
    for stack in "gate_up_proj", "down_proj":
        name = f"model.layers.1.mlp.experts.{stack}"
        searched = cuquant.fake_quantize(tensors[name], "mxfp4", axis=1, search=True)
        is_same = (cuquant.dequantize(cuquant.load_model("small")[name]) == searched).all(axis=(1, 2))
        assert is_same.tolist() == [expert == 2 for expert in range(8)]


def test_layers_may_lie_in_any_shards():
    tensors = tensors_of("llama")
    cuquant.convert(model(), "whole", "int4", calibration=IDS)
    Path("plain/model.safetensors").unlink()
    shard_of = {name: f"part{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        cuquant.save(f"plain/{shard}", {name: x for name, x in tensors.items() if shard_of[name] == shard})
    Path("plain/model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    cuquant.convert("plain", "sharded", "int4", calibration=IDS)
    assert divergence("sharded") == divergence("whole")


def test_memory_does_not_grow_with_the_depth():
    def peak(layers):
        source = write_model(Path(f"plain{layers}"), tensors_of("qwen3", num_hidden_layers=layers))
        tracemalloc.start()
        cuquant.convert(source, f"small{layers}", "int8_row", calibration=IDS[:2])
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(1)  # fills the caches
    one_layer = sum(x.nbytes for name, x in tensors_of("qwen3").items() if "layers.0" in name)
    assert peak(12) < peak(2) + 2 * one_layer


def test_the_command_reads_a_file_however_it_was_saved(capsys):
    cuquant.convert(model(), "wanted", "uint4", calibration=TEXT)
    Path("my text.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    capsys.readouterr()
    assert _cli.main(["convert", "plain", "found", "--scheme", "uint4", "--calibrate", "my text.txt"]) == 0
    before, after = printed_divergences(capsys.readouterr().out.splitlines()[-1])
    assert after < before
    assert contents(Path("found")) == contents(Path("wanted"))


def samples_of(calibration):
    return job.prepare("plain", Options("int4", calibration=calibration), print).samples


def test_sequences_are_joined_and_their_end_is_kept_aside():
    model()
    ids = random_ids(5000)
    windows, held_out = samples_of([ids[:7].tolist(), [], ids[7:]])
    assert windows.shape == (30, 160)  # the model's context
    assert [window.shape for window in held_out] == [(1, 160), (1, 40)]
    assert np.concatenate([windows, *held_out], axis=None).tolist() == ids.tolist()
    assert samples_of([TEXT[:100], TEXT[100:]]).windows.tolist() == samples_of(TEXT).windows.tolist()


def test_every_window_opens_as_the_tokenizers_texts_do():
    file = model() / "tokenizer.json"
    opening, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    special = {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}}
    template = {
        "type": "TemplateProcessing",
        "single": [opening, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": special,
    }
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"post_processor": template}))
    windows = samples_of(TEXT).windows
    assert (windows[:, 0] == 256).all()
    assert (windows[:, 1:] != 256).all()


def test_the_shortest_text_works_with_a_warning():
    with pytest.warns(UserWarning, match="only 64 tokens.*1024 or more"):
        cuquant.convert(model(), "small", "int4", calibration=IDS[:1, :64])
    cuquant.convert("plain", "nearest", "int4")
    assert divergence("small") < divergence("nearest")


def test_experts_need_more_text_as_each_gets_a_share(capsys):
    model("qwen3_moe")  # its first layer is dense and 128 wide, and then 2 of 8 experts read 64 values
    samples_of(IDS[:1])
    assert "only 128 tokens, and will gain little; 2048 or more" in capsys.readouterr().out
    samples_of(IDS[:2])
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"calibration": " \n"}, ValueError, "is empty"),
        ({"calibration": []}, ValueError, "is empty"),
        ({"calibration": "book.txt"}, ValueError, "too short: it needs 64 tokens, and has 8"),
        ({"calibration": "plain/config.json"}, ValueError, r"pass Path\('plain/config.json'\)"),
        ({"calibration": Path("book.txt")}, FileNotFoundError, "book.txt"),
        ({"calibration": IDS[0].tolist()}, TypeError, "lists of token ids, got a list that holds int"),
        ({"calibration": b"text"}, TypeError, "got bytes"),
        ({"calibration": [[WORDS] * 100]}, ValueError, "token ids from 0 to 271"),
        ({"calibration": IDS, "scheme": "fp8_block"}, ValueError, "one row high"),
        ({"calibration": IDS, "scheme": "bfloat16"}, ValueError, "needs a scheme that rounds"),
        ({"rotate": "yes"}, TypeError, "rotate must be True or False"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        cuquant.convert(model(), "small", **{"scheme": "int4"} | options)
    assert list(Path().iterdir()) == [Path("plain")]


def test_text_needs_a_tokenizer():
    (model() / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match=r"has no tokenizer\.json"):
        cuquant.convert("plain", "small", "int4", calibration=TEXT)


def test_the_command_names_a_token_that_the_model_lacks(capsys):
    model(vocab_size=256)
    Path("text.txt").write_text(f"{TEXT}<s>", "utf-8")
    assert _cli.main(["convert", "plain", "small", "--scheme", "int4", "--calibrate", "text.txt"]) == 1
    assert "gives it the id 256, and vocab_size is 256" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stop", "error", "message"),
    [(MemoryError, ValueError, "on 1920 tokens.*shorter text"), (KeyboardInterrupt, KeyboardInterrupt, None)],
)
def test_nothing_is_left_of_a_calibration_that_stops_midway(monkeypatch, stop, error, message):
    def stopping(*arguments):
        raise stop

    monkeypatch.setattr("cuquant._convert.calibration.calibrated_mlp", stopping)
    with pytest.raises(error, match=message):
        cuquant.convert(model(), "small", "int4", calibration=IDS)
    assert list(Path().iterdir()) == [Path("plain")]


def test_activations_that_overflow_are_named_and_nothing_is_left():
    tensors = tensors_of("llama")
    tensors["model.layers.1.post_attention_layernorm.weight"] *= 1e25
    with pytest.raises(ValueError, match=r"inputs of model\.layers\.1\.mlp\.gate_proj\.weight overflow"):
        cuquant.convert(write_model(Path("plain"), tensors), "small", "int4", calibration=IDS)
    assert list(Path().iterdir()) == [Path("plain")]


def test_the_command_needs_a_scheme_that_can_be_calibrated(capsys):
    with pytest.raises(SystemExit):
        _cli.main(["convert", "plain", "small", "--calibrate", "book.txt"])
    assert "--calibrate needs a --scheme of 4 bits" in capsys.readouterr().err
