"""The formats of quantized checkpoints: which one a model declares, and which one a scheme is written in."""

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


def declared(folder: Path, config: dict[str, Any]) -> Settings | None:
    """In the configuration of a model or of a part of it, or else in a file that only one tool writes."""
    for part in config, *config.values():
        for key in KEYS:
            if isinstance(part, dict) and part.get(key):
                return Settings(f"{folder / CONFIG}: ", part).within(key)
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
