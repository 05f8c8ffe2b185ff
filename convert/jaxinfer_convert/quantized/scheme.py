"""What a checkpoint's config says of its quantised modules, and the tensors that such a module has."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from jaxinfer_convert.files import CheckpointError
from jaxinfer_convert.quantized.lazy import Kind
from jaxinfer_convert.tensor import Shape, Source

StorageFormat = Literal["plain", "packed", "gptq", "gptq_v2", "awq", "mxfp4"]
"""How codes are stored. `plain` has one a byte, and `packed` is compressed-tensors' `pack-quantized`."""


@dataclass(frozen=True)
class Form:
    storage: StorageFormat
    bits: int
    floating: bool = False  # codes are floats, not integers
    symmetric: bool = True
    columns: int | None = None  # inputs that share a scale; None for all
    rows: int = 1  # outputs that share a scale
    reordered: bool = False  # the inputs of a group are scattered, so a tensor must say where

    @property
    def kind(self) -> Kind:
        """Integers of 2 and 3 bits are held in 4."""
        if self.bits <= 4:
            return "fp4" if self.floating else "int4"
        return "fp8" if self.floating else "int8"


@dataclass(frozen=True)
class Scheme:
    """Regular expressions, matched from the start of a module's path. The first that fits gives its form."""

    forms: tuple[tuple[str, Form | None], ...]  # None leaves it float

    def form(self, name: str) -> Form | None:
        path = name.removesuffix(".weight")
        return next((form for pattern, form in self._compiled if pattern.match(path)), None)

    @cached_property
    def _compiled(self) -> list[tuple[re.Pattern[str], Form | None]]:
        """A skip list can be longer than `re`'s own cache."""
        return [(re.compile(pattern), form) for pattern, form in self.forms]


@dataclass(frozen=True)
class Module:
    """The tensors that stand in for the float weight `name`. It remembers in `used` those that are asked for."""

    name: str
    shape: Shape  # of the float weight
    tensors: Mapping[str, Source]
    origin: str
    used: list[str] = field(default_factory=list)

    @property
    def path(self) -> str:
        return self.name.removesuffix(".weight")

    def part(self, name: str, shapes: Collection[Shape], dtypes: Collection[str]) -> Source:
        """The tensor `name`, which must have one of these shapes and types."""
        if name not in self.tensors:
            raise CheckpointError(f"{self.origin} lacks the tensor {name}, which its quantization_config calls for")
        tensor = self.tensors[name]
        if tensor.shape not in shapes:
            wanted = list(next(iter(shapes)))
            raise self.error(name, f"has the shape {list(tensor.shape)}, but config.json implies {wanted}")
        if tensor.dtype.name not in dtypes:
            raise self.error(name, f"has the type {tensor.dtype}, but config.json implies {next(iter(dtypes))}")
        self.used.append(name)
        return tensor

    def error(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{name} in {self.origin} {problem}")


def is_quantized(name: str, tensors: Mapping[str, Source]) -> bool:
    """Whether the checkpoint has codes or scales in place of the float weight `name`."""
    marks = (f"{name}_{ending}" for ending in ("scale", "scale_inv", "packed", "blocks"))
    return any(mark in tensors for mark in marks) or f"{name.removesuffix('.weight')}.qweight" in tensors
