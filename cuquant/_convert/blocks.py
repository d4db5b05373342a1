"""Calibrates a layer's two blocks, a product at a time, and takes both streams through them."""

from collections.abc import Mapping
from typing import Any

from .._api.layers import Linear, linear
from .._calibration.statistics import Statistics
from .._models.layers import Attention, Mlp, mlp_block
from .._spec import Array
from .experts import Assignments
from .running import Runner
from .streams import Batch, difference, importance, of_reader, rows_of, weighted
from .weights import Weight


def calibrated_attention(
    runner: Runner, batches: list[Batch], block: Attention, weights: Mapping[str, Weight], index: int
) -> Attention:
    new = block._replace(qkv=_reader(runner, batches, block.norm, block.qkv, weights["qkv"]))
    for batch in batches:
        batch.original = runner.after_attention(block, batch.original, index)
    attended = [runner.attended(new, batch.quantized, index) for batch in batches]
    return new._replace(out=_writer(runner, batches, attended, block.out, weights["out"]))


def calibrated_mlp(runner: Runner, batches: list[Batch], block: Mlp, weights: Mapping[str, Weight]) -> Mlp:
    config, norm = runner.config, runner.norm(block.norm)
    gate_up = _reader(runner, batches, block.norm, block.gate_up, weights["gate_up"])
    for batch in batches:
        batch.original = mlp_block(config, block, batch.original)
    inner = [linear(batch.quantized, gate_up, norm=norm, gate=config.gate) for batch in batches]
    return block._replace(gate_up=gate_up, down=_writer(runner, batches, inner, block.down, weights["down"]))


def calibrated_experts(
    runner: Runner, batches: list[Batch], block: Mlp, weights: Mapping[str, Weight]
) -> Mlp:
    """Each expert learns from the tokens that the quantized model sends to it."""
    new = block._replace(router=_reader(runner, batches, block.norm, block.router, weights["router"]))
    assignments = Assignments(runner, batches, new)
    gate_up = runner.with_weight(block.gate_up, weights["gate_up"].calibrated(assignments.of_gate_up))
    new = new._replace(gate_up=gate_up)
    for batch in batches:
        batch.original = mlp_block(runner.config, block, batch.original)
    if weights["down"].converts:
        of_down = assignments.of_down(batches, new)
        new = new._replace(down=runner.with_weight(block.down, weights["down"].calibrated(of_down)))
    for batch in batches:
        batch.quantized = mlp_block(runner.config, new, batch.quantized)
    return new


def _reader(runner: Runner, batches: list[Batch], norm: Array, layer: Any, weight: Weight) -> Linear:
    """Calibrate a layer that reads the stream through a norm."""

    def statistics_of(matrix: Array, expert: int) -> Statistics:
        return of_reader(runner, batches, norm, matrix, makes_keys="k_proj" in weight.projection.parts)

    return runner.with_weight(layer, weight.calibrated(statistics_of))


def _writer(
    runner: Runner, batches: list[Batch], inputs: list[Array], layer: Linear, weight: Weight
) -> Linear:
    """Calibrate a layer that adds to the stream, and run it. The original stream has passed it already.

    It should bring the quantized stream to the original, and so also add what that has lost before.
    """

    def statistics_of(matrix: Array, expert: int) -> Statistics:
        statistics = Statistics()
        for batch, x in zip(batches, inputs, strict=True):
            shortfall = difference(batch.original, linear(x, layer, residual=batch.quantized))
            token_weights = importance(runner, batch.original)
            rows = weighted(rows_of(x), token_weights)
            statistics.add(rows)
            statistics.add_shortfall(rows, weighted(shortfall, token_weights), batch.half)
        return statistics

    new = runner.with_weight(layer, weight.calibrated(statistics_of))
    for batch, x in zip(batches, inputs, strict=True):
        batch.quantized = linear(x, new, residual=batch.quantized)
    return new
