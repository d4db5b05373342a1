"""A whole model through the kernels, built for the CPU, on the arrays that CuPy's runner would give them."""

from functools import partial
from unittest import mock

import numpy as np
import pytest

import cuquant
from cuquant import Model
from cuquant._models.batches import Buckets
from cuquant._models.runners.base import Runner, map_tensors

from ..support import targets
from ..support.products import placed
from .makers import random_ids, tensors_of
from .test_generation import shortfalls


class EmulatedRunner(Runner):
    xp = np
    buckets = Buckets(most_tokens=64)
    place = "cpu90"

    def __str__(self):
        return "the emulator"

    def free_bytes(self):
        return None

    def put(self, array):
        return placed(targets.get(self.place), array)

    def adopt(self, part):
        return super().adopt(map_tensors(self.put, part))

    def empty_cache(self, rows, capacity):
        return [tuple(map(self.put, pair)) for pair in super().empty_cache(rows, capacity)]


@pytest.mark.parametrize("place", ["cpu90", "cpu89", "cpu75"])
def test_padded_prompts_and_their_steps(place):
    tensors = tensors_of("mistral", dtype="bfloat16", num_hidden_layers=1)
    prompts = [random_ids(length, seed=length).tolist() for length in (2, 19)]
    with (
        targets.get(place).active(),
        mock.patch.object(EmulatedRunner, "place", place),
        mock.patch("cuquant._models.runners.HostRunner", EmulatedRunner),
    ):
        replies = Model(tensors, np).generate(prompts, 4)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert shortfalls(tensors, prompt, reply).max() < 0.1


def test_a_rehearsal_launches_nothing_and_compiles_all_at_its_end():
    target = targets.get("cpu90")
    x = target.put(np.ones((2, 128), np.float32))
    backend, compile_all = target.backend, mock.Mock()
    # The emulator's own `run` would object that the results were never written.
    patched = mock.patch.multiple(backend, launchers=compile_all, run=partial(backend.run_on, None))
    with target.active(), patched, backend.rehearsing():
        results = [cuquant.rms_norm(x), cuquant.rms_norm(x), cuquant.quantize(x)]
        compile_all.assert_not_called()
    assert np.isnan(results[0]).all()
    ((launches,),) = (call.args for call in compile_all.call_args_list)
    assert [launch.kernel.name for launch in launches] == ["rms_norm", "quantize"]
