"""gpt-oss writes a turn as several messages, each with a header that names its channel and perhaps a recipient."""

import re

from jaxinfer.text.parsing.calls import Draft
from jaxinfer.text.parsing.formats import CHANNEL, END, HARMONY_STOPS, MESSAGE, NAME_CHARACTER, START
from jaxinfer.text.parsing.markers import Markers
from jaxinfer.text.parsing.reader import Malformed, Parse
from jaxinfer.text.parsing.reply import Parsing, Phase, ReplyParser
from jaxinfer.text.parsing.values import copy_json

_HEADER_STARTS = (START, CHANNEL, "to=")
_HEADER_END, _BODY_END = Markers([MESSAGE]), Markers([END, *HARMONY_STOPS])
_RECIPIENT = re.compile(f"to=(?:functions\\.)?({NAME_CHARACTER}+)")
_ANALYSIS = re.compile(re.escape(CHANNEL) + r"\s*analysis")


def open_header(turn: str) -> str | None:
    """The header of the message that the prompt leaves unfinished, if it does."""
    header, marker, _ = turn.rpartition(END)[2].partition(MESSAGE)
    return header + marker if marker else None


class HarmonyParser(ReplyParser):
    def _parse(self, fresh: bool) -> Parse[None]:
        if header := open_header(self._parsing.turn):
            yield from self._read_message(header, spelled="")
        else:
            self.phase = Phase.UNDECIDED
        while (yield from self._reader.character()):
            parts = [(yield from self._reader.blanks())]
            if not (yield from self._reader.peek(*_HEADER_STARTS)):  # no header at all
                yield from self._read_message("", spelled=parts[0], plain=True)
            elif (yield from self._reader.until(_HEADER_END, parts.append)):
                header = "".join(parts) + MESSAGE
                yield from self._read_message(header, spelled=header)
            elif _RECIPIENT.search(header := "".join(parts)) or not self._separates:
                self._content.write(header)

    @property
    def _separates(self) -> bool:
        return self._parsing.separate and self._parsing.reasoning is not None

    def _read_message(self, header: str, spelled: str, plain: bool = False) -> Parse[None]:
        """`spelled` is as much of the header as the model wrote itself."""
        if recipient := _RECIPIENT.search(header):
            self.phase = Phase.ANSWER
            yield from self._read_call(recipient, spelled)
            return
        analysis = _ANALYSIS.search(header)
        self.phase = Phase.REASONING if analysis else Phase.ANSWER
        if plain or not self._separates:
            self._content.write(self._reader.visible(spelled))
        if analysis and self._separates:
            if self.content:
                self.output.settle()
            self._reasoning.write("\n" if self.reasoned else "")
            end = yield from self._reader.until(_BODY_END, self._visibly(self._reasoning.write))
        else:
            end = yield from self._reader.until(_BODY_END, self._visibly(self._content.write))
        if end and not self._separates:
            self._content.write(self._reader.visible(end))
        elif end and not analysis:
            self._content.separate()
        if end and analysis:
            if not self.reasoned and self._separates:
                self._content.trim()
            self.phase, self.reasoned = Phase.ANSWER, self._reader.offset

    def _read_call(self, recipient: re.Match[str], spelled: str) -> Parse[None]:
        reader, tools, draft = self._reader, self._parsing.tools, Draft(self.output)
        draft.name = recipient[1]
        watched = recipient[0].startswith("to=functions.")  # by the grammar, if there is one
        rest: list[str] = []
        reader.record()
        try:
            # The body is read as JSON, not up to a marker, since its strings may spell markers.
            if has_arguments := (yield from reader.peek_word("{")):
                if tools and tools.constrained and watched and draft.name in tools.schemas:
                    draft.stream()
                yield from copy_json(reader, draft.write)
            end = yield from reader.until(_BODY_END, rest.append)
            if not tools or "".join(rest).strip() or (not has_arguments and not end and self._cut_short):
                raise Malformed
            if draft.name in tools.strict and not watched:
                raise Malformed
            draft.finish()
        except Malformed:
            if draft.streaming:
                self.output.end_call(whole=False)
            else:
                self._write_broken_call(spelled + reader.recording)
        reader.recorded()


def reply_parser(parsing: Parsing) -> ReplyParser:
    formats = (parsing.reasoning, parsing.tools and parsing.tools.format)
    return HarmonyParser(parsing) if any(format and format.harmony for format in formats) else ReplyParser(parsing)
