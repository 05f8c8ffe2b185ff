"""Reading and writing tool calls by the parts of a `CallSyntax`."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxinfer.text.checks import parse_json
from jaxinfer.text.parsing.formats import CALL_ID, NAME_CHARACTER, CallPart, CallSyntax, ToolFormat
from jaxinfer.text.parsing.output import Output
from jaxinfer.text.parsing.parameters import ParameterReader, Schema, write_parameters
from jaxinfer.text.parsing.reader import Malformed, Parse, Reader
from jaxinfer.text.parsing.values import copy_json, dumps, read_json

GAP = r"[ \t\r\n]*"
ARGUMENTS_KEYS = ("arguments", "parameters")
_CLOSING_BREAK = re.compile(r"(?<=[>\]])(?=<[^\]])")
_ID = re.compile(NAME_CHARACTER + "*")


@dataclass(frozen=True)
class Tools:
    """What a parser needs to know to look for calls."""

    format: ToolFormat
    schemas: Mapping[str, Schema]  # of each offered function's parameters
    parallel: bool = True
    strict: frozenset[str] = frozenset()  # functions that may be called only in the spellings that a grammar watches
    needs_marker: bool = False  # the answer is constrained, and may look like a call
    constrained: bool = False  # a grammar watches the calls


class Draft:
    """A call that is being read.

    One that a grammar watches cannot turn out malformed, so it goes out as it comes. Any other waits until it is whole.
    """

    def __init__(self, output: Output) -> None:
        self.name: Any = None
        self.streaming = False
        self._output = output
        self._arguments: list[str] = []

    def stream(self) -> None:
        self.streaming = True
        self._output.begin_call(self.name)

    def write(self, arguments: str) -> None:
        self._arguments.append(arguments)
        if self.streaming:
            self._output.write_arguments(arguments)

    def finish(self) -> None:
        if not self.streaming:
            arguments = self._checked_arguments()
            self._output.begin_call(self.name)
            self._output.write_arguments(arguments)
        elif not self._arguments:
            self.write("{}")
        self._output.end_call()

    def _checked_arguments(self) -> str:
        try:
            arguments = parse_json("".join(self._arguments) or "null")
            if isinstance(arguments, str):  # some models write them as the wire has them
                arguments = parse_json(arguments)
            if not (isinstance(self.name, str) and self.name.encode() and isinstance(arguments, dict | None)):
                raise Malformed
        except ValueError:
            raise Malformed from None
        return dumps(arguments or {})


def bare_head(syntax: CallSyntax) -> str:
    """A regex for what a grammar takes as the start of a call with no marker, up to the name or the arguments."""
    return f'{GAP}{re.escape(syntax.opening)}{GAP}\\{{{GAP}(?:"type"{GAP}:{GAP}"function"{GAP},{GAP})?'


class CallReader:
    """Reads the run of calls that follows `marker`. With none, text is a call only if it names an offered tool."""

    def __init__(self, reader: Reader, tools: Tools, output: Output, marker: str) -> None:
        self._reader, self._tools, self._output = reader, tools, output
        self._bare, self._unspent_marker = not marker, marker
        self._watched = bool(marker)  # by the grammar, if there is one
        self._draft = Draft(output)

    def read(self) -> Parse[str]:
        """Returns all that it read which turned out not to be a call."""
        self._reader.record()
        try:
            yield from self._read_run()
        except Malformed:
            if not self._draft.streaming:
                return self._unspent_marker + self._reader.recorded()
            self._output.end_call(whole=False)
        self._reader.recorded()
        return ""

    def _read_run(self) -> Parse[None]:
        reader = self._reader
        syntax = yield from self._read_opening()
        separator = syntax.separator.strip()
        while True:
            yield from self._read_call(syntax)
            if self._bare and not self._may_go_bare(syntax):
                raise Malformed
            is_item = syntax.opening.strip() == "["  # in a list, only what follows an item shows that it is whole
            if is_item and not self._draft.streaming and not (yield from reader.peek_word(separator, "]")):
                raise Malformed
            self._draft.finish()
            self._draft, self._unspent_marker = Draft(self._output), ""
            reader.record()
            if (yield from self._read_closing(syntax)):
                return
            if (separator and not (yield from reader.accept_word(separator))) or syntax.marker_each:
                return
            reader.record()

    def _read_closing(self, syntax: CallSyntax) -> Parse[bool]:
        """As much of it as the model writes: its last tag may be one that ends the turn."""
        closed = False
        for word in _CLOSING_BREAK.sub(" ", syntax.closing).split():
            if not (yield from self._reader.accept_word(word)):
                break
            closed = True
        return closed

    def _read_opening(self) -> Parse[CallSyntax]:
        for syntax in sorted(self._tools.format.syntaxes, key=lambda syntax: not syntax.opening):
            if not syntax.opening or (yield from self._reader.peek_word(syntax.opening.split()[0])):
                yield from self._reader.expect(syntax.opening)
                return syntax
        raise Malformed

    def _may_go_bare(self, syntax: CallSyntax) -> bool:
        offered = isinstance(self._draft.name, str) and self._draft.name in self._tools.schemas
        return offered and (not self._tools.strict or self._is_watched(syntax))

    def _is_watched(self, syntax: CallSyntax) -> bool:
        """A run with no marker is, if its first call starts in one of the ways that the grammar knows."""
        if not self._watched:
            names = "|".join(map(re.escape, self._tools.schemas))
            head = f'{bare_head(syntax)}(?:"name"{GAP}:{GAP}"(?:{names})"|"(?:arguments|parameters)"{GAP}:)'
            head = f"{GAP}(?:{names})[ \\t\\r\\n]" if syntax.call[0] is CallPart.NAME else head
            self._watched = re.match(head, self._reader.recording) is not None
        return self._watched

    def _start_arguments(self, syntax: CallSyntax) -> None:
        draft, schemas = self._draft, self._tools.schemas
        if not self._tools.constrained or not self._is_watched(syntax):
            return
        if draft.name is None and len(schemas) == 1:  # the name comes last, but can be no other
            [draft.name] = schemas
        if isinstance(draft.name, str) and draft.name in schemas:
            draft.stream()

    def _read_call(self, syntax: CallSyntax) -> Parse[None]:
        reader, draft = self._reader, self._draft
        for part, following in zip(syntax.call, (*syntax.call[1:], None), strict=True):
            yield from reader.blanks()
            next_word = "".join(following.split()[:1]) if isinstance(following, str) else ""
            if isinstance(part, str):
                yield from reader.expect(part)
            elif part is CallPart.OBJECT:
                yield from self._read_object(syntax)
            elif part is CallPart.NAME:
                draft.name = yield from reader.run(_word_before(next_word[:1]))
            elif part is CallPart.SERIAL:
                yield from reader.run(_word_before(next_word[:1]))
            elif part is CallPart.ARGUMENTS:
                if (yield from reader.peek("{")):
                    self._start_arguments(syntax)
                    yield from copy_json(reader, draft.write)
                elif following is None:  # only a later marker shows that a call without them was not simply cut off
                    raise Malformed
            elif part is CallPart.PARAMETERS:
                self._start_arguments(syntax)
                schema = self._tools.schemas.get(draft.name, {})
                yield from ParameterReader(reader, syntax.parameters, schema).copy(next_word, draft.write)
            elif (yield from reader.accept(CALL_ID)):
                yield from reader.run(_ID)

    def _read_object(self, syntax: CallSyntax) -> Parse[None]:
        """Member by member, so that the arguments can go out once the name is known."""
        reader, draft, has_arguments = self._reader, self._draft, False
        yield from reader.expect("{")
        while True:
            if not (yield from reader.peek_word('"')):
                raise Malformed
            key = yield from read_json(reader)
            yield from reader.expect(":")
            if syntax.name_key is None or key in (syntax.arguments_key, *ARGUMENTS_KEYS):
                if has_arguments:
                    raise Malformed
                draft.name, has_arguments = key if syntax.name_key is None else draft.name, True
                self._start_arguments(syntax)
                yield from copy_json(reader, draft.write)
            else:
                value = yield from read_json(reader)
                draft.name = value if key == syntax.name_key else draft.name
            if not (yield from reader.accept_word(",")):
                yield from reader.expect("}")
                return


def _word_before(character: str) -> re.Pattern[str]:
    return re.compile(NAME_CHARACTER.removesuffix("]") + re.escape(character) + "]*")


def write_calls(syntax: CallSyntax, calls: Sequence[tuple[str, Any]]) -> str:
    """(name, arguments) pairs as a model would write them, for chat templates that cannot."""

    def write(place: int, name: str, arguments: Any) -> str:
        members = {syntax.name_key: name, syntax.arguments_key: arguments} if syntax.name_key else {name: arguments}
        written = {
            CallPart.OBJECT: json.dumps(members, ensure_ascii=False),
            CallPart.NAME: name,
            CallPart.ARGUMENTS: json.dumps(arguments, ensure_ascii=False),
            CallPart.ID: "",
            CallPart.SERIAL: str(place),
        }
        if CallPart.PARAMETERS in syntax.call:
            named = arguments if isinstance(arguments, Mapping) else {"arguments": arguments}
            written[CallPart.PARAMETERS] = write_parameters(syntax.parameters, named)
        return "".join(part if isinstance(part, str) else written[part] for part in syntax.call)

    separator = syntax.separator + (syntax.markers[0] if syntax.marker_each else "")
    run = separator.join(write(place, *call) for place, call in enumerate(calls))
    return syntax.markers[0] + syntax.opening + run + syntax.closing
