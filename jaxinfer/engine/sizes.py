"""How large the cache is, and the few shapes that steps are padded to."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from jaxinfer.cache.groups import CacheGroups

FEWEST_SCORE_ROWS = 32
LAYER_BY_LAYER_FROM = 512  # tokens in a step. A layer then runs for longer than it takes to launch one
CPU_CATCH_UP, CATCH_UP = 64, 256  # tokens that a draft model which is behind may read in one step


@dataclass(frozen=True)
class Sizes:
    """Each is for one data rank."""

    max_model_len: int
    max_num_seqs: int
    max_step_tokens: int
    page_size: int
    groups: CacheGroups
    blocks: int  # in each pool, not counting block 0
    cheap_padding: bool  # as on an accelerator, where a few tokens take as long as one. A CPU pays for every token
    draft_lengths: tuple[int, ...] = ()  # that a step may check, rising. With 0 among them, the engine chooses
    drafter: Literal["lookup", "model", "head"] | None = None
    snapshots: int = 0  # of recurrent states, for the prefix cache
    adapter_slots: int = 0

    @property
    def snapshot_rows(self) -> range:
        """A recurrent state has a row for each slot, one for the spare slot, and then these."""
        return range(self.max_num_seqs + 1, self.max_num_seqs + 1 + self.snapshots)

    @property
    def max_drafts(self) -> int:
        return max(self.draft_lengths, default=0)

    @property
    def kv_cache_tokens(self) -> int:
        """If every layer kept them all. Where windows give pages back, long sequences hold more between them."""
        return self.blocks * self.groups.pools // self.groups.layers * self.page_size

    def sequences_that_fit(self, length: int) -> int:
        """That decode side by side, at this length, and share nothing."""
        fit = self.blocks // self.groups.blocks_for(length, self.page_size, 1 + self.max_drafts)
        return min(fit, self.max_num_seqs) if self.groups.states else fit

    @property
    def pages_per_seq(self) -> int:
        return -(-self.max_model_len // self.page_size)

    @cached_property
    def token_buckets(self) -> tuple[int, ...]:
        if self.cheap_padding:
            return _ladder((1, 16, 64), self.max_step_tokens, stride=1024)
        return _ladder((1, 2, 4, 8) if self.draft_lengths else (1, 8), self.max_step_tokens, stride=64)

    def image_step_buckets(self, fewest: int) -> tuple[int, ...]:
        """For a step that holds an image, which is launched layer by layer."""
        fewest = min(max(fewest, LAYER_BY_LAYER_FROM) if self.cheap_padding else fewest, self.max_step_tokens)
        return self.token_buckets[bisect_left(self.token_buckets, fewest) :]

    def view_buckets(self, most: int, varies: bool) -> tuple[int, ...]:
        """Of tokens, for a vision tower whose views have up to `most`, or else exactly so many."""
        return _ladder((64,), min(most, self.max_model_len), stride=4096) if varies else (most,)

    @cached_property
    def row_buckets(self) -> tuple[int, ...]:
        """For the head and the sampler, which see one row a sequence."""
        top = min(self.max_num_seqs, self.max_step_tokens)
        return _ladder((16, 64, 256), top, stride=1024) if self.cheap_padding else _ladder((1, 8), top, stride=64)

    @cached_property
    def read_buckets(self) -> tuple[int, ...]:
        """Of tokens, for a drafter's layers: one for each sequence, or for a whole model two, and room to catch up."""
        most = self.max_num_seqs
        if self.drafter == "model":
            most = min(max(2 * most, CATCH_UP if self.cheap_padding else CPU_CATCH_UP), self.max_step_tokens)
        return self.token_buckets[: bisect_left(self.token_buckets, most) + 1]

    @cached_property
    def score_rows(self) -> int:
        """Prompt positions scored at a time, which bounds the logits held. A row bucket is compiled in any case."""
        return next((rows for rows in self.row_buckets if rows >= FEWEST_SCORE_ROWS), FEWEST_SCORE_ROWS)


def adaptive_draft_lengths(most: int, costly: bool = False) -> tuple[int, ...]:
    """0, 1, 3, 7 and so on: with its newest token, a sequence then fills a bucket. `costly` ones also come in twos."""
    lengths = {tokens - 1 for tokens in _ladder((1,), most + 1, stride=most)}
    return tuple(sorted(lengths | {min(2, most)} if costly else lengths))


def bucket_for(count: int, buckets: tuple[int, ...]) -> int:
    return buckets[bisect_left(buckets, count)]


def _ladder(first: tuple[int, ...], top: int, stride: int) -> tuple[int, ...]:
    """After the `first` rungs they double, until they are `stride` apart. The last is `top`."""
    rungs = list(first)
    while rungs[-1] < top:
        rungs.append(rungs[-1] + min(rungs[-1], stride))
    return (*(rung for rung in rungs if rung < top), top)
