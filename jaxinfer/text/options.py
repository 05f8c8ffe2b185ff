"""Options of the text side, declared once: the keywords of `LLM` and the flags of the command line derive from them."""

from dataclasses import dataclass, field
from os import PathLike
from typing import Any


@dataclass(frozen=True, kw_only=True)
class TextOptions:
    chat_template: str | PathLike[str] | None = field(
        default=None, metadata={"help": "File with a Jinja chat template that replaces the model's."}
    )
    reasoning_parser: str = field(
        default="auto", metadata={"help": "How the model marks its reasoning: auto, none or a format's name."}
    )
    tool_call_parser: str = field(
        default="auto", metadata={"help": "How the model writes tool calls: auto, none or a format's name."}
    )
    parse_special: bool = field(
        default=False,
        metadata={"help": "Read special tokens that a chat's messages spell as those tokens, not as text."},
    )
    default_chat_template_kwargs: dict[str, Any] | None = field(
        default=None, metadata={"help": "Variables for the chat template, under those of a request."}
    )
