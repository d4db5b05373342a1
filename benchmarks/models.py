"""Times whole models through `Model.generate`, by the host's clock. The large ones have random weights.

python -m benchmarks.models                             # every case, in CuPy and in JAX
python -m benchmarks.models "Llama.*int4" --only cupy   # those that match a pattern
"""

import argparse
import gc
import os
import re
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from itertools import groupby
from typing import NamedTuple

import ml_dtypes
import numpy as np

import cuquant
from cuquant._models.config import parse_config
from cuquant._models.layout import tensor_shapes

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIGS = {
    "Llama-3-8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "rope_theta": 5e5,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 24,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "rope_theta": 1e6,
    },
}
NAMESPACES = {"cupy": "cupy", "jax": "jax.numpy", "numpy": "numpy"}
SHORT_PROMPT, REPLY = 16, 256
LONG_PROMPT, LONG_BATCH, LONG_STEPS = 4096, 16, 128
_DISTINCT_VALUES = 2**22 + 1  # an odd count, so that no two rows of a matrix are the same


class RandomTensors(Mapping):
    """A plain model whose tensors are made on the device, each when it is asked for."""

    def __init__(self, config, xp):
        self.config, self._xp = config | {"dtype": "bfloat16"}, xp
        self._shapes = tensor_shapes(parse_config(config), stacked=True)
        self._values = (np.random.default_rng(0).standard_normal(_DISTINCT_VALUES) / 50).astype(
            ml_dtypes.bfloat16
        )
        self._of_any_layer = {}

    def __getitem__(self, name):
        """All layers have the same values, in memory of their own."""
        kind, shape = re.sub(r"\d+", "", name), self._shapes[name]
        if kind not in self._of_any_layer:
            values = np.ones(1, self._values.dtype) if "norm" in kind else self._values
            bits = self._xp.asarray(np.roll(values, zlib.crc32(kind.encode())).view(np.uint16))
            self._of_any_layer[kind] = self._xp.resize(bits, shape)
        return self._of_any_layer[kind].copy().view(self._values.dtype)

    def __contains__(self, name):
        return name in self._shapes

    def __iter__(self):
        return iter(self._shapes)

    def __len__(self):
        return len(self._shapes)


def best_time(function, repeats=3):
    """Take the shortest of some calls, after one that compiles or fills the page cache."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def generating(model, batch, prompt, reply, repeats):
    prompts = np.random.default_rng(0).integers(1000, size=(batch, prompt)).tolist()
    return best_time(partial(model.generate, prompts, reply, stop=()), repeats)


def decoding(model, repeats):
    """The time includes the short prompt's."""
    return f"{REPLY / generating(model, 1, SHORT_PROMPT, REPLY, repeats):.0f}"


def prefill(model, repeats):
    return f"{LONG_PROMPT / generating(model, 1, LONG_PROMPT, 1, repeats):.0f}"


def long_step(model, repeats):
    """Subtract the time of the prompts."""
    few, many = (generating(model, LONG_BATCH, LONG_PROMPT, 2 + more, repeats) for more in (0, LONG_STEPS))
    return f"{(many - few) / LONG_STEPS * 1e3:.2f}"


MEASURES = {
    decoding: "batch 1, tokens/s",
    prefill: f"prefill of {LONG_PROMPT}, tokens/s",
    long_step: f"batch {LONG_BATCH} with {LONG_PROMPT} keys, ms a step",
}


class Case(NamedTuple):
    model: str
    scheme: str | None
    cache: str | None = None
    measure: object = decoding

    def __str__(self):
        cache = f", {self.cache} cache" if self.cache else ""
        return f"{self.model}, {self.scheme or 'bfloat16'}{cache}, {MEASURES[self.measure]}"


CASES = [
    Case("Llama-3-8B", None),
    Case("Llama-3-8B", None, measure=prefill),
    Case("Llama-3-8B", "fp8_block"),
    Case("Llama-3-8B", "fp8_block", measure=prefill),
    Case("Llama-3-8B", "fp8_block", "fp8_row", long_step),
    Case("Llama-3-8B", "int4"),
    Case("gpt-oss-20b", "mxfp4"),
    Case("Qwen3-30B-A3B", "int4"),
    *(Case("SmolLM2-135M", scheme) for scheme in (None, "fp8_row", "int4", "nvfp4")),
]


def rows(pattern="", backend="cupy", repeats=3, small_model=SMALL_MODEL):
    """Cases that follow one another share a model where they can."""
    xp = import_module(NAMESPACES[backend])
    possible = (case for case in CASES if backend != "numpy" or case.model not in CONFIGS)
    chosen = (case for case in possible if re.search(pattern, str(case)))
    for (name, scheme, cache), cases in groupby(chosen, lambda case: case[:3]):
        source = RandomTensors(CONFIGS[name], xp) if name in CONFIGS else small_model
        model = cuquant.Model(source, xp, scheme=scheme, cache=cache)
        del source
        for case in cases:
            yield {"case": str(case), "measured": case.measure(model, repeats)}
        del model
        gc.collect()
        if backend == "cupy":
            xp.get_default_memory_pool().free_all_blocks()


def first_token_rows(pattern="", small_model=SMALL_MODEL):
    """Time a new process from its start to its end, with a reply of one token."""
    command = [
        sys.executable,
        "-m",
        "cuquant",
        "generate",
        small_model,
        "Why is the sky blue?",
        "--max-tokens",
        "1",
    ]
    for scheme in None, "int4":
        name = f"SmolLM2-135M, {scheme or 'bfloat16'}, first token, s"
        if not re.search(pattern, name):
            continue
        row, options = {"case": name}, ["--scheme", scheme] if scheme else []
        with tempfile.TemporaryDirectory() as kernels:
            environment = os.environ | {"CUPY_CACHE_DIR": kernels, "CUDA_CACHE_PATH": kernels}
            for state in "empty kernel cache", "warm":
                start = time.perf_counter()
                subprocess.run([*command, *options], env=environment, check=True, capture_output=True)
                row[state] = f"{time.perf_counter() - start:.1f}"
        yield row


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the names of cases")
    parser.add_argument(
        "--only", nargs="+", choices=NAMESPACES, default=["cupy", "jax"], help="numpy runs the small model"
    )
    parser.add_argument("--repeats", type=int, default=3, help="how many calls to take the best of")
    parser.add_argument("--small-model", default=SMALL_MODEL, help="a folder to take in the place of SmolLM2")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    for backend in options.only:
        for row in rows(options.pattern, backend, options.repeats, options.small_model):
            print(backend, *row.values(), sep=" | ", flush=True)
    if "cupy" in options.only:
        for row in first_token_rows(options.pattern, options.small_model):
            print(
                "cupy",
                row.pop("case"),
                *(f"{state}: {figure}" for state, figure in row.items()),
                sep=" | ",
                flush=True,
            )


if __name__ == "__main__":
    main()
