"""Fine-tuning often unties the head from the embedding table, and leaves the config saying that they are tied."""

from dataclasses import replace

import numpy as np
from jaxinfer_convert.rules import Weights
from jaxinfer_convert.tensor import Tensor

from jaxinfer.layers.config import ModelConfig

_ROWS = 4096  # compared at a time


def has_own_head(untied: Weights, config: ModelConfig) -> bool:
    """Whether a checkpoint, opened as if it were untied, holds a table and a head that differ."""
    names, shape = ("embed.weight", "head.weight"), (config.vocab_size, config.hidden_size)
    return all(untied.has(name, shape) for name in names) and not _equal(*(untied.take(name, shape) for name in names))


def untie(config: ModelConfig) -> ModelConfig:
    notice = "config.json ties the head to the embeddings, but the checkpoint has a different head, which is used."
    return replace(config, tied=False, notices=(*config.notices, notice))


def _equal(table: Tensor, head: Tensor) -> bool:
    blocks = ([slice(first, first + _ROWS)] for first in range(0, table.shape[0], _ROWS))
    return all(np.array_equal(table.read(rows, np.float32), head.read(rows, np.float32)) for rows in blocks)
