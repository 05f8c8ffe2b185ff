"""A quantised weight before it is loaded, in the one form that every format is read into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import ml_dtypes
import numpy as np

from jaxinfer_convert.files import CheckpointError
from jaxinfer_convert.quantized.computed import Computed, gathered
from jaxinfer_convert.tensor import PAD, Box, Concatenated, Reads, Source, Stacked, Taken, Tensor, Transposed
from jaxinfer_convert.tensor import concatenate as concatenate_tensors
from jaxinfer_convert.tensor import stack as stack_tensors

Kind = Literal["int8", "int4", "fp8", "fp4"]
"""What a code is: a signed integer, or the bits of an E4M3 or E2M1 float."""

BITS: dict[Kind, int] = {"int8": 8, "int4": 4, "fp8": 8, "fp4": 4}
FLOAT32, BFLOAT16 = np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16)


@dataclass(frozen=True, eq=False)
class Quantized(Computed):
    """`weight[..., o, i] = (codes[..., o, i] - zeros[..., o, g]) * scales[..., o, g]`, where `g = groups[..., i]`.

    Read as a tensor it gives those floats, for the few layers that cannot use codes. `origin` only names it.
    """

    kind: Kind
    codes: Tensor  # int8, one code each
    scales: Tensor
    zeros: Tensor | None
    groups: np.ndarray  # [in], or [experts, in] if the experts' differ; `PAD` marks a column of padding

    def compute(self, box: Box) -> np.ndarray:
        codes = self.codes.read(box)
        if self.kind in ("fp8", "fp4"):
            codes = codes.view(ml_dtypes.float8_e4m3fn if self.kind == "fp8" else ml_dtypes.float4_e2m1fn)
        zeros = 0 if self.zeros is None else gathered(self.zeros, self.groups).read(box, FLOAT32)
        return (codes.astype(FLOAT32) - zeros) * gathered(self.scales, self.groups).read(box, FLOAT32)

    def reads(self, box: Box) -> Reads:
        for part in filter(None, (self.codes, self.scales, self.zeros)):
            yield from part.reads(part.box(box[:-1]))

    def __str__(self) -> str:
        size = np.bincount(self.groups.reshape(-1, self.shape[-1])[0] + 1)[1:].max(initial=0)
        grouping = f" in groups of {size}" if self.scales.shape[-1] > 1 else ""
        return f"{self.kind}{grouping}{'' if self.zeros is None else ' with zero points'}"


@dataclass(frozen=True, eq=False)
class QuantizedSource(Source):
    """Stands, under the name that the float weight would have, for the several tensors that a checkpoint holds."""

    contents: Tensor
    modules: tuple[str, ...] = ()  # its PyTorch paths, if its name is not one
    stored: tuple[str, ...] = ()  # the names of those tensors

    def fill(self, box: Box, out: np.ndarray) -> None:
        self.contents.fill(box, out)

    def reads(self, box: Box) -> Reads:
        return self.contents.reads(box)

    @property
    def paths(self) -> tuple[str, ...]:
        return self.modules or super().paths


@cache
def even_groups(columns: int, size: int) -> np.ndarray:
    return np.arange(columns, dtype=np.int32) // size


def as_quantized(tensor: Tensor) -> Quantized | None:
    """Apply the cutting, fusing and stacking that make `tensor` to its codes and scales. None if it is all float."""

    @cache  # the shards of a weight all take from the same tensors
    def visit(node: Tensor) -> Quantized | None:
        match node:
            case Quantized():
                return node
            case QuantizedSource():
                found = visit(node.contents)
            case Transposed(whole=QuantizedSource(contents=Transposed(whole=upright))):
                found = visit(upright)
            case Taken():
                whole = visit(node.whole)
                found = whole and _take(whole, node.indices, node.axis)
            case Concatenated() | Stacked():
                parts = [visit(part) for part in node.parts]
                side_by_side = isinstance(node, Concatenated) and node.axis == len(node.shape) - 1
                _check_alike(node.parts, parts, same_groups=isinstance(node, Concatenated) and not side_by_side)
                found = _join(node, [part for part in parts if part], side_by_side) if parts[0] else None
            case _:
                return None
        return found and replace(found, shape=node.shape, origin=node)

    return visit(tensor)


def _take(whole: Quantized, indices: np.ndarray, axis: int) -> Quantized:
    if axis < len(whole.shape) - 1:
        return _combine([whole], lambda parts: parts[0].take(indices, axis))
    groups = np.where(indices == PAD, PAD, whole.groups[..., indices])
    return replace(whole, codes=gathered(whole.codes, indices), groups=groups)


def _join(node: Concatenated | Stacked, parts: list[Quantized], side_by_side: bool) -> Quantized:
    if isinstance(node, Stacked):
        alike = all(np.array_equal(part.groups, parts[0].groups) for part in parts)
        groups = parts[0].groups if alike else np.stack([part.groups for part in parts])
        return replace(_combine(parts, stack_tensors), groups=groups)
    joined = _combine(parts, lambda tensors: concatenate_tensors(tensors, node.axis))
    if not side_by_side:
        return joined
    starts = np.cumsum([0] + [part.scales.shape[-1] for part in parts])
    moved = [np.where(part.groups == PAD, PAD, part.groups + at) for part, at in zip(parts, starts, strict=False)]
    return replace(joined, groups=np.concatenate(moved, axis=-1))


def _combine(parts: list[Quantized], function: Callable[[list[Tensor]], Tensor]) -> Quantized:
    zeros = [part.zeros for part in parts if part.zeros is not None]
    codes, scales = function([part.codes for part in parts]), function([part.scales for part in parts])
    return replace(parts[0], codes=codes, scales=scales, zeros=function(zeros) if zeros else None)


def _check_alike(tensors: Sequence[Tensor], parts: Sequence[Quantized | None], same_groups: bool) -> None:
    def form(part: Quantized | None) -> object:
        return part and (part.kind, part.scales.shape[-1], part.zeros is None)

    first = parts[0]
    for tensor, part in zip(tensors, parts, strict=True):
        if form(part) != form(first):
            problem = f"is {first or 'float'}, but {tensor.paths[0]} is {part or 'float'}"
        elif same_groups and first and part and not np.array_equal(part.groups, first.groups):
            problem = f"and {tensor.paths[0]} group their inputs differently"
        else:
            continue
        raise CheckpointError(f"{tensors[0].paths[0]} {problem}; they run as one matmul, so quantise or skip both")
