"""How models mark their reasoning and write their tool calls. The parsers and the grammars both read these tables."""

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


class Slot(Enum):
    """A part of a call that varies."""

    OBJECT = auto()  # {"name": ..., "arguments": {...}}
    NAME = auto()
    ARGUMENTS = auto()  # a JSON object
    ID = auto()  # [CALL_ID] and an id, or nothing
    PARAMETERS = auto()  # <parameter=KEY>VALUE</parameter>, for each argument


@dataclass(frozen=True)
class CallSyntax:
    """A run of calls is: marker, opening, call, then any number of (separator, call), then closing."""

    markers: tuple[str, ...]  # the first is the usual spelling
    call: tuple[str | Slot, ...]
    opening: str = ""
    separator: str = ""
    closing: str = ""
    marker_each: bool = False  # every call has the marker in front, not just the first
    bare: bool = False  # the marker may be left out at the start of the answer
    arguments_key: str = "arguments"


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
        parts = [part for syntax in self.syntaxes for part in (*syntax.markers, *syntax.call, syntax.closing)]
        literals = [part if isinstance(part, str) else _SLOT_MARKERS.get(part, "") for part in parts]
        return tuple(literal for literal in literals if literal)


CALL_ID, PARAMETER, PARAMETER_END = "[CALL_ID]", "<parameter=", "</parameter>"
_SLOT_MARKERS = {Slot.ID: CALL_ID, Slot.PARAMETERS: PARAMETER + PARAMETER_END}
NAME_CHARACTER = r'[^\s<>\[\]{}"`]'  # a function's name ends at anything else

_HERMES = CallSyntax(("<tool_call>",), ("\n", Slot.OBJECT, "\n</tool_call>"), separator="\n", marker_each=True)
_JSON_LIST = CallSyntax(("[TOOL_CALLS]",), (Slot.OBJECT,), opening="[", separator=", ", closing="]")
_MISTRAL_ARGS = CallSyntax(("[TOOL_CALLS]",), (Slot.NAME, Slot.ID, "[ARGS]", Slot.ARGUMENTS), marker_each=True)
_LLAMA3 = CallSyntax(("<|python_tag|>",), (Slot.OBJECT,), separator="; ", bare=True, arguments_key="parameters")
_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_DEEPSEEK_V31 = CallSyntax(
    ("<｜tool▁calls▁begin｜>",), (_BEGIN, Slot.NAME, _SEP, Slot.ARGUMENTS, _END), closing="<｜tool▁calls▁end｜>"
)
_DEEPSEEK_V3_CALL = (f"{_BEGIN}function{_SEP}", Slot.NAME, "\n```json\n", Slot.ARGUMENTS, "\n```", _END)
_QWEN_XML_CALL = ("\n<function=", Slot.NAME, ">", Slot.PARAMETERS, "\n</function>\n</tool_call>")
_HARMONY_CALL = ("commentary to=functions.", Slot.NAME, f" {CONSTRAIN}json{MESSAGE}", Slot.ARGUMENTS)

TOOL_FORMATS: Mapping[str, ToolFormat] = {
    "hermes": ToolFormat((_HERMES,)),
    "qwen": ToolFormat((_HERMES,)),
    "llama3": ToolFormat((_LLAMA3,)),
    "mistral": ToolFormat((_JSON_LIST, _MISTRAL_ARGS), short_ids=True),
    "granite": ToolFormat((replace(_JSON_LIST, markers=("<|tool_call|>", "<tool_call>"), bare=True),)),
    "deepseek-v3": ToolFormat((replace(_DEEPSEEK_V31, call=_DEEPSEEK_V3_CALL, separator="\n"),)),
    "deepseek-v31": ToolFormat((_DEEPSEEK_V31,)),
    "qwen3-coder": ToolFormat((replace(_HERMES, call=_QWEN_XML_CALL),)),
    "gpt-oss": ToolFormat((CallSyntax((CHANNEL,), _HARMONY_CALL),), harmony=True),
}

# Each row is a format and what the chat template must contain. The first row that fits wins.
_REASONING_SIGNS = (
    ("gpt-oss", CHANNEL, MESSAGE),
    ("gemma4", "<|channel>thought"),
    ("granite", "Here is my thought process"),
    ("granite-3.3", "<think>", "<response>"),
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
    ("qwen3-coder", "<function=", "<parameter="),
    ("granite", "<|tool_call|>"),
    ("hermes", "<tool_call>"),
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
        by_token = (("gpt-oss", CHANNEL), ("granite", "<|tool_call|>"), ("mistral", "[TOOL_CALLS]"))
        guesses = (name for name, text in by_token if template and has_token(text))
        name = _by_signs(_TOOL_SIGNS, template) or next(guesses, "hermes")
    found = _named(name, TOOL_FORMATS, "tool_call_parser")
    if found is TOOL_FORMATS["mistral"] and "[ARGS]" in template:
        return replace(found, syntaxes=found.syntaxes[::-1])
    return found


def _by_signs(table: tuple[tuple[str, ...], ...], template: str) -> str | None:
    return next((name for name, *signs in table if all(sign in template for sign in signs)), None)


Format = TypeVar("Format")


def _named(name: str, formats: Mapping[str, Format], option: str) -> Format | None:
    key = str(name).replace("_", "-")
    if key != "none" and key not in formats:
        raise InvalidOption(f"{option}={name!r} is not known; use auto, none, {', '.join(formats)}")
    return formats.get(key)
