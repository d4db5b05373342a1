"""The formats of quantized checkpoints: which one a model declares, and which one a scheme is written in."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..._checks import check_choice
from ..._formats.schemes import SCHEMES, Scheme
from . import auto_round, awq, block_fp8, compressed_tensors, compressed_writer, gpt_oss, gptq, modelopt
from .base import Format, Writer
from .declarations import declared, method_of
from .settings import Settings

# By quant_method.
_READERS: dict[str, Callable[[Settings], Format]] = {
    "fp8": block_fp8.read_format,
    "compressed-tensors": compressed_tensors.read_format,
    "mxfp4": gpt_oss.read_format,
    "modelopt": modelopt.read_format,
    "gptq": gptq.read_format,
    "awq": awq.read_format,
    "auto-round": auto_round.read_format,
}
WRITTEN_NAMES = "fp8_block", "fp8_row", "int8_row", "int4", "uint4", "nvfp4", "mxfp4", "bfloat16"


def format_in(folder: Path, config: dict[str, Any]) -> Format | None:
    """Read the format that a model declares, and refuse it if its settings cannot be honoured."""
    settings = declared(folder, config)
    if settings is None:
        return None
    method = settings.choice("quant_method", _READERS, method_of(settings))
    format = _READERS[method](settings)
    return format._replace(method=method, unknown_keys=list(settings.unknown.values()))


def writer_for(scheme: str | Scheme) -> Writer | None:
    """Choose the format of a scheme. Plain bfloat16 needs none."""
    if not isinstance(scheme, Scheme):
        check_choice("scheme, unless it is a Scheme,", scheme, WRITTEN_NAMES)
        if scheme == "bfloat16":
            return None
        scheme = SCHEMES[scheme]
    if scheme in block_fp8.WRITTEN:
        return block_fp8.BlockFP8Writer(scheme)
    if scheme in compressed_writer.WRITTEN:
        return compressed_writer.CompressedWriter(scheme)
    raise ValueError(
        f"scheme must be among {WRITTEN_NAMES}, int4 or uint4 in other groups, "
        f"or fp8_block with scale='pow2', got {scheme}"
    )
