"""Finds out which conversations a template refuses or shows only in part, and repairs those before it sees them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from typing import Any

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.chat import repairs
from jaxinfer.text.chat.conversation import Message, PastCall
from jaxinfer.text.chat.repairs import Messages, Repair
from jaxinfer.text.chat.template import Template, probe_tool
from jaxinfer.text.chat.tools import complete_listing, describe_tools
from jaxinfer.text.checks import refuse
from jaxinfer.text.parsing.formats import TOOL_FORMATS, ToolFormat


@dataclass(frozen=True)
class Probe:
    """A shape of conversation that some templates cannot show."""

    shape: str  # as an error names it
    turns: str  # a word for each message; see `_sample`
    remedies: Sequence[Repair]  # the best first


def _probes(format: ToolFormat) -> list[Probe]:
    """Remedies are applied in this order, so one may leave a shape that a later one repairs."""
    # Text can be put before a call's marker only where that is known to be inside the same message.
    beside = [repairs.carry_text_in_calls, repairs.text_before_calls]
    is_known = any(format.syntaxes[0] in each.syntaxes for each in TOOL_FORMATS.values())
    return [
        Probe("a system message", "system user", [repairs.opening_system_as_user]),
        Probe("several system messages", "system system user", [repairs.join_opening_system]),
        Probe("a developer's message after a system message", "system developer user", [repairs.join_opening_system]),
        *(_late_probe(role) for role in ("system", "developer")),
        Probe("past tool calls", "user call blank-result", [partial(repairs.calls_as_text, format=format)]),
        Probe("tool results", "user call result", [repairs.results_as_user]),
        Probe("these ids of calls", "user long-call long-result", [repairs.short_ids]),
        Probe("a system message before a result", "system user call result", [repairs.system_as_user_unless_asked]),
        Probe("several calls in one turn", "user calls result result", [repairs.one_call_a_turn]),
        Probe("an assistant's message with no text", "user silence user", [repairs.without_empty_answers]),
        Probe("two users' messages in a row", "user user", [partial(repairs.join_neighbours, roles=["user"])]),
        Probe(
            "two assistants' messages in a row",
            "user assistant assistant user",
            [partial(repairs.join_neighbours, roles=["assistant"])],
        ),
        Probe(
            "text beside a tool call",
            "user text-call result assistant user",
            beside if is_known else beside[::-1],
        ),
        Probe(
            "a user's message straight after a tool's result",
            "user call result user",
            [partial(repairs.answer_results, text=text) for text in ("", "Done.")],
        ),
        Probe("an assistant's message before any user's", "assistant user", [repairs.user_first]),
    ]


def _late_probe(role: str) -> Probe:
    remedy = partial(repairs.late_system_as_user, role=role)
    return Probe(f"a {role} message after the start", f"system user assistant {role} user", [remedy])


def _sample(turns: str) -> tuple[Messages, list[str]]:
    """A conversation, and the words in it that a prompt must show."""
    words: list[str] = []

    def word() -> str:
        words.append(f"word{len(words)}x")
        return words[-1]

    messages, call_numbers, result_numbers = [], count(), count()
    for turn in turns.split():
        prefix = "call_a-long_id" if turn.startswith("long-") else "abcdefgh"
        if turn.endswith("result"):
            messages.append(
                Message("tool", "-" if turn == "blank-result" else word(), call_id=f"{prefix}{next(result_numbers)}")
            )
        elif turn == "silence":
            messages.append(Message("assistant"))
        elif "call" in turn:
            text = word() if turn == "text-call" else ""
            ids = [f"{prefix}{next(call_numbers)}" for _ in range(2 if turn == "calls" else 1)]
            calls = [PastCall(each, "probe", {"key": word()}) for each in ids]
            messages.append(Message("assistant", text, "Hm." if text else "", calls))
        else:
            messages.append(Message(turn, word()))  # type: ignore[arg-type]
    return messages, words


class FittedTemplate:
    """Renders any conversation with nothing lost, or refuses it with the cause. Thread-safe."""

    def __init__(self, template: Template, format: ToolFormat | None, tool_role: bool) -> None:
        self._template, self._format = template, format or TOOL_FORMATS["hermes"]
        # A template that prints any role does not show that the model has seen this one.
        self._knows_results = tool_role or template.knows_tools or template.knows_calls
        self.knows_documents = template.knows_documents
        self._probe_tools = [probe_tool("probe", "key")] if template.knows_tools else None

    def render(self, messages: Messages, tools: list[Any] | None, variables: Mapping[str, Any], verbatim: bool) -> str:
        """The conversation, then the opening of the assistant's turn."""
        if not verbatim:
            for role in self._moved_roles:
                messages = repairs.late_system_as_user(messages, role)
            messages = repairs.join_neighbours(messages)
        failures = []
        for attempt, listed in self._ways_to_list(messages, tools):
            try:
                return self._render(self._repairs, attempt, listed, variables)
            except InvalidRequest as error:
                failures.append(error)
        raise failures[0]

    def _ways_to_list(self, messages: Messages, tools: list[Any] | None) -> Iterator[tuple[Messages, list[Any] | None]]:
        if tools and self._lists_tools:
            if not self._prints_none:
                yield messages, tools
            yield messages, list(map(complete_listing, tools))
        if tools:
            messages = describe_tools(messages, tools, self._format.syntaxes[0])
        yield messages, None
        if self._template.knows_tools:  # some loop over them, whether or not there are any
            yield messages, []

    def _render(
        self, remedies: Sequence[Repair], messages: Messages, tools: list[Any] | None, variables: Mapping[str, Any]
    ) -> str:
        if not self._template.knows_developer:
            messages = [replace(each, role="system") if each.role == "developer" else each for each in messages]
        for repair in remedies:
            messages = repair(messages)
        prompt = self._template.render(messages, tools, variables)
        return repairs.unload_text(prompt, self._format) if repairs.carry_text_in_calls in remedies else prompt

    def _try(self, remedies: Sequence[Repair], messages: Messages, tools: list[Any] | None) -> str:
        with suppress(InvalidRequest):
            return self._render(remedies, messages, tools, {})
        return ""

    def _shows(self, remedies: Sequence[Repair], turns: str) -> bool:
        messages, words = _sample(turns)
        prompt = self._try(remedies, messages, self._probe_tools)
        return all(word in prompt for word in words)

    @cached_property
    def _repairs(self) -> list[Repair]:
        probes = _probes(self._format)
        chosen: list[list[Repair]] = [[] for _ in probes]

        def all_chosen() -> list[Repair]:
            return [repair for each in chosen for repair in each]

        if not self._template.knows_calls:
            chosen[_place(probes, "user call blank-result")] = [partial(repairs.calls_as_text, format=self._format)]
        if not self._knows_results:
            chosen[_place(probes, "user call result")] = [repairs.results_as_user]
        if not self._shows([], "user assistant user"):  # it is not meant to show everything
            return [] if self._template.knows_tools else all_chosen()
        # Several remedies leave two users' messages in a row, so that shape is looked into first.
        for place in sorted(range(len(probes)), key=lambda place: probes[place].turns != "user user"):
            probe = probes[place]
            for candidate in [chosen[place], *([remedy] for remedy in probe.remedies)]:
                chosen[place] = candidate
                if self._shows(all_chosen(), probe.turns):
                    break
            else:
                chosen[place] = [partial(_refuse, probe)]
        return all_chosen()

    @cached_property
    def _moved_roles(self) -> list[str]:
        def is_moved(role: str) -> bool:
            messages, words = _sample(_late_probe(role).turns)
            prompt = self._try(self._repairs, messages, self._probe_tools)
            return prompt.find(words[3]) < prompt.find(words[2])

        return list(filter(is_moved, ("system", "developer")))

    @cached_property
    def _lists_tools(self) -> bool:
        prompt = self._try([], [Message("user", "Hi")], self._probe_tools)
        return self._template.knows_tools and ("probe" in prompt or "Hi" not in prompt)

    @cached_property
    def _prints_none(self) -> bool:
        """Whether a tool without a description shows as one described by the word None."""
        bare = {"type": "function", "function": {"name": "probe", "parameters": {"type": "object", "properties": {}}}}
        without, described = (self._try([], [Message("user", "Hi")], [each]) for each in (bare, complete_listing(bare)))
        return without.count("None") > described.count("None")


def _place(probes: Sequence[Probe], turns: str) -> int:
    return next(place for place, probe in enumerate(probes) if probe.turns == turns)


def _refuse(probe: Probe, messages: Messages) -> Messages:
    if probe.remedies[0](messages) != messages:
        raise refuse("messages", f"hold {probe.shape}, which the chat template cannot show; see --chat-template")
    return messages
