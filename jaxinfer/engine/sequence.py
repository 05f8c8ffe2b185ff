"""The engine's record of one request."""

from __future__ import annotations

from array import array
from typing import TYPE_CHECKING, Any

from jaxinfer.cache.keys import PrefixKeys
from jaxinfer.cache.manager import Allocation
from jaxinfer.engine.request import Logprobs, Request, Sink
from jaxinfer.speculation.acceptance import DraftRecord

if TYPE_CHECKING:
    import numpy as np

    from jaxinfer.engine.adapters.slots import Adapter
    from jaxinfer.sampling.settings import Settings


class Sequence:
    """`computed` and `length` count the steps in flight too, as if every draft in them were accepted."""

    # Without these, CPython gives an object of 30 attributes or more a dict, and every step reads them more slowly.
    __slots__ = (
        "adapter", "adapter_slot", "cached_tokens", "client", "computed", "constrained", "costly", "decoding", "done",
        "drafts", "index", "indivisible", "length", "logits", "max_length", "max_tokens", "memory", "pooled",
        "positions_to_score", "prompt_length", "prompt_logprobs", "rank", "request", "saved_feedback", "settings",
        "sink", "start_time", "stop_ids", "tokens", "traced", "wants_logprobs",
    )  # fmt: skip

    def __init__(
        self,
        request: Request,
        max_tokens: int,
        page_size: int,
        index: int,
        sink: Sink,
        client: object = None,
        adapter: Adapter | None = None,
    ) -> None:
        """Sequences with the same `client` get one share of the engine between them."""
        self.request, self.index, self.sink, self.client = request, index, sink, client
        self.tokens = array("i", request.prompt)  # only those that the host has seen
        self.prompt_length = len(self.tokens)
        self.max_tokens, self.max_length = max_tokens, self.prompt_length + max_tokens
        self.stop_ids: frozenset[int] = frozenset()
        self.drafts = DraftRecord()
        self.done = False
        # Read for every token. Reaching them through `request` misses the processor's cache, with hundreds running.
        self.constrained, self.wants_logprobs = request.constraint is not None, request.params.logprobs is not None

        # The scheduler's part.
        self.length = self.prompt_length
        self.computed = 0
        self.decoding = False  # the device knows its next input, and at which position
        self.rank = 0
        self.cached_tokens: int | None = None  # when it was first admitted
        self.start_time: float | None = None  # time.monotonic() then
        self.indivisible: tuple[range, ...] = ()  # images whose tokens see each other, and so must share a step
        images = [(image.start, image.digest) for image in request.images]
        self.adapter, self.adapter_slot = adapter, 0
        digest = adapter.digest if adapter else b""
        self.memory = Allocation(PrefixKeys(self.tokens, page_size, images, request.cache_salt, digest))

        # What a slot of the sampler is filled from.
        self.settings: Settings | None = None
        self.costly = False  # its sampler has more stages than any list without repeats
        self.saved_feedback: Any = None  # what the tokens do not tell of its sampler's state, when it was preempted

        # Prompt positions whose logits someone wants. They cannot come from the prefix cache.
        self.positions_to_score = range(self.length - 1 if request.score_prompt else 0)
        self.prompt_logprobs: list[Logprobs] | None = [] if request.score_prompt else None
        self.logits: list[np.ndarray] | None = None  # collected instead of logprobs, if a list
        self.traced: list[Any] | None = None  # likewise: what `Programs.trace` saw of each chunk
        self.pooled: np.ndarray | None = None  # likewise: the vector so far, if the request has `pooling`
        if request.pooling:
            self.positions_to_score = request.pooling.positions

    @property
    def reusable_tokens(self) -> int:
        """How many may come from the prefix cache. The last must be computed, for the sake of its logits."""
        return self.positions_to_score.start if self.positions_to_score else self.length - 1

    def chunk_end(self, most: int) -> int:
        """Of its next chunk, of up to `most` tokens. It may be empty. A cached prefix may end anywhere in an image."""
        end = min(self.length, self.computed + most)
        return next((max(run.start, self.computed) for run in self.indivisible if run.start < end < run.stop), end)

    def roll_back(self, tokens: int) -> None:
        """A scheduled step yields this many fewer than it might have."""
        self.computed -= tokens
        self.length -= tokens
        self.drafts.read = max(0, self.drafts.read - tokens)
