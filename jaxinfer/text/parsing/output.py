"""What a parser has made sure of, and its reader has not yet taken."""

import secrets

from jaxinfer.text.events import CallArguments, CallBegun, Event, Reasoning, Text
from jaxinfer.text.parsing.markers import Trimmer
from jaxinfer.text.results import ToolCall


class Output:
    """In order: `events`, then `reasoning`, then `content`. A reply without calls makes no events, which cost more."""

    def __init__(self, trim_content: bool, trim_reasoning: bool, parallel: bool, short_ids: bool) -> None:
        self.events: list[Event] = []
        self.reasoning: list[str] = []
        self.content: list[str] = []
        self.calls: list[ToolCall] = []  # those that have ended
        self.call_count = 0
        self.call_was_cut = False
        self.content_writer = Trimmer(self.content.append, trim_content)
        self.reasoning_writer = Trimmer(self.reasoning.append, trim_reasoning)
        self._parallel, self._short_ids = parallel, short_ids
        self._open: CallBegun | None = None
        self._arguments: list[str] = []

    def settle(self) -> None:
        """Make events of the reasoning and the content, since something else comes after them."""
        for kind, pieces in ((Reasoning, self.reasoning), (Text, self.content)):
            if text := "".join(pieces):
                self.events.append(kind(text))
            pieces.clear()

    def begin_call(self, name: str) -> None:
        self.content_writer.separate()
        if self.call_count and not self._parallel:
            return
        self.settle()
        call_id = secrets.token_hex(5)[:9] if self._short_ids else f"call_{secrets.token_hex(12)}"
        self._open = CallBegun(self.call_count, call_id, name)
        self.events.append(self._open)
        self.call_count += 1

    def write_arguments(self, text: str) -> None:
        if self._open and text:
            self._arguments.append(text)
            self.events.append(CallArguments(self._open.index, text))

    def end_call(self, whole: bool = True) -> None:
        if call := self._open:
            self.calls.append(ToolCall(call.index, call.id, call.name, "".join(self._arguments)))
            self.call_was_cut |= not whole
        self._open, self._arguments = None, []
