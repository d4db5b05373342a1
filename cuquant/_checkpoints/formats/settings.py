"""A quantization config, read so that every error and warning names its file and its key."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import ModelError
from .keys import HARMLESS, REFUSED


@dataclass(frozen=True)
class Settings:
    where: str  # what a message puts before a key
    values: Mapping[str, Any]
    elsewhere: Mapping[str, str] = field(default_factory=dict)  # the same, for keys from another place
    unknown: dict[str, str] = field(default_factory=dict)  # the place of each such key, here and within

    def place(self, key: str) -> str:
        return self.elsewhere.get(key, self.where) + key

    def refuse(self, key: str, wanted: str) -> ModelError:
        return ModelError(f"{self.place(key)} must be {wanted}, got {self.values.get(key)!r}")

    def check_keys(self, honoured: Collection[str]) -> None:
        """Refuse the keys whose meaning cannot be given, and note those that nobody here knows."""
        for key, value in self.values.items():
            if key in REFUSED:
                if value:
                    raise ModelError(f"{self.place(key)} must be empty, as {REFUSED[key]}")
            elif key not in honoured and key not in HARMLESS:
                self.unknown.setdefault(key, self.place(key))

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def spelling(self, *keys: str) -> str:
        """Find which of a setting's names is in use. Where several are, they must agree."""
        first, *others = [key for key in keys if self.has(key)] or keys[:1]
        for other in others:
            if not is_same(self.values[first], self.values[other]):
                raise self.refuse(other, f"the same as {self.place(first)}, {self.values[first]!r}")
        return first

    def choice(self, key: str, choices: Collection[Any], default: Any = None) -> Any:
        value = self.values[key] if self.has(key) else default
        for choice in choices:
            if is_same(choice, value):
                return choice
        raise self.refuse(key, " or ".join(map(repr, choices)))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.choice(key, [True, False], default))

    def group(self, key: str) -> int | None:
        """Read the width of a group, which is None for a whole row."""
        size = self.values.get(key)
        if type(size) is not int or (size < 1 and size != -1):
            raise self.refuse(key, "a positive integer or -1")
        return None if size == -1 else size

    def block(self, key: str) -> tuple[int, int]:
        match self.values.get(key):
            case [int(rows), int(cols)] if rows > 0 and cols > 0:
                return rows, cols
        raise self.refuse(key, "two positive integers")

    def within(self, key: str) -> "Settings":
        values = self.values.get(key) or {}
        if not isinstance(values, dict):
            raise self.refuse(key, "an object")
        return Settings(f"{self.place(key)}.", values, unknown=self.unknown)

    def entries(self, key: str) -> Iterator["Settings"]:
        """Go through the objects that a key holds, such as one for each layer."""
        named = self.within(key)
        return map(named.within, named.values)

    def with_overrides(self, key: str, honoured: Collection[str]) -> Iterator["Settings"]:
        """Give these settings, and then these as each entry of `key` changes them for some layers."""
        self.check_keys([*honoured, key])
        yield self
        for entry in self.entries(key):
            entry.check_keys(honoured)
            changes = {name: value for name, value in entry.values.items() if value is not None}
            places = dict.fromkeys(changes, entry.where)
            yield replace(self, values={**self.values, **changes}, elsewhere={**self.elsewhere, **places})


def is_same(first: object, second: object) -> bool:
    """Compare two values of a config, whose names may be in either case."""
    return str(first).lower() == str(second).lower()
