"""Which files of a model hold its weights, and which go with them, in a folder or a repository alike."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path, PureWindowsPath
from typing import Any

from .errors import ModelError

WEIGHTS, INDEX = ".safetensors", ".safetensors.index.json"
PICKLES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")
_OTHER_WEIGHTS = (
    *(".ggml", ".gguf", ".h5", ".keras", ".mlmodel", ".msgpack", ".nemo", ".npy", ".npz"),
    *(".onnx", ".onnx.data", ".onnx_data", ".ot", ".pb", ".pdparams", ".tflite"),
)
NO_PICKLES = "cuquant never unpickles, since that can run code; convert to safetensors"
CONFIG = "config.json"
# Where older versions of these tools declare their format.
SETTINGS_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}

# Numbered folders, such as 1_Pooling, are those of sentence-transformers.
_COMPANION = re.compile(
    r"[^/]+\.(json|txt|md|jinja|py|yaml|model|tiktoken|spm|vocab|bpe|codes|tokenizer)"
    r"|(tokenizer|(?i:licen[cs]e|notice))[^/]*"
    r"|(additional_chat_templates|\d+_\w+)/[^/]+\.(jinja|json|safetensors)"
)
# The same weights again, under Mistral's names or in another precision.
_SECOND_COPY = re.compile(r"consolidated|model\.(bf|fp)\d+\b")


def files_within(folder: Path) -> list[str]:
    """To one level of subfolders."""
    return sorted(file.relative_to(folder).as_posix() for file in (*folder.iterdir(), *folder.glob("*/*")))


def is_companion(name: str) -> bool:
    """Whether a copy of the model needs this file beside its weights."""
    return bool(_COMPANION.fullmatch(name)) and not name.startswith(".") and ".index." not in name


def is_weights(name: str) -> bool:
    return name.endswith((WEIGHTS, *PICKLES, *_OTHER_WEIGHTS))


def side_files(files: Collection[str], own: Collection[str]) -> list[str]:
    """Files beside a model's own that may hold more of it, such as the layers that predict further tokens."""
    top = (name for name in files if "/" not in name and not name.startswith(".") and name.endswith(WEIGHTS))
    return sorted(name for name in top if not (name in own or is_companion(name) or _SECOND_COPY.match(name)))


def read_json(file: Path) -> dict[str, Any]:
    try:
        document = json.loads(file.read_bytes())  # as bytes, so that a byte order mark is understood
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file}: is cut short, or is not JSON ({error})") from None
    if not isinstance(document, dict):
        raise ModelError(f"{file}: is not a JSON object")
    return document


def choose_files(model: str, files: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    """One index, or the weight files themselves, out of the paths within a model."""
    top = sorted(name for name in files if "/" not in name and not name.startswith("."))
    # The usual names come first, because some models keep a second copy of their weights beside them.
    lone, index = f"model{WEIGHTS}", f"model{INDEX}"
    if index in top and (lone not in top or lone in _shards(fetch(index))):
        return [index]
    if lone in top:
        return [lone]
    if indexes := [name for name in top if name.endswith(INDEX)]:
        if len(indexes) > 1:
            raise ModelError(f"{model}: has several indexes ({', '.join(indexes)}); give the path of one")
        return indexes
    if weights := [name for name in top if name.endswith(WEIGHTS)]:
        check_numbered_shards(model, weights)
        return weights

    if nested := sorted(name for name in files if "/" in name and name.endswith(WEIGHTS)):
        raise ModelError(f"{model}: has weights only in subfolders, as {nested[0]}; give the path of one")
    if pickles := [name for name in top if name.endswith(PICKLES)]:
        raise ModelError(f"{model}: has only pickle weights ({pickles[0]}): {NO_PICKLES}")
    raise ModelError(f"{model}: has no {WEIGHTS} files")


def read_index(index: Path) -> dict[str, str]:
    """The shard of each tensor, as a path within the index's folder."""
    shard_of = read_json(index).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise ModelError(f"{index}: has no weight_map of file names")
    for shard in sorted(set(shard_of.values())):
        # By name and not by resolve(): a snapshot in Hugging Face's cache is made of links that lead out.
        path = PureWindowsPath(shard)  # which knows both separators, and drives
        if path.anchor or ".." in path.parts:
            raise ModelError(f"{index}: names {shard}, which is outside its folder")
        if not shard.endswith(WEIGHTS):
            raise ModelError(f"{index}: names {shard}, which is not a {WEIGHTS} file")
    return shard_of


def _shards(index: Path) -> set[str]:
    return {PureWindowsPath(shard).as_posix() for shard in read_index(index).values()}


def check_whole(model: str, file: Path) -> None:
    """One shard of several would pass for a whole model."""
    check_numbered_shards(model, [file.name])
    for index in sorted(file.parent.glob(f"[!.]*{INDEX}")):
        if {file.name} < _shards(index):
            raise ModelError(f"{model}: is only one of the shards that {index.name} names; give the index")


def check_numbered_shards(model: str, weights: list[str]) -> None:
    """With no index, only the names can show that a shard is missing."""
    shards = (re.fullmatch(r"(.+)-\d+-of-(\d+)\.safetensors", name) for name in weights)
    for (stem, count), found in Counter(shard.groups() for shard in shards if shard).items():
        if found < int(count):
            raise ModelError(f"{model}: has only {found} of the shards {stem}-*-of-{count}{WEIGHTS}")
