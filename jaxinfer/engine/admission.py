"""What a request must satisfy before it may join the queue."""

import numpy as np

from jaxinfer.engine.request import Request
from jaxinfer.errors import InvalidRequest
from jaxinfer.layers.vision.config import VisionConfig
from jaxinfer.layers.vision.mrope import MOST_IMAGES
from jaxinfer.models import ModelConfig


def check_request(request: Request, config: ModelConfig, max_model_len: int) -> int:
    """Returns the most tokens that it may generate."""
    prompt, wanted = request.prompt, request.params.max_tokens
    if not len(prompt):
        raise InvalidRequest("the prompt is empty; give at least one token", "prompt")
    if wanted == 0 and not (request.score_prompt or request.pooling):
        raise InvalidRequest("max_tokens=0 is only for scoring a prompt; ask for at least one token", "max_tokens")
    if not config.generates and (request.pooling is None or request.pooling.labels):
        use = "rerank, score or classify" if config.labels else "embed, rerank or score"
        raise InvalidRequest(f"this model has no head that predicts tokens; use it to {use}", "model")
    room = max_model_len - len(prompt)
    if room < (wanted != 0):
        message = f"the prompt has {len(prompt)} tokens, which leaves no room in a context of {max_model_len}"
        raise InvalidRequest(message, "prompt", "context_length_exceeded")
    for token in (min(prompt), max(prompt)):
        if not 0 <= token < config.vocab_size:
            raise InvalidRequest(
                f"the prompt has token {token}, but ids run from 0 to {config.vocab_size - 1}", "prompt"
            )

    limit = room if wanted is None else min(wanted, room)
    if request.params.min_tokens > limit and "min_tokens" in request.params.given:  # a default gives way
        message = f"min_tokens={request.params.min_tokens} is more than the {limit} tokens that can be generated"
        raise InvalidRequest(message, "min_tokens")
    return limit


def check_images(request: Request, vision: VisionConfig | None, max_step_tokens: int) -> tuple[range, ...]:
    """Returns the runs of the prompt inside which no chunk may end."""
    if vision is None:
        raise InvalidRequest("this model takes no images", "messages")
    if vision.rope_axes and len(request.images) > MOST_IMAGES:
        raise InvalidRequest(f"the prompt has {len(request.images)} images; the limit is {MOST_IMAGES}", "messages")
    if vision.bidirectional and vision.most_tokens > max_step_tokens:
        why = f"an image's {vision.most_tokens} tokens must be read in one step, and a step has {max_step_tokens}"
        raise InvalidRequest(f"{why}; start the model with a larger max_step_tokens", "messages")
    runs: list[range] = []
    for image in request.images:
        if not _is_view(image.pixels, vision):
            raise InvalidRequest(f"the tower cannot read {image.pixels.dtype} pixels of shape {image.pixels.shape}")
        run = range(image.start, image.start + vision.tokens(image.pixels))
        if run.start < (runs[-1].stop if runs else 0) or run.stop > len(request.prompt):
            raise InvalidRequest(f"the image at {run.start} needs {len(run)} prompt tokens, after those of the last")
        runs.append(run)
    return tuple(runs) if vision.bidirectional else ()


def _is_view(pixels: np.ndarray, vision: VisionConfig) -> bool:
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        return False
    if vision.image_size:
        return pixels.shape[:2] == (vision.image_size, vision.image_size)
    whole_blocks = not any(side % vision.block_size for side in pixels.shape[:2])
    return whole_blocks and 0 < vision.tokens(pixels) <= vision.most_tokens
