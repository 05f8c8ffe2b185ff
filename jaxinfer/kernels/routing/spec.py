"""What every routing back end is told, and what it gives."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxtyping import Array, Float, Int


@dataclass(frozen=True, kw_only=True)
class RoutingSpec:
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1  # runs of consecutive experts, of which the best `top_groups` are eligible
    top_groups: int = 1
    group_top_k: int = 1  # a group scores the sum of this many of its best experts
    renormalise: bool = True  # divide the chosen scores by their sum plus `renormalise_eps`
    renormalise_eps: float = 0.0
    scale: float = 1.0


class Routing(NamedTuple):
    chosen: Int[Array, "tokens k"]  # best first, and the lower number first among equals; -1 for padding
    gates: Float[Array, "tokens k"]
