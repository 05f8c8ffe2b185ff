"""How each family cuts a picture into the views that its tower reads, and what it writes around them in the prompt.

Sizes are (width, height), as in Pillow. Their rounding decides how many tokens a picture takes, so it is transformers'.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # as both Pillow and preprocessor_config.json number them
MOST_PIXELS = 50_000_000  # that a picture may grow to on its way
MOST_ELONGATED = 200


class TooThin(ValueError):
    """No view can be made of a picture with these sides."""


class Framing(Protocol):
    def __call__(self, picture: Image) -> list[str | Image]:
        """What replaces an RGB picture in the prompt: texts, and views."""


@dataclass(frozen=True)
class CentreCrop:
    """CLIP's: the square in the middle. With a `background`, the picture is first padded to a square of that colour."""

    side: int
    background: tuple[int, ...] | None

    def __call__(self, picture: Image) -> list[str | Image]:
        if self.background:
            picture = self._padded(picture)
        width, height = (int(self.side * side / min(picture.size)) for side in picture.size)
        if width * height > MOST_PIXELS:
            raise TooThin("too thin to crop")
        left, top = (width - self.side) // 2, (height - self.side) // 2
        return [picture.resize((width, height), BICUBIC).crop((left, top, left + self.side, top + self.side))]

    def _padded(self, picture: Image) -> Image:
        from PIL.Image import new

        if max(picture.size) ** 2 > MOST_PIXELS:  # the square around a long, thin picture would not fit in memory
            picture = picture.reduce(math.ceil(max(picture.size) / math.isqrt(MOST_PIXELS)))
        side = max(picture.size)
        square = new("RGB", (side, side), self.background)
        square.paste(picture, ((side - picture.width) // 2, (side - picture.height) // 2))
        return square


@dataclass(frozen=True)
class Stretch:
    """Gemma 3's: one square, whatever the picture's shape."""

    side: int
    resample: int

    def __call__(self, picture: Image) -> list[str | Image]:
        return ["\n\n<start_of_image>", picture.resize((self.side, self.side), self.resample), "<end_of_image>\n\n"]


@dataclass(frozen=True)
class Tiles:
    """SmolVLM's: the picture, scaled to a `long_side`, in square tiles; and then all of it in one more."""

    long_side: int
    side: int
    split: bool  # if not, there is only the last
    resample: int

    def __call__(self, picture: Image) -> list[str | Image]:
        picture = picture.resize(_with_long_side(picture, self.long_side, multiple=2), self.resample)
        pieces: list[str | Image] = []
        if self.split:
            whole_tiles = _round_up(max(picture.size), self.side)
            picture = picture.resize(_with_long_side(picture, whole_tiles, self.side), self.resample)
            pieces = self._tiles(picture) if max(picture.size) > self.side else []
        overview = picture.resize((self.side, self.side), self.resample)
        return [*pieces, "<fake_token_around_image><global-img>", overview, "<fake_token_around_image>"]

    def _tiles(self, picture: Image) -> list[str | Image]:
        pieces: list[str | Image] = []
        for row, top in enumerate(range(0, picture.height, self.side), 1):
            for column, left in enumerate(range(0, picture.width, self.side), 1):
                pieces.append(f"<fake_token_around_image><row_{row}_col_{column}>")
                pieces.append(picture.crop((left, top, left + self.side, top + self.side)))
            pieces.append("\n")
        return [*pieces, "\n"]


@dataclass(frozen=True)
class OwnSize:
    """Qwen's: one view, as near to the picture's size as whole blocks and the limits on its area allow."""

    block: int
    least_area: int
    most_area: int
    resample: int

    def __call__(self, picture: Image) -> list[str | Image]:
        if max(picture.size) > MOST_ELONGATED * min(picture.size):
            raise TooThin(f"over {MOST_ELONGATED} times as long as it is wide")
        area = picture.width * picture.height
        blocks = [round(side / self.block) for side in picture.size]
        if math.prod(blocks) * self.block**2 > self.most_area:
            shrink = math.sqrt(area / self.most_area)
            blocks = [max(1, math.floor(side / shrink / self.block)) for side in picture.size]
        elif math.prod(blocks) * self.block**2 < self.least_area:
            grow = math.sqrt(self.least_area / area)
            blocks = [math.ceil(side * grow / self.block) for side in picture.size]
        return [picture.resize((blocks[0] * self.block, blocks[1] * self.block), self.resample)]

    @property
    def most_blocks(self) -> int:
        """Rounding a thin picture's sides up can take it past `most_area`."""
        least, most = self.least_area / self.block**2, self.most_area // self.block**2
        rounded_up = least + math.sqrt(least) * (math.sqrt(MOST_ELONGATED) + 1) + 1
        return math.ceil(max(most, math.sqrt((most + 1) * MOST_ELONGATED), rounded_up))


def _with_long_side(picture: Image, long_side: int, multiple: int) -> tuple[int, int]:
    """The short side keeps its proportion, and is then rounded up to a `multiple`."""
    ratio = picture.width / picture.height
    if ratio >= 1:
        return long_side, max(1, _round_up(int(long_side / ratio), multiple))
    return max(1, _round_up(int(long_side * ratio), multiple)), long_side


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
