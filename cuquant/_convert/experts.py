"""The statistics of each expert, which are gathered when its turn comes, so that only one's are in memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from .._api.layers import Linear, linear
from .._backends import to_numpy
from .._calibration.statistics import Statistics
from .._models.layers import Mlp, choose_experts, mlp_block
from .._spec import Array
from .running import Runner
from .streams import Batch, difference, importance, normed_inputs, rows_of, weighted

_TOKENS_AT_ONCE = 1 << 14


class Assignments:
    """The tokens that each expert of a block gets. Arrays here have a row for every token of the text."""

    def __init__(self, runner: Runner, batches: list[Batch], block: Mlp) -> None:
        self._runner = runner
        inputs, lacks = zip(*(normed_inputs(runner, batch, block.norm) for batch in batches), strict=True)
        self._inputs, self._lacks = self._joined(inputs), self._joined(lacks)
        self._halves = np.repeat([batch.half for batch in batches], [len(rows) for rows in inputs])
        routings = [choose_experts(runner.config, block, batch.quantized) for batch in batches]
        self._chosen = to_numpy(self._joined(rows_of(routing.experts) for routing in routings))
        self._gains = self._joined(rows_of(routing.weights) for routing in routings)  # of the chosen experts

    def of_gate_up(self, weight: Array, expert: int) -> Statistics:
        statistics = Statistics()
        for tokens, gains, half in self._tokens_of(expert):
            rows = weighted(self._inputs[tokens], gains)
            statistics.add(rows)
            statistics.add_shortfall(rows, weighted(self._lacks[tokens], gains), half)
        statistics.carry_through(weight)
        return statistics

    def of_down(self, batches: list[Batch], block: Mlp) -> Callable[[Array, int], Statistics]:
        """`block` has its new gates, and the original stream has passed it already."""
        runner, config = self._runner, self._runner.config
        shortfalls = self._joined(
            difference(batch.original, mlp_block(config, block, batch.quantized)) for batch in batches
        )
        token_weights = self._joined(importance(runner, batch.original) for batch in batches)
        gates: Any = block.gate_up  # one plain stack
        squared_gains = (self._gains * self._gains).sum(axis=1)

        def statistics_of(weight: Array, expert: int) -> Statistics:
            gate_up = Linear(gates.weight[expert], None if gates.bias is None else gates.bias[expert])
            statistics = Statistics()
            for tokens, gains, half in self._tokens_of(expert):
                inner = linear(self._inputs[tokens], gate_up, gate=config.gate)
                rows = weighted(inner, gains * token_weights[tokens])
                # A token's experts divide its shortfall among them, in the way that changes them least.
                shares = gains * gains / squared_gains[tokens]
                statistics.add(rows)
                statistics.add_shortfall(
                    rows, weighted(shortfalls[tokens], shares * token_weights[tokens]), half
                )
            return statistics

        return statistics_of

    def _tokens_of(self, expert: int) -> Iterator[tuple[Array, Array, int]]:
        """Give some of its tokens at a time, the router's gain for it at each, and their half of the text."""
        xp = self._runner.xp
        tokens, places = np.divmod(np.flatnonzero(self._chosen == expert), self._chosen.shape[1])
        for half in 0, 1:
            own = np.flatnonzero(self._halves[tokens] == half)
            for start in range(0, len(own), _TOKENS_AT_ONCE):
                some = own[start : start + _TOKENS_AT_ONCE]
                numbers = xp.asarray(tokens[some])
                yield numbers, self._gains[numbers, xp.asarray(places[some])], half

    def _joined(self, arrays: Iterable[Any]) -> Array:
        return self._runner.xp.concatenate(list(arrays))
