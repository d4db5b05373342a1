"""`cuquant convert` writes every tensor of its source or fails, and names the weights that it leaves."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from cuquant._checkpoints.model import Model

from .test_convert import INDEX, contents, convert, stored  # noqa: F401
from .test_convert_failures import refusal  # noqa: F401
from .test_sources import hub  # noqa: F401  (each test works in an empty folder, beside a stand-in hub)

# ruff: noqa: F811
MAIN, MTP = "model.layers.0.fc.weight", "model.layers.1.fc.weight"
FILES = {MAIN: "model.safetensors", MTP: "model_mtp.safetensors"}
ONES = np.ones((128, 128), np.float32)
anywhere = pytest.mark.parametrize("source", ["remote", "owner/model"])


def make_model(indexed=(), files=FILES):
    Path("remote").mkdir()
    Path("remote/config.json").write_text("{}")
    for name, file in files.items():
        save_file({name: ONES}, Path("remote", file))
    if indexed:
        Path("remote", INDEX).write_text(json.dumps({"weight_map": {name: files[name] for name in indexed}}))


def new_index():
    return json.loads(Path("out", INDEX).read_text())


@anywhere
@pytest.mark.parametrize("indexed", [[MAIN, MTP], [MAIN], [MTP], []], ids=["both", "main", "mtp", "no index"])
def test_a_second_file_is_written(convert, source, indexed):
    make_model(indexed)
    convert(source, "out")
    assert {name: Model(Path("out", file)).tensors[name].shape for name, file in FILES.items()} == {
        MAIN: ONES.shape,
        MTP: ONES.shape,
    }
    index, written = new_index(), stored("out")
    assert {name: index["weight_map"].get(name) for name in FILES} == (
        FILES | {MTP: None} if indexed == [MAIN] else FILES
    )
    assert index["metadata"]["total_size"] == sum(len(written[name]["data"]) for name in index["weight_map"])


@pytest.mark.parametrize(("options", "dtype"), [([], "F32"), (["--include", "layers.1"], "F8_E4M3")])
def test_a_file_that_no_index_names_converts_only_on_request(convert, options, dtype):
    make_model()
    convert("remote", "out", *options)
    assert stored("out")[MTP]["dtype"] == dtype
    listed = json.loads(Path("out/config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    assert ("model.layers.1.fc" in listed) == (dtype == "F32")


def test_a_folder_is_read_by_the_index_that_names_its_usual_file():
    make_model([MAIN, MTP])
    assert set(Model(Path("remote")).tensors) == {MAIN, MTP}


def test_an_index_of_shards_that_were_since_merged_is_passed_over(convert):
    make_model(files={MAIN: FILES[MAIN]})
    Path("remote", INDEX).write_text(json.dumps({"weight_map": {MAIN: "model-1-of-2.safetensors"}}))
    assert f"Did not copy {INDEX}" in convert("remote", "out")
    assert sorted(contents("out")) == ["config.json", "model.safetensors"]


@anywhere
def test_a_second_file_that_is_missing(refusal, source):
    make_model([MAIN, MTP])
    Path("remote", FILES[MTP]).unlink()
    assert f"is missing, though {INDEX} names it" in refusal(source)


def test_a_file_that_an_index_names_among_others_is_no_model(refusal):
    make_model([MAIN, MTP])
    assert "is only one of the shards" in refusal("remote/model.safetensors")


def test_a_file_that_is_part_copy_and_part_new(refusal, convert):
    make_model()
    save_file({MAIN: ONES, MTP: ONES}, Path("remote", FILES[MTP]))
    assert refusal("remote").startswith(f"remote/{FILES[MTP]}: has new tensors, but also the model's {MAIN}")
    assert f"Did not copy {FILES[MTP]}" in convert("remote/model.safetensors", "out")


@anywhere
@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_every_weight_file_left_behind_is_named(convert, hub, source, options):
    make_model(files={MAIN: FILES[MAIN]})
    behind = [f"pytorch_model-{i:02}-of-20.bin" for i in range(20)]
    behind += ["consolidated.safetensors", "model.fp16.safetensors", "q/4/bit.gguf", "vae/x.safetensors"]
    for name in behind:
        Path("remote", name).parent.mkdir(parents=True, exist_ok=True)
        Path("remote", name).touch()
    save_file({MAIN: ONES}, "remote/twin.safetensors")
    (line,) = (line for line in convert(source, "out", *options) if " not copy " in line)
    assert line.partition(" not copy ")[2].split(", ") == sorted([*behind, "twin.safetensors"])
    assert not set(behind) & set(hub.downloaded)
