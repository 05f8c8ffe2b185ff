"""The engine's record of one request."""

from __future__ import annotations

import hashlib
from array import array
from typing import TYPE_CHECKING, Any

from jaxinfer.engine.request import Logprobs, Request, Sink

if TYPE_CHECKING:
    import numpy as np

    from jaxinfer.sampling.settings import Settings


class Sequence:
    """A sequence is two lengths, `computed` and `length`, so prefill, decode and recomputation are one case."""

    def __init__(self, request: Request, limit: int, page_size: int, index: int, sink: Sink) -> None:
        self.request, self.index, self.sink = request, index, sink
        self.limit = limit  # most tokens to generate
        self.tokens = array("i", request.prompt)  # only those that the host has seen
        self.prompt_length = len(self.tokens)
        self.length = len(self.tokens)  # also counts a token that is still on the device
        self.last = self.length + max(limit - 1, 0)  # the final token is drawn but never computed
        self.stop_ids: frozenset[int] = frozenset()
        self.settings: Settings | None = None  # until the sampler has taken them
        self.done = False

        # The scheduler's part.
        self.computed = 0
        self.rank = 0
        self.slot: int | None = None
        self.pages: list[int] = []
        self.published = 0  # pages that the prefix cache has been offered
        self.cached_tokens = 0

        # Prompt positions whose logits someone wants. They cannot come from the prefix cache.
        self.unscored = range(self.length - 1 if request.score_prompt else 0)
        self.prompt_logprobs: list[Logprobs] | None = [] if request.score_prompt else None
        self.logits: list[np.ndarray] | None = None  # collected instead of logprobs, if a list
        self.traced: list[Any] | None = None  # likewise: what `Step.trace` saw of each chunk

        self._page_size = page_size
        self._keys: list[bytes] = []

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from the cache. The last must be computed, for the sake of its logits."""
        return self.unscored.start if self.unscored else self.length - 1

    def key(self, page: int) -> bytes:
        """A digest of all tokens and images up to the end of a full page."""
        while len(self._keys) <= page:
            span = range(len(self._keys) * self._page_size, (len(self._keys) + 1) * self._page_size)
            digest = hashlib.sha256(self._keys[-1] if self._keys else b"")
            digest.update(self.tokens[span.start : span.stop])
            for image in self.request.images:
                if image.start in span:
                    digest.update(image.start.to_bytes(4) + image.digest)
            self._keys.append(digest.digest())
        return self._keys[page]
