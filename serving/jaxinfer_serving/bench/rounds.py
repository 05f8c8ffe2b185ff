"""Write a workload's prompts and send them, round after round."""

import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, cycle, islice
from threading import Event

from jaxinfer_serving.bench.timing import Chat, Client, Prompt, Stream
from jaxinfer_serving.bench.workloads import Workload

Round = list[Stream]


class Bench:
    """No prompt is used twice, so a prefix cache helps only where a workload means it to.

    Every Bench gives the same prompts at the same times.
    """

    def __init__(self, client: Client) -> None:
        self._client, self._words = client, _words()
        self._arrivals = random.Random(1)
        self._rounds_run: Counter[str] = Counter()
        client.generate(self._text(20), 4)

    def run_round(self, workload: Workload) -> Round:
        self._rounds_run[workload.name] += 1
        try:
            return self._send(self._prompts(workload), self._start_times(workload), workload.tokens)
        except ValueError as error:
            needs = f"a context of {workload.context} tokens" + (" and a chat template" if workload.chats else "")
            raise ValueError(f"{workload.name}, which needs {needs}, failed: {error}") from None

    def _prompts(self, workload: Workload) -> Sequence[Prompt]:
        if workload.chats:
            number = self._rounds_run[workload.name]  # keeps a chat that comes round again out of the prefix cache
            return [Chat(f"Task {number}. {workload.chats[(number - 1) % len(workload.chats)]}")]
        if length := workload.prompt_tokens:
            return [self._client.tokenize(self._text(length))[:length]]  # a word is at least one token
        common = self._text(workload.common_words)
        return [f"{common}\n{self._text(workload.own_words)}".lstrip() for _ in range(workload.streams)]

    def _start_times(self, workload: Workload) -> list[float]:
        """Seconds into the round. Exponential gaps make a Poisson process."""
        if workload.request_rate is None:
            return [0.0] * workload.streams
        gaps = [self._arrivals.expovariate(workload.request_rate) for _ in range(workload.streams - 1)]
        return list(accumulate(gaps, initial=0.0))

    def _send(self, prompts: Sequence[Prompt], start_times: Sequence[float], tokens: int) -> Round:
        """Each request goes at its time, however many are unanswered. The first failure ends the round."""
        failed = Event()

        def note_failure(reply: Future[Stream]) -> None:
            if reply.exception():
                failed.set()

        threads, replies, began = ThreadPoolExecutor(len(prompts)), [], time.perf_counter()
        try:
            for prompt, start in zip(prompts, start_times, strict=True):
                if failed.wait(began + start - time.perf_counter()):
                    break
                replies.append(threads.submit(self._client.generate, prompt, tokens))
                replies[-1].add_done_callback(note_failure)
            return [reply.result() for reply in replies]
        finally:
            threads.shutdown(wait=False)  # Ctrl-C should not wait for a long prompt

    def _text(self, words: int) -> str:
        return " ".join(islice(self._words, words))


def _words() -> Iterator[str]:
    """Prose that every Python carries: its language reference."""
    from pydoc_data.topics import topics

    return cycle(filter(str.isalpha, " ".join(text for _, text in sorted(topics.items())).split()))
