"""What `cuquant convert` writes. On a GPU, these run there."""

import io
import json
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

import cuquant
from cuquant import _cli
from cuquant._checkpoints import write
from cuquant._cli import convert as command
from cuquant._measure.hardware import Device

INDEX = "model.safetensors.index.json"
SHARDS = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
LINEAR = {f"self_attn.{p}_proj": (128, 128) for p in "qkvo"} | {
    "mlp.gate_proj": (384, 128),
    "mlp.up_proj": (384, 128),
    "mlp.down_proj": (128, 384),
}
CONVERTED = [f"model.layers.{i}.{module}.weight" for i in (0, 1) for module in LINEAR]
CONFIG = {"model_type": "llama", "vocab_size": 256, "name": "modèle"}


def make_model(folder="m", dtype=ml_dtypes.bfloat16, changes=()):
    """A two-layer Llama with a tied head, in two shards that part q from k and v."""
    rng = np.random.default_rng(0)
    shapes = {"model.embed_tokens.weight": (256, 128), "model.norm.weight": (127,)}
    shapes |= dict(zip(CONVERTED, [*LINEAR.values()] * 2, strict=True))
    tensors = {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
    tensors |= {"mask": np.array([0, -np.inf], np.float32), "ids": np.arange(3), "flag": np.array(True)}
    tensors |= {"none": np.zeros((0, 4)), **dict(changes)}
    shard_of = {name: SHARDS[i >= 10] for i, name in enumerate(tensors)}
    Path(folder).mkdir()
    for shard in SHARDS:
        part = {name: x for name, x in tensors.items() if shard_of[name] == shard}
        save_file(part, Path(folder, shard), {"origin": shard})
    index = {"metadata": {"total_size": 1, "total_parameters": 7}, "weight_map": shard_of}
    Path(folder, INDEX).write_text(json.dumps(index))
    Path(folder, "config.json").write_text(json.dumps(CONFIG))
    Path(folder, "tokenizer.json").write_text("{}")
    return tensors


def stored(folder):
    """Each tensor's dtype, shape and bytes, as safetensors itself reads them."""
    files = Path(folder).glob("*.safetensors")
    return dict(item for file in files for item in safetensors.deserialize(file.read_bytes()))


def contents(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    """Works in an empty folder, and returns the printed lines with single spaces."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        assert _cli.main(["convert", *arguments]) == 0
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_tensors(convert, dtype, monkeypatch):
    monkeypatch.setattr(write, "_SLAB", 20_000)  # several slabs, the last one short
    tensors = make_model(dtype=dtype)
    before, expected = contents("m"), stored("m")
    convert("m", "out")
    for name in CONVERTED:
        q = cuquant.quantize(tensors[name], "fp8_block")
        for key, code, x in (name, "F8_E4M3", q.codes), (f"{name}_scale_inv", "F32", q.scales):
            expected[key] = {"dtype": code, "shape": list(x.shape), "data": x.tobytes()}
    assert stored("out") == expected
    assert contents("m") == before
    assert sorted(path.name for path in Path().iterdir()) == ["m", "out"]


def test_config_index_and_headers(convert):
    make_model()
    convert("m", "out")
    assert json.loads(Path("out/config.json").read_text()) == CONFIG | {
        "quantization_config": {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["lm_head", "model.embed_tokens"],
        }
    }
    shard_of = {}
    for shard in SHARDS:
        data = Path("out", shard).read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:start])
        assert header.pop("__metadata__") == {"format": "pt", "origin": shard}
        for name, entry in header.items():
            element = {"BF16": 2, "F32": 4, "F64": 8, "I64": 8}.get(entry["dtype"], 1)
            assert (start + entry["data_offsets"][0]) % element == 0
            shard_of[name] = shard
    size = sum(len(tensor["data"]) for tensor in stored("out").values())
    metadata = {"total_size": size, "total_parameters": 7}
    assert json.loads(Path("out", INDEX).read_text()) == {"metadata": metadata, "weight_map": shard_of}


@pytest.mark.parametrize("source", ["m", "m/weights.safetensors"])
def test_one_file_gets_the_name_that_loaders_look_for(convert, source):
    Path("m").mkdir()
    save_file({"fc.weight": np.zeros((128, 128), np.float32)}, "m/weights.safetensors")
    Path("m/config.json").write_text('{"transformers_weights": "weights.safetensors"}')
    assert "Worst relative error: 0.00%, in fc.weight" in convert(source, "new/deep/out")
    assert sorted(contents("new")) == ["deep/out/config.json", "deep/out/model.safetensors"]
    assert "transformers_weights" not in Path("new/deep/out/config.json").read_text()


def test_what_save_wrote_still_loads_once_converted(convert):
    Path("m").mkdir()
    cuquant.save("m/model.safetensors", {"fc.weight": np.ones((128, 128), np.float32)})
    Path("m/config.json").write_text("{}")
    convert("m", "out")
    assert list(cuquant.load("out/model.safetensors")) == ["fc.weight", "fc.weight_scale_inv"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(convert, encoding):
    make_model()
    convert("m", "plain")
    for file in Path("m/config.json"), Path("m", INDEX):
        text = json.dumps(json.loads(file.read_text()), indent=1, ensure_ascii=False)
        file.write_text(text, encoding, newline="\r\n")
    convert("m", "windows")
    assert contents("windows") == contents("plain")


def test_other_files(convert):
    make_model()
    wanted = ["1_Pooling/config.json", "LICENSE", "chat_template.jinja", "license.pdf", "tokenizer.model"]
    unwanted = ["onnx/config.json", "pytorch_model.bin", "pytorch_model.bin.index.json"]
    for name in *wanted, *unwanted, ".git/config":
        Path("m", name).parent.mkdir(exist_ok=True)
        Path("m", name).write_text(name)
    assert f"Did not copy {', '.join(unwanted)}" in convert("m", "out")
    files = contents("out")
    assert set(files) == {*wanted, *SHARDS, INDEX, "config.json", "tokenizer.json"}
    assert all(files[name] == name.encode() for name in wanted)


def test_summary(convert):
    tensors = make_model()
    lines = convert("m", "out", "--skip", "layers.1.*.k_proj", "--skip", "down_proj")
    left = [name for name in CONVERTED if stored("out")[name]["dtype"] == "BF16"]
    exact = {name: tensors[name].astype(np.float32) for name in CONVERTED if name not in left}
    norm = np.linalg.norm
    errors = {name: norm(cuquant.fake_quantize(x, "fp8_block") - x) / norm(x) for name, x in exact.items()}
    worst = max(errors, key=errors.get)
    before, after = (sum(len(t["data"]) for t in stored(folder).values()) for folder in ("m", "out"))
    assert lines[0] == "Converted 9 tensors of m to FP8 in 128 x 128 blocks."
    assert {
        "Left 11 tensors unchanged:",
        "embedding 1 model.embed_tokens.weight",
        "--skip layers.1.*.k_proj 1 model.layers.1.self_attn.k_proj.weight",
        f"fused with a layer that is left 2 {CONVERTED[7]}, {CONVERTED[9]}",
        f"Size of the tensors: {before / 1e3:.1f} kB -> {after / 1e3:.1f} kB ({after / before:.0%})",
        f"Worst relative error: {errors[worst]:.2%}, in {worst}",
    } <= set(lines)


def test_a_dry_run_lists_every_tensor_and_writes_nothing(convert):
    tensors = make_model()
    lines = convert("m", "new/out", "--dry-run")
    assert [path.name for path in Path().iterdir()] == ["m"]
    assert [line.split()[1] for line in lines[: len(tensors)]] == sorted(tensors)
    assert {line.split()[1] for line in lines if line.startswith("convert ")} == set(CONVERTED)
    assert "leave model.embed_tokens.weight BF16 256 x 128 embedding" in lines
    assert lines[-2].startswith("Size")
    assert lines[-2] in convert("m", "out")


def test_a_dry_run_lists_the_tensors_when_none_converts(convert):
    tensors = make_model()
    lines = convert("m", "out", "--dry-run", "--skip", "layers")
    assert [line.split()[:2] for line in lines[: len(tensors)]] == [["leave", n] for n in sorted(tensors)]
    assert "Would convert 0 tensors of m to FP8 in 128 x 128 blocks." in lines


def test_include(convert):
    extra = {
        f"{module}.weight": np.ones((128, 128), np.float32) for module in ("pooler.dense", "mlp1.1", "fc")
    }
    make_model(changes=extra)
    assert "outside the repeated blocks 1 fc.weight" in convert(
        "m", "out", "--include", "pooler", "--include", "mlp1"
    )
    assert [stored("out")[name]["dtype"] for name in extra] == ["F8_E4M3", "F8_E4M3", "F32"]
    settings = json.loads(Path("out/config.json").read_text())["quantization_config"]
    assert settings["modules_to_not_convert"] == ["fc", "lm_head", "model.embed_tokens"]


def test_an_include_that_converts_nothing_says_why(convert, capsys):
    make_model()
    assert _cli.main(["convert", "m", "out", "--include", "embed_tokens"]) == 0
    assert "--include embed_tokens: converts nothing (embedding)" in capsys.readouterr().err


def test_memory_does_not_grow_with_the_tensors(convert, monkeypatch):
    monkeypatch.setenv("CUQUANT_INTERPRET", "1")
    monkeypatch.setattr(write, "_SLAB", 1 << 14)
    big = np.ones((8192, 128), np.float32)
    make_model(changes={"model.layers.0.fc.weight": big, "lm_head.weight": big})
    convert("m", "warm")  # which imports
    tracemalloc.start()
    try:
        convert("m", "out")
        assert tracemalloc.get_traced_memory()[1] < big.nbytes / 2
    finally:
        tracemalloc.stop()


def test_progress_goes_to_a_terminal(convert, monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    make_model()
    convert("m", "out")
    assert "/918k" in terminal.getvalue()


def test_a_gpu_that_differs_from_the_reference_writes_nothing(convert, monkeypatch, capsys):
    make_model()
    monkeypatch.setattr(command, "choose_device", lambda: Device(np, "a stand-in GPU"))
    monkeypatch.setattr(write, "quantize", lambda x, scheme, **_: cuquant.quantize(-x, scheme))
    assert _cli.main(["convert", "m", "out"]) == 1
    assert "MISMATCH between a stand-in GPU and the reference" in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["m"]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_the_gpu_writes_the_same_files_as_the_reference(cupy, convert, dtype, monkeypatch):
    large = np.random.default_rng(1).standard_normal((4224, 1024), np.float32)  # two slabs
    tiny = large[:128] * 2.0**-130
    changes = {"model.layers.0.large.weight": large, "model.layers.0.tiny.weight": tiny}
    make_model(dtype=dtype, changes={name: x.astype(dtype) for name, x in changes.items()})
    assert convert("m", "gpu")[1].endswith("samples match the reference.")
    monkeypatch.setenv("CUQUANT_INTERPRET", "1")
    assert "the NumPy reference" in convert("m", "reference")[1]
    assert contents("gpu") == contents("reference")
