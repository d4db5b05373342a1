"""What a model's config.json says, apart from its quantization."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._formats.dtypes import BFLOAT16, FLOAT16, FLOAT32
from .._spec import DType
from .._storage.files import DTYPES, Stored
from .contents import CONFIG, read_json

DTYPE_KEYS = "dtype", "torch_dtype"
_DTYPES_BY_NAME = {
    **dict.fromkeys(("float16", "fp16", "half"), FLOAT16),
    **dict.fromkeys(("bfloat16", "bf16"), BFLOAT16),
    **dict.fromkeys(("float32", "fp32", "float"), FLOAT32),
}


def read_config(folder: Path) -> dict[str, Any]:
    return read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}


def sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """List the model's own settings, then those of its parts, such as `text_config`."""
    return [section for section in (config, *config.values()) if isinstance(section, dict)]


def values_of(config: dict[str, Any], key: str) -> Iterator[Any]:
    """Find a key's strings and integers at any depth."""
    for name, value in config.items():
        if isinstance(value, dict):
            yield from values_of(value, key)
        elif name == key and isinstance(value, str | int):
            yield value


def model_types(config: dict[str, Any]) -> set[str]:
    """Collect the `model_type` of the model and of each of its parts."""
    return set(map(str, values_of(config, "model_type")))


def stated_dtype(config: dict[str, Any]) -> DType | None:
    for section in sections(config):
        for key in DTYPE_KEYS:
            name = str(section.get(key)).lower().removeprefix("torch.")
            if name in _DTYPES_BY_NAME:
                return _DTYPES_BY_NAME[name]
    return None


def model_dtype(config: dict[str, Any], tensors: Mapping[str, Stored]) -> DType:
    """Take the dtype that the config names or, failing that, the one that most of the floats have."""
    if (stated := stated_dtype(config)) is not None:
        return stated
    sizes: Counter[str] = Counter()
    for name, stored in tensors.items():
        # Scales and norms are often float32 in a model of 16 bits.
        is_wide_matrix = stored.dtype == "F32" and len(stored.shape) > 1 and name.endswith(".weight")
        if stored.dtype in ("F16", "BF16") or is_wide_matrix:
            sizes[stored.dtype] += stored.size
    return DTYPES[max(sizes, key=sizes.__getitem__, default="BF16")]
