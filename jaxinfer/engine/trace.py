"""A look inside the forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.expert_load import ExpertLoad


@dataclass(frozen=True, repr=False)
class Trace:
    token_ids: list[int]
    hidden_states: np.ndarray  # float32 [layers + 1, tokens, hidden]: the embeddings, then each layer's output
    experts: dict[int, np.ndarray]  # by MoE layer, int32 [tokens, k]: the chosen experts, best first
    expert_weights: dict[int, np.ndarray]  # by MoE layer, float32 [tokens, k]: what their outputs are multiplied by
    expert_load: dict[int, np.ndarray]  # by MoE layer, int64 [experts]: the tokens that each expert gets
    device_load: dict[int, np.ndarray]  # by MoE layer, int64 [devices]: the sum of that over each device's experts

    @classmethod
    def join(cls, token_ids: Sequence[int], chunks: list[Any], rank: int, engine_config: EngineConfig) -> "Trace":
        """From what `Programs.trace` saw of each chunk of the prompt, which that data rank read."""
        states, routings = zip(*jax.tree.map(lambda *parts: np.concatenate(parts), *chunks), strict=True)
        routed = {layer: routing for layer, routing in enumerate(routings[1:]) if routing is not None}
        chosen = {layer: routing.chosen for layer, routing in routed.items()}
        load = ExpertLoad.of_routing(chosen, rank, engine_config)
        return cls(
            list(token_ids),
            np.stack(states, dtype=np.float32),
            chosen,
            {layer: routing.gates for layer, routing in routed.items()},
            load.experts,
            load.devices,
        )

    def __repr__(self) -> str:
        states, tokens, _ = self.hidden_states.shape
        return f"<Trace of {tokens} tokens through {states - 1} layers, {len(self.experts)} of them with experts>"
