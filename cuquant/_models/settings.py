"""Reads the values of a config.json, and names the setting whenever one cannot be used."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from .._checkpoints.errors import ModelError


class Settings:
    """One object of the config. A setting that is null counts as one that is missing."""

    def __init__(self, values: Any, prefix: str = "") -> None:
        if not isinstance(values, Mapping):
            raise ModelError(f"config.json: {prefix.rstrip('.') or 'it'} must be an object, got {values!r}")
        self.values = {key: value for key, value in values.items() if value is not None}
        self._prefix = prefix

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def refuse(self, key: str, rule: str) -> ModelError:
        found = f"got {self.values[key]!r}" if key in self else "and is missing"
        return ModelError(f"config.json: {self._prefix}{key} {rule}, {found}")

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.refuse(key, f"must be an integer from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value: Any = self.values.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.refuse(key, "must be a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.values.get(key, default)
        if value not in (True, False):
            raise self.refuse(key, "must be true or false")
        return bool(value)

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.values.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.refuse(key, f"must be one of {', '.join(choices)}")
        return value

    def listed(self, key: str) -> list[Any]:
        value = self.values.get(key, [])
        if not isinstance(value, list | tuple):
            raise self.refuse(key, "must be a list")
        return list(value)
