"""Turns one choice's tokens into deltas: detokenize, look for stop strings, parse."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from jaxinfer.engine.request import Logprobs, Request, Update
from jaxinfer.speculation.acceptance import DraftCounts
from jaxinfer.text.events import FinishReason, Reasoning, Text, merge
from jaxinfer.text.parsing.harmony import reply_parser
from jaxinfer.text.parsing.markers import Markers, StopFinder
from jaxinfer.text.parsing.reply import Parsing, Phase, ReplyParser
from jaxinfer.text.results import Delta, PromptLogprob, PromptLogprobs, TokenLogprob
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tokenizer.incremental import Detokenizer


class StopRule(Protocol):
    """Watches one choice's text for a reason to end it, other than a stop string. It holds nothing back."""

    def feed(self, new: str, armed: bool) -> tuple[str, str | None]:
        """What to keep of `new`, and the choice's `matched_stop` if it ends here. It may not, unless `armed`."""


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
    stop_rules: tuple[Callable[[], StopRule], ...] = ()  # each makes one choice's
    logprobs: int | None = None  # alternatives to report for each token; the engine may give more
    parsing: Parsing | None = None
    stream_reasoning: bool = True
    include_reasoning: bool = True
    echo: Echo | None = None
    marker_tokens: Mapping[int, str] = field(default_factory=dict)  # special tokens that the parser is told of


@dataclass(frozen=True)
class ChoiceSpec:
    """One choice, ready to start."""

    request: Request
    decoding: Decoding
    unenforced: tuple[str, ...] = ()  # keywords of the request's schemas, such as `uniqueItems`
    ignored: Mapping[str, str] = field(default_factory=dict)  # the body's fields that could not be honoured, and why


class Choice:
    """Its reader's thread alone touches it. `add` runs for every token of every stream, so it does little."""

    def __init__(self, index: int, spec: ChoiceSpec) -> None:
        request, decoding = spec.request, spec.decoding
        self.index, self.request, self._decoding = index, request, decoding
        self.finish_reason: FinishReason | None = None
        self.generated = self.cached_tokens = 0
        self.drafts: DraftCounts | None = None
        self._matched_stop: str | int | None = None
        self._detokenizer = Detokenizer(decoding.tokenizer, request.prompt, decoding.skipped)
        self._stops = decoding.stops and StopFinder(decoding.stops, decoding.keep_stop)
        self._rules = [new() for new in decoding.stop_rules]
        self._parser = decoding.parsing and reply_parser(decoding.parsing)
        self._length = len(decoding.echo.text) if decoding.echo else 0  # characters decoded
        self._offsets: list[int] = []  # of each token; kept only to count the reasoning's
        self._counts_reasoning = bool(decoding.parsing and decoding.parsing.reasoning)
        # Stop strings, logprobs and the count of reasoning tokens must know where each token's text begins.
        self.stops_at_text = bool(decoding.stops or decoding.stop_rules)
        self.takes_runs = not (self.stops_at_text or self._counts_reasoning) and decoding.logprobs is None
        # Not yet taken:
        self._text = [decoding.echo.text] if decoding.echo else []  # nor parsed: that is cheaper in one piece
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprob] | None = None if decoding.logprobs is None else []
        self.prompt_logprobs: PromptLogprobs | None = None

    def add(self, update: Update) -> None:
        token, decoding = update.token, self._decoding
        if not self.generated:
            self._start(update)
        if token is None:
            return self._finish("length", None)
        self.generated += 1
        self.drafts = update.drafts
        self._tokens.append(token)
        if self._logprobs is not None:
            self._logprobs.append(self._describe(token, update.logprobs, self._length))
        if self._parser:
            self._offsets.append(self._length)
            if token in decoding.marker_tokens:
                self._note_marker(decoding.marker_tokens[token])
        if update.finish_reason == "stop":
            kept = decoding.keep_stop and token not in decoding.special
            return self._finish("stop", token, tail=self._detokenizer.add(token) if kept else "")
        text = self._detokenizer.add(token)
        self._length += len(text)
        if self.stops_at_text:
            text, stop = self._until_stop(text)
            if stop:
                self._text.append(text)
                return self._finish("stop", stop)
        self._text.append(text)
        if update.finish_reason:
            self._finish("length", None)

    def add_run(self, updates: Sequence[Update]) -> None:
        """As `add` for each, but decoded in one piece. Only if `takes_runs`, and none of them ends the choice."""
        tokens = [update.token for update in updates if update.token is not None]
        if (markers := self._decoding.marker_tokens) and not markers.keys().isdisjoint(tokens):
            for update in updates:  # the parser must know where each one is
                self.add(update)
            return
        if not self.generated:
            self._start(updates[0])
        self.generated += len(tokens)
        self.drafts = updates[-1].drafts
        self._tokens += tokens
        self._text.append(text := self._detokenizer.extend(tokens))
        self._length += len(text)

    def end(self, reason: FinishReason) -> None:
        """Without another token."""
        self._finish(reason, None)

    def _until_stop(self, text: str) -> tuple[str, str | None]:
        """The text to show, and what ends the choice."""
        armed, ruled, stop = self.generated > self.request.params.min_tokens, None, None
        for rule in self._rules:
            text, matched = rule.feed(text, armed)
            ruled = matched or ruled
        if self._stops:
            text, stop = self._stops.feed(text, armed)
            text += self._stops.flush() if ruled else ""
        return text, stop or ruled

    def _note_marker(self, spelling: str) -> None:
        assert self._parser
        self._parser.note_token(self._length + self._detokenizer.pending + len(spelling), spelling)

    def _start(self, update: Update) -> None:
        self.cached_tokens = update.cached_tokens
        if (echo := self._decoding.echo) and self._logprobs is not None:
            scores = [None, *(update.prompt_logprobs or ())]
            self._logprobs += map(self._describe, self.request.prompt, scores, echo.offsets)
        if self.request.params.prompt_logprobs is not None:
            self.prompt_logprobs = [None, *map(self._ranked, self.request.prompt[1:], update.prompt_logprobs or ())]

    def _finish(self, reason: FinishReason, matched: str | int | None, tail: str = "") -> None:
        if not isinstance(matched, str):
            self._text += self._stops.flush() if self._stops else "", tail, self._detokenizer.flush()
        if self._parser:
            self._parser.feed(_drain(self._text))
            self._parser.finish(cut_short=reason == "length")
            if reason == "stop" and self._parser.output.call_count and not self._parser.output.call_was_cut:
                reason = "tool_calls"
        self.finish_reason, self._matched_stop = reason, matched

    def take(self) -> Delta | None:
        """What has been added since the last delta, unless there is nothing to show yet."""
        text, reasoning = _drain(self._text), ""
        if parser := self._parser:
            parser.feed(text)
            if parser.output.events or parser.output.calls:
                return self._take_events(parser)
            text = _drain(parser.content)
            waits = not self._decoding.stream_reasoning and parser.phase is Phase.REASONING and not self.finish_reason
            reasoning = "" if waits else _drain(parser.reasoning)
            reasoning = reasoning if self._decoding.include_reasoning else ""
        if not (text or reasoning or self._logprobs or self.finish_reason):
            return None
        tokens, logprobs = self._tokens, self._logprobs
        self._tokens, self._logprobs = [], None if logprobs is None else []
        return Delta(self.index, text, reasoning, (), tokens, logprobs, self.finish_reason, self._matched_stop)

    def _take_events(self, parser: ReplyParser) -> Delta:
        output = parser.output
        output.settle()
        events, calls = merge(output.events), output.calls
        output.events, output.calls = [], []
        if not self._decoding.include_reasoning:
            events = merge(event for event in events if not isinstance(event, Reasoning))
        text, reasoning = (
            "".join(each.text for each in events if isinstance(each, kind)) for kind in (Text, Reasoning)
        )
        tokens, logprobs = self._tokens, self._logprobs
        self._tokens, self._logprobs = [], None if logprobs is None else []
        delta = Delta(self.index, text, reasoning, calls, tokens, logprobs, self.finish_reason, self._matched_stop)
        delta.ordered = events
        return delta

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
        if scores is None:
            return TokenLogprob(token, _spell(token, raw), raw, None, (), offset)
        alternatives = scores.top[: self._decoding.logprobs]
        top = tuple(self._describe(other, Logprobs(logprob, ())) for other, logprob in alternatives)
        return TokenLogprob(token, _spell(token, raw), raw, scores.logprob, top, offset)

    def _ranked(self, token: int, scores: Logprobs) -> dict[int, PromptLogprob]:
        """The prompt's own token comes first."""
        ranks = {other: rank for rank, (other, _) in enumerate(scores.top, 1)}
        ranks.setdefault(token, max(scores.rank or 0, len(ranks) + 1))  # a tie may have kept it out of those
        wanted = {token: scores.logprob, **dict(scores.top[: self.request.params.prompt_logprobs])}
        spell = self._decoding.tokenizer.token_bytes
        return {
            each: PromptLogprob(logprob, ranks[each], _spell(each, spell(each))) for each, logprob in wanted.items()
        }


def _spell(token: int, raw: bytes) -> str:
    try:
        return raw.decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _drain(pieces: list[str]) -> str:
    text = "".join(pieces)
    pieces.clear()
    return text
