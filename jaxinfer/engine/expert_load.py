"""How many tokens go to each expert, and so to each device. The devices count, and the host reads now and then."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

from jaxinfer.engine.config import EngineConfig
from jaxinfer.parallel.mesh import DATA

if TYPE_CHECKING:
    from jaxinfer.engine.runner import Runner

Counts = UInt32[Array, "moe_layers experts"]
"""Of one data rank's tokens. They wrap around, so only the difference between two readings means anything."""

READING_PERIOD = 32  # steps


def count(counts: Counts, chosen: Sequence[Int[Array, "tokens k"]], scatter: bool) -> Counts:
    """Add a step's routing, of every layer at once. Padding chose -1. A TPU is slow to `scatter`."""
    choices = jnp.stack(chosen).reshape(len(counts), -1)
    if scatter:
        layers = jnp.arange(len(counts))[:, None]
        return counts.at[layers, choices].add(1, mode="drop", wrap_negative_indices=False)
    return counts + (choices[:, :, None] == jnp.arange(counts.shape[1])).sum(axis=1, dtype=counts.dtype)


class ExpertLoad(NamedTuple):
    """By MoE layer. A token counts once for each expert that it goes to."""

    experts: dict[int, np.ndarray]
    devices: dict[int, np.ndarray]  # in the mesh's order. Those that split an expert's width all count its tokens

    @classmethod
    def of(cls, counts: Int[np.ndarray, "ranks moe_layers experts"], engine_config: EngineConfig) -> "ExpertLoad":
        layers, shards = engine_config.model.expert_layers, engine_config.model.shards
        by_copy = counts.sum(axis=0, keepdims=True) if engine_config.dp_attention else counts
        by_group = by_copy.reshape(len(by_copy), len(layers), shards.expert_groups, -1).sum(axis=-1)
        by_device = np.concatenate(by_group, axis=1).repeat(shards.tp, axis=1)
        return cls(dict(zip(layers, counts.sum(axis=0), strict=True)), dict(zip(layers, by_device, strict=True)))

    @classmethod
    def of_routing(cls, chosen: dict[int, np.ndarray], rank: int, engine_config: EngineConfig) -> "ExpertLoad":
        """For the tokens of one rank."""
        if not chosen:
            return cls({}, {})
        counts = _no_counts(engine_config)
        counts[rank] = [np.bincount(each.ravel(), minlength=counts.shape[2]) for each in chosen.values()]
        return cls.of(counts, engine_config)


class LoadReader:
    """Keeps `load` up to date. It waits for no step that the loop would not wait for anyway."""

    def __init__(self, runner: "Runner") -> None:
        self._runner, self._engine_config = runner, runner.programs.engine_config
        self._totals = _no_counts(self._engine_config)
        self._last = self._totals.astype(np.uint32)
        self._reading: jax.Array | None = None
        self._steps = 0
        self.load = ExpertLoad.of(self._totals, self._engine_config)  # since the start; any thread may look

    def before_collection(self, last: bool) -> None:
        """The loop is about to collect a step. It is the `last` if no other has been launched after it."""
        self._collect()
        self._steps += 1
        if last or self._steps % READING_PERIOD == 0:
            self._reading = self._runner.expert_counts()
        if last:
            self._collect()

    def _collect(self) -> None:
        if self._reading is None:
            return
        counts, self._reading = np.array(self._reading).reshape(self._totals.shape), None
        self._totals += counts - self._last
        self._last, self.load = counts, ExpertLoad.of(self._totals, self._engine_config)


def _no_counts(engine_config: EngineConfig) -> Int[np.ndarray, "ranks moe_layers experts"]:
    model = engine_config.model
    return np.zeros((engine_config.mesh.shape[DATA], len(model.expert_layers), model.config.num_experts), np.int64)
