"""An adapter merged into its base, lazily and in float32."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jaxinfer_convert.peft import Change, Peft
from jaxinfer_convert.quantized.lazy import as_quantized
from jaxinfer_convert.rules import Rule, Rules, Weights
from jaxinfer_convert.tensor import Box, Reads, Shape, Source, Tensor

FLOAT32 = np.dtype(np.float32)
TABLE, HEAD = "embed.weight", "head.weight"
_FUSED = (("q", "k", "v", "z", "gate", "up"), ("step", "strength"))  # those of one module run as one matmul


@dataclass(frozen=True, eq=False)
class InMemory(Source):
    values: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray | float, shape: Shape) -> "InMemory":
        return cls(shape, FLOAT32, "", np.broadcast_to(np.asarray(values, FLOAT32), shape))

    def fill(self, box: Box, out: np.ndarray) -> None:
        out[...] = self.values[box]


@dataclass(frozen=True, eq=False)
class Product(Source):
    """`scale * b @ a`, of one matrix or of a stack."""

    change: Change

    def fill(self, box: Box, out: np.ndarray) -> None:
        *stack, rows, columns = box
        b, a = self.change.factors()
        experts = stack[0] if stack else 0
        out[...] = b[experts, rows] @ a[experts, :, columns]


@dataclass(frozen=True, eq=False)
class Merged(Tensor):
    shape: Shape
    dtype: np.dtype
    base: Tensor
    start: Tensor  # the base, or what replaces it
    tokens: tuple[list[int], Source] | None
    term: Tensor
    magnitude: Tensor | None  # the norm along `axis` that DoRA wants, repeated along it. NaN leaves it as it is
    axis: int

    def fill(self, box: Box, out: np.ndarray) -> None:
        whole = self._widened(box)
        values = self.start.read(whole, FLOAT32)
        if self.tokens:
            ids, rows = self.tokens
            for token, row in zip(ids, rows.read((slice(None), whole[1])), strict=True):
                if whole[0].start <= token < whole[0].stop:
                    values[token - whole[0].start] = row
        values += self.term.read(whole, FLOAT32)
        if self.magnitude is not None:
            wanted = self.magnitude.read(whole, FLOAT32)
            values *= np.where(np.isnan(wanted), 1, wanted / np.linalg.norm(values, axis=self.axis, keepdims=True))
            values = values.take(range(box[self.axis].start, box[self.axis].stop), self.axis)
        out[...] = values

    def reads(self, box: Box) -> Reads:
        return self.start.reads(self._widened(box))

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.base.sources

    def _widened(self, box: Box) -> Box:
        if self.magnitude is None:
            return box
        return (*box[: self.axis], slice(0, self.shape[self.axis]), *box[self.axis + 1 :])


class Changes:
    """An adapter's changes by the canonical names. `rules` are those of the model with a head of its own."""

    def __init__(self, peft: Peft, rules: Rules) -> None:
        self.peft, self._names = peft, Weights(None, rules, peft.name)
        self._used: set[str] = set()

    def find(self, name: str, shape: Shape, taken: Sequence[str] = ()) -> tuple[Rule, list[Change]] | None:
        """A change for each of the rule's sources. `taken` are names that mean other tensors in this model."""
        changes = self.peft.changes
        found = [(rule, names) for rule, names in self._names.choices(name, shape) if changes.keys() & names]
        found = [(rule, names) for rule, names in found if names[0] not in taken]
        if not found:
            return None
        rule, names = found[0]
        self._used.update(names)
        return rule, [changes.get(each, Change()) for each in names]

    def touches(self, name: str, shape: Shape) -> bool:
        return any(self.peft.changes.keys() & names for _, names in self._names.choices(name, shape))

    def unused(self) -> list[str]:
        """Apart from those of parts that the model does not run."""
        names = [name for name in self.peft.changes if name not in self._used]
        return [name for name in names if not self._names.drops(name)]


class MergedWeights(Weights):
    """`tied` and `vocab_size` are the base's."""

    def __init__(self, base: Weights, changes: Changes, tied: bool, vocab_size: int) -> None:
        super().__init__(None, [], changes.peft.name)
        self._base, self._changes, self._peft = base, changes, changes.peft
        self._tied, self._vocab_size = tied, vocab_size

    def take(self, name: str, shape: Shape) -> Tensor:
        if name in (TABLE, HEAD):
            base = self._base.take(TABLE if self._tied else name, (self._vocab_size, *shape[1:]))
            found = Rule(name, name), [self._vocabulary_change(name, shape)]
        else:
            base = self._base.take(name, shape)
            found = self._changes.find(name, shape, self._namesakes(name, base)) or (Rule(name, name), [Change()])
        unchanged = found[1] == [Change()] and base.shape == shape and not self._fused_with_floats(name, base)
        self.taken[name] = base if unchanged else self._merge(base, shape, *found)
        return self.taken[name]

    def has(self, name: str, shape: Shape) -> bool:
        return self._base.has(name, shape)

    def find(self, name: str) -> Source | None:
        if (tensor := self._base.find(name)) is not None:
            self.taken[name] = tensor
        return tensor

    def unused(self) -> list[str]:
        return self._base.unused()

    def check_all_used(self) -> None:
        self._base.check_all_used()
        if unused := self._changes.unused():
            raise self._peft.error(f"changes {unused[0]}, which its base does not have")

    def _fused_with_floats(self, name: str, base: Tensor) -> bool:
        """A merged weight is not rounded again, and one matmul cannot take both codes and floats."""
        module, _, part = name.removesuffix(".weight").rpartition(".")
        others = [f"{module}.{other}.weight" for parts in _FUSED if part in parts for other in parts]
        return any(self._changes.touches(other, base.shape) for other in others) and as_quantized(base) is not None

    def _namesakes(self, name: str, base: Tensor) -> list[str]:
        """What a rule for `name` would match, though the base uses it for something else."""
        own = {source.name for source in base.sources}
        firsts = [names[0] for _, names in self._base.choices(name, base.shape)]
        return [first for first in firsts if self._base.stores(first) and first not in own]

    def _vocabulary_change(self, name: str, shape: Shape) -> Change:
        """In a tied model the table and the head share whatever overwrites the base, but no factors."""
        own, other = (self._change_of(each, shape) for each in (name, HEAD if name == TABLE else TABLE))
        if self._tied and self._peft.keeps_tying and own == Change():
            return other
        if self._tied and own.replacement is None:
            own = replace(own, replacement=other.replacement if other.in_place else None)
            own = replace(own, tokens=own.tokens or other.tokens)
        return own

    def _change_of(self, name: str, shape: Shape) -> Change:
        found = self._changes.find(name, shape)
        return found[1][0] if found else Change()

    def _merge(self, base: Tensor, shape: Shape, rule: Rule, changes: list[Change]) -> Tensor:
        stored, first, start = rule.source_shape(shape), changes[0], base
        if replacements := [change.replacement for change in changes if change.replacement]:
            if len(replacements) < len(changes):
                raise self._peft.error(f"replaces {replacements[0].name}, but not the same of every expert")
            start = rule.apply([self._fitting(each, each.name, stored) for each in replacements])
        self._fitting(start, f"the base's {rule.target}", shape)
        if first.tokens:
            ids, rows = first.tokens
            self._fitting(rows, rows.name, (len(ids), *shape[1:]))
            if outside := [token for token in ids if not 0 <= token < shape[0]]:
                raise self._peft.error(f"has {outside[0]} in trainable_token_indices, which is not in the vocabulary")
        term = rule.apply([self._term(change, stored, rule) for change in changes])
        dora = any(change.magnitude for change in changes)
        magnitude = rule.apply([_magnitude(change, stored) for change in changes]) if dora else None
        axis = 0 if first.is_table else len(shape) - 1
        return Merged(shape, FLOAT32, base, start, first.tokens, term, magnitude, axis)

    def _term(self, change: Change, shape: Shape, rule: Rule) -> Tensor:
        if change.b is None:
            return InMemory.of(0, shape)
        if change.a is None:
            return InMemory.of(self._fitting(change.b, change.b.name, shape).read(dtype=FLOAT32) * change.scale, shape)
        stack = (change.experts,) if len(shape) == 3 else ()
        product = Product((*stack, change.b.shape[0], change.a.shape[1]), FLOAT32, change.a.name, change)
        transposed = change.is_table
        if stack:  # the shape tells which way round the factors are, unless it is square
            square = shape[1] == shape[2]
            transposed = rule.transpose or self._peft.swaps_experts_axes if square else product.shape != shape
        return self._fitting(product.transpose() if transposed else product, f"B @ {change.a.name}", shape)

    def _fitting(self, tensor: Tensor, name: str, shape: Shape) -> Tensor:
        if tensor.shape != shape:
            problem = f"{name} has the shape {list(tensor.shape)}, and not {list(shape)}"
            raise self._peft.error(f"does not fit its base: {problem}")
        return tensor


def _magnitude(change: Change, shape: Shape) -> Tensor:
    if change.magnitude is None:
        return InMemory.of(np.nan, shape)
    norms = change.magnitude.read(dtype=FLOAT32)
    return InMemory.of(norms if change.is_table else norms[:, None], shape)
