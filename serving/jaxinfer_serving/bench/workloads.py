"""The four workloads, and the figures that their timings give."""

import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from typing import NamedTuple

# Sampling is on, so that experts are routed as for real text and a model cannot settle into a loop.
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.0, "seed": 1, "ignore_eos": True}


class Stream(NamedTuple):
    """One request as its client saw it, in `time.perf_counter` seconds."""

    prompt_tokens: int
    sent: float
    arrivals: list[float]  # of each piece of the reply


Complete = Callable[[str, int], Stream]
"""Generates exactly so many tokens after a prompt."""


@dataclass(frozen=True)
class Workload:
    streams: int
    common_words: int  # at the start of every prompt
    own_words: int
    tokens: int  # that each stream generates

    def tokens_per_second(self, streams: list[Stream]) -> float:
        """Of the prompt if one token is generated; after the first token for a lone stream; or else all in."""
        elapsed = max(stream.arrivals[-1] for stream in streams) - min(stream.sent for stream in streams)
        if self.tokens == 1:
            return sum(stream.prompt_tokens for stream in streams) / elapsed
        if self.streams > 1:
            return self.streams * self.tokens / elapsed
        first, *_, last = streams[0].arrivals
        return (self.tokens - 1) / (last - first)


WORKLOADS = {
    "decode": Workload(streams=1, common_words=0, own_words=20, tokens=64),
    "prefill": Workload(streams=1, common_words=0, own_words=470, tokens=1),
    "batch": Workload(streams=16, common_words=0, own_words=56, tokens=48),
    "shared": Workload(streams=8, common_words=470, own_words=12, tokens=16),
}


@dataclass(frozen=True)
class Figures:
    """Each is a median over the rounds."""

    tokens_per_second: float
    first_token_ms: float
    between_tokens_ms: float | None


class Bench:
    """No prompt is used twice, so a prefix cache helps only where a workload means it to."""

    def __init__(self, complete: Complete) -> None:
        self._complete, self._words = complete, _words()
        complete(self._text(20), 4)

    def measure(self, workload: Workload, rounds: int) -> Figures:
        timed = [self._round(workload) for _ in range(rounds)]
        streams = [stream for each in timed for stream in each]
        gaps = [late - early for stream in streams for early, late in pairwise(stream.arrivals)]
        return Figures(
            statistics.median(map(workload.tokens_per_second, timed)),
            1e3 * statistics.median(stream.arrivals[0] - stream.sent for stream in streams),
            1e3 * statistics.median(gaps) if workload.tokens > 1 else None,
        )

    def _round(self, workload: Workload) -> list[Stream]:
        common = self._text(workload.common_words)
        prompts = [f"{common}\n{self._text(workload.own_words)}".lstrip() for _ in range(workload.streams)]
        with ThreadPoolExecutor(workload.streams) as clients:
            return list(clients.map(self._complete, prompts, [workload.tokens] * workload.streams))

    def _text(self, words: int) -> str:
        return " ".join(islice(self._words, words))


def _words() -> Iterator[str]:
    """Prose that every Python carries: its language reference."""
    from pydoc_data.topics import topics

    return cycle(filter(str.isalpha, " ".join(text for _, text in sorted(topics.items())).split()))
