"""Random views, copies and writes, against a model that knows which values each array stands for."""

import copy
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from cuquant import SCHEMES, Rotation, Scheme, _backends, dequantize, quantize, stack, to_numpy, write_rows

from ..support import targets
from ..support.checks import normal
from ..support.properties import THOROUGH
from ..support.strategies import layouts_of

SCHEME_CHOICES = [SCHEMES[name] for name in ("fp8_row", "fp8_tensor", "mxfp8", "nvfp4")]
SCHEME_CHOICES += (
    Scheme("uint4", (1, 32), "bfloat16"),
    Scheme("int8", (16, 32)),
    Scheme("uint4", None, "float32"),
)
ROTATIONS = st.sampled_from([None, None, Rotation(16, seed=1), Rotation(16, seed=2)])
SEEDS = st.integers(0, 1000)


class Known(NamedTuple):
    """An array, and the places of its values in the model."""

    q: object
    places: np.ndarray
    family: int  # of those that share memory
    sources: frozenset  # the families that it was sliced from, by copying


def values(q):
    return to_numpy(dequantize(q, np.float32))


def shares_codes(one, other):
    def span(array):
        backend = _backends.backend_of(array, "codes")
        return [backend.address(array) + end for end in backend.spec(array).extent]

    (start, stop), (other_start, other_stop) = span(one.codes), span(other.codes)
    return start < other_stop and other_start < stop


class Writes(RuleBasedStateMachine):
    def __init__(self, put, outcomes):
        super().__init__()
        self.put, self.outcomes, self.known, self.truth = put, outcomes, [], np.zeros(0, np.float32)

    def add(self, q, sources=frozenset()):
        """Give the model an array that has memory of its own."""
        start, self.truth = len(self.truth), np.append(self.truth, values(q))
        self.known.append(Known(q, np.arange(start, len(self.truth)).reshape(q.shape), start, sources))

    def pick(self, data):
        return self.known[data.draw(st.integers(0, len(self.known) - 1))]

    def derive(self, data, make, move=lambda places: places):
        source = self.pick(data)
        with suppress(ValueError):  # it would need rounding
            q = make(source.q)
            np.testing.assert_allclose(values(q), self.truth[move(source.places)], atol=1e-4)
            if shares_codes(q, source.q):
                self.known.append(source._replace(q=q, places=move(source.places)))
            else:
                self.add(q, source.sources | {source.family})

    @initialize(scheme=st.sampled_from(SCHEME_CHOICES), rotation=ROTATIONS, data=st.data())
    def start(self, scheme, rotation, data):
        options = {"rotation": rotation, "layout": data.draw(st.sampled_from(layouts_of(scheme)))}
        x = self.put(normal((2, 32, 64), np.float32))
        kind = data.draw(st.sampled_from(["matrix", "array", "stack"]))
        if kind == "stack":
            self.add(stack([quantize(x[0], scheme, **options) for _ in range(2)]))
        else:
            self.add(quantize(x[0] if kind == "matrix" else x, scheme, **options))

    @rule(
        data=st.data(),
        axis=st.integers(0, 2),
        item=st.sampled_from([np.s_[:16], np.s_[16:], np.s_[:32], np.s_[1:], np.s_[::2], 0, [0]]),
    )
    def slice(self, data, axis, item):
        def take(array):
            index = (*[np.s_[:]] * (axis % array.ndim), item)
            if not np.empty(array.shape)[index].size:
                raise ValueError
            return array[index]

        self.derive(data, take, take)

    @rule(data=st.data())
    def transpose(self, data):
        self.derive(data, lambda q: q.mT, lambda places: places.mT)

    @rule(data=st.data(), layout=st.sampled_from(["row", "column", "packed", "swizzled"]))
    def lay_out(self, data, layout):
        self.derive(data, lambda q: q.with_layout(layout))

    @rule(data=st.data())
    def alias(self, data):
        self.derive(data, copy.copy)

    @rule(data=st.data())
    def copy_two(self, data):
        for q in copy.deepcopy([self.pick(data).q, copy.copy(self.pick(data).q)]):
            self.add(q)

    @rule(data=st.data())
    def drop(self, data):
        if len(self.known) > 1:
            del self.known[data.draw(st.integers(0, len(self.known) - 1))]

    def write(self, target, call, expected, rows=np.s_[:]):
        try:
            call()
        except ValueError:
            self.outcomes["refused"] += 1
            return
        self.outcomes["shared" if sum(k.family == target.family for k in self.known) > 1 else "alone"] += 1
        assert not target.sources & {known.family for known in self.known}, "the write missed a source"
        found = values(target.q)[rows]
        assert np.linalg.norm(found - expected) < 0.3 * np.linalg.norm(expected)
        self.truth[target.places[rows]] = found

    @rule(data=st.data(), rotation=ROTATIONS, keeps_rotation=st.booleans(), seed=SEEDS)
    def overwrite(self, data, rotation, keeps_rotation, seed):
        target = self.pick(data)
        q, x = target.q, normal(target.q.shape, np.float32, seed) * np.float32(1 + seed % 3)
        options = {"axis": q.axis, "layout": q.layout, "rotation": q.rotation if keeps_rotation else rotation}
        self.write(target, lambda: quantize(self.put(x), q.scheme, out=q, **options), x)

    @rule(data=st.data())
    def write_a_row(self, data):
        target = self.pick(data)
        x = -self.truth[target.places[:1]] * np.float32(0.8)  # within the range of a fixed scale
        self.write(target, lambda: write_rows(target.q, self.put(np.int32([0])), self.put(x)), x, np.s_[:1])

    @invariant()
    def every_array_is_true(self):
        for known in self.known:
            np.testing.assert_allclose(values(known.q), self.truth[known.places], atol=1e-4)


@pytest.mark.parametrize(("place", "examples"), [("numpy", 150), ("gpu", 12)])
def test_every_array_stays_true(place, examples):
    put, outcomes = targets.get(place).put, Counter()
    options = settings(max_examples=examples * (20 if THOROUGH else 1), stateful_step_count=14)
    run_state_machine_as_test(lambda: Writes(put, outcomes), settings=options)
    assert outcomes.keys() == {"refused", "shared", "alone"}
