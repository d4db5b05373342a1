"""The formats of quantized checkpoints: which one a model declares, and which one a scheme is written in."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..._checks import check_choice
from ..._formats.schemes import SCHEMES, Scheme
from ..contents import CONFIG, SETTINGS_FILES, read_json
from .awq import Awq
from .base import Reader, Settings, Writer
from .block_fp8 import BlockFP8
from .compressed_groups import Group
from .compressed_tensors import WRITTEN, CompressedTensors
from .gpt_oss import GptOss
from .gptq import Gptq
from .modelopt import ModelOpt

_READERS: list[type[Reader]] = [BlockFP8, CompressedTensors, GptOss, ModelOpt, Gptq, Awq]
WRITTEN_NAMES = "fp8_block", "fp8_row", "int8_row", "int4", "uint4", "nvfp4", "mxfp4", "bfloat16"
KEYS = "quantization_config", "compression_config", "quantization"


def mentions(config: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Each key that speaks of quantization, with the settings of the model or part that has it."""
    parts = (part for part in (config, *config.values()) if isinstance(part, dict))
    return ((part, key) for part in parts for key in KEYS if part.get(key))


def declared(folder: Path, config: dict[str, Any]) -> Settings | None:
    """In the configuration, or else in a file that only one tool writes."""
    for part, key in mentions(config):
        if isinstance(part[key], dict) and part[key].keys() & {"quant_method", "quant_algo"}:
            return Settings(f"{folder / CONFIG}: {key}.", part[key])
    for name, method in SETTINGS_FILES.items():
        if (folder / name).is_file():
            return Settings(f"{folder / name}: ", {"quant_method": method} | read_json(folder / name))
    return None


def reader_for(settings: Settings) -> Reader:
    readers = {reader.METHOD: reader for reader in _READERS}
    method = settings.choice("quant_method", readers, "modelopt" if "quant_algo" in settings.values else None)
    return readers[method].of(settings)


def writer_for(scheme: str | Scheme) -> Writer | None:
    """None for bfloat16."""
    if not isinstance(scheme, Scheme):
        check_choice("scheme, unless it is a Scheme,", scheme, WRITTEN_NAMES)
        if scheme not in SCHEMES:
            return None
        scheme = SCHEMES[scheme]
    if scheme == BlockFP8.scheme:
        return BlockFP8()
    if scheme not in WRITTEN:
        raise ValueError(
            f"scheme must be among {WRITTEN_NAMES}, or int4 or uint4 in other groups, got {scheme}"
        )
    return CompressedTensors([Group.for_scheme(scheme)])
