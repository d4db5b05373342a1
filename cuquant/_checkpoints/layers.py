"""Which tensors convert, and how loaders are told of the rest."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from .._names import matching
from .._storage.files import Stored
from . import kinds
from .config import model_types, values_of
from .errors import ModelError
from .fused import experts_of, fused_sets, stacked_experts
from .structure import block_and_towers, outside_main_blocks, stack_of


def choose(
    tensors: Mapping[str, Stored],
    config: dict[str, Any],
    skip: Sequence[str],
    multiples: tuple[int, int],
    include: Sequence[str] = (),
    aside: Collection[str] = (),
    stacks: Mapping[str, str] | None = None,
) -> tuple[dict[str, str], list[str]]:
    """Give the reason for each tensor that is left, and the modules that loaders must be told to leave.

    `multiples` must divide a weight's rows and its columns.
    `aside` holds the tensors of files that lay beside the model's own.
    `stacks` has the stack that each expert's matrix was cut from, by whose name a pattern finds it too.
    """
    types, vocabularies = model_types(config), set(values_of(config, "vocab_size"))
    heads = kinds.tied_heads(tensors, types)
    skipped = _matches("--skip", skip, [*tensors, *heads], stacks or {})
    included = _matches("--include", include, tensors, stacks or {})
    # A pattern for a whole tower must not take its routers along: those have to be asked for by name.
    named = {name for pattern in include for name in matching(pattern, tensors) if _ends_alike(pattern, name)}

    own = {name: stored.shape for name, stored in tensors.items() if name not in aside}
    weights = {name: shape for name, shape in own.items() if len(shape) == 2 or stacked_experts(name, shape)}
    outside = outside_main_blocks(weights, vocabularies)
    outside |= dict.fromkeys(aside, "in a file beside the model's own")
    left = {}
    for name, stored in tensors.items():
        reason = _not_linear(name, stored, types)
        if name not in named:
            reason = reason or _kept_plain(name, tensors, vocabularies)
        reason = reason or _unfit(stored, multiples) or skipped.get(name)
        if name not in included:
            reason = reason or outside.get(name)
        if reason:
            left[name] = reason

    left, listed = _spread(tensors, left, heads - {_module(name) for name in named})
    towers = [name for name in outside if stack_of(name) and name not in aside]
    return left, sorted(listed | _left_whole(towers, tensors.keys() - left))


def _matches(
    flag: str, patterns: Sequence[str], names: Collection[str], stacks: Mapping[str, str]
) -> dict[str, str]:
    """Find the argument that matches each name."""
    arguments: dict[str, str] = {}
    for pattern in patterns:
        whole_stacks = set(matching(pattern, set(stacks.values())))
        found = matching(pattern, names) + [name for name, stack in stacks.items() if stack in whole_stacks]
        if not found:
            raise ModelError(f"{flag} {pattern}: matches no tensor; --dry-run without it lists their names")
        arguments |= dict.fromkeys(found, f"{flag} {pattern}")
    return arguments


def _ends_alike(pattern: str, name: str) -> bool:
    return _module(pattern.strip(".")).split(".")[-1] == _module(name).split(".")[-1]


def _not_linear(name: str, stored: Stored, types: set[str]) -> str | None:
    if len(stored.shape) < 2:
        return "vector or scalar"
    if stacked_experts(name, stored.shape):
        return "experts stacked in one tensor"
    if not _is_matrix(name, stored):
        return "not a linear layer's weight"
    return kinds.not_linear(_module(name), types)


def _kept_plain(name: str, tensors: Mapping[str, Stored], vocabularies: set[int]) -> str | None:
    is_table = tensors[name].shape[0] in vocabularies and stack_of(name) is None
    return kinds.kept_plain(_module(name), tensors) or ("sized as the vocabulary" if is_table else None)


def _unfit(stored: Stored, multiples: tuple[int, int]) -> str | None:
    if stored.dtype not in ("F16", "BF16", "F32"):
        return f"dtype {stored.dtype}"
    if not all(stored.shape):
        return "empty"
    if any(side % multiple for side, multiple in zip(stored.shape, multiples, strict=True)):
        return f"{'a side' if multiples[0] > 1 else 'the width'} is not a multiple of {multiples[1]}"
    return None


def _is_matrix(name: str, stored: Stored) -> bool:
    return len(stored.shape) == 2 and name.endswith(".weight")


def _module(name: str) -> str:
    return name.removesuffix(".weight")


def _spread(
    tensors: Mapping[str, Stored], left: dict[str, str], heads: set[str]
) -> tuple[dict[str, str], set[str]]:
    """Leaving one layer can force another."""
    matrices = [_module(name) for name, stored in tensors.items() if _is_matrix(name, stored)]
    sets = [{f"{module}.weight" for module in modules} for modules in fused_sets(matrices)]
    while True:
        listed = heads | {module for name in left for module in _modules(name, tensors[name])}
        broken = (name for names in sets if not names.isdisjoint(left) for name in names)
        forced = _named_alike(tensors.keys() - left, listed) | dict.fromkeys(
            broken, "fused with a layer that is left"
        )
        if forced.keys() <= left.keys():
            return {name: left[name] for name in tensors if name in left}, listed
        left = forced | left


def _left_whole(names: Collection[str], converted: Collection[str]) -> set[str]:
    """The blocks and towers around these tensors in which nothing converts.

    transformers splits or renames some layers as it loads them, and then knows them only by what they lie in.
    """
    # SGLang finds a listed name anywhere within a layer's, and transformers at its very end.
    taken = "".join(f".{_module(name)}.\n" for name in converted)
    around = {module for name in names for module in block_and_towers(name)}
    return {module for module in around if f".{module}." not in taken and f"{module}.\n" not in taken}


def _modules(name: str, stored: Stored) -> Iterator[str]:
    """What a loader might convert, unless it is told that this tensor is left."""
    yield from stacked_experts(name, stored.shape)
    if _is_matrix(name, stored):
        yield from kinds.aliases(_module(name))
        experts = experts_of(name)
        if experts:
            yield experts


def _named_alike(names: Collection[str], listed: set[str]) -> dict[str, str]:
    """transformers also leaves a module whose name starts or ends with a listed one."""
    alike = {}
    for name in names:
        module = _module(name)
        starts = (module[: dot.start()] for dot in re.finditer(r"\.", module))
        ends = (module[start:] for start in range(len(module)))
        if not listed.isdisjoint((*starts, *ends)):
            alike[name] = "named like a layer that is left"
    return alike
