"""How the tests' JAX programs are compiled and cached."""

from contextlib import contextmanager
from functools import cache
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax._src import compiler

# JAX's caches are keyed by this. What is traced or compiled `with mode(value)` is never used under another
# value, so a test that changes how programs are made need not clear them.
mode = jax.make_user_context(default_value=None)
OPTIMIZED = "optimized"  # programs for the CPU get the machine code that users get


class PlannedFor(NamedTuple):
    """The mode of programs that take the path of this GPU, whatever device they run on."""

    gpu: tuple


# These concern only machine code. XLA simplifies, partitions and fuses a program as it always does.
_QUICK_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


@cache
def _known_quick_options():
    """XLA's options come and go, and it refuses one that it does not know."""
    program = jax.jit(lambda x: x + 1).lower(jax.device_put(np.ones(1), jax.devices("cpu")[0]))
    known = {}
    for name, value in _QUICK_OPTIONS.items():
        try:
            program.compile({name: value})
        except jax.errors.JaxRuntimeError:
            continue
        known[name] = value
    return known


@contextmanager
def quick_machine_code():
    """Programs for the CPU compile in a third of the time, unless the mode is OPTIMIZED.

    Most of the tests' programs are small, and run once. JAX has no public way to give options to all those
    of one platform.
    """
    usual, quick = compiler.get_compile_options, _known_quick_options()

    def get_compile_options(*arguments, env_options_overrides=None, backend=None, **keywords):
        if backend is not None and backend.platform == "cpu" and mode.value != OPTIMIZED:
            env_options_overrides = quick | (env_options_overrides or {})
        return usual(*arguments, env_options_overrides=env_options_overrides, backend=backend, **keywords)

    with mock.patch.object(compiler, "get_compile_options", get_compile_options):
        yield
