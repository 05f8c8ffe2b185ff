"""How many drafts a step checks: as many as give the most tokens a second. Plain Python."""

from collections import deque
from collections.abc import Callable, Sequence
from statistics import median_low
from typing import NamedTuple

LEAST_GAIN = 1.05  # for a longer draft to be preferred, since the times are noisy
LEAST_TIMINGS, MOST_TIMINGS = 2, 8
TIMINGS_LAST = 1024  # steps. Contexts grow and loads change, so then a shape is timed again


class StepShape(NamedTuple):
    """What a decode step's time mostly depends on."""

    bucket: int  # of tokens
    drafts: int  # the most of any sequence; the sampler runs once more for each


class DraftLength:
    """Learns what each shape of step costs by timing the steps that run."""

    def __init__(self, lengths: Sequence[int], bucket_for: Callable[[int], int | None]) -> None:
        """`lengths` are those to choose from, besides 0, rising. `bucket_for` gives None for too many tokens."""
        self._lengths, self._bucket_for = lengths, bucket_for
        self._timings: dict[StepShape, deque[float]] = {}
        self._last_timed: dict[StepShape, int] = {}
        self._steps = 0

    def record(self, shape: StepShape, seconds: float) -> None:
        self._steps += 1
        if self._seconds(shape) is None and len(self._timings.get(shape, ())) >= LEAST_TIMINGS:
            del self._timings[shape]
        self._timings.setdefault(shape, deque(maxlen=MOST_TIMINGS)).append(seconds)
        self._last_timed[shape] = self._steps

    def choose(self, rows: int, acceptances: Sequence[float]) -> int:
        """For a step of `rows` decodes, of which the promising ones have these acceptances.

        It climbs from 0 while each length beats the one before. One that has not been timed is tried, if it would win
        at no extra cost.
        """
        seconds = self._seconds(StepShape(self._bucket_for(rows) or 0, 0))
        if seconds is None or not acceptances:
            return 0
        acceptance = sum(acceptances) / len(acceptances)
        best, best_rate = 0, rows / seconds
        for drafts in self._lengths:
            if (bucket := self._bucket_for(rows + drafts * len(acceptances))) is None:
                break
            tokens = rows + len(acceptances) * sum(acceptance**number for number in range(1, drafts + 1))
            timed = self._seconds(StepShape(bucket, drafts))
            if timed is None:
                return drafts if tokens / seconds > LEAST_GAIN * best_rate else best
            seconds = timed
            if tokens / seconds > LEAST_GAIN * best_rate:
                best, best_rate = drafts, tokens / seconds
        return best

    def _seconds(self, shape: StepShape) -> float | None:
        """The median of the last few. A step that compiled is long, and one after a late collection is short."""
        timings = self._timings.get(shape, ())
        if len(timings) < LEAST_TIMINGS or self._steps - self._last_timed[shape] > TIMINGS_LAST:
            return None
        return median_low(timings)
