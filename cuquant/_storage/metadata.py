"""What cuquant adds to a safetensors header: the format's version, the records, checksums and tree."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._api.fields import ARRAYS
from .files import Entry, Stored

VERSION = 4
_FLAT_VERSION = 3  # which is version 4 with no tree and no folding
KEY = "cuquant"
_FIELDS = {"version", "quantized", "crc32"}  # of version 1; version 2 adds "header_crc32", and 4 "tree"


class Contents(NamedTuple):
    """A file from elsewhere has none of these."""

    records: dict[str, Any]
    checksums: dict[str, int]  # of the tensors
    outline: Any = None  # of the tree, unless that is a dictionary of the arrays by their names


def encoded(contents: Contents, tensors: Mapping[str, Entry]) -> dict[str, str]:
    fields = {"version": _FLAT_VERSION, "quantized": contents.records, "crc32": contents.checksums}
    if contents.outline is not None or any("folding" in record for record in contents.records.values()):
        fields |= {"version": VERSION, "tree": contents.outline}
    return {KEY: _canonical(fields | {"header_crc32": _header_sum(fields, tensors)})}


def decoded(metadata: Mapping[str, str], tensors: Mapping[str, Stored]) -> Contents:
    if KEY not in metadata:
        for key, text in metadata.items():
            if _parsed(text).keys() >= _FIELDS:  # or it would load as plain arrays, unchecked
                raise ValueError(f"is damaged: its {KEY!r} metadata is under the key {key!r}")
        return Contents({}, {})
    contents = _parsed(metadata[KEY])
    if isinstance(version := contents.get("version"), int) and version > VERSION:
        raise ValueError(
            f"has format version {version}, and this cuquant reads up to {VERSION}: upgrade cuquant"
        )
    if version not in (1, 2, 3, 4) or not _is_well_formed(contents):
        raise ValueError(f"is damaged: its {KEY!r} metadata is not that of any format version")
    if lost := sorted(contents["crc32"].keys() - tensors.keys()):
        raise ValueError(f"is damaged: it lacks the tensor {lost[0]!r}")
    # A checksum counts whatever the version says, since one changed byte can turn that to 1.
    is_checked = version > 1 or "header_crc32" in contents
    if is_checked and contents.pop("header_crc32", None) != _header_sum(contents, tensors):
        raise ValueError("is damaged: its header does not match its checksum")
    return Contents(contents["quantized"], contents["crc32"], contents.get("tree"))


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
