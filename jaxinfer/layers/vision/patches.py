"""A view as the tower takes it: padded, so that one compiled shape serves views of many sizes."""

from typing import Any, NamedTuple

import numpy as np

from jaxinfer.layers.vision.config import VisionConfig

PADDING = -1


class Patches(NamedTuple):
    lines: Any  # uint8 [patches * patch_size, patch_size * 3]: the pixels as they lie, in runs one patch wide
    places: Any  # int32 [patches, 2]: rows and columns, in the tower's order. Then `PADDING`


def blank(config: VisionConfig, tokens: int) -> Patches:
    patches, size = (tokens - config.keep_class) * config.merge**2, config.patch_size
    return Patches(np.zeros((patches * size, size * 3), np.uint8), np.full((patches, 2), PADDING, np.int32))


def cut(config: VisionConfig, pixels: np.ndarray, tokens: int) -> Patches:
    """With room for so many `tokens`. A block's patches are neighbours in the order, and so are a window's blocks."""
    rows, columns = config.grid(pixels)
    blocks = _raster(rows, columns)
    if config.window:
        window_rows, window_columns = (blocks // config.window).T
        blocks = blocks[np.lexsort((window_columns, window_rows))]
    places = (blocks[:, None] * config.merge + _raster(config.merge, config.merge)).reshape(-1, 2)
    lines = pixels[: rows * config.block_size, : columns * config.block_size].reshape(-1, config.patch_size * 3)

    patches = blank(config, tokens)
    patches.lines[: len(lines)], patches.places[: len(places)] = lines, places
    return patches


def _raster(rows: int, columns: int) -> np.ndarray:
    """Each row and column, in reading order."""
    return np.indices((rows, columns)).reshape(2, -1).T
