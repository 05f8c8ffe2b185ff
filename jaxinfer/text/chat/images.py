"""From an image in a message to what takes its place in the prompt. Pillow is imported only when there is one."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxinfer.text.checks import refuse
from jaxinfer.text.pause import Pause, no_pause

if TYPE_CHECKING:
    from jaxinfer.layers.config import ModelConfig

MAX_IMAGES = 16
MAX_DECODERS = 8  # at once, since a small file can hold 150 MB of pixels


class View(NamedTuple):
    pixels: np.ndarray  # uint8 [height, width, 3]
    placeholders: list[int]  # a token for each of its embeddings


class ImageReader:
    """Thread-safe."""

    def __init__(self, config: ModelConfig) -> None:
        self.vision, self._config = config.vision, config
        self._decoders = threading.Semaphore(MAX_DECODERS)

    def check_count(self, images: int) -> None:
        if images and self.vision is None:
            cure = ": its checkpoint lacks the vision tower. Use the original one, or convert that again"
            raise refuse("messages", "hold an image, but this model reads only text" + cure * self._config.lacks_tower)
        if images > MAX_IMAGES:
            raise refuse("messages", f"hold {images} images; the limit is {MAX_IMAGES}")

    def read(self, source: Any, local: bool, pause: Pause = no_pause) -> list[str | View]:
        """`source` is a data: URL or, if `local`, a path or a PIL image."""
        from jaxinfer.layers.vision.framing import TooThin
        from jaxinfer.text.chat.pictures import decode

        assert self.vision
        pause()
        with self._decoders:
            picture = decode(source, local)
            try:
                pieces = self.vision.framing(picture)
            except TooThin as error:
                size = f"{picture.width}x{picture.height}"
                raise refuse("messages", f"hold an image of {size}, which is {error}") from None
            return [piece if isinstance(piece, str) else self._view(np.asarray(piece)) for piece in pieces]

    def _view(self, pixels: np.ndarray) -> View:
        assert self.vision
        placeholder = self.vision.placeholder if self.vision.placeholder < self._config.vocab_size else 0
        return View(pixels, [placeholder] * self.vision.tokens(pixels))
