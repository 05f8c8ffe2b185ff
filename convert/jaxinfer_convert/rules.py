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
from jaxinfer_convert.quantized import formats
from jaxinfer_convert.quantized.lazy import QuantizedSource
from jaxinfer_convert.quantized.scheme import Module, Scheme, is_quantized
from jaxinfer_convert.tensor import FLOATS, Shape, Source, Tensor, stack


@dataclass(frozen=True)
class Part:
    """Some rows of a fused tensor, whose first axis is runs of these `sizes`, all repeated `repeats` times."""

    sizes: tuple[int, ...]
    index: int  # of the runs that are wanted
    repeats: int = 1

    @property
    def whole(self) -> int:
        return self.repeats * sum(self.sizes)

    @property
    def rows(self) -> np.ndarray:
        start = sum(self.sizes[: self.index])
        return np.arange(self.whole).reshape(self.repeats, -1)[:, start : start + self.sizes[self.index]].ravel()


@dataclass(frozen=True)
class Rule:
    """`target` in the canonical tree is `source` in the checkpoint.

    `{word}` stands for the same run of letters or digits in both names. `{expert}`, in the source alone, stacks one
    tensor for each expert. When several rules fit a target, the first whose source exists is used;
    and of several with that source, the first that fits its shape.
    """

    target: str
    source: str
    transpose: bool = False  # the source has its last two axes swapped
    half: Literal["first", "second", "even", "odd"] | None = None  # of axis 1, where the source fuses two targets
    part: Part | None = None  # of axis 0, where it fuses several

    def source_names(self, target: str, shape: Shape) -> list[str]:
        """The tensors that make `target`; none if this rule is about something else."""
        match = re.fullmatch(re.sub(r"\{(\w+)\}", r"(?P<\1>[^.]+)", self.target.replace(".", r"\.")), target)
        if match is None:
            return []
        count = shape[0] if self._stacks else 1
        return [self.source.format(expert=expert, **match.groupdict()) for expert in range(count)]

    def source_shape(self, shape: Shape) -> Shape:
        if self.part:
            shape = (self.part.whole, *shape[1:])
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
        return tensor.take(self.part.rows, axis=0) if self.part else tensor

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
    shape but no contents. Which modules are quantised is for the tensors to say, and how for the `scheme`.
    """

    def __init__(
        self, tensors: Mapping[str, Source] | None, rules: Rules, origin: str, scheme: Scheme | None = None
    ) -> None:
        self.taken: dict[str, Tensor] = {}
        self._tensors = tensors
        self._rules = [rule for rule in rules if isinstance(rule, Rule)]
        self._drops = [rule.source for rule in rules if isinstance(rule, Drop)]
        self._origin = origin
        self._scheme = scheme

    def take(self, name: str, shape: Shape) -> Tensor:
        choices = self.choices(name, shape)
        rule, names = next(((rule, names) for rule, names in choices if any(map(self.stores, names))), choices[0])
        if self._tensors and (stored := self._tensors.get(names[0])):
            rule = next((r for r, own in choices if own == names and r.source_shape(shape) == stored.shape), rule)
        sources = [self._source(source, rule.source_shape(shape), rule.transpose) for source in names]
        self.taken[name] = rule.apply(sources)
        return self.taken[name]

    def has(self, name: str, shape: Shape) -> bool:
        return any(self.stores(source) for _, sources in self.choices(name, shape) for source in sources)

    def forms(self, name: str, shape: Shape) -> list[Tensor]:
        """Each way in which a checkpoint may hold a canonical tensor, in the rules' order. These have no contents."""
        return [
            rule.apply([Source(rule.source_shape(shape), np.dtype(np.float32), source) for source in sources])
            for rule, sources in self.choices(name, shape)
        ]

    def drops(self, name: str) -> bool:
        return any(fnmatchcase(name, drop) for drop in self._drops)

    def find(self, name: str) -> Source | None:
        """Take a tensor that the checkpoint need not have, in whatever shape and type it is stored."""
        for _, (source,) in self.choices(name, ()):
            if self._tensors and source in self._tensors:
                self.taken[name] = self._tensors[source]
                return self._tensors[source]
        return None

    def unused(self) -> list[str]:
        sources = [source for tensor in self.taken.values() for source in tensor.sources]
        used = {source.name for source in sources}
        used.update(name for source in sources if isinstance(source, QuantizedSource) for name in source.stored)
        return [name for name in self._tensors or () if name not in used]

    def check_all_used(self) -> None:
        """A tensor that nothing took means that the model is not the one that its config describes."""
        extra = [name for name in self.unused() if not self.drops(name)]
        if self._scheme and self._tensors:
            extra = [name for name in extra if not formats.is_spare(name, self._tensors)]
        if extra:
            more = f" and {len(extra) - 1} more" if len(extra) > 1 else ""
            raise CheckpointError(f"{self._origin} has the unexpected tensor {extra[0]}{more}; check its config.json")

    def choices(self, name: str, shape: Shape) -> list[tuple[Rule, list[str]]]:
        """Each rule that fits `name`, with the tensors that it would make it from."""
        choices = [(rule, names) for rule in self._rules if (names := rule.source_names(name, shape))]
        return choices or [(Rule(name, name), [name])]

    def stores(self, name: str) -> bool:
        return self._tensors is not None and (name in self._tensors or is_quantized(name, self._tensors))

    def _source(self, name: str, shape: Shape, transposed: bool) -> Source:
        form = self._scheme.form(name) if self._scheme and len(shape) > 1 else None
        if self._tensors is None:
            return formats.imagine(name, shape, form) if form else Source(shape, np.dtype(np.float32), name)
        if is_quantized(name, self._tensors):
            module = Module(name, shape, self._tensors, self._origin)
            if form is None:
                why = "its quantization_config leaves it float" if self._scheme else "it has no quantization_config"
                raise module.error(module.path, f"is quantised, but {why}; check its config.json")
            return formats.read(module, form, transposed)
        if name not in self._tensors:
            raise CheckpointError(f"{self._origin} lacks the tensor {name}, which its config.json calls for")
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise CheckpointError(
                f"{name} in {self._origin} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}"
            )
        if tensor.dtype.name not in FLOATS:
            raise CheckpointError(f"{name} in {self._origin} has the type {tensor.dtype}, and no scales to go with it")
        return tensor
