"""Rules that find each tensor of the canonical tree in a checkpoint.

The canonical tree is unpadded, unfused and independent of any mesh; its names are dotted paths. A model asks for
each tensor by name and shape, so the layers are the only description of what a checkpoint must hold.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

import numpy as np

from jaxinfer_convert.files import CheckpointError
from jaxinfer_convert.tensor import Shape, Source, Tensor, stack

_FLOATS = ("bfloat16", "float16", "float32", "float64")


@dataclass(frozen=True)
class Rule:
    """`target` in the canonical tree is `source` in the checkpoint.

    `{word}` stands for the same run of letters or digits in both names. `{expert}`, in the source alone, stacks one
    tensor for each expert. When several rules fit a target, the first whose source exists is used.
    """

    target: str
    source: str
    transpose: bool = False  # the source has its last two axes swapped
    half: Literal["first", "second", "even", "odd"] | None = None  # of axis 1, where the source fuses two targets

    def source_names(self, target: str, shape: Shape) -> list[str]:
        """The tensors that make `target`; none if this rule is about something else."""
        match = re.fullmatch(re.sub(r"\{(\w+)\}", r"(?P<\1>[^.]+)", self.target.replace(".", r"\.")), target)
        if match is None:
            return []
        count = shape[0] if self._stacks else 1
        return [self.source.format(expert=expert, **match.groupdict()) for expert in range(count)]

    def source_shape(self, shape: Shape) -> Shape:
        if self.half:
            shape = (shape[0], 2 * shape[1], *shape[2:])
        if self.transpose:
            shape = (*shape[:-2], shape[-1], shape[-2])
        return shape[1:] if self._stacks else shape

    def apply(self, sources: Sequence[Tensor]) -> Tensor:
        tensor = stack(sources) if self._stacks else sources[0]
        if self.transpose:
            tensor = tensor.transpose()
        if self.half:
            rows = np.arange(tensor.shape[1])
            first, second = np.split(rows, 2)
            halves = {"first": first, "second": second, "even": rows[::2], "odd": rows[1::2]}
            tensor = tensor.take(halves[self.half], axis=1)
        return tensor

    @property
    def _stacks(self) -> bool:
        return "{expert}" in self.source


@dataclass(frozen=True)
class Drop:
    """Checkpoint tensors that may go unused. In `source`, `*` matches anything, dots included."""

    source: str


Rules = Sequence[Rule | Drop]


class Weights:
    """Hands out the canonical tensors of one checkpoint, and remembers them in `taken`.

    A name that no rule fits is looked up as it is. With no `tensors`, whatever is asked for is handed out, with a
    shape but no contents.
    """

    def __init__(self, tensors: Mapping[str, Source] | None, rules: Rules, origin: str) -> None:
        self.taken: dict[str, Tensor] = {}
        self._tensors = tensors
        self._rules = [rule for rule in rules if isinstance(rule, Rule)]
        self._drops = [rule.source for rule in rules if isinstance(rule, Drop)]
        self._origin = origin

    def take(self, name: str, shape: Shape) -> Tensor:
        choices = [(rule, names) for rule in self._rules if (names := rule.source_names(name, shape))]
        choices = choices or [(Rule(name, name), [name])]
        present = self._tensors or {}
        rule, names = next(((rule, names) for rule, names in choices if any(n in present for n in names)), choices[0])
        self.taken[name] = rule.apply([self._source(source, rule.source_shape(shape)) for source in names])
        return self.taken[name]

    def unused(self) -> list[str]:
        used = {source.name for tensor in self.taken.values() for source in tensor.sources}
        return [name for name in self._tensors or () if name not in used]

    def check_all_used(self) -> None:
        """A tensor that nothing took means that the model is not the one that its config describes."""
        extra = [name for name in self.unused() if not any(fnmatchcase(name, drop) for drop in self._drops)]
        if extra:
            more = f" and {len(extra) - 1} more" if len(extra) > 1 else ""
            raise CheckpointError(f"{self._origin} has the unexpected tensor {extra[0]}{more}; check its config.json")

    def _source(self, name: str, shape: Shape) -> Source:
        if self._tensors is None:
            return Source(shape, np.dtype(np.float32), name)
        if name not in self._tensors:
            raise CheckpointError(f"{self._origin} lacks the tensor {name}, which its config.json calls for")
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise CheckpointError(
                f"{name} in {self._origin} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        if tensor.dtype.name not in _FLOATS:
            raise CheckpointError(f"{name} in {self._origin} has the type {tensor.dtype}; use unquantised weights")
        return tensor
