"""The settings of a checkpoint's image processor."""

import math
from pathlib import Path

from jaxinfer.models.fields import Fields

Colour = tuple[float, ...]

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
HALF = (0.5, 0.5, 0.5)


def find(folder: Path) -> Fields:
    """transformers 5 nests them in processor_config.json. With neither file, every value is its default."""
    nested, own = folder / "processor_config.json", folder / "preprocessor_config.json"
    if nested.exists() and "image_processor" in (processor := Fields.read(nested)):
        return processor.section("image_processor")
    return Fields.read(own) if own.exists() else Fields({}, own)


def read(config: Fields) -> Fields:
    """Those beside this config.json, with the steps that cannot be turned off checked."""
    pixels = find(config.path.parent)
    for step in ("do_resize", "do_rescale", "do_normalize"):
        if not pixels.flag(step, True):
            raise pixels.error(f"{step} is false, which is not supported")
    if not math.isclose(pixels.number("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-4):
        raise pixels.error("rescale_factor must be 1/255")
    return pixels


def statistics(pixels: Fields, mean: Colour = HALF, std: Colour = HALF) -> tuple[Colour, Colour]:
    mean, std = pixels.numbers("image_mean", mean), pixels.numbers("image_std", std)
    if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
        raise pixels.error("image_mean and image_std must each have three numbers, and image_std's must be positive")
    return mean, std


def resample(pixels: Fields, default: int) -> int:
    if (number := pixels.count("resample", default)) > 5:
        raise pixels.error(f"resample is {number}, but Pillow's filters are 0 to 5")
    return number
