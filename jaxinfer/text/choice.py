"""Turns one choice's tokens into deltas: detokenize, look for stop strings, parse."""

import secrets
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from jaxinfer.engine.request import Logprobs, Request, Update
from jaxinfer.text.parsing.harmony import reply_parser
from jaxinfer.text.parsing.markers import Markers, StopFinder
from jaxinfer.text.parsing.reply import Parsing, Phase
from jaxinfer.text.results import Delta, FinishReason, TokenLogprob, ToolCall
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tokenizer.incremental import Detokenizer


@dataclass(frozen=True)
class Echo:
    text: str
    offsets: Sequence[int]  # of each prompt token


@dataclass(frozen=True)
class Decoding:
    """How the tokens that follow one prompt become text."""

    tokenizer: Tokenizer
    special: frozenset[int]  # the tokens that the text leaves out
    skipped: frozenset[int]  # those of them that the parser need not see
    stops: Markers | None = None
    keep_stop: bool = False
    parsing: Parsing | None = None
    stream_reasoning: bool = True
    echo: Echo | None = None


@dataclass(frozen=True)
class Plan:
    """One choice, ready to start."""

    request: Request
    decoding: Decoding


class Choice:
    """Its reader's thread alone touches it. `add` runs for every token of every stream, so it does little."""

    def __init__(self, index: int, plan: Plan) -> None:
        request, decoding = plan.request, plan.decoding
        self.index, self.request, self._decoding = index, request, decoding
        self.finish_reason: FinishReason | None = None
        self.generated = self.cached_tokens = 0
        self._matched_stop: str | int | None = None
        self._detokenizer = Detokenizer(decoding.tokenizer, request.prompt, decoding.skipped)
        self._stops = decoding.stops and StopFinder(decoding.stops, decoding.keep_stop)
        self._parser = decoding.parsing and reply_parser(decoding.parsing)
        self._length = len(decoding.echo.text) if decoding.echo else 0  # characters decoded
        self._offsets: list[int] = []  # of each token; kept only to count the reasoning's
        self._counts_reasoning = bool(decoding.parsing and decoding.parsing.reasoning)
        self._calls = 0
        # Not yet taken:
        self._text = [decoding.echo.text] if decoding.echo else []  # nor parsed: that is cheaper in one piece
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprob] | None = None if request.params.logprobs is None else []

    def add(self, update: Update) -> None:
        token, decoding = update.token, self._decoding
        if not self.generated:
            self._start(update)
        if token is None:
            return self._finish("length", None)
        self.generated += 1
        self._tokens.append(token)
        if self._logprobs is not None:
            self._logprobs.append(self._describe(token, update.logprobs, self._length))
        if self._counts_reasoning:
            self._offsets.append(self._length)
        if update.finish_reason == "stop":
            kept = decoding.keep_stop and token not in decoding.special
            return self._finish("stop", token, tail=self._detokenizer.add(token) if kept else "")
        text = self._detokenizer.add(token)
        self._length += len(text)
        if self._stops:
            text, stop = self._stops.feed(text, armed=self.generated > self.request.params.min_tokens)
            if stop:
                self._text.append(text)
                return self._finish("stop", stop)
        self._text.append(text)
        if update.finish_reason:
            self._finish("length", None)

    def _start(self, update: Update) -> None:
        self.cached_tokens = update.cached_tokens
        if (echo := self._decoding.echo) and self._logprobs is not None:
            scores = [None, *(update.prompt_logprobs or ())]
            self._logprobs += map(self._describe, self.request.prompt, scores, echo.offsets)

    def _finish(self, reason: FinishReason, matched: str | int | None, tail: str = "") -> None:
        if not isinstance(matched, str):
            self._text += self._stops.flush() if self._stops else "", tail, self._detokenizer.flush()
        if self._parser:
            self._parser.feed(_drain(self._text))
            self._parser.finish(cut_short=reason == "length")
            if reason == "stop" and (self._calls or self._parser.calls):
                reason = "tool_calls"
        self.finish_reason, self._matched_stop = reason, matched

    def take(self) -> Delta | None:
        """What has been added since the last delta, unless there is nothing to show yet."""
        text, reasoning = _drain(self._text), ""
        calls: Sequence[ToolCall] = ()
        if parser := self._parser:
            parser.feed(text)
            text = _drain(parser.content)
            waits = not self._decoding.stream_reasoning and parser.phase is Phase.REASONING and not self.finish_reason
            reasoning = "" if waits else _drain(parser.reasoning)
            calls = self._take_calls() if parser.calls else ()
        if not (text or reasoning or calls or self._logprobs or self.finish_reason):
            return None
        tokens, logprobs = self._tokens, self._logprobs
        self._tokens, self._logprobs = [], None if logprobs is None else []
        return Delta(self.index, text, reasoning, calls, tokens, logprobs, self.finish_reason, self._matched_stop)

    def _take_calls(self) -> Sequence[ToolCall]:
        assert self._parser and self._decoding.parsing and self._decoding.parsing.tools
        short = self._decoding.parsing.tools.format.short_ids
        calls = [
            ToolCall(index, secrets.token_hex(5)[:9] if short else f"call_{secrets.token_hex(12)}", *call)
            for index, call in enumerate(self._parser.calls, self._calls)
        ]
        self._calls += len(calls)
        self._parser.calls.clear()
        return calls

    @property
    def reasoning_tokens(self) -> int | None:
        """Tokens up to and including the end marker; None if the model is not taken to reason."""
        if not self._parser or not self._counts_reasoning:
            return None
        if self._parser.phase is Phase.REASONING:
            return self.generated
        return bisect_left(self._offsets, self._parser.reasoned)

    def _describe(self, token: int, scores: Logprobs | None, offset: int = 0) -> TokenLogprob:
        raw = self._decoding.tokenizer.token_bytes(token)
        try:
            spelling = raw.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            spelling = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
        if scores is None:
            return TokenLogprob(token, spelling, raw, None, (), offset)
        top = tuple(self._describe(other, Logprobs(logprob, ())) for other, logprob in scores.top)
        return TokenLogprob(token, spelling, raw, scores.logprob, top, offset)


def _drain(pieces: list[str]) -> str:
    text = "".join(pieces)
    pieces.clear()
    return text
