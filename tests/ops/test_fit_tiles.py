"""The script that fits the products' cost model, on times that a known model gives."""

import itertools
import random

import pytest

from benchmarks import fit_tiles
from cuquant._ops.matmul.cost_model import H100, CostModel, Work
from cuquant._ops.matmul.tilings import TileConfig


def samples_of(model: CostModel) -> fit_tiles.Samples:
    draw = random.Random(0)
    samples: fit_tiles.Samples = {}
    for decoded_panels, steps, rhs_rows, splits in itertools.product(
        (0, 4), (8, 64), (16, 128, 256), (1, 2, 4)
    ):
        for tiles in TileConfig(rhs_rows, True, 1, splits), TileConfig(rhs_rows, True, 2, splits):
            work = Work(
                rhs_rows=rhs_rows,
                decoded_panels=decoded_panels,
                splits=splits,
                multicasts=tiles.multicast_ctas > 1,
                waves=draw.randint(1, 3),
                steps=steps // splits,
                wave_efficiency=draw.uniform(0.2, 1),
                loaded_share=draw.uniform(0.6, 1),
                dram_bytes=5e5 * steps,
                delays_next_kernel=draw.random() < 0.5,
            )
            sample = fit_tiles.Sample(tiles, work, 3 + model.microseconds(work))
            samples.setdefault(f"{decoded_panels} panels, {steps} steps", []).append(sample)
    return samples


def test_the_fit_finds_another_gpus_constants(tmp_path):
    other = H100._replace(decode_per_panel=0.2, store_per_row=0.02, dram_bytes_per_microsecond=4.2e6)
    fit_tiles.save(samples_of(other), tmp_path / "samples.json")
    samples = fit_tiles.load(tmp_path / "samples.json")
    fitted = fit_tiles.fit(samples)
    assert fitted == pytest.approx(other, rel=0.1)
    assert max(fit_tiles.slowdowns(samples, fitted).values()) < 0.01
