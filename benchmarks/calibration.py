"""What each scheme costs a real model, with and without calibration, and how long calibrating takes.

    python -m benchmarks.calibration weights CALIBRATION EVALUATION [--schemes NAME ...]
    python -m benchmarks.calibration caches CALIBRATION EVALUATION [--schemes NAME ...]
    python -m benchmarks.calibration transformers CALIBRATION EVALUATION  # needs it, and compressed-tensors
    python -m benchmarks.calibration time CALIBRATION
    python -m benchmarks.calibration large [--model NAME]

CALIBRATION and EVALUATION are text files. Each runs on a GPU if there is one, which `large` needs.
"""

import argparse
import contextlib
import json
import math
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from safetensors.numpy import save_file

import cuquant
from cuquant._measure.hardware import choose_device
from cuquant._models.caches import CacheFormat
from cuquant._models.text import read_text

from .models import CONFIGS, SMALL_MODEL, RandomTensors

SCHEMES = "int8_row", "fp8_row", "nvfp4", "uint4", "int4", "mxfp4"
WINDOW = 512


def converted(source, scratch, scheme, **options):
    folder = Path(tempfile.mkdtemp(dir=scratch), "model")
    with contextlib.redirect_stdout(sys.stderr):
        cuquant.convert(source, folder, scheme, **options)
    return folder


def seconds_to_convert(source, scratch, scheme, **options):
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        start = time.perf_counter()
        converted(source, folder, scheme, **options)
        return time.perf_counter() - start


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_head(*names):
    print_row(*names)
    print("|---" * len(names) + "|")


def scorer(arguments):
    """A function that gives a model's KL from the original."""
    original, text = cuquant.Model(arguments.model, dtype=np.float32), read_text(arguments.evaluation)
    print(f"{choose_device().name}: {original.evaluate(text, window=WINDOW)}\n")

    def divergence(source, **options):
        model = cuquant.Model(source, dtype=np.float32, **options)
        return f"{model.evaluate(text, original, window=WINDOW).kl:.4f}"

    return divergence


def weights(arguments, scratch):
    divergence, calibrated = scorer(arguments), {"calibration": arguments.calibration}
    columns = {
        "nearest": {},
        "`--search`": {"search": True},
        "`--rotate`": {"rotate": True},
        "`--calibrate`": calibrated,
        "`--calibrate --rotate`": calibrated | {"rotate": True},
    }
    print_head("weights", *columns)
    for scheme in arguments.schemes or SCHEMES:
        cells = []
        for options in columns.values():
            applies = "4" in scheme or "search" not in options
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                cells.append(
                    divergence(converted(arguments.model, folder, scheme, **options)) if applies else ""
                )
        print_row(f"`{scheme}`", *cells)
    if not arguments.schemes:  # convert would refuse the small model's partial blocks
        print_row("`fp8_block`", divergence(arguments.model, scheme="fp8_block"), *[""] * (len(columns) - 1))


def caches(arguments, scratch):
    """`Model` decides whether a cache is rotated, so its choice is overruled here."""
    divergence = scorer(arguments)
    print_head("cache", "not rotated", "rotated")
    for scheme in arguments.schemes or SCHEMES:
        cells = []
        for rotation in None, cuquant.Rotation("auto", seed=0):
            with mock.patch.object(CacheFormat, "rotation", rotation):
                cells.append(divergence(arguments.model, cache=scheme))
        print_row(f"`{scheme}`", *cells)


def perplexity_in_transformers(folder, ids, dtype):
    import torch
    import transformers

    auto = transformers.AutoModelForCausalLM
    model, problems = auto.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(problems.values()), problems
    windows = [window for window in torch.tensor([ids]).split(WINDOW, dim=1) if window.numel() > 1]
    with torch.no_grad():
        surprise = sum(model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows)
    return math.exp(surprise / sum(window.numel() - 1 for window in windows))


def in_transformers(arguments, scratch):
    """Both score the same token ids."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    sample, text = (
        tokenizer(read_text(file)).input_ids for file in (arguments.calibration, arguments.evaluation)
    )
    print_head("model", "cuquant", "transformers")
    for scheme in arguments.schemes or ("bfloat16", "int4", "nvfp4"):
        options = {} if scheme == "bfloat16" else {"calibration": [sample]}
        if scheme != "nvfp4":
            options["rotate"] = True
        folder = converted(arguments.model, scratch, scheme, **options)
        ours = cuquant.Model(folder, dtype=np.float32).evaluate(text, window=WINDOW).perplexity
        # compressed-tensors decodes FP4 to bfloat16 whatever the model's dtype.
        theirs = perplexity_in_transformers(folder, text, "bfloat16" if "fp4" in scheme else "float32")
        print_row(f"`{scheme}` with {' and '.join(options)}", f"{ours:.3f}", f"{theirs:.3f}")
        assert abs(theirs / ours - 1) < 0.005


def small_times(arguments, scratch):
    """From the files in the page cache to the new ones on the disk. On a GPU, a first run compiles."""
    print_head("scheme", f"seconds on {choose_device().name}")
    for scheme in arguments.schemes or ("int4", "nvfp4"):
        options = {"calibration": arguments.calibration, "rotate": scheme != "nvfp4"}
        if choose_device().is_gpu:
            seconds_to_convert(arguments.model, scratch, scheme, **options)
        print_row(f"`{scheme}`", f"{seconds_to_convert(arguments.model, scratch, scheme, **options):.1f}")


def random_model(folder, config):
    tensors = RandomTensors(config, np)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(tensors.config))
    save_file(dict(tensors), folder / "model.safetensors")
    return folder


def large_times(arguments, scratch):
    """Random weights of a large model's shapes on 128 x 2048 tokens, scaled from one layer and from three."""
    config = CONFIGS[arguments.model]
    layers, tokens = config["num_hidden_layers"], np.random.default_rng(0).integers(10_000, size=(128, 2048))
    shallow, deep = (random_model(scratch / str(n), config | {"num_hidden_layers": n}) for n in (1, 3))
    print_head("scheme", "seconds a layer", "for the rest", f"for {layers} layers on {choose_device().name}")
    for scheme in arguments.schemes or ("int4", "nvfp4"):
        options = {"calibration": tokens, "rotate": scheme != "nvfp4", "loader": "cuquant"}
        seconds_to_convert(shallow, scratch, scheme, **options)  # which compiles
        one, three = (seconds_to_convert(model, scratch, scheme, **options) for model in (shallow, deep))
        each = (three - one) / 2
        print_row(f"`{scheme}`", f"{each:.2f}", f"{one - each:.1f}", f"{one + (layers - 1) * each:.0f}")


if __name__ == "__main__":
    # Each with how many texts it reads.
    measurements = {
        "weights": (weights, 2),
        "caches": (caches, 2),
        "transformers": (in_transformers, 2),
        "time": (small_times, 1),
        "large": (large_times, 0),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for name, (measure, texts) in measurements.items():
        command = commands.add_parser(name)
        for text in ("calibration", "evaluation")[:texts]:
            command.add_argument(text, type=Path)
        command.add_argument("--model", default=SMALL_MODEL if texts else "Llama-3-8B")
        command.add_argument("--schemes", nargs="+", metavar="NAME")
        command.set_defaults(measure=measure)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        arguments.measure(arguments, Path(scratch))
