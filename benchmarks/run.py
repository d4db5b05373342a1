"""Prints each operation's speed as Markdown tables, after checking its result."""

import argparse
import multiprocessing
import os
import re
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import cupy

from . import (
    any_model,
    attention,
    caches,
    cases,
    consumers,
    experts,
    few_rows,
    jax_calls,
    library,
    loading,
    mixtures,
    models,
    overhead,
    peers,
    producers,
    products,
    results,
    steps,
    timing,
    training,
)
from .cases import BF16, DTYPES, arrays_of

GROUPS = {
    "casts": cases.casts,
    "serving": cases.serving,
    "transforms": cases.transforms,
    "rotations": cases.rotations,
    "fused": cases.fused,
    "producers": producers.cases,
    "both-ways": producers.both_ways,
    "microscaling": cases.microscaling,
    "integers": cases.integers,
    "awkward": cases.awkward,
}
OTHERS = [
    "products",
    "weights",
    "layers",
    "few-rows",
    "steps",
    "attention",
    "older-gpus",
    "library",
    "jax-products",
    "mixtures",
    "models",
    "jax-models",
    "any-model",
    "loading",
    "training",
    "experts",
    "caches",
    "consumers",
    "jax",
    "host",
]
BY_ROWS = ["casts", "serving", "transforms", "fused", "producers"]
ROW_COUNTS = [1, 16, 1024, 16384]


def check(job):
    """In a worker process, so that the kernels compile side by side."""
    group, index, dtype = job
    case = list(GROUPS[group]())[index]
    rows = 70 if (case.width > 8192 and group != "serving") or group == "transforms" else 256
    x = cupy.random.default_rng(0).standard_normal((max(rows, case.least_rows), case.width), "float32")
    case.check(x.astype(dtype))


@cache
def measure(case, rows, dtype, with_peers):
    """The bytes that a call must move, our time, and each peer's."""
    timing.release()
    arguments = [case.prepare(x) for x in timing.inputs(rows, case.width, dtype)]
    result = case.call(arguments[0])
    ours, theirs = timing.seconds(case.call, arguments), {}
    for name, peer in peers.installed().items() if with_peers and case.key and dtype == BF16 else ():
        try:
            if measured := peer(case, arguments):
                expected = arrays_of(result)[0][: peers.CHECKED_ROWS].astype("float32")
                error = float(((measured[0] - expected) ** 2).sum() / (expected**2).sum()) ** 0.5
                assert error < 0.03, f"its result differs from ours by {error:.3g}"
                theirs[name] = measured[1]
        except Exception as problem:  # peers' private interfaces change
            print(f"{name} is left out of {case.name}, {rows} rows: {problem!r}", file=sys.stderr)
    return case.bytes_moved(arguments[0], result), ours, theirs


def shares(case, with_peers, copy):
    by_size = case.name.startswith(("Hadamard", "rotate")) and "axis" not in case.name
    rows = timing.LARGE // case.width if by_size else ROW_COUNTS[-1]
    ours, others = {}, {}
    for dtype in DTYPES:
        moved, time, theirs = measure(case, rows, dtype, with_peers)
        ours[dtype.name] = f"{moved / time / copy:.1%}"
        others |= {name: f"{moved / t / copy:.1%}" for name, t in theirs.items()}
    return {"operation": case.name} | ours | others


def times(case, with_peers):
    row = {"operation": case.name}
    for rows in ROW_COUNTS:
        _, ours, theirs = measure(case, rows, BF16, with_peers)
        row[f"M = {rows}"] = f"{ours * 1e6:.2f}"
        row[f"M = {rows}, best peer"] = f"{min(theirs.values()) * 1e6:.2f}" if theirs else ""
    return row


def versions():
    found = {"CuPy": cupy.__version__, "NVRTC": ".".join(map(str, cupy.cuda.nvrtc.getVersion()))}
    for name in "SGLang", "torchao", "torch", "JAX":
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name.lower())
    if find_spec("deep_gemm"):
        found["DeepGEMM"] = import_module("deep_gemm").__version__
    return found


def data_file(text):
    """Read and written once now, so that a bad path fails before anything is measured."""
    if (path := Path(text)).suffix != ".json":
        raise argparse.ArgumentTypeError(f"{text!r} is not a .json file; a pattern goes before --save")
    try:
        results.write(results.load(path), path)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as problem:
        raise argparse.ArgumentTypeError(f"{text} cannot hold results: {problem!r}") from None
    return path


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="measure the operations whose name matches this"
    )
    parser.add_argument("--no-peers", action="store_true", help="measure casts and rotations alone")
    parser.add_argument("--only", nargs="+", choices=[*GROUPS, *OTHERS], help="print these tables alone")
    parser.add_argument(
        "--save",
        nargs="?",
        const=str(results.PATH),
        type=data_file,
        metavar="PATH",
        help="replace what is measured in this file, by default benchmarks/results.json",
    )
    options = parser.parse_args()
    wanted = options.only or [*GROUPS, *([] if options.pattern else OTHERS)]
    chosen = {
        group: {i: case for i, case in enumerate(make()) if re.search(options.pattern, case.name)}
        for group, make in GROUPS.items()
        if group in wanted
    }
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count(), 16)) as workers:
        workers.map(
            check, [(group, i, dtype) for group in chosen for i in chosen[group] for dtype in DTYPES], 1
        )
        pairs = products.PAIRS * ("products" in wanted) + products.DECODED * ("weights" in wanted)
        workers.starmap(products.compile_for, pairs, 1)
        workers.starmap(few_rows.compile_for, few_rows.CASES * ("few-rows" in wanted), 1)

    rivals = {} if options.no_peers else peers.installed()
    copy, card = timing.copy_bytes_per_second(), cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{card}, CuPy {cupy.__version__}. Copy: {copy / 1e12:.2f} TB/s.")
    print(f"Peers: {', '.join(rivals) or 'none'}.")
    run = {"card": card, "versions": versions(), "copy, TB/s": round(copy / 1e12, 2), "peers": list(rivals)}

    def table(title, rows, whole=True):
        if rows := list(rows):
            print(f"\n### {title}\n\n{results.markdown(rows)}", flush=True)
            if options.save:
                results.save(options.save, title, rows, run, whole)

    for group, members in chosen.items():
        rows = (shares(case, bool(rivals), copy) for case in members.values())
        table(f"Share of copy: {group}", rows, whole=not options.pattern)
    keyed = [case for group in BY_ROWS for case in chosen.get(group, {}).values() if case.key]
    whole = not options.pattern and set(BY_ROWS) <= set(chosen)
    table("Microseconds for M rows", (times(case, bool(rivals)) for case in keyed), whole)
    if "products" in wanted:
        table("Products of 8-bit codes", products.eight_bits(copy))
    if "weights" in wanted:
        table("Products that decode their weights", products.decoded(copy))
    if "layers" in wanted:
        table(
            "Real models' layers, fp8 x fp8_block",
            products.models(*products.PAIRS[0], products.MODEL_ROW_COUNTS),
        )
        table("Real models' layers, bfloat16 x int4", products.models(None, "int4", [1, 16]))
    if "few-rows" in wanted:
        table("Few rows", few_rows.rows(copy))
        table("A layer's chain of products", few_rows.chains(copy))
        table("Small models' layers", few_rows.small_layers())
    if "steps" in wanted:
        table("A layer of a model's step", steps.layers(copy))
        table("The experts of a model's step", steps.experts(copy))
        table("Sampling", steps.sampling())
    if "older-gpus" in wanted and int(cupy.cuda.Device().compute_capability) >= 89:
        table("Products compiled for older GPUs, in microseconds", products.older_gpus())
    if "library" in wanted:
        table("Products by cuBLAS, as on 10.x", library.through_cupy())
        if "jax.jit" in peers.installed():
            table("Products by XLA's dot, as on 10.x", library.through_jax())
    if "jax-products" in wanted and "jax.jit" in peers.installed():
        table("A layer in JAX, under jit", products.from_jax())
    if "mixtures" in wanted:
        table("Experts' products", mixtures.eight_bits())
        table("Experts of 4 bits, by tokens", mixtures.four_bits(copy))
        if "jax.jit" in peers.installed():
            table("An expert layer in JAX, under jit", mixtures.whole_layer())
    if "models" in wanted:
        table("Models in CuPy, through generate", models.rows())
        table("A model's first token, from a new process", models.first_token_rows())
    if "jax-models" in wanted and "jax.jit" in peers.installed():
        table("Models in JAX, through generate", models.rows("Llama", "jax"))
    if "any-model" in wanted and "jax.jit" in peers.installed():
        table("A Flax block under with_quantized", any_model.rows())
    if "loading" in wanted and "jax.jit" in peers.installed():
        table("Loading a model", loading.rows())
    if "training" in wanted and "jax.jit" in peers.installed():
        table("A gated MLP, forward and backward", training.mlp_rows())
        table("Experts, forward and backward", training.expert_rows())
    if "experts" in wanted:
        table("Masked experts", experts.rows(copy, bool(rivals)))
    if "attention" in wanted:
        table("Attention, decoding", attention.decoding_rows(bool(rivals)))
        table("Attention, prompts", attention.prompt_rows(bool(rivals)))
        table("Attention, other batches", attention.shape_rows(copy))
        if "jax.jit" in rivals:
            table("Attention in JAX, under jit", attention.jax_rows())
        attention.caches.cache_clear()
    if "caches" in wanted:
        table("Writing into a KV cache", caches.rows(copy))
    if "consumers" in wanted and "torch.compile" in rivals:
        table("cuBLASLt's product against that of the dequantized operands", consumers.scaled_mm())
    if "jax" in wanted and "jax.jit" in peers.installed():
        table("Share of copy: from JAX, under jit", jax_calls.large(copy))
        table("A chain of 64 small calls under jit", jax_calls.chains())
    if "host" in wanted:
        table("Host time of a warm call", overhead.warm_calls())
        table("The first call", overhead.first_calls())
