"""From an image in a message to the pixels that the vision tower expects."""

from __future__ import annotations

import base64
import io
import os
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import Image, ImageOps

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.checks import brief, refuse

if TYPE_CHECKING:
    from jaxinfer.layers.config import VisionConfig

FORMATS = ("PNG", "JPEG", "WEBP")
MAX_PIXELS = 50_000_000


def read_pixels(source: Any, vision: VisionConfig, local: bool) -> np.ndarray:
    """Float32 [size, size, 3]. `source` is a data: URL or, if `local`, a path or a PIL image."""
    image, size = _decode(source, local), vision.image_size
    if vision.pad:
        if max(image.size) ** 2 > MAX_PIXELS:  # the square around a long, thin image would not fit in memory
            image = image.reduce(-(-max(image.size) // int(MAX_PIXELS**0.5)))
        side = max(image.size)
        square = Image.new("RGB", (side, side), tuple(int(255 * value) for value in vision.mean))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        image = square
    width, height = (int(size * side / min(image.size)) for side in image.size)
    if width * height > MAX_PIXELS:
        raise refuse("messages", f"hold an image of {image.width}x{image.height}, which is too thin to crop")
    left, top = (width - size) // 2, (height - size) // 2
    image = image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + size, top + size))
    return ((np.asarray(image) / 255 - vision.mean) / vision.std).astype(np.float32)


def _decode(source: Any, local: bool) -> Image.Image:
    try:
        if local and isinstance(source, Image.Image):
            return _upright_rgb(source)
        with Image.open(_file(source, local), formats=FORMATS) as image:
            return _upright_rgb(image)
    except InvalidRequest:
        raise
    except Image.DecompressionBombError:
        raise refuse("messages", f"hold an image over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Image.UnidentifiedImageError:
        raise refuse("messages", "hold an image that is not a PNG, JPEG or WebP") from None
    except Exception as error:  # decoders fail in many ways on a damaged file
        raise refuse("messages", f"hold an image that cannot be read: {error}") from None


def _file(source: Any, local: bool) -> io.BytesIO | str:
    if isinstance(source, str) and source[:5].lower() == "data:":
        header, _, data = source.partition(",")
        raw = unquote_to_bytes(data)
        return io.BytesIO(base64.b64decode(raw + b"==") if header.endswith(";base64") else raw)
    if local and isinstance(source, str | os.PathLike) and "://" not in str(source):
        return os.path.expanduser(source)
    accepted = "a data: URL, a path or a PIL image" if local else "a data: URL"
    raise refuse("messages", f"hold the image {brief(source)}; nothing is fetched, so send {accepted}")


def _upright_rgb(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:  # known from the header, before anything is decoded
        size = f"{image.width}x{image.height}"
        raise refuse("messages", f"hold an image of {size}; the limit is {MAX_PIXELS // 10**6} megapixels")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # conversion would clip 16-bit grey to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")
