"""Each back end's way to run the model: NumPy calls it, CuPy replays a graph of it, and JAX jits it."""

from typing import Any

from ..._backends.moves import name_of
from ..caches import CacheFormat
from ..config import Config
from .base import Runner
from .host import HostRunner


def runner_for(xp: Any, config: Config, cache: CacheFormat, mesh: Any) -> Runner:
    if name_of(xp) == "jax.numpy":
        from .sharded import ShardedRunner
        from .xla import XlaRunner

        return XlaRunner(config, cache) if mesh is None else ShardedRunner(config, cache, mesh)
    if mesh is not None:
        raise ValueError(f"mesh needs the namespace jax.numpy, got {name_of(xp)}")
    if name_of(xp) == "cupy":
        from .cuda import CudaRunner

        return CudaRunner(config, cache)
    return HostRunner(config, cache)
