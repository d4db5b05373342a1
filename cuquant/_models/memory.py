"""Says how much memory a model or a cache needs when there is too little, and what would fit."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from .._display import size_text
from .._spec import DType
from .config import Config
from .layout import projections
from .runners.base import Runner
from .schemes import Schemes, bytes_of, choose_schemes
from .source import Source

# The scheme and the head to suggest, from the most accurate to the smallest.
_SUGGESTIONS = ("fp8_row", None), ("int4", None), ("int4", "int4")
# Of the free memory. The rest is for a cache, and for a plain layer while it is quantized.
_USABLE_SHARE = 0.9


def weight_bytes(config: Config, schemes: Schemes, dtype: DType) -> int:
    """Count the matrices of a plain model, once it is quantized."""
    table = config.vocabulary, config.hidden
    head = 0 if config.ties_head and not schemes.head else bytes_of(table, schemes.head, dtype)
    in_layers = sum(
        bytes_of(projection.shape, schemes.of(kind, projection), dtype)
        for layer in range(config.layers)
        for kind, projection in projections(config, layer).items()
    )
    return bytes_of(table, None, dtype) + in_layers + head


@contextmanager
def explaining_weights(source: Source, runner: Runner, schemes: Schemes, dtype: DType) -> Iterator[None]:
    """Around loading. Where the sizes are known beforehand, a model that cannot fit is refused at once."""
    config, free = source.config, runner.free_bytes()
    is_quantized = bool(source.files and source.files.is_quantized)
    if runner.decoded_dtype:
        needed = weight_bytes(config, Schemes(), runner.decoded_dtype)
        advice = f"{runner} holds them as {runner.decoded_dtype} in any scheme, so this model needs a GPU"
    elif source.files and is_quantized:
        needed = source.files.nbytes
        advice = _advice(config, free, dtype, "its plain original with ")
    else:
        needed = weight_bytes(config, schemes, dtype)
        # If this much turns out not to fit, the advice must be smaller, however much seemed free.
        advice = _advice(config, min(free or needed, needed), dtype, "")

    room = "" if free is None else f", and {runner} has {size_text(free)} free"
    shortage = MemoryError(f"{source.name}: its weights need {size_text(needed)}{room}; {advice}")
    # Otherwise the source is a mapping, whose weights may be quantized and so smaller than they were counted.
    is_certain = source.files or schemes.layers or runner.decoded_dtype
    if is_certain and free is not None and needed > free:
        raise shortage
    try:
        yield
    except Exception as error:
        if not runner.is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # a notebook keeps them, with the arrays that they hold
        raise shortage from None


def _advice(config: Config, free: int | None, dtype: DType, subject: str) -> str:
    for scheme, head in _SUGGESTIONS:
        size = weight_bytes(config, choose_schemes(config, scheme, head), dtype)
        options = f"scheme={scheme!r}" + (f" and head={head!r}" if head else "")
        if free is None or size <= _USABLE_SHARE * free:
            return f"{subject}{options} would fit, in {size_text(size)}"
    return f"even {subject}{options} would need {size_text(size)}, so shard it over more GPUs with mesh="


@contextmanager
def explaining_cache(runner: Runner, rows: int, length: int) -> Iterator[None]:
    """Around running sequences of this length."""
    try:
        yield
    except Exception as error:
        if not runner.is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)
        tokens = rows * runner.buckets.capacity(rows, length)
        size = size_text(runner.cache_format.bytes_for(runner.config, tokens))
        smaller = "" if runner.cache_format.scheme else ", or halve the cache with cache='fp8_row'"
        raise MemoryError(
            f"{runner} has no room for {rows} x {length} tokens, whose cache alone needs {size}: "
            f"run fewer or shorter sequences at a time{smaller}"
        ) from None
