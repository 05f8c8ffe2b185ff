"""From a file as a phone or an editor saves it to an upright RGB picture."""

import base64
import io
import os
from typing import Any
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import Image, ImageOps

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.checks import brief, refuse

FORMATS = ("PNG", "JPEG", "WEBP")
MAX_PIXELS = 50_000_000


def decode(source: Any, local: bool) -> Image.Image:
    """`source` is a data: URL or, if `local`, a path or a PIL image."""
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
        raise refuse("messages", "hold an image that is not a PNG, JPEG or WebP; save it as one of those") from None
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
    if image.has_transparency_data:  # the colours under transparent pixels are arbitrary, and often black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
