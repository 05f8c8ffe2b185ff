"""A lazy tensor as a list of copies: which rows and columns of which source go where.

Cutting, fusing, stacking and transposing only move values, so the same list read backwards takes a tensor apart.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np

from jaxinfer_convert.tensor import Box, Concatenated, Source, Stacked, Taken, Tensor, Transposed

Indices = tuple[np.ndarray, ...]
"""For each axis, the positions along it."""


@dataclass(frozen=True, eq=False)
class Piece:
    """A tensor has `source[there]` at `here`. Axes pair up from the last, and one without a partner has one index."""

    source: Tensor
    here: Indices
    there: Indices
    transposed: bool = False  # the last two axes pair up crosswise

    @classmethod
    def of(cls, source: Tensor, box: Box = ()) -> "Piece":
        """All of `source`, which fills `box`, or else the whole tensor."""
        there = tuple(map(np.arange, source.shape))
        return cls(source, _indices(box) if box else there, there)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.here))

    def take(self, indices: np.ndarray, axis: int) -> "Piece | None":
        """What is left of it in `tensor.take(indices, axis)`."""
        here = self.here[axis]
        places = np.full(max(here.max(), indices.max()) + 2, -1)  # `PAD` finds the spare one at the end
        places[here] = np.arange(len(here))
        kept = np.flatnonzero(places[indices] >= 0)
        return self._keep(axis, places[indices[kept]], kept) if kept.size else None

    def within(self, box: Box) -> "Piece | None":
        """What is left of it in `tensor[box]`."""
        piece = self
        for axis, (here, span) in enumerate(zip(self.here, box, strict=True)):
            kept = np.flatnonzero((span.start <= here) & (here < span.stop))
            if not kept.size:
                return None
            piece = piece._keep(axis, kept, here[kept] - span.start)
        return piece

    def unbroken(self) -> Iterator["Piece"]:
        """The same copies, as pieces that each fill a box."""
        runs = [np.split(np.arange(len(here)), np.flatnonzero(np.diff(here) != 1) + 1) for here in self.here]
        for chosen in product(*runs):
            piece = self
            for axis, kept in enumerate(chosen):
                piece = piece._keep(axis, kept, self.here[axis][kept])
            yield piece

    def read(self) -> np.ndarray:
        span = [slice(int(there.min()), int(there.max()) + 1) for there in self.there]
        values = self.source.read(span)[_subscript(tuple(there - there.min() for there in self.there))]
        return (values.swapaxes(-1, -2) if self.transposed else values).reshape(self.shape)

    def _keep(self, axis: int, kept: np.ndarray, new_places: np.ndarray) -> "Piece":
        here, there = list(self.here), list(self.there)
        here[axis], partner = new_places, axis - len(here)
        if self.transposed and partner >= -2:
            partner = -3 - partner
        if -partner <= len(there):
            there[partner] = there[partner][kept]
        return replace(self, here=tuple(here), there=tuple(there))


Contents = Mapping[str, Sequence[Piece]]
"""Tensors by name, each as the pieces of it that are known."""


@dataclass(frozen=True, eq=False)
class Assembled(Source):
    """A tensor that its pieces cover."""

    pieces: Sequence[Piece]
    modules: tuple[str, ...] = ()  # its PyTorch paths, if its name is not one

    def fill(self, box: Box, out: np.ndarray) -> None:
        for piece in within(self.pieces, box):
            out[_subscript(piece.here)] = piece.read()

    @property
    def paths(self) -> tuple[str, ...]:
        return self.modules or super().paths


def forwards(tensor: Tensor, contents: Contents) -> list[Piece]:
    """The pieces of `tensor` that follow from these contents of its sources. Padding is in none."""

    @cache  # the shards of a weight all take from the same tensors
    def visit(node: Tensor) -> list[Piece]:
        match node:
            case Source():
                return list(contents.get(node.name, ()))
            case Taken():
                return [taken for piece in visit(node.whole) if (taken := piece.take(node.indices, node.axis))]
            case Transposed():
                return [
                    replace(piece, here=(*piece.here[:-2], *piece.here[:-3:-1]), transposed=not piece.transposed)
                    for piece in visit(node.whole)
                ]
            case Stacked():
                return [
                    replace(piece, here=(np.array([index]), *piece.here))
                    for index, part in enumerate(node.parts)
                    for piece in visit(part)
                ]
            case Concatenated():
                starts = np.cumsum([0] + [part.shape[node.axis] for part in node.parts[:-1]])
                parts = zip(node.parts, starts, strict=True)
                return [_shifted(piece, node.axis, start) for part, start in parts for piece in visit(part)]
        raise TypeError(f"a {type(node).__name__} computes its values, and is not made of pieces")

    return visit(tensor) if any(source.name in contents for source in tensor.sources) else []


def backwards(known: Iterable[tuple[Tensor, Sequence[Piece]]]) -> dict[str, list[Piece]]:
    """The contents of the sources of some tensors, each of which comes with its values, as from `Piece.of`."""
    contents = defaultdict(list)
    for tensor, parts in known:
        pieces = forwards(tensor, {source.name: [Piece.of(source)] for source in tensor.sources})
        for part in parts:
            box = tuple(slice(here[0], here[-1] + 1) for here in part.here)
            for piece in within(pieces, box):
                (source,) = piece.source.sources
                contents[source.name].append(Piece(part.source, piece.there, piece.here, piece.transposed))
    return dict(contents)


def within(pieces: Iterable[Piece], box: Box) -> list[Piece]:
    return [inside for piece in pieces if (inside := piece.within(box))]


def _shifted(piece: Piece, axis: int, start: int) -> Piece:
    return replace(piece, here=(*piece.here[:axis], piece.here[axis] + start, *piece.here[axis + 1 :]))


def _indices(box: Box) -> Indices:
    return tuple(np.arange(span.start, span.stop) for span in box)


def _subscript(indices: Indices) -> tuple:
    """With slices where it can, which NumPy copies far faster."""
    parts = tuple(slice(each[0], each[-1] + 1) if (np.diff(each) == 1).all() else each for each in indices)
    return parts if sum(isinstance(part, np.ndarray) for part in parts) <= 1 else np.ix_(*indices)
