"""A vision tower, the pixels that it expects, and how the decoder reads its embeddings. The defaults are SigLIP's."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from jaxinfer.layers.vision.framing import Framing


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    folder: str | None = None  # of the tower, if it has one of its own inside the model's

    framing: Framing
    mean: tuple[float, ...]
    std: tuple[float, ...]
    image_size: int | None  # the side of every view, or None if any number of blocks will do
    most_tokens: int  # of one view

    patch_size: int
    frames: int = 0  # a tower made for video has a kernel for each of so many frames, and an image fills them all
    patch_bias: bool = True
    class_token: bool = False  # as in CLIP, where a norm follows it and the patches
    keep_class: bool = False  # the class token becomes an embedding too
    position_side: int = 0  # of a square table of learnt positions, which is stretched to the view
    rope_theta: float | None = None  # if patches turn by their row and column

    width: int
    mlp_width: int
    heads: int
    layers: int  # those that run; the checkpoint may have more
    norm_eps: float
    rms_norm: bool = False
    activation: str
    gated: bool = False
    fused_qkv: bool = False
    window: int = 0  # the side, in blocks, of the squares within which patches see each other
    full_layers: frozenset[int] = frozenset()  # these have no window

    merge: int = 1  # the side, in patches, of the block that becomes one token
    projector: Literal["mlp", "normed_mlp", "linear", "pooling", "merger"]
    deepstack: tuple[int, ...] = ()  # the output of each of these layers is added after the decoder's first, second...

    marker: str | None = None  # what the chat template writes for an image, if it knows of images
    placeholder: int = 0  # the id that stands in the prompt for each embedding
    bidirectional: bool = False  # in the decoder, a view's tokens all see each other
    rope_axes: tuple[int, ...] = ()  # M-RoPE: whether each pair turns by the time (0), the row (1) or the column (2)

    @property
    def block_size(self) -> int:
        """In pixels."""
        return self.patch_size * self.merge

    def grid(self, pixels: np.ndarray) -> tuple[int, int]:
        """A view's rows and columns of blocks."""
        return pixels.shape[0] // self.block_size, pixels.shape[1] // self.block_size

    def tokens(self, pixels: np.ndarray) -> int:
        rows, columns = self.grid(pixels)
        return rows * columns + self.keep_class
