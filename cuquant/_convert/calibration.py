"""Calibrates a model from its first layer to its last. Only one layer's weights are in memory at a time."""

from collections.abc import Mapping

import numpy as np

from .._api.layers import Linear
from .._api.tokens import embed
from .._calibration.libraries import linear_algebra_on
from .._checkpoints.conversion import Conversion
from .._checkpoints.values import Values
from .._checkpoints.write import Put
from .._formats.dtypes import BFLOAT16, FLOAT32
from .._integers import ceil_div
from .._measure.hardware import Device
from .._models.config import parse_config
from .._models.layers import Layer
from .._models.layout import HEAD, projections
from .._models.loading import Reader
from .._spec import Array
from .blocks import calibrated_attention, calibrated_experts, calibrated_mlp
from .held_out import Divergences, HeldOut
from .running import Runner
from .samples import Samples
from .streams import Batch, of_reader
from .tensors import Tensors
from .weights import Rounder, Weight

# The tokens of a batch. A GPU needs many to be busy, and a CPU is faster while they stay in its caches.
_GPU_TOKENS, _CPU_TOKENS = 1 << 14, 1 << 11


def calibrate_model(
    plan: Conversion, samples: Samples, device: Device, values: Values, put: Put
) -> Divergences:
    source, xp, config = plan.source, device.xp, parse_config(plan.source.config)
    reader = Reader(source.name, Tensors(source, values), config, xp, FLOAT32)
    # A GPU's tensor cores take bfloat16, whose errors are far below a scheme's. A CPU is fastest in float32.
    runner = Runner(config, xp, BFLOAT16 if device.is_gpu else FLOAT32, reader.frequencies())
    rounder = Rounder(plan, put)
    with linear_algebra_on(runner.frequencies):
        batches, held_out = _embedded(runner, reader, samples, _GPU_TOKENS if device.is_gpu else _CPU_TOKENS)
        for index in range(config.layers):
            held_out.run(_versions_of_layer(runner, rounder, batches, reader.layer(index), index), index)
        norm = runner.ready(reader.final_norm())
        return held_out.divergences(norm, _versions_of_head(runner, rounder, batches, norm, reader.head()))


def _embedded(
    runner: Runner, reader: Reader, samples: Samples, batch_tokens: int
) -> tuple[list[Batch], HeldOut]:
    table, xp = runner.ready(reader.embedding()), runner.xp
    batches = []
    for half, windows in enumerate(np.array_split(samples.windows, 2)):
        for tokens in np.array_split(windows, min(ceil_div(windows.size, batch_tokens), len(windows))):
            stream = embed(table, xp.asarray(tokens), runner.dtype)
            batches.append(Batch(stream, stream, half))
    held_out = [xp.asarray(window) for window in samples.held_out]
    return batches, HeldOut(runner, held_out, [embed(table, window, runner.dtype) for window in held_out])


def _versions_of_layer(
    runner: Runner, rounder: Rounder, batches: list[Batch], wide: Layer, index: int
) -> tuple[Layer, Layer, Layer]:
    """Calibrate a float32 layer. Give it as it was, rounded to nearest, and calibrated."""
    products = wide.attention._asdict() | wide.mlp._asdict()
    weights = {
        kind: Weight(projection, products[kind].weight, rounder, runner)
        for kind, projection in projections(runner.config, index).items()
    }
    original = runner.ready(wide)
    attention = calibrated_attention(runner, batches, original.attention, weights, index)
    calibrate = calibrated_mlp if original.mlp.router is None else calibrated_experts
    calibrated = Layer(attention, calibrate(runner, batches, original.mlp, weights))
    return original, _rounded_to_nearest(runner, original, weights), calibrated


def _rounded_to_nearest(runner: Runner, layer: Layer, weights: Mapping[str, Weight]) -> Layer:
    def rounded(block: Array) -> Array:
        kinds = weights.keys() & block._fields
        return block._replace(
            **{kind: runner.with_weight(getattr(block, kind), weights[kind].nearest()) for kind in kinds}
        )

    return Layer(*map(rounded, layer))


def _versions_of_head(
    runner: Runner, rounder: Rounder, batches: list[Batch], norm: Array, head: Array
) -> tuple[Linear, Linear, Linear]:
    """As `_versions_of_layer`. It converts only where the user has included it."""
    original = runner.ready(Linear(head))
    if not rounder.converts(HEAD):
        return original, original, original
    calibrated = rounder.calibrated(head, {HEAD: len(head)}, of_reader(runner, batches, norm, head))
    return original, runner.ready(Linear(rounder.nearest(head))), runner.ready(Linear(calibrated))
