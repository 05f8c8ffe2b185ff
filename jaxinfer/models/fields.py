"""The values of a config.json, read with their types checked."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxinfer_convert import CheckpointError, read_json


@dataclass(frozen=True)
class Fields:
    """A reader's `default` stands in for a key that is absent or null; without one, the key is required."""

    values: Mapping[str, Any]
    path: Path

    @classmethod
    def read(cls, path: Path) -> "Fields":
        return cls(read_json(path), path)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, **defaults: Any) -> "Fields":
        """Fill in absent keys. A null stays, since it often means "off"."""
        return Fields({**defaults, **self.values}, self.path)

    def spelling(self, *keys: str) -> str:
        """Whichever of several names for one value the file uses."""
        return next((key for key in keys if key in self), keys[0])

    def size(self, key: str, default: int | None = None) -> int:
        return int(self._get(key, default, "a positive integer", lambda value: _is_integer(value) and value > 0))

    def count(self, key: str, default: int = 0) -> int:
        return int(self._get(key, default, "an integer, 0 or more", lambda value: _is_integer(value) and value >= 0))

    def integer(self, key: str, default: int) -> int:
        return int(self._get(key, default, "an integer", _is_integer))

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number. A default of 0 means "off", and then the file may say 0 too."""
        kind = "a positive number"
        return float(self._get(key, default, kind, lambda value: _is_number(value) and (value > 0 or value == default)))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._get(key, default, "true or false", lambda value: value in (True, False)))

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        kind = f"one of the supported values: {', '.join(choices)}"
        return self._get(key, default, kind, lambda value: isinstance(value, str) and value in choices)

    def numbers(self, key: str, default: tuple[float, ...] = ()) -> tuple[float, ...]:
        kind = "a list of numbers"
        return tuple(self._get(key, default, kind, lambda value: type(value) is list and all(map(_is_number, value))))

    def texts(self, key: str) -> tuple[str, ...]:
        kind = "a list of strings"
        return tuple(self._get(key, (), kind, lambda value: type(value) is list and all(type(v) is str for v in value)))

    def layers_of_kind(self, key: str, kind: object, other: object, layers: int) -> frozenset[int]:
        """From a list that says of each layer whether it is of that kind or of the other."""
        listed = self.values.get(key)
        if type(listed) is not list or len(listed) != layers or any(each not in (kind, other) for each in listed):
            raise self.error(f"{key} must list {other} or {kind} for each of {layers} layers")
        return frozenset(index for index, each in enumerate(listed) if each == kind)

    def with_values(self, **values: Any) -> "Fields":
        return Fields({**self.values, **values}, self.path)

    def text_model(self) -> "Fields":
        """A multimodal model keeps its decoder's values one level down."""
        return self.section("text_config") if "text_config" in self else self

    def section(self, key: str) -> "Fields":
        return Fields(self._get(key, {}, "an object", lambda value: isinstance(value, dict)), self.path)

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {problem}")

    def _get(self, key: str, default: Any, kind: str, valid: Callable[[Any], bool]) -> Any:
        if key not in self:
            if default is None:
                raise self.error(f"{key} is missing")
            return default
        if not valid(self.values[key]):
            raise self.error(f"{key} is {self.values[key]!r}, but must be {kind}")
        return self.values[key]


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_integer(value: Any) -> bool:
    return _is_number(value) and value == int(value)
