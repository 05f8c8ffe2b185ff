"""On the host: which images a step holds, and the commands that bring them to the devices."""

from collections.abc import Iterable

import numpy as np

from jaxinfer.engine.inputs import on_rank
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.scheduler import Chunk
from jaxinfer.engine.sequence import Sequence
from jaxinfer.layers.vision.config import VisionConfig
from jaxinfer.layers.vision.mrope import MOST_IMAGES


def launch_images(runner: Runner, prefills: Iterable[tuple[Chunk, int]]) -> bool:
    """`prefills` come with their first rows. Returns whether any holds a part of an image."""
    vision, any_shown = runner.programs.engine_config.model_config.vision, False
    for (sequence, start, end, _), first_row in prefills:
        for image in sequence.request.images:
            assert vision
            image_end = image.start + vision.tokens(image.pixels)
            first, stop = max(start, image.start), min(end, image_end)
            if first < stop:
                own_run = first_row + first - start, first - image.start, stop - first
                run = on_rank(sequence.rank, runner.ranks, own_run, elsewhere=0)
                pixels = None if runner.has_seen(image.digest) else image.pixels
                runner.splice(np.frombuffer(image.digest, np.uint8), pixels, run, np.array(stop < image_end))
                any_shown = True
    return any_shown


def grids_of(sequence: Sequence, vision: VisionConfig) -> np.ndarray:
    """A slot's row of `vision.Grids`."""
    grids = np.zeros((MOST_IMAGES, 3), np.int32)
    for number, image in enumerate(sequence.request.images):
        grids[number] = image.start, *vision.grid(image.pixels)
    return grids
