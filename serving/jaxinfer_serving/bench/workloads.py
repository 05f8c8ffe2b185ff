"""The workloads: what each asks for, and how its speed is counted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxinfer_serving.bench.chats import EDITS, ESSAYS
from jaxinfer_serving.bench.timing import Stream

LEAST_RATE = 0.001


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Its prompts are so many words of prose, or so many tokens of it, or one of its chats."""

    name: str
    streams: int = 1
    tokens: int  # that each stream generates
    common_words: int = 0  # at the start of every prompt
    own_words: int = 0
    prompt_tokens: int = 0
    chats: tuple[str, ...] = ()  # one for each round, in turn
    request_rate: float | None = None  # requests a second; None sends them all at once

    @property
    def context(self) -> int:
        """Exact if the prompt is counted in tokens; otherwise enough for any usual tokenizer."""
        return self.prompt_tokens + self.tokens if self.prompt_tokens else 1024

    def tokens_per_second(self, streams: Sequence[Stream]) -> float:
        """Of the prompt if one token is generated; after the first piece for a lone stream; or else all in."""
        elapsed = max(stream.pieces[-1].time for stream in streams) - min(stream.sent for stream in streams)
        if self.tokens == 1:
            return sum(stream.prompt_tokens for stream in streams) / elapsed
        if self.streams > 1:
            return self.streams * self.tokens / elapsed
        first, *_, last = streams[0].pieces
        return (self.tokens - first.tokens) / (last.time - first.time)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(name="decode", own_words=20, tokens=64),
        Workload(name="prefill", own_words=470, tokens=1),
        Workload(name="batch", streams=16, own_words=56, tokens=48),
        Workload(name="shared", streams=8, common_words=470, own_words=12, tokens=16),
        Workload(name="edit", chats=EDITS, tokens=256),
        Workload(name="prose", chats=ESSAYS, tokens=128),
        Workload(name="long", prompt_tokens=8000, tokens=64),
    )
}
DEFAULT = ("decode", "prefill", "batch", "shared")
CONCURRENT = tuple(name for name, workload in WORKLOADS.items() if workload.streams > 1)


def choose(names: Sequence[str] | None, request_rate: float | None, num_prompts: int | None) -> list[Workload]:
    """The workloads that `--workloads`, `--request-rate` and `--num-prompts` ask for."""
    if request_rate is None:
        if num_prompts is not None:
            raise ValueError("--num-prompts counts the requests that --request-rate spreads out; give a rate too")
        return [WORKLOADS[name] for name in names or DEFAULT]
    if not LEAST_RATE <= request_rate < float("inf"):
        raise ValueError(
            f"--request-rate {request_rate:g} must be a finite number of requests a second, at least {LEAST_RATE}; "
            "leave it out to send them all at once"
        )
    if num_prompts is not None and num_prompts < 2:
        raise ValueError(f"--num-prompts {num_prompts} must be at least 2")
    workloads = [WORKLOADS[name] for name in names or CONCURRENT]
    if lone := [workload.name for workload in workloads if workload.streams == 1]:
        raise ValueError(
            f"--request-rate cannot spread out the one request of {', '.join(lone)}; "
            f"use it with {' or '.join(CONCURRENT)}"
        )
    return [replace(each, request_rate=request_rate, streams=num_prompts or each.streams) for each in workloads]
