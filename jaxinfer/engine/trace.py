"""A look inside the forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np


@dataclass(frozen=True, repr=False)
class Trace:
    token_ids: list[int]
    hidden_states: np.ndarray  # float32 [layers + 1, tokens, hidden]: the embeddings, then each layer's output
    experts: dict[int, np.ndarray]  # by MoE layer, int32 [tokens, k]: the chosen experts, best first
    expert_weights: dict[int, np.ndarray]  # by MoE layer, float32 [tokens, k]: what their outputs are multiplied by

    @classmethod
    def join(cls, token_ids: Sequence[int], chunks: list[Any]) -> "Trace":
        """From what `Programs.trace` saw of each chunk of the prompt."""
        states, routings = zip(*jax.tree.map(lambda *parts: np.concatenate(parts), *chunks), strict=True)
        routed = {layer: routing for layer, routing in enumerate(routings[1:]) if routing is not None}
        return cls(
            list(token_ids),
            np.stack(states, dtype=np.float32),
            {layer: routing.chosen for layer, routing in routed.items()},
            {layer: routing.gates for layer, routing in routed.items()},
        )

    def __repr__(self) -> str:
        states, tokens, _ = self.hidden_states.shape
        return f"<Trace of {tokens} tokens through {states - 1} layers, {len(self.experts)} of them with experts>"
