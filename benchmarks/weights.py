"""Prints each scheme's error on a model's linear layers, for docs/choosing-a-format.md, and its speed."""

import argparse
import math

import numpy as np
from huggingface_hub import hf_hub_download

import cuquant
from cuquant._formats.schemes import element_of

from . import results

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROTATION = cuquant.Rotation("auto", seed=0)
COLUMNS = {
    "plain": {},
    "search": {"search": True},
    "rotation": {"rotation": ROTATION},
    "both": {"search": True, "rotation": ROTATION},
}


def linear_layers(model, every):
    tensors = cuquant.load(hf_hub_download(model, "model.safetensors"))
    names = [name for name in tensors if name.endswith("_proj.weight")]
    return [tensors[name].astype(np.float32) for name in names if int(name.split(".")[2]) % every == 0]


def sum_of_squares(arrays):
    return sum(np.square(array, dtype=np.float64).sum() for array in arrays)


def relative_error(weights, scheme, **options):
    errors = (cuquant.fake_quantize(w, scheme, **options) - w for w in weights)
    return math.sqrt(sum_of_squares(errors) / sum_of_squares(weights))


def speeds(scheme):
    """The activations that these weights are first measured with, and their speed-ups on shape B."""
    tables = [table for title, table in results.load().items() if title.startswith("Products")]
    speed_ups = {row["case"]: row["times bfloat16"] for table in tables for row in table["rows"]}
    for case in speed_ups:
        if case.endswith(f" x {scheme}, B, M = 16"):
            return [f"`{case.split()[0]}`", *(f"{speed_ups[case[:-2] + m]:.1f}x" for m in ("16", "4096"))]
    return [""] * 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="on Hugging Face, in one file, with Llama's names")
    parser.add_argument("--every", type=int, default=10, help="take one decoder layer in so many")
    arguments = parser.parse_args()
    weights = linear_layers(arguments.model, arguments.every)
    count = sum(w.size for w in weights)
    print(f"{arguments.model}: {len(weights)} matrices, {count} values\n")
    print("| scheme | bits a value |", " | ".join(COLUMNS), "| activations | 16 rows | 4096 rows |")
    print("|---" * (5 + len(COLUMNS)) + "|")
    for name, scheme in cuquant.SCHEMES.items():
        bits = 8 * sum(cuquant.quantize(w, scheme).nbytes for w in weights) / count
        cells = [
            f"{relative_error(weights, scheme, **options):.2%}"
            if element_of(scheme).search or "search" not in options
            else ""
            for options in COLUMNS.values()
        ]
        print(f"| `{name}` | {bits:.2f} |", " | ".join(cells + speeds(name)), "|", flush=True)


if __name__ == "__main__":
    main()
