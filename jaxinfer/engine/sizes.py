"""How large the cache is, and the few shapes that steps are padded to."""

from dataclasses import dataclass
from functools import cached_property

SCORE_ROWS = 32  # prompt positions scored at a time, which bounds the logits held


@dataclass(frozen=True)
class Sizes:
    """Each is for one data rank."""

    max_model_len: int
    max_num_seqs: int
    max_step_tokens: int
    page_size: int
    pages: int  # not counting page 0
    bucket_stride: int  # buckets double until they are this far apart

    @property
    def kv_cache_tokens(self) -> int:
        return self.pages * self.page_size

    @property
    def pages_per_seq(self) -> int:
        return -(-self.max_model_len // self.page_size)

    @cached_property
    def token_buckets(self) -> tuple[int, ...]:
        return _ladder(self.max_step_tokens, self.bucket_stride)

    @cached_property
    def row_buckets(self) -> tuple[int, ...]:
        """For the head and the sampler, which see one row a sequence."""
        return _ladder(min(self.max_num_seqs, self.max_step_tokens), self.bucket_stride)


def bucket_for(count: int, buckets: tuple[int, ...]) -> int:
    return next(bucket for bucket in buckets if bucket >= count)


def _ladder(top: int, stride: int) -> tuple[int, ...]:
    rungs = [1]
    while rungs[-1] < top:
        rungs.append(min(top, max(8, rungs[-1] + min(rungs[-1], stride))))
    return tuple(rungs)
