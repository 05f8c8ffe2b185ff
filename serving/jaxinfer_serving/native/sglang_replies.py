"""The replies of SGLang's /generate. Each event of a stream repeats all that came before it."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxinfer.text.job import Job
from jaxinfer.text.pause import Pause
from jaxinfer.text.results import Delta, Result, Usage
from jaxinfer_serving.native.sglang_bodies import Generate
from jaxinfer_serving.native.shared import as_delta, emptied, finite
from jaxinfer_serving.sessions import Turn
from jaxinfer_serving.wire.codec import encode
from jaxinfer_serving.wire.errors import failure
from jaxinfer_serving.wire.replies import DONE, event
from jaxinfer_serving.wire.writer import Writer

Triple = tuple[float | None, int, str | None]  # a logprob, a token and its text


class Output:
    """One choice so far. Its logprobs are kept as JSON text, so that no event encodes one again."""

    def __init__(self, only_reads: bool) -> None:
        self.only_reads = only_reads
        self.text = ""
        self.token_ids: list[int] = []
        self.logprobs: dict[str, str] = {}  # for each key of meta_info, the inside of its list

    def add_logprobs(self, key: str, entries: Iterable[Any]) -> None:
        self.logprobs[key] = ",".join(filter(None, (self.logprobs.get(key), encode(list(entries))[1:-1])))


class GenerateWriter(Writer):
    def __init__(
        self,
        body: Generate,
        outputs: Sequence[Output],
        ids: Sequence[str],
        listed: bool,
        arrived: float,
        turn: Turn | None,
        spell: Callable[[int], str],
        job: Job,
    ) -> None:
        self._body, self._outputs, self._ids, self._listed = body, outputs, ids, listed
        self._arrived, self._turn, self._spell, self._job = arrived, turn, spell, job

    def whole(self, results: Sequence[Result], usage: Usage, pause: Pause) -> bytes:
        replies = []
        for result in results:
            pause()
            replies.append(self._reply(as_delta(result), indexed=False))
        return (f"[{','.join(replies)}]" if self._listed else replies[0]).encode()

    def events(self, delta: Delta) -> str:
        return f"data: {self._reply(delta, indexed=self._listed)}\n\n"

    def closing(self, usage: Usage) -> str:
        return DONE

    def failed(self, error: Exception) -> str:
        return event(failure(error).body) + DONE

    def release(self) -> None:
        if self._turn:
            self._turn.finish()

    def _reply(self, delta: Delta, indexed: bool) -> str:
        index, output = delta.index, self._outputs[delta.index]
        delta = emptied(delta) if output.only_reads else delta
        output.text += delta.text
        output.token_ids += delta.token_ids
        if self._body.return_logprob:
            self._add_logprobs(output, delta)
        if self._turn:
            self._turn.extend(delta.token_ids)
            if delta.finish_reason:
                self._turn.finish()
        meta = {
            "id": self._ids[index],
            "finish_reason": self._finish_reason(delta, len(output.token_ids)),
            "prompt_tokens": len(self._job.prompt_token_ids(index)),
            "completion_tokens": len(output.token_ids),
            "cached_tokens": self._job.cached_tokens(index),
            "e2e_latency": time.monotonic() - self._arrived,
        }
        reply = {**({"index": index} if indexed else {}), "text": output.text, "output_ids": output.token_ids}
        logprobs = "".join(f',"{key}":[{entries}]' for key, entries in output.logprobs.items())
        return encode(reply | {"meta_info": meta}).removesuffix("}}") + logprobs + "}}"

    def _finish_reason(self, delta: Delta, length: int) -> dict[str, Any] | None:
        if delta.finish_reason is None:
            return None
        if delta.index in self._job.aborted:
            return {"type": "abort", "message": "a later turn of the session replaced this one"}
        if delta.finish_reason == "length":
            return {"type": "length", "length": length}
        return {"type": "stop", "matched": delta.matched_stop}

    def _add_logprobs(self, output: Output, delta: Delta) -> None:
        if not output.logprobs:
            self._add_prompt_logprobs(output, delta.index)
        entries = delta.logprobs or ()
        output.add_logprobs("output_token_logprobs", (self._triple(each.logprob, each.token_id) for each in entries))
        if self._body.top_logprobs_num:
            tops = ([self._triple(other.logprob, other.token_id) for other in each.top] for each in entries)
            output.add_logprobs("output_top_logprobs", tops)

    def _add_prompt_logprobs(self, output: Output, index: int) -> None:
        start, count = self._body.logprob_start_len, self._body.top_logprobs_num
        places = list(zip(self._job.prompt_token_ids(index), self._job.prompt_logprobs(index) or (), strict=False))
        own: list[Triple] = []
        tops: list[list[Triple] | None] = []
        for token, place in places[start:]:
            if not own or place is None:  # as in SGLang, the first has no logprob, wherever it stands
                own.append(self._triple(None, token))
                tops.append(None)
                continue
            own.append(self._triple(place[token].logprob, token))
            likeliest = sorted(place, key=lambda each: place[each].rank)[:count]
            tops.append([self._triple(place[each].logprob, each) for each in likeliest])
        output.add_logprobs("input_token_logprobs", own)
        if count:
            output.add_logprobs("input_top_logprobs", tops)

    def _triple(self, logprob: float | None, token: int) -> Triple:
        return finite(logprob), token, self._spell(token) if self._body.return_text_in_logprobs else None
