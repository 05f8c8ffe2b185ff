"""What a request must satisfy before it may join the queue."""

from jaxinfer.engine.request import Request
from jaxinfer.errors import InvalidRequest
from jaxinfer.models import ModelConfig


def check_request(request: Request, config: ModelConfig, max_model_len: int) -> int:
    """Returns the most tokens that it may generate."""
    prompt, wanted = request.prompt, request.params.max_tokens
    if not len(prompt):
        raise InvalidRequest("the prompt is empty; give at least one token", "prompt")
    if wanted == 0 and not request.score_prompt:
        raise InvalidRequest("max_tokens=0 is only for scoring a prompt; ask for at least one token", "max_tokens")
    room = max_model_len - len(prompt)
    if room < (wanted != 0):
        message = f"the prompt has {len(prompt)} tokens, which leaves no room in a context of {max_model_len}"
        raise InvalidRequest(message, "prompt", "context_length_exceeded")
    for token in (min(prompt), max(prompt)):
        if not 0 <= token < config.vocab_size:
            raise InvalidRequest(
                f"the prompt has token {token}, but ids run from 0 to {config.vocab_size - 1}", "prompt"
            )

    for image in request.images:
        if config.vision is None:
            raise InvalidRequest("this model takes no images", "messages")
        shape = (config.vision.image_size, config.vision.image_size, 3)
        if image.pixels.shape != shape or not 0 <= image.start <= len(prompt) - config.vision.tokens:
            raise InvalidRequest(f"an image needs pixels of shape {shape} and {config.vision.tokens} prompt tokens")

    limit = room if wanted is None else min(wanted, room)
    if request.params.min_tokens > limit:
        message = f"min_tokens={request.params.min_tokens} is more than the {limit} tokens that can be generated"
        raise InvalidRequest(message, "min_tokens")
    return limit
