"""What cuquant adds to a safetensors header: the format's version, the records and the checksums."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from .._api.fields import ARRAYS
from .files import Entry, Stored

VERSION = 3
KEY = "cuquant"
_FIELDS = {"version", "quantized", "crc32"}  # of version 1; version 2 adds "header_crc32"


def encoded(quantized: dict[str, Any], sums: dict[str, int], tensors: Mapping[str, Entry]) -> dict[str, str]:
    contents = {"version": VERSION, "quantized": quantized, "crc32": sums}
    return {KEY: _canonical(contents | {"header_crc32": _header_sum(contents, tensors)})}


def decoded(
    metadata: Mapping[str, str], tensors: Mapping[str, Stored]
) -> tuple[dict[str, Any], dict[str, int]]:
    """The records and the tensors' checksums. A file from elsewhere has neither."""
    if KEY not in metadata:
        for key, text in metadata.items():
            if _parsed(text).keys() >= _FIELDS:  # or it would load as plain arrays, unchecked
                raise ValueError(f"is damaged: its {KEY!r} metadata is under the key {key!r}")
        return {}, {}
    contents = _parsed(metadata[KEY])
    if isinstance(version := contents.get("version"), int) and version > VERSION:
        raise ValueError(
            f"has format version {version}, and this cuquant reads up to {VERSION}: upgrade cuquant"
        )
    if version not in (1, 2, 3) or not _is_well_formed(contents):
        raise ValueError(f"is damaged: its {KEY!r} metadata is not that of any format version")
    if lost := sorted(contents["crc32"].keys() - tensors.keys()):
        raise ValueError(f"is damaged: it lacks the tensor {lost[0]!r}")
    # A checksum counts whatever the version says, since one changed byte can turn that to 1.
    is_checked = version > 1 or "header_crc32" in contents
    if is_checked and contents.pop("header_crc32", None) != _header_sum(contents, tensors):
        raise ValueError("is damaged: its header does not match its checksum")
    return contents["quantized"], contents["crc32"]


def _header_sum(contents: dict[str, Any], tensors: Mapping[str, Entry | Stored]) -> int:
    """Of what the header means, so that a tool may space, order and place the same tensors differently."""
    described = {name: [tensor.dtype, tensor.shape] for name, tensor in tensors.items()}
    return zlib.crc32(_canonical([contents, described]).encode())


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _parsed(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _is_well_formed(contents: dict[str, Any]) -> bool:
    match contents:
        case {"quantized": dict(quantized), "crc32": dict()}:
            return all(map(_lists_its_tensors, quantized.values()))
    return False


def _lists_its_tensors(record: Any) -> bool:
    parts = record.get("tensors") if isinstance(record, dict) else None
    return isinstance(parts, list) and all(part in ARRAYS for part in parts)
