"""When `cuquant convert` refuses or is stopped, it says why in one line and leaves nothing behind."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import cuquant
from cuquant import _cli
from cuquant._checkpoints import write

from .test_convert import CONVERTED, INDEX, SHARDS, contents, make_model
from .test_sources import cut, hub  # noqa: F401  (each test works in an empty folder, beside a stand-in hub)


@pytest.fixture
def refusal(capsys):
    def run(source="m", destination="out", *options, status=1):
        before = set(Path().iterdir())
        assert _cli.main(["convert", source, destination, *options]) == status
        assert set(Path().iterdir()) - {Path("snapshot")} == before
        out, err = capsys.readouterr()
        assert not out
        assert len(err.splitlines()) == (status == 1)
        return err.removeprefix("cuquant: ").strip()

    return run


@pytest.fixture
def midway(monkeypatch):
    """Runs an action as the first shard is being written."""

    def arrange(action):
        def quantize(x, scheme, **options):
            monkeypatch.setattr(write, "quantize", cuquant.quantize)
            action()
            return cuquant.quantize(x, scheme, **options)

        monkeypatch.setattr(write, "quantize", quantize)

    return arrange


@pytest.mark.parametrize("destination", ["m", "m/", ".", "empty", "link", "m/config.json", "new/../m"])
def test_nothing_is_written_over(refusal, destination):
    make_model()
    Path("empty").mkdir()
    Path("link").symlink_to("nowhere")
    before = contents(".")
    assert "already exists" in refusal("m", destination)
    assert contents(".") == before


def test_a_destination_under_a_file(refusal):
    make_model()
    assert refusal("m", "m/config.json/out").endswith("m/config.json is not a folder")


def test_a_destination_that_appears_midway_is_kept(midway, capsys):
    make_model()
    midway(Path("out").mkdir)
    assert _cli.main(["convert", "m", "out"]) == 1
    assert "out: already exists" in capsys.readouterr().err
    assert sorted(os.listdir()) == ["m", "out"]
    assert not os.listdir("out")


@pytest.mark.parametrize("when", ["before", "midway"])
@pytest.mark.parametrize("damage", [lambda path: cut(path, -1), Path.unlink], ids=["cut", "missing"])
def test_a_damaged_shard(refusal, midway, damage, when):
    make_model()
    shard = Path("m", SHARDS[1])
    midway(lambda: damage(shard)) if when == "midway" else damage(shard)
    assert refusal("m", "new/out").startswith(f"{shard}: ")


@pytest.mark.parametrize(
    ("file", "text", "problem"),
    [
        (INDEX, json.dumps({"weight_map": {"a": "../a.safetensors"}}), "outside its folder"),
        ("config.json", None, "m: has no config.json"),
        ("config.json", '{"model', "is cut short"),
        ("config.json", '{\r\n"a": 1\r\n"b": 2}', "line 3 column 1"),
        pytest.param(INDEX, "[" * 100_000, "is not JSON", id="nested"),
        ("config.json", "[]", "is not a JSON object"),
        ("config.json", '{"quantization_config": {"bits": 4}}', "m: is already quantized"),
        ("config.json", '{"text_config": {"quantization_config": {"bits": 4}}}', "m: is already quantized"),
    ],
)
def test_a_bad_index_or_config(refusal, file, text, problem):
    make_model()
    Path("m", file).write_text(text) if text else Path("m", file).unlink()
    assert problem in refusal()


def test_a_source_that_is_no_model(refusal):
    make_model()
    assert refusal("m/config.json").startswith("m/config.json: is not a model folder")


def test_one_shard_is_no_model(refusal):
    make_model()
    assert "has only 1 of the shards" in refusal(f"m/{SHARDS[0]}")


def test_a_tokenizer_that_cannot_be_read(refusal):
    make_model()
    Path("m/vocab.txt").symlink_to("nowhere")
    assert refusal() == "m/vocab.txt: No such file or directory; nothing was written"


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.weight", ml_dtypes.float8_e4m3fn), ("a.qweight", np.int32), ("a.codes", np.uint8)]
)
def test_quantized_tensors(refusal, name, dtype):
    make_model(changes={name: np.zeros((2, 2), dtype)})
    assert refusal().startswith(f"m: is already quantized (it holds {name}")


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("name", [CONVERTED[-1], "model.embed_tokens.weight"])
def test_weights_that_are_not_finite(refusal, name, value):
    x = np.ones((256, 128), ml_dtypes.bfloat16)
    x[-1, -1] = value
    make_model(changes={name: x})
    assert refusal() == f"m: {name} holds NaN or infinity"


def test_nothing_to_convert_or_to_skip(refusal):
    make_model()
    assert refusal("m", "out", "--skip", "layers").startswith("m: nothing to convert (")
    assert refusal("m", "out", "--skip", "layer").startswith("--skip layer: matches no tensor")
    assert refusal("m", "out", "--include", "layer").startswith("--include layer: matches no tensor")


def test_a_disk_that_is_too_small(refusal, monkeypatch):
    make_model()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert refusal() == "out: needs 491.9 kB, and its disk has 1.0 kB free"


def test_a_disk_that_fills(refusal):
    """A limit on the size of files makes the system refuse a write, as a full disk does."""
    make_model()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        line = refusal()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert line == "out: File too large; nothing was written"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda n: n.name)
def test_a_signal_even_if_repeated(refusal, midway, monkeypatch, number):
    def remove(*arguments, rmtree=shutil.rmtree, **options):
        signal.raise_signal(number)
        rmtree(*arguments, **options)

    def fail(*arguments):
        pytest.fail("the command let the signal through")

    make_model()
    midway(lambda: signal.raise_signal(number))
    monkeypatch.setattr(shutil, "rmtree", remove)
    before = signal.signal(number, fail)
    try:
        refusal(status=128 + number)
    finally:
        assert signal.signal(number, before) is fail


def test_a_name_brings_its_config_and_tokenizer(hub):  # noqa: F811
    make_model("remote")
    Path("remote/pytorch_model.bin").touch()
    assert _cli.main(["convert", "owner/model", "out"]) == 0
    assert hub.downloaded == ["config.json", INDEX, "tokenizer.json", *SHARDS]
    assert sorted(contents("out")) == sorted(hub.downloaded)
    assert not any(file.is_symlink() for file in Path("out").iterdir())


def test_refusals_come_before_the_weights_are_downloaded(refusal, hub):  # noqa: F811
    make_model("remote")
    Path("remote/config.json").write_text('{"quantization_config": {"quant_method": "fp8"}}')
    assert "already exists" in refusal("owner/model", "remote")
    assert "already quantized" in refusal("owner/model")
    assert hub.downloaded == ["config.json"]
