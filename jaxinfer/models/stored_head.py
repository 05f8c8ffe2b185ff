"""Fine-tuning often unties the head from the embedding table, and leaves the config saying that they are tied."""

from dataclasses import replace

import numpy as np
from jaxinfer_convert.rules import Weights
from jaxinfer_convert.tensor import Tensor

from jaxinfer.layers.config import ModelConfig

_ROWS = 1024  # compared at a time


def differs(untied: Weights, config: ModelConfig, part: int, parts: int) -> bool:
    """Whether a checkpoint, opened as if it were untied, holds a table and a head that differ in this part."""
    names, shape = ("embed.weight", "head.weight"), (config.vocab_size, config.hidden_size)
    if not all(untied.has(name, shape) for name in names):
        return False
    table, head = (untied.take(name, shape) for name in names)
    return not _equal(table, head, config.vocab_size * part // parts, config.vocab_size * (part + 1) // parts)


def untie(config: ModelConfig) -> ModelConfig:
    notice = "config.json ties the head to the embeddings, but the checkpoint has a different head, which is used."
    return replace(config, tied=False, notices=(*config.notices, notice))


def _equal(table: Tensor, head: Tensor, start: int, stop: int) -> bool:
    blocks = ([slice(first, min(first + _ROWS, stop))] for first in range(start, stop, _ROWS))
    return all(np.array_equal(table.read(rows, np.float32), head.read(rows, np.float32)) for rows in blocks)
