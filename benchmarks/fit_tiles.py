"""Fits the constants of the model by which Hopper's product chooses its tiles.

    python -m benchmarks.fit_tiles --quick                # a few layers, in about a minute
    python -m benchmarks.fit_tiles --save samples.json    # every layer of the benchmark
    python -m benchmarks.fit_tiles --load samples.json    # fits again, with no GPU

It times every candidate division of each product into tiles, and fits `CostModel` to those times. It prints
the constants for cuquant/_ops/matmul/cost_model.py, and how far the model's choices fall behind the best.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from scipy.optimize import least_squares

import cuquant
from cuquant._backends import backend_of
from cuquant._ops.matmul import tilings
from cuquant._ops.matmul.cost_model import H100, CostModel, Work
from cuquant._ops.matmul.tilings import TileConfig

# The schemes of activations and weights: one pair for each of the kernel's mainloops.
_SCHEMES = ("fp8", "fp8_block"), (None, "int4")
_ROW_COUNTS = 24, 40, 100, 256, 777, 3000
_QUICK_ROW_COUNTS = 24, 100, 777
_QUICK_SHAPES = (4096, 7168), (28672, 4096)

# The model leaves out the time that every launch takes, so the fit has that as one more unknown.
_LAUNCH_GUESS = 2.0  # microseconds
# This pulls each constant gently towards its present value, which keeps those that no sample determines.
_PULL = 0.01


class Sample(NamedTuple):
    """The time of one way to divide a product."""

    tiles: TileConfig
    work: Work
    microseconds: float


Samples = dict[str, list[Sample]]  # by the name of the product


def _fastest(candidates: list[Sample]) -> float:
    return min(sample.microseconds for sample in candidates)


def measure(quick: bool) -> Samples:
    """Time every candidate of each product, on the current GPU."""
    from . import products, timing  # these need CuPy, and fitting does not
    from .cases import BF16

    shapes = _QUICK_SHAPES if quick else [*products.SHAPES.values(), *products.MODELS.values()]
    row_counts = _QUICK_ROW_COUNTS if quick else _ROW_COUNTS

    def seconds(a: Any, weights: list[Any]) -> float:
        return timing.seconds(lambda w: a @ w.T, weights, products.rested_seconds)

    samples = {}
    for (a_scheme, b_scheme), (n, k) in itertools.product(_SCHEMES, shapes):
        weights = [cuquant.quantize(w, b_scheme) for w in timing.inputs(n, k, BF16)]
        for m in row_counts:
            x = timing.inputs(m, k, BF16)[-1]
            a = cuquant.quantize(x, a_scheme) if a_scheme else x
            name = f"{a_scheme or 'bfloat16'} x {b_scheme}, {m} x {n} x {k}"
            candidates = list(_time_candidates(a, weights, seconds))
            if candidates:
                samples[name] = candidates
                print(f"{name}: {_fastest(candidates):.1f} us, the best of {len(candidates)}", flush=True)
    return samples


def _time_candidates(
    a: Any, weights: list[Any], seconds: Callable[[Any, list[Any]], float]
) -> Iterator[Sample]:
    forget_plans = backend_of(weights[0].codes, "b")._program.cache_clear
    # One ordinary call shows the product as the chooser sees it.
    forget_plans()
    with mock.patch.object(tilings, "choose", wraps=tilings.choose) as choose:
        a @ weights[0].T
    if not choose.called:
        return  # another kernel takes this product
    gpu, product = choose.call_args.args
    (workload,) = product.workloads

    for tiles in tilings.candidates(gpu, product):
        forget_plans()
        with mock.patch.object(tilings, "choose", return_value=tiles):
            microseconds = 1e6 * seconds(a, weights)
        yield Sample(tiles, tilings.work_of(gpu, product, tiles, workload), microseconds)
    forget_plans()


def save(samples: Samples, path: Path) -> None:
    records = {
        name: [
            {"tiles": tiles._asdict(), "work": work._asdict(), "microseconds": microseconds}
            for tiles, work, microseconds in candidates
        ]
        for name, candidates in samples.items()
    }
    path.write_text(json.dumps(records))


def load(path: Path) -> Samples:
    return {
        name: [Sample(TileConfig(**r["tiles"]), Work(**r["work"]), r["microseconds"]) for r in records]
        for name, records in json.loads(path.read_text()).items()
    }


def fit(samples: Samples, start: CostModel = H100) -> CostModel:
    """Find the constants with the least relative error, and round them to three digits."""
    works, measured, importance = [], [], []
    for candidates in samples.values():
        fastest = _fastest(candidates)
        for sample in candidates:
            works.append(sample.work)
            measured.append(sample.microseconds)
            importance.append(fastest / sample.microseconds)  # a slow candidate need only look slow

    # The unknowns are logarithms, so that the constants stay positive and their sizes do not matter.
    first_guess = np.log([*start, _LAUNCH_GUESS])

    def residuals(unknowns: np.ndarray) -> np.ndarray:
        *constants, launch = np.exp(unknowns).tolist()
        model = CostModel(*constants)
        estimated = np.array([launch + model.microseconds(work) for work in works])
        errors = np.log(estimated / measured) * importance
        return np.concatenate([errors, _PULL * (unknowns - first_guess)])

    *constants, _ = np.exp(least_squares(residuals, first_guess).x)
    return CostModel(*(float(f"{constant:.3g}") for constant in constants))


def slowdowns(samples: Samples, model: CostModel) -> dict[str, float]:
    """For each product, find by what share the model's choice is slower than the best candidate."""
    result = {}
    for name, candidates in samples.items():
        chosen = min(candidates, key=lambda sample: model.microseconds(sample.work))
        result[name] = chosen.microseconds / _fastest(candidates) - 1
    return result


def report(samples: Samples, fitted: CostModel) -> None:
    print("H100 = CostModel(")
    for name, value in fitted._asdict().items():
        print(f"    {name}={value:g},  # was {getattr(H100, name):g}")
    print(")")
    print(f"Over {len(samples)} products, the chosen tiles fall behind the best by:")
    for label, model in ("present constants", H100), ("fitted constants", fitted):
        behind = slowdowns(samples, model)
        worst = max(behind, key=behind.__getitem__)
        mean = np.mean(list(behind.values()))
        print(f"  {label}: {mean:.1%} on average, and {behind[worst]:.1%} at worst ({worst})")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--quick", action="store_true", help="time only a few products")
    source.add_argument("--load", type=Path, help="fit the samples in this JSON file, and time nothing")
    parser.add_argument("--save", type=Path, help="write the samples to this JSON file")
    options = parser.parse_args()

    samples = load(options.load) if options.load else measure(options.quick)
    if not samples:
        parser.error("no product ran on Hopper's kernel, so there is nothing to fit")
    if options.save:
        save(samples, options.save)
    report(samples, fit(samples))


if __name__ == "__main__":
    main()
