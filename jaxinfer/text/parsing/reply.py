"""Splits an assistant's turn into reasoning, content and tool calls. Streamed and whole replies both come from here."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from jaxinfer.text.parsing.calls import GAP, CallReader, Tools
from jaxinfer.text.parsing.formats import END, MESSAGE, ReasoningFormat
from jaxinfer.text.parsing.markers import Markers, Write
from jaxinfer.text.parsing.output import Output
from jaxinfer.text.parsing.reader import Parse, Reader


class Phase(Enum):
    UNDECIDED = auto()  # the model may yet start to reason
    REASONING = auto()
    ANSWER = auto()


@dataclass(frozen=True)
class Parsing:
    """What to look for in one request's output."""

    reasoning: ReasoningFormat | None = None
    tools: Tools | None = None
    turn: str = ""  # the end of the prompt: what opens the assistant's turn, and any prefix of its answer
    separate: bool = True  # False leaves the reasoning and its markers in the content
    special: tuple[str, ...] = ()  # special tokens in markers; spelled with ordinary tokens, they are text
    erased: tuple[str, ...] = ()  # special tokens in markers, to be skipped wherever they mark nothing
    trim: bool = False  # take the whitespace off both ends of the content

    def opening(self) -> tuple[Phase, bool]:
        """The phase in which the prompt leaves the model, and whether that phase is still without text."""
        if self.reasoning is None:
            return Phase.ANSWER, False
        if self.reasoning.harmony:  # its end marker closes every message, the user's too
            header, opened, text = self.turn.rpartition(END)[2].partition(MESSAGE)
            if not opened:
                return Phase.UNDECIDED, True
            return (Phase.REASONING, not text.strip()) if "analysis" in header else (Phase.ANSWER, False)
        markers = (*self.reasoning.starts, *self.reasoning.ends)
        place, marker = max((self.turn.rfind(marker), marker) for marker in markers)
        if place < 0:
            return Phase.REASONING if self.reasoning.assume_open else Phase.UNDECIDED, True
        phase = Phase.REASONING if marker in self.reasoning.starts else Phase.ANSWER
        return phase, not self.turn[place + len(marker) :].strip()


class ReplyParser:
    """Appends to `output` whatever is certain so far. The caller may empty its lists."""

    def __init__(self, parsing: Parsing) -> None:
        self.phase, fresh = parsing.opening()
        self.reasoned = 0  # characters up to the end of the reasoning's end marker, once that has come
        self._parsing, self._reader = parsing, Reader(parsing.special)
        self._cut_short = False
        after_block = fresh and self.phase is Phase.ANSWER and parsing.separate
        parallel, short_ids = (tools.parallel, tools.format.short_ids) if (tools := parsing.tools) else (True, False)
        self.output = Output(parsing.trim or after_block, fresh, parallel, short_ids)
        self.content, self.reasoning = self.output.content, self.output.reasoning
        self._content, self._reasoning = self.output.content_writer, self.output.reasoning_writer
        self._coroutine = self._parse(fresh)

    @property
    def undecided_text(self) -> str:
        """The tail that may be the start of a marker."""
        return self._reader.unread

    def note_token(self, end: int, spelling: str) -> None:
        """Say, before it is fed, that the text that ends after `end` characters is one special token."""
        self._reader.note_token(end, spelling, hidden=spelling in self._parsing.erased)

    def feed(self, text: str) -> None:
        self._reader.feed(text)
        next(self._coroutine, None)

    def finish(self, cut_short: bool) -> None:
        """`cut_short` says that the token limit, not the model, ended the turn."""
        self._reader.ended, self._cut_short = True, cut_short
        next(self._coroutine, None)
        if not self._parsing.trim:
            self._content.flush()

    def _visibly(self, write: Write) -> Write:
        """For text that has just been read, and may hold special tokens that mark nothing."""
        return (lambda text: write(self._reader.visible(text))) if self._parsing.erased else write

    def _parse(self, fresh: bool) -> Parse[None]:
        if (format := self._parsing.reasoning) and self.phase is not Phase.ANSWER:
            yield from self._read_reasoning(format, fresh)
        yield from self._read_answer(format.wrapper if format and self._parsing.separate else ())

    def _read_reasoning(self, format: ReasoningFormat, fresh: bool) -> Parse[None]:
        reader, separate = self._reader, self._parsing.separate
        write = self._reasoning.write if separate else self._content.write
        blanks = yield from reader.blanks()
        start = (yield from reader.accept(*format.starts)) if fresh else None
        if not start and self.phase is Phase.UNDECIDED:
            reader.put_back(blanks)
            self.phase = Phase.ANSWER
            return
        self.phase = Phase.REASONING
        write(blanks if separate else blanks + (start or ""))
        end = yield from reader.until(Markers(filter(None, (*format.ends, format.implicit_end))), self._visibly(write))
        if end and end == format.implicit_end:
            draft = [end]
            end = yield from reader.until(Markers(format.ends), draft.append)
            if end or self._cut_short:
                write(reader.visible("".join(draft) + (end or "")).removesuffix(end or ""))
            else:
                reader.put_back("".join(draft))
        if not end and not reader.unread:
            return
        self.phase, self.reasoned = Phase.ANSWER, reader.offset
        if separate:
            self._content.trim()
        else:
            write(end or "")

    def _read_answer(self, wrapper: tuple[str, ...]) -> Parse[None]:
        reader, content, tools = self._reader, self._content, self._parsing.tools
        syntaxes = tools.format.syntaxes if tools else ()
        if wrapper:
            content.write((yield from reader.blanks()))
            if (yield from reader.accept(wrapper[0])):
                content.trim()
        call_markers = [marker for syntax in syntaxes for marker in syntax.markers]
        if tools and tools.needs_marker:
            content.write((yield from reader.blanks()))
            # What does not start as a call is the constrained answer, whatever it goes on to spell.
            if not (yield from reader.peek(*call_markers)):
                tools, call_markers = None, []
        elif tools and any(syntax.bare for syntax in syntaxes):
            content.write(blanks := (yield from reader.blanks()))
            if not tools.strict or re.fullmatch(GAP, blanks):  # after other whitespace, no grammar is watching
                yield from self._read_calls(tools, marker="")
        markers = Markers([*wrapper[1:], *call_markers])
        write = self._visibly(content.write if tools else self._write_at_once)
        while marker := (yield from reader.until(markers, write)):
            if marker in wrapper:
                blanks = yield from reader.blanks()
                is_last = not (yield from reader.character()) or (yield from reader.peek(*call_markers))
                content.write("" if is_last else reader.visible(marker + blanks))
            elif tools:
                yield from self._read_calls(tools, marker)

    def _write_at_once(self, text: str) -> None:
        """Trailing whitespace need not wait where no call can follow it."""
        self._content.write(text)
        if not self._parsing.trim:
            self._content.flush()

    def _read_calls(self, tools: Tools, marker: str) -> Parse[None]:
        text = yield from CallReader(self._reader, tools, self.output, marker).read()
        if marker and text:
            self._write_broken_call(text)
        else:
            self._content.write(self._reader.visible(text))

    def _write_broken_call(self, text: str) -> None:
        """Where it ends is not known, so every marker from here on is shown."""
        self._reader.hides = False
        self._content.write(text)
