"""Which device holds which rows of a weight. Sizes that do not divide are padded with zeros, which change no sum."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax import lax
from jaxinfer_convert.tensor import PAD, Tensor, concatenate
from jaxtyping import Array

from jaxinfer.parallel.mesh import DATA, EXPERT, MODEL


@dataclass(frozen=True)
class Shards:
    """The devices that hold one copy of the model."""

    ep: int
    tp: int
    ranks: int = 1  # data ranks that share one copy of the experts: all with `dp_attention`, and otherwise one
    ragged: bool = False  # whether `ragged_all_to_all` runs between those ranks

    @property
    def count(self) -> int:
        return self.ep * self.tp

    @property
    def expert_axes(self) -> str | tuple[str, ...]:
        """Those that the experts are split over."""
        return (DATA, EXPERT) if self.ranks > 1 else EXPERT

    @property
    def expert_groups(self) -> int:
        """The runs of consecutive experts that they are cut into."""
        return self.ranks * self.ep

    def sum(self, x: Array) -> Array:
        return lax.psum(x, MODEL) if self.count > 1 else x


@dataclass(frozen=True, eq=False)
class Split:
    """How `size` rows are dealt out: shard s holds `rows[s]`, in which a row may be `PAD` or another shard's too."""

    size: int
    rows: np.ndarray  # [shards, rows a shard]

    @classmethod
    def even(cls, size: int, shards: int) -> "Split":
        return cls(size, _deal(np.arange(size), shards))

    @classmethod
    def to_first(cls, size: int, shards: int) -> "Split":
        """For a bias that is added before the shards' results are summed, and must count once."""
        return cls(size, np.pad(np.arange(size)[None], [(0, shards - 1), (0, 0)], constant_values=PAD))

    @property
    def local(self) -> int:
        return self.rows.shape[1]

    @property
    def held(self) -> int:
        """Rows on all shards together, counting repeats but not padding."""
        return int((self.rows != PAD).sum())

    def times(self, dim: int) -> "Split":
        """From heads to the rows of a projection that has `dim` for each."""
        heads = self.rows[:, :, None]
        return Split(self.size * dim, np.where(heads == PAD, PAD, heads * dim + np.arange(dim)).reshape(len(heads), -1))


def split_heads(heads: int, kv_heads: int, shards: int) -> tuple[Split, Split]:
    """Deal out query heads and KV heads, so that every query head is on a shard with the KV head that it reads.

    With more shards than KV heads, each KV head is repeated, and its copies share out its query heads.
    """
    copies = max(1, shards // kv_heads)
    groups = np.concatenate([_deal(group, copies) for group in np.arange(heads).reshape(kv_heads, -1)])
    keys = np.repeat(np.arange(kv_heads), copies)  # the KV head that each row of `groups` reads
    return Split(heads, _deal(groups, shards).reshape(shards, -1)), Split(kv_heads, _deal(keys, shards))


def arrange(parts: Sequence[tuple[Tensor, Split]], axis: int) -> Tensor:
    """Fuse tensors along `axis`, so that cutting the result evenly gives each shard its rows of every part in turn."""
    shards = len(parts[0][1].rows)
    return concatenate([part.take(split.rows[shard], axis) for shard in range(shards) for part, split in parts], axis)


def _deal(items: np.ndarray, shards: int) -> np.ndarray:
    """Cut the first axis into equal runs, padding the last ones."""
    padding = [(0, -len(items) % shards)] + [(0, 0)] * (items.ndim - 1)
    return np.pad(items, padding, constant_values=PAD).reshape(shards, -1, *items.shape[1:])
