"""How models mark their reasoning and write their tool calls. The parsers and the grammars both read these tables."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TypeVar

from jaxinfer.errors import InvalidOption

CHANNEL, CONSTRAIN, MESSAGE, START, END = "<|channel|>", "<|constrain|>", "<|message|>", "<|start|>", "<|end|>"
HARMONY_TOKENS = (CHANNEL, CONSTRAIN, MESSAGE, START, END)
HARMONY_STOPS = ("<|return|>", "<|call|>")


@dataclass(frozen=True)
class ReasoningFormat:
    starts: tuple[str, ...]  # the first is the usual spelling
    ends: tuple[str, ...]
    assume_open: bool = False  # where the prompt has neither marker
    implicit_end: str | None = None  # also ends the block, if the turn finishes without an end marker
    wrapper: tuple[str, ...] = ()  # the tags around the answer
    harmony: bool = False  # gpt-oss's messages, which have a parser of their own

    @property
    def markers(self) -> tuple[str, ...]:
        """All that the parser must be shown, even where special tokens are skipped."""
        implicit = [self.implicit_end] if self.implicit_end else []
        return HARMONY_TOKENS if self.harmony else (*self.starts, *self.ends, *self.wrapper, *implicit)

    @property
    def bridge(self) -> str:
        """What must come between the end marker and the answer."""
        return START + "assistant" if self.harmony else ""


_THINK = ReasoningFormat(("<think>",), ("</think>",))

REASONING_FORMATS: Mapping[str, ReasoningFormat] = {
    "deepseek-r1": replace(_THINK, assume_open=True),
    "deepseek-v3": _THINK,
    "qwen3": replace(_THINK, implicit_end="<tool_call>"),
    "glm45": replace(_THINK, implicit_end="<tool_call>"),
    "granite": ReasoningFormat(
        ("Here is my thought process:", "Here's my thought process:"), ("Here is my response:", "Here's my response:")
    ),
    "granite-3.3": replace(_THINK, wrapper=("<response>", "</response>")),
    "mistral": ReasoningFormat(("[THINK]",), ("[/THINK]",)),
    "kimi": ReasoningFormat(("◁think▷",), ("◁/think▷",)),
    "gemma4": ReasoningFormat(("<|channel>thought\n",), ("<channel|>",)),
    "gpt-oss": ReasoningFormat((f"{CHANNEL}analysis{MESSAGE}",), (END,), harmony=True),
}


class CallPart(Enum):
    """A part of a call that varies."""

    OBJECT = auto()  # {"name": ..., "arguments": {...}}
    NAME = auto()
    ARGUMENTS = auto()  # a JSON object
    ID = auto()  # [CALL_ID] and an id, or nothing
    SERIAL = auto()  # the model's own number or id for the call
    PARAMETERS = auto()  # the arguments one by one, in a `ParameterSyntax`


KEY = "\0"  # where a parameter's end repeats its key


@dataclass(frozen=True)
class ParameterSyntax:
    """An argument is: before, key, between, any word for its type, after_type, value, after."""

    before: str
    between: str
    after: str
    type_words: tuple[tuple[str, str], ...] = ()  # for each JSON type
    after_type: str = ""
    separator: str = ""
    quote: str = ""  # around a string, where values are literals as in a program; otherwise a string is bare text
    sorts_keys: bool = False  # they come in alphabetical order, not in their schema's
    cdata: bool = False  # a bare string may be wrapped in <![CDATA[ ]]>

    @property
    def padding(self) -> str:
        """The whitespace that comes before a value and is not part of it."""
        opening = self.after_type or self.between
        return opening[len(opening.rstrip()) :]

    @property
    def key_character(self) -> str:
        return f"[^<>\\n{re.escape(self.between.lstrip()[0])}]"


XML_PARAMETERS = ParameterSyntax("\n<parameter=", ">\n", "\n</parameter>")


@dataclass(frozen=True)
class CallSyntax:
    """A run of calls is: marker, opening, call, then any number of (separator, call), then closing."""

    markers: tuple[str, ...]  # the first is the usual spelling
    call: tuple[str | CallPart, ...]
    opening: str = ""
    separator: str = ""
    closing: str = ""
    marker_each: bool = False  # every call has the marker in front, not just the first
    bare: bool = False  # the marker may be left out at the start of the answer
    name_key: str | None = "name"  # in an OBJECT; None where the name is itself the key of the arguments
    arguments_key: str = "arguments"
    id_key: str | None = None
    parameters: ParameterSyntax = XML_PARAMETERS

    @property
    def literals(self) -> list[str]:
        fixed = [part for part in self.call if isinstance(part, str)]
        if CallPart.ID in self.call:
            fixed.append(CALL_ID)
        if CallPart.PARAMETERS in self.call:
            each = self.parameters
            fixed += each.before, each.between, each.after_type, each.after, each.quote
        return [text for text in (*self.markers, self.opening, *fixed, self.separator, self.closing) if text]


@dataclass(frozen=True)
class ToolFormat:
    syntaxes: tuple[CallSyntax, ...]  # each is read; the first is the one that the model is asked to write
    short_ids: bool = False  # the chat template insists on ids of nine letters or digits
    harmony: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        """All that the parser must be shown, even where special tokens are skipped."""
        if self.harmony:
            return HARMONY_TOKENS
        return tuple(text for syntax in self.syntaxes for text in syntax.literals)


CALL_ID = "[CALL_ID]"
NAME_CHARACTER = r'[^\s<>\[\]{}"`]'  # a function's name ends at anything else

_HERMES = CallSyntax(("<tool_call>",), ("\n", CallPart.OBJECT, "\n</tool_call>"), separator="\n", marker_each=True)
_JSON_LIST = CallSyntax(("[TOOL_CALLS]",), (CallPart.OBJECT,), opening="[", separator=", ", closing="]")
_MISTRAL_ARGS = CallSyntax(
    ("[TOOL_CALLS]",), (CallPart.NAME, CallPart.ID, "[ARGS]", CallPart.ARGUMENTS), marker_each=True
)
_LLAMA3 = CallSyntax(("<|python_tag|>",), (CallPart.OBJECT,), separator="; ", bare=True, arguments_key="parameters")
_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_DEEPSEEK_V31 = CallSyntax(
    ("<｜tool▁calls▁begin｜>",), (_BEGIN, CallPart.NAME, _SEP, CallPart.ARGUMENTS, _END), closing="<｜tool▁calls▁end｜>"
)
_DEEPSEEK_V3_CALL = (f"{_BEGIN}function{_SEP}", CallPart.NAME, "\n```json\n", CallPart.ARGUMENTS, "\n```", _END)
_QWEN_XML_CALL = ("\n<function=", CallPart.NAME, ">", CallPart.PARAMETERS, "\n</function>\n</tool_call>")
_PYTHONIC = CallSyntax(
    ("<|tool_call_start|>",),
    (CallPart.NAME, "(", CallPart.PARAMETERS, ")"),
    opening="[",
    separator=", ",
    closing="]<|tool_call_end|>",
    parameters=ParameterSyntax("", "=", "", separator=", ", quote="'"),
)
_KEYWORDS = replace(_PYTHONIC.parameters, quote='"')
_OLMO3 = CallSyntax(
    ("<function_calls>",), _PYTHONIC.call, separator="\n", closing="</function_calls>", parameters=_KEYWORDS
)
_LLAMA4 = replace(_LLAMA3, markers=("<|python_start|>",), separator="")
_LLAMA4_PAST = replace(_LLAMA4, opening="<|python_end|>")  # as its template shows a call
_LLAMA4_PYTHONIC = replace(_PYTHONIC, markers=_LLAMA4.markers, closing="]", bare=True, parameters=_KEYWORDS)
_HARMONY_CALL = ("commentary to=functions.", CallPart.NAME, f" {CONSTRAIN}json{MESSAGE}", CallPart.ARGUMENTS)

TOOL_FORMATS: Mapping[str, ToolFormat] = {
    "hermes": ToolFormat((_HERMES,)),
    "qwen": ToolFormat((_HERMES,)),
    "llama3": ToolFormat((_LLAMA3,)),
    "llama4": ToolFormat((_LLAMA4, _LLAMA4_PAST, _LLAMA4_PYTHONIC)),
    "mistral": ToolFormat((_JSON_LIST, _MISTRAL_ARGS), short_ids=True),
    "granite": ToolFormat((replace(_JSON_LIST, markers=("<|tool_call|>", "<tool_call>"), bare=True),)),
    "deepseek-v3": ToolFormat((replace(_DEEPSEEK_V31, call=_DEEPSEEK_V3_CALL, separator="\n"),)),
    "deepseek-v31": ToolFormat((_DEEPSEEK_V31,)),
    "qwen3-coder": ToolFormat((replace(_HERMES, call=_QWEN_XML_CALL),)),
    "lfm2": ToolFormat((_PYTHONIC,)),
    "olmo3": ToolFormat((_OLMO3,)),
    "gpt-oss": ToolFormat((CallSyntax((CHANNEL,), _HARMONY_CALL),), harmony=True),
}

# Each row is a format and what the chat template must contain. The first row that fits wins.
_REASONING_SIGNS = (
    ("gpt-oss", CHANNEL, MESSAGE),
    ("gemma4", "<|channel>thought"),
    ("granite", "Here is my thought process"),
    ("granite-3.3", "<think>", "<response>", "<|tool_call|>"),
    ("glm45", "</think>", "[gMASK]"),
    ("qwen3", "</think>", "enable_thinking"),
    ("deepseek-v3", "</think>", "<｜Assistant｜>", "thinking"),
    ("deepseek-r1", "</think>", "<｜Assistant｜>"),
    ("qwen3", "<think>"),  # with these two, whether the block is open is read from the prompt
    ("qwen3", "</think>"),
    ("mistral", "[THINK]"),
    ("kimi", "◁think▷"),
)
_TOOL_SIGNS = (
    ("gpt-oss", CHANNEL, MESSAGE),
    ("deepseek-v3", "<｜tool▁calls▁begin｜>", "```json"),
    ("deepseek-v31", "<｜tool▁calls▁begin｜>"),
    ("mistral", "[TOOL_CALLS]"),
    ("lfm2", "<|tool_call_start|>"),
    ("lfm2", "<|tool_list_start|>"),
    ("olmo3", "<function_calls>", "<functions>"),
    ("qwen3-coder", "<function=", "<parameter="),
    ("granite", "<|tool_call|>"),
    ("hermes", "<tool_call>"),
    ("llama4", "<|header_start|>", "ipython"),
    ("llama3", "<|python_tag|>"),
    ("llama3", "<|start_header_id|>", "ipython"),
)


def reasoning_format(name: str, template: str, has_token: Callable[[str], bool]) -> ReasoningFormat | None:
    if name != "auto":
        return _named(name, REASONING_FORMATS, "reasoning_parser")
    # A token alone proves little, since many models that never reason have one. But the guess costs nothing then.
    by_token = (("gpt-oss", CHANNEL), ("qwen3", "<think>"), ("mistral", "[THINK]"), ("gemma4", "<channel|>"))
    found = _by_signs(_REASONING_SIGNS, template) or next((name for name, text in by_token if has_token(text)), None)
    return REASONING_FORMATS[found] if found else None


def tool_format(name: str, template: str, has_token: Callable[[str], bool]) -> ToolFormat | None:
    """`template` is empty if it ignores tools: they are then described in the system message, in Hermes's format."""
    if name == "auto":
        by_token = (
            ("gpt-oss", CHANNEL),
            ("granite", "<|tool_call|>"),
            ("mistral", "[TOOL_CALLS]"),
            ("lfm2", "<|tool_call_start|>"),
        )
        guesses = (name for name, text in by_token if template and has_token(text))
        name = _by_signs(_TOOL_SIGNS, template) or next(guesses, "hermes")
    found = _named(name, TOOL_FORMATS, "tool_call_parser")
    if found is TOOL_FORMATS["mistral"] and "[ARGS]" in template:
        return replace(found, syntaxes=found.syntaxes[::-1])
    return found


def _by_signs(table: tuple[tuple[str, ...], ...], template: str) -> str | None:
    return next((name for name, *signs in table if all(sign in template for sign in signs)), None)


Format = TypeVar("Format")
_PEER_NAMES = {  # vLLM's and SGLang's
    "llama3-json": "llama3",
    "qwen3-xml": "qwen3-coder",
    "openai": "gpt-oss",
    "openai-gptoss": "gpt-oss",
    "qwen25": "qwen",
    "deepseekv3": "deepseek-v3",
    "deepseekv31": "deepseek-v31",
}


def name_of(found: Format | None, formats: Mapping[str, Format]) -> str:
    names = (name for name, each in formats.items() if each == found)
    return "none" if found is None else next(names, "derived from the template")


def _named(name: str, formats: Mapping[str, Format], option: str) -> Format | None:
    key = str(name).replace("_", "-")
    key = _PEER_NAMES.get(key, key)
    if key != "none" and key not in formats:
        raise InvalidOption(f"{option}={name!r} is not known; use auto, none, {', '.join(formats)}")
    return formats.get(key)
