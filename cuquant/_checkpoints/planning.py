"""Works out a conversion from the headers alone."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from .._formats.schemes import Scheme, element_of, widest_side
from .._names import matching
from . import formats, loaders
from .config import DTYPE_KEYS, model_types
from .conversion import Conversion
from .errors import Warn
from .formats import declarations
from .formats.base import Writer
from .formats.compressed_writer import CompressedWriter
from .formats.gpt_oss import GptOssWriter
from .layers import choose
from .options import Options
from .source import Source
from .stacks import DOWN, GATE_UP
from .written import Written

_GROUP_SIZES = 128, 64, 32  # those that every server's kernels take, the smallest model first
_ANY_SHAPE = 1, 1


def plan_for(source: Source, options: Options, warn: Warn) -> Conversion:
    writer = formats.writer_for(options.scheme)
    plan = _with_stacks(source, options, writer) if writer else _to_bfloat16(source, options)
    for pattern in options.include:
        names = matching(pattern, plan.source.tensors)
        if names and plan.left.keys() >= set(names):
            warn(f"--include {pattern}: converts nothing ({plan.reasons(names)})")
    return plan


def _with_stacks(source: Source, options: Options, writer: Writer) -> Conversion:
    """Convert stacked experts too, unless a loader would then give wrong values."""
    if "gpt_oss" in model_types(source.config):
        return _of_gpt_oss(source, options, writer)
    split_source = source.with_stacks_split()
    split = _quantized(split_source, options, writer)
    converts_experts = not split_source.experts.keys() <= split.left.keys()
    if not split_source.experts or (converts_experts and not split.misreadings):
        return split
    # A pattern may name a single expert, which the stacks do not have.
    skip = [pattern for pattern in options.skip if _is_known_when_stacked(pattern, split_source)]
    include = [pattern for pattern in options.include if _is_known_when_stacked(pattern, split_source)]
    stacked = _quantized(source, options._replace(skip=skip, include=include), writer)
    if stacked.misreadings:
        return split
    if not converts_experts:
        return stacked._replace(advice=split.advice)
    advice = f"{split.loader_flag} would take the stacked experts too, but {split.misreadings[0]}"
    return stacked._replace(advice=[*stacked.advice, advice])


def _is_known_when_stacked(pattern: str, split_source: Source) -> bool:
    stored = split_source.checkpoint.tensors
    return bool(matching(pattern, stored)) or not matching(pattern, split_source.experts)


def _of_gpt_oss(source: Source, options: Options, writer: Writer) -> Conversion:
    """Loaders read its experts in one format of their own, which leaves all other layers plain."""
    usual = _quantized(source, options, writer)
    own_writer = GptOssWriter()
    stacks = {name: stored for name, stored in source.tensors.items() if name.endswith((GATE_UP, DOWN))}
    is_skipped = any(matching(pattern, stacks) for pattern in options.skip)
    if is_skipped or not stacks or not all(map(own_writer.takes, stacks.values())):
        return usual
    if writer.scheme != own_writer.scheme:
        return usual._replace(advice=[*usual.advice, "--scheme mxfp4 would take the stacked experts"])
    reason = "gpt-oss's format holds only experts"
    left = {name: usual.left.get(name, reason) for name in source.tensors if name not in stacks}
    config = usual.config | {"quantization_config": own_writer.settings([], [])}
    return Conversion(source, options, own_writer, config, left, usual.shards)


def _quantized(source: Source, options: Options, writer: Writer) -> Conversion:
    left_in_any_shape, _ = _choose(source, options, _ANY_SHAPE)
    widths = {name: x.shape[1] for name, x in source.tensors.items() if name not in left_in_any_shape}
    if options.scheme in ("int4", "uint4"):
        writer = CompressedWriter(in_fitting_groups(writer.scheme, widths.values()))
    left, modules = _choose(source, options, writer.multiples)

    converted = [name.removesuffix(".weight") for name in source.tensors if name not in left]
    config = _plain_config(source.config)
    config["quantization_config"] = writer.settings(modules, converted)
    advice = _advice_on_shapes(writer.scheme, [width for name, width in widths.items() if name in left])
    limits = loaders.limits(Written.of(writer.scheme, config, source.tensors, left, bool(source.experts)))
    if any(limit.effect is loaders.Effect.DEQUANTIZES for limit in limits):
        config["quantization_config"]["dequantize"] = True
    return Conversion(source, options, writer, config, left, source.shards(), advice, limits)


def _choose(source: Source, options: Options, multiples: tuple[int, int]) -> tuple[dict[str, str], list[str]]:
    aside = {name for name, stored in source.tensors.items() if stored.file in source.side_files}
    stacks = {name: matrix.stack for name, matrix in source.experts.items()}
    config = source.config
    return choose(source.tensors, config, options.skip, multiples, options.include, aside, stacks)


def in_fitting_groups(scheme: Scheme, widths: Collection[int]) -> Scheme:
    """Take the largest group that fits all layers or, where none does, as many as any."""
    size = max(_GROUP_SIZES, key=lambda size: sum(width % size == 0 for width in widths))
    return replace(scheme, block=(1, size))


def _advice_on_shapes(scheme: Scheme, widths: Collection[int]) -> list[str]:
    """Name the flag that would take the layers of these widths, which are left only for their shape."""
    if not widths:
        return []
    group, element = widest_side(math.gcd(*widths)), element_of(scheme)
    if element.per_byte == 1 or group == 1:
        flag = "--scheme fp8_row"
    else:
        flag = f"--group-size {group}" if element.is_integer else "--scheme nvfp4"
    return [f"{flag} would take the {len(widths)} left for their shape"]


def _to_bfloat16(source: Source, options: Options) -> Conversion:
    """No model mixes the two 16-bit dtypes, while some keep a few tensors in float32."""
    reasons, _ = _choose(source, options, _ANY_SHAPE)
    left = {}
    for name, stored in source.tensors.items():
        is_done = stored.dtype == "BF16" and not source.is_rewritten(name)
        reason = reasons.get(name) or ("bfloat16 already" if is_done else "")
        is_half = stored.dtype == "F16" and stored.size and name.endswith(("weight", ".bias", GATE_UP, DOWN))
        must_convert = source.is_quantized(name) or (is_half and not reason.startswith("--skip"))
        if reason and not must_convert:
            left[name] = reason
    config = _plain_config(source.config, dtype="bfloat16")
    limits = loaders.limits(Written.of(None, config, source.tensors, left, has_split_stacks=False))
    return Conversion(source, options, None, config, left, source.shards(), limits=limits)


def _plain_config(
    config: Mapping[str, Any], dtype: str | None = None, is_part: bool = False
) -> dict[str, Any]:
    """Copy a config without its quantization, and perhaps with another dtype."""
    plain: dict[str, Any] = {}
    for key, value in config.items():
        # transformers_weights names a file, and the new ones have the usual names.
        if key == "transformers_weights" or (key in declarations.KEYS and value):
            continue
        if isinstance(value, dict) and not is_part:
            plain[key] = _plain_config(value, dtype, is_part=True)
        else:
            plain[key] = dtype if dtype and key in DTYPE_KEYS else value
    return plain
