"""Checks `cuquant convert` and `Model` against transformers, and the commands' peak memory.

    python -m benchmarks.checkpoints loss [MODEL]        # needs torch, transformers and accelerate
    python -m benchmarks.checkpoints schemes [MODEL]     # and compressed-tensors
    python -m benchmarks.checkpoints memory              # Linux

None needs a GPU.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import ml_dtypes
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

import cuquant

PASSAGES = 64
SMALL_LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
WRITTEN = "fp8_row", "int8_row", "nvfp4", "mxfp4", "int4", "uint4"  # its width, 576, gets groups of 64
# A child's ru_maxrss starts from its parent's, and VmHWM does not.
MEASURED = """import sys; from cuquant._cli import main
status = main(); print(open("/proc/self/status").read()); sys.exit(status)"""


def passages():
    """Prose that every Python has: the part of the language reference that help() shows."""
    paragraphs = (p for _, text in sorted(topics.items()) for p in text.split("\n\n") if p[:1].isupper())
    return list(dict.fromkeys(" ".join(p.split()) for p in paragraphs if len(p.split()) >= 60))[:PASSAGES]


def load(source):
    import torch
    import transformers

    seq2seq = transformers.AutoConfig.from_pretrained(source).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    model, problems = auto.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    assert not any(problems.values()), problems
    return model, transformers.AutoTokenizer.from_pretrained(source)


def loss(model, tokenizer):
    """In nats a token. An encoder reads the first half of a passage, and its decoder predicts the second."""
    import torch

    total = count = 0
    for passage in passages():
        words = passage.split()
        halves = " ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])
        texts = halves if model.config.is_encoder_decoder else (passage, passage)
        inputs, labels = (tokenizer(text, return_tensors="pt").input_ids.to(model.device) for text in texts)
        with torch.no_grad():
            total += model(input_ids=inputs, labels=labels).loss.item() * labels.numel()
        count += labels.numel()
    return total / count, count


def check_layers(model, folder):
    """On a GPU transformers swaps layers for FP8 ones, by name. They must be exactly the converted ones."""
    import torch
    from transformers.integrations.finegrained_fp8 import FP8Linear
    from transformers.quantizers import AutoHfQuantizer

    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    with torch.device("meta"):
        empty = type(model)(model.config)
    AutoHfQuantizer.from_config(settings, pre_quantized=True).preprocess_model(empty)
    swapped = {name for name, module in empty.named_modules() if isinstance(module, FP8Linear)}
    names = [name for file in folder.glob("*.safetensors") for name in safe_open(file, "numpy").offset_keys()]
    converted = {name.rpartition(".")[0] for name in names if name.endswith(".weight_scale_inv")}
    assert swapped == converted, swapped ^ converted
    return len(swapped)


def compare_losses(name, scratch):
    import transformers

    folder = scratch / "fp8"
    subprocess.run([sys.executable, "-m", "cuquant", "convert", name, folder], check=True)
    model, tokenizer = load(name)
    (before, tokens), (after, _) = loss(model, tokenizer), loss(*load(folder))
    print(f"\ntransformers {transformers.__version__}, {PASSAGES} passages, {tokens} tokens")
    print(f"loss: {before:.4f} original, {after:.4f} converted ({after / before - 1:+.2%})")
    print(f"{check_layers(model, folder)} layers are FP8 on a GPU: exactly the converted ones")
    assert after != before
    assert abs(after / before - 1) < 0.02


def compare_weights(name, scratch):
    """Also for a small model whose sides block FP8 can take, and for what "bfloat16" makes of each."""
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 2, "num_hidden_layers": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).bfloat16().save_pretrained(
        scratch / "tiny"
    )
    jobs = [(name, scheme) for scheme in WRITTEN]
    jobs += [(scratch / "tiny", scheme) for scheme in ("fp8_block", "int4", "uint4")]
    print("| model | scheme | layers | loaded as | largest relative difference |\n|---|---|---|---|---|")
    for number, (source, scheme) in enumerate(jobs):
        layers = len(cuquant.convert(source, folder := scratch / str(number), scheme))
        cuquant.convert(folder, back := scratch / f"{number}-back", "bfloat16")
        assert largest_difference(back, "bfloat16") == 0
        # compressed-tensors decodes FP4 to bfloat16 whatever the model's dtype.
        for dtype in ["float32", "bfloat16"][scheme in ("nvfp4", "mxfp4") :]:
            worst = largest_difference(folder, dtype)
            print(f"| {Path(source).name} | {scheme} | {layers} | {dtype} | {worst:.2g} |", flush=True)
            assert worst <= (2**-7 if dtype == "bfloat16" else 0)


def largest_difference(folder, dtype):
    import torch
    import transformers

    auto, worst = transformers.AutoModelForCausalLM, 0
    model, problems = auto.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(problems.values()), problems
    with torch.no_grad():
        assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()  # the first call dequantizes
    theirs = model.state_dict()
    for key, ours in cuquant.load_model(folder).items():
        ours = cuquant.dequantize(ours, dtype) if isinstance(ours, cuquant.Quantized) else ours
        want, got = ours.astype(np.float32), theirs[key].float().numpy()
        worst = max(worst, (abs(got - want) / np.maximum(abs(want), 1e-30)).max())
    return worst


def generate(folder, shards, layers):
    """The layers of a Llama of width 2048, in bfloat16."""
    shapes = {f"self_attn.{p}_proj": (2048, 2048) for p in "qkvo"}
    shapes |= {"mlp.gate_proj": (8192, 2048), "mlp.up_proj": (8192, 2048), "mlp.down_proj": (2048, 8192)}
    rng = np.random.default_rng(0)
    layer = {
        k: rng.standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16) for k, shape in shapes.items()
    }
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "llama"}')
    for shard in range(shards):
        numbers = range(shard * layers, (shard + 1) * layers)
        tensors = {f"model.layers.{i}.{key}.weight": x for i in numbers for key, x in layer.items()}
        save_file(tensors, folder / f"model-{shard + 1:05}-of-{shards:05}.safetensors")


def peak_megabytes(*arguments):
    output = subprocess.check_output([sys.executable, "-c", MEASURED, *arguments])
    return int(re.search(rb"VmHWM:\s*(\d+) kB", output)[1]) * 1024 / 1e6


def measure_memory(_, scratch):
    """The larger model is ten times the size of flan-t5-small."""
    print("| model | shards | largest shard | peak memory |\n|---|---|---|---|")
    for shards, layers in (2, 1), (6, 4):
        source = scratch / f"model{shards}"
        generate(source, shards, layers)
        sizes = [file.stat().st_size / 1e6 for file in source.glob("*.safetensors")]
        peak = peak_megabytes("convert", source, f"{source}-fp8")
        print(f"| {sum(sizes):.0f} MB | {shards} | {max(sizes):.0f} MB | {peak:.0f} MB |")
    for rows in 4096, 38_400:
        x = np.random.default_rng(0).standard_normal((rows, 4096), np.float32).astype(ml_dtypes.bfloat16)
        save_file({"w": x}, file := scratch / f"{rows}.safetensors")
        print(f"report on one tensor of {x.nbytes / 1e6:.0f} MB: {peak_megabytes('report', file):.0f} MB")


if __name__ == "__main__":
    checks = {
        "loss": (compare_losses, "google/flan-t5-small"),
        "schemes": (compare_weights, SMALL_LLAMA),
        "memory": (measure_memory, None),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("model", nargs="?")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        check, model = checks[arguments.check]
        check(arguments.model or model, Path(scratch))
