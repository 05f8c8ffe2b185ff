"""Works out how a model writes its calls and marks its reasoning from how its template writes past ones."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from jaxinfer.text.chat.conversation import Message, PastCall
from jaxinfer.text.chat.template import Template, probe_tool
from jaxinfer.text.parsing.calls import Tools
from jaxinfer.text.parsing.formats import KEY, CallPart, CallSyntax, ParameterSyntax, ReasoningFormat, ToolFormat
from jaxinfer.text.parsing.parameters import json_type
from jaxinfer.text.parsing.reply import Parsing, ReplyParser

Calls = Sequence[tuple[str, Mapping[str, Any]]]
Parts = tuple[str | CallPart, ...]

_NAME, _OTHER_NAME, _KEY, _OTHER_KEY = "probe", "other", "alpha", "beta"
_VALUE, _OTHER_VALUE, _TEXT, _THOUGHT = "first", "second", "Hark", "Hmm"
_IDS = ("abcdefghi", "jklmnopqr")
_ARGUMENTS = {_KEY: _VALUE, _OTHER_KEY: _OTHER_VALUE}
_SAMPLES = (_VALUE, 7, 7.5, True, [7], {"k": 7}, None)  # one of each JSON type
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_ATOM = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)  # texts are compared in these units, so that no marker is cut in two
_EMPTY_THOUGHT = re.compile(r"(?i)^\s*(<[^<>]*think[^<>]*>\s*){2}")
_VARYING = {_NAME: CallPart.NAME, **dict.fromkeys([*_IDS, "0", "1"], CallPart.SERIAL)}


def _common_start(first: str, second: str) -> str:
    pairs = zip(_ATOM.findall(first), _ATOM.findall(second), strict=False)
    return "".join(atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _common_end(first: str, second: str) -> str:
    pairs = zip(_ATOM.findall(first)[::-1], _ATOM.findall(second)[::-1], strict=False)
    return "".join([atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1])


def _cut(text: str, *words: str) -> list[str]:
    """What comes before, between and after the words. Raises ValueError if one is missing."""
    pieces = []
    for word in words:
        place = text.index(word)
        pieces.append(text[:place])
        text = text[place + len(word) :]
    return [*pieces, text]


class Samples:
    """An assistant's turn as the template writes it. A method raises ValueError where it cannot."""

    def __init__(self, template: Template, end_tokens: Collection[str] = ()) -> None:
        self._template, self._end_tokens = template, end_tokens
        self._tools = [probe_tool(name, _KEY, _OTHER_KEY) for name in (_NAME, _OTHER_NAME)]

    def turn(self, *answer: Message) -> str:
        """With no answer, the prompt that opens one."""
        variables = {"add_generation_prompt": not answer}
        return self._template.render([Message("user", "Hi"), *answer], self._tools, variables)

    def calls(self, calls: Calls) -> str:
        """What a turn with calls has and a turn with only text lacks."""
        with suppress(ValueError):  # some templates take a last turn for one that is to be continued
            return self._difference(calls, Message("user", "Bye"))
        return self._difference(calls)

    def _difference(self, calls: Calls, *later: Message) -> str:
        past = [PastCall(call_id, *call) for call_id, call in zip(_IDS, calls, strict=False)]
        plain, called = (self.turn(Message("assistant", _TEXT, calls=each), *later) for each in ((), past))
        before, after = _cut(plain, _TEXT)
        start = _common_start(plain, called)
        if len(start) > len(before):
            after = plain[len(start) :]
        else:  # the text is left out, or follows the calls
            called = self.turn(Message("assistant", calls=past), *later)
            start = _common_start(before, called)
            if called.startswith(_NAME, len(start)):  # text is addressed too, so the marker is the last shared word
                start = start[: len(start) - len(start.split()[-1])]
        written = called[len(start) :]
        written = _EMPTY_THOUGHT.sub("", written.removesuffix(_common_end(written, after))).strip()
        while end := next(filter(written.endswith, self._end_tokens), None):
            written = written.removesuffix(end).rstrip()
        return written


def reads_back(format: ToolFormat, written: str, calls: Calls) -> bool:
    schemas = {name: probe_tool(name, _KEY, _OTHER_KEY)["function"]["parameters"] for name, _ in calls}
    parser = ReplyParser(Parsing(tools=Tools(format, schemas)))
    parser.feed(written)
    parser.finish(cut_short=False)
    return [(call.name, json.loads(call.arguments)) for call in parser.output.calls] == list(calls)


def derive_tool_format(template: Template, guess: ToolFormat, end_tokens: Collection[str]) -> ToolFormat:
    """`guess`, if it reads what the template writes, or if nothing better can be worked out."""
    if guess.harmony or not template.knows_calls:
        return guess
    samples, one = Samples(template, end_tokens), [(_NAME, _ARGUMENTS)]
    with suppress(ValueError, LookupError):
        written = samples.calls(one)
        if not reads_back(guess, written, one):
            derived = ToolFormat((_derive_syntax(samples),))
            return derived if reads_back(derived, written, one) else guess
    return guess


def _derive_syntax(samples: Samples) -> CallSyntax:
    """Comparing one call with two shows what belongs to each call, and what to a run of them."""
    head, core, tail, syntax = _dissect(samples)
    call_start, call_end, separator = head, "", ""
    with suppress(ValueError):  # it may show only one call
        two = samples.calls([(_NAME, _ARGUMENTS)] * 2)
        between = _cut(re.sub(rf"{_IDS[1]}|\b[12]\b", lambda serial: _earlier(serial[0], core), two), core, core)[1]
        call_end = _common_start(between, tail)
        call_start = _common_end(between.removeprefix(call_end), head)
        separator = between.removeprefix(call_end).removesuffix(call_start)
    if head.rstrip().endswith("[") and call_start == head:  # a list, though of one call
        call_start, separator = "", ", "
    elif call_start == head and not call_end and CallPart.PARAMETERS in syntax.call:  # something must end them
        call_end = tail
    run_start = head.removesuffix(call_start).rstrip()
    marker = _marker(run_start or call_start)
    call = (*_parts(call_start if run_start else call_start.removeprefix(marker)), *syntax.call, *_parts(call_end))
    return replace(
        syntax,
        markers=(marker,),
        call=_joined(call),
        opening=run_start.removeprefix(marker),
        separator=separator,
        closing=tail.removeprefix(call_end),
        marker_each=not run_start,
        bare=samples.turn().endswith(marker),  # the prompt writes the first one
    )


def _earlier(serial: str, core: str) -> str:
    """The first call's id or number, for the second's."""
    return _IDS[0] if serial == _IDS[1] else "0" if re.search(r"\b0\b", core) else "1"


def _marker(start: str) -> str:
    """As much of the start of a run as tells it from other text."""
    start = start.partition(_IDS[0])[0]
    first = start.split()[0]
    return first if first.endswith(">") else start.removesuffix("[").rstrip()


def _parts(text: str) -> Parts:
    return tuple(_VARYING.get(atom, atom) for atom in re.split(rf"(?<![\w])({'|'.join(_VARYING)})(?![\w])", text))


def _joined(parts: Parts) -> Parts:
    joined: list[str | CallPart] = []
    for part in filter(None, parts):
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        else:
            joined.append(part)
    return tuple(joined)


def _dissect(samples: Samples) -> tuple[str, str, str, CallSyntax]:
    """One call, cut around its core, which runs from its name to the end of its arguments; and the core's syntax."""
    written = samples.calls([(_NAME, _ARGUMENTS)])
    name = written.index(_NAME)
    for start in (place for place, character in enumerate(written) if character == "{"):
        with suppress(ValueError):
            found, end = json.JSONDecoder().raw_decode(written, start)
            if start > name and found == _ARGUMENTS:
                syntax = CallSyntax((), (*_parts(written[name:start]), CallPart.ARGUMENTS))
                return written[:name], written[name:end], written[end:], syntax
            if start < name < end:
                return written[:start], written[start:end], written[end:], _object_syntax(found)
    parameters, lead, end = _parameter_syntax(samples, written)
    swapped = samples.calls([(_NAME, dict(reversed(_ARGUMENTS.items())))])
    parameters = replace(parameters, sorts_keys=swapped == written)
    syntax = CallSyntax((), (*_parts(written[name:lead]), CallPart.PARAMETERS), parameters=parameters)
    return written[:name], written[name:end], written[end:], syntax


def _object_syntax(found: dict[str, Any]) -> CallSyntax:
    def key_of(*values: Any) -> str | None:
        return next((key for key, value in found.items() if value in values), None)

    keys = {"name_key": key_of(_NAME), "id_key": key_of(_IDS[0], "0", "1")}
    arguments_key = key_of(_ARGUMENTS) if keys["name_key"] else None
    return CallSyntax((), (CallPart.OBJECT,), arguments_key=arguments_key or "arguments", **keys)  # type: ignore[arg-type]


def _parameter_syntax(samples: Samples, written: str) -> tuple[ParameterSyntax, int, int]:
    """Also where in `written` the parameters start and end."""
    lead, between, gap, _, rest = _cut(written, _KEY, _VALUE, _OTHER_KEY, _OTHER_VALUE)
    ends = len(written) - len(rest)
    betweens = {}  # for each type of value
    for value in _SAMPLES:
        with suppress(ValueError):
            other = samples.calls([(_NAME, {_KEY: value})]).partition(_KEY)[2]
            betweens[json_type(value)] = other[: len(other) if value != 7 else other.index("7")]
    quote = between.removeprefix(betweens["integer"])
    if quote and gap.startswith(quote):
        syntax = ParameterSyntax("", betweens["integer"], "", separator=gap.removeprefix(quote), quote=quote)
        return syntax, len(lead), ends + len(quote)
    after, before = _split_gap(gap.replace(_KEY, KEY), lead, rest.replace(_OTHER_KEY, KEY))
    cdata = "<![CDATA[" in samples.calls([(_NAME, {_KEY: "<&\n"})])
    syntax = ParameterSyntax(before, between, after, cdata=cdata)
    if between != betweens["integer"]:
        opening = _common_start(between, betweens["integer"])
        words = {kind: _ATOM.findall(text.removeprefix(opening))[0] for kind, text in betweens.items()}
        after_type = between.removeprefix(opening + words["string"])
        syntax = replace(syntax, between=opening, type_words=tuple(words.items()), after_type=after_type)
    return syntax, len(lead) - len(before.lstrip()), ends + len(after.replace(KEY, _OTHER_KEY))


def _split_gap(gap: str, lead: str, rest: str) -> tuple[str, str]:
    """The text from a value to the next key is the end of one element, as after the last, and the start of another."""
    for place in range(1, len(gap)):
        after, before = gap[:place], gap[place:]
        if after[-1] in ">]" and before.strip() and rest.startswith(after) and lead.endswith(before.lstrip()):
            return after, before
    raise ValueError("the parameters are not elements")


def derive_reasoning_format(template: Template) -> ReasoningFormat | None:
    """Where the template puts past reasoning between a pair of tags."""
    with suppress(ValueError):
        turn = Samples(template).turn(Message("assistant", _TEXT, _THOUGHT, [PastCall(_IDS[0], _NAME, _ARGUMENTS)]))
        if tags := re.search(rf"({_TAG})\s*{_THOUGHT}\s*({_TAG})", turn):
            start, end = tags.groups()
            if "think" in start.lower() and "think" in end.lower() and start != end:
                return ReasoningFormat((start,), (end,))
    return None
