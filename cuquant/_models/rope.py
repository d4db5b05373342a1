"""The frequencies of the rotary embedding, and the ways of stretching them over a longer context."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._spec import Array
from .settings import Settings


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # radians a position, for each pair of a head's values
    amplitude: float  # multiplies every cosine and sine
    context: int  # the longest sequence


def read_rope(config: Settings, head_width: int) -> Rope:
    """Newer configs have `rope_parameters`, and older ones `rope_theta` beside `rope_scaling`."""
    section = "rope_parameters" if config.values.get("rope_parameters") else "rope_scaling"
    own = Settings(config.values.get(section, {}), f"{section}.").values
    older = Settings(config.values.get("rope_scaling", {}), "rope_scaling.").values
    if not older.items() <= ({"type": own.get("rope_type")} | own).items():
        raise config.refuse("rope_scaling", "must not contradict rope_parameters")
    context = config.count("max_position_embeddings")
    inherited = {
        "rope_theta": config.values.get("rope_theta", 10000.0),
        "rope_type": own.get("type", "default"),
        "original_max_position_embeddings": config.values.get("original_max_position_embeddings", context),
    }
    settings = Settings(inherited | own, f"{section}.")
    stretch = _STRETCHES[settings.choice("rope_type", _STRETCHES)]
    for key in sorted(own.keys() - _KNOWN_KEYS):
        raise settings.refuse(key, "is not implemented")
    if settings.number("partial_rotary_factor", 1) != 1:
        raise settings.refuse("partial_rotary_factor", "is only implemented as 1")
    frequencies = settings.number("rope_theta") ** -(np.arange(0, head_width, 2) / head_width)
    return stretch(settings, frequencies, context)


def _default(settings: Settings, frequencies: Array, context: int) -> Rope:
    return Rope(tuple(frequencies), 1.0, context)


def _linear(settings: Settings, frequencies: Array, context: int) -> Rope:
    return Rope(tuple(frequencies / settings.number("factor")), 1.0, context)


def _llama3(settings: Settings, frequencies: Array, context: int) -> Rope:
    """Waves that turn only a few times within the original context are slowed, and fast ones are kept."""
    turns = frequencies * settings.count("original_max_position_embeddings") / (2 * math.pi)
    few, many = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    slowing = np.interp(turns, [few, many], [1 / settings.number("factor"), 1])
    return Rope(tuple(frequencies * slowing), 1.0, context)


def _yarn(settings: Settings, frequencies: Array, context: int) -> Rope:
    """As `_llama3`, but the ramp between the two is linear in the pair's index, and scores are sharpened."""
    original = settings.count("original_max_position_embeddings")
    factor, pairs = settings.number("factor", context / original), len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times)) / math.log(settings.number("rope_theta"))

    fast = pair_that_turns(settings.number("beta_fast", 32))
    slow = pair_that_turns(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    ramp = np.clip((np.arange(pairs) - fast) / (slow - fast or 1e-3), 0, 1)
    stretched = frequencies * (1 - ramp + ramp / factor)
    # Qwen's instructions add YaRN to a config and leave its max_position_embeddings as it was.
    return Rope(tuple(stretched), _yarn_amplitude(settings, factor), max(context, int(factor * original)))


def _yarn_amplitude(settings: Settings, factor: float) -> float:
    def amplitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if "attention_factor" in settings:
        return settings.number("attention_factor")
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        return amplitude(settings.number("mscale")) / amplitude(settings.number("mscale_all_dim"))
    return amplitude(1)


_STRETCHES: dict[str, Callable[[Settings, Array, int], Rope]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
_KNOWN_KEYS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor"),
    *("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim", "finetuned"),
}
