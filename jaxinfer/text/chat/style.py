"""How a model is talked to: its templates, and the conventions of families whose checkpoints carry none."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxinfer.errors import InvalidOption
from jaxinfer.text.chat.conversation import SEAM
from jaxinfer.text.chat.template import find_templates


@dataclass(frozen=True)
class ChatStyle:
    templates: Mapping[str, str] = field(default_factory=dict)  # by name
    stop: tuple[str, ...] = ()  # strings that end the assistant's turn
    trim: bool = False  # the whitespace around a reply is not part of it
    add_bos: bool = False  # the template leaves BOS to the tokenizer
    tool_role: bool = False  # the template knows no tools, yet has a role for their results


# The space after each label must stay a token of its own.
_SEAM = "{% set seam = " + ascii(SEAM) + " %}\n"
_XVERSE_MOE = (
    _SEAM
    + """\
{% set labels = {'system': 'system', 'user': 'user', 'tool': 'exec', 'assistant': 'assistant'} %}
{% for message in messages %}
    {% if message.role == 'system' and not loop.first %}
        {{- raise_exception('only the first message may be a system message') -}}
    {% endif %}
    {{- labels[message.role] + ': ' + seam + message.content + seam -}}
    {{- eos_token if message.role == 'assistant' else '\\n' + seam -}}
{% endfor %}
{{- 'assistant: ' + seam -}}
"""
)

_XVERSE_DENSE = (
    _SEAM
    + """\
{% for message in messages %}
    {% if message.role == 'assistant' %}
        {{- 'Assistant: ' + seam + message.content + eos_token -}}
    {% else %}
        {{- ('Human: ' if message.role == 'user' else '') + seam + message.content + seam + '\\n\\n' + seam -}}
    {% endif %}
{% endfor %}
{{- 'Assistant: ' + seam -}}
"""
)

# The model was trained with these very words.
_YI_VL_SYSTEM = (
    "This is a chat between an inquisitive human and an AI assistant. Assume the role of the AI assistant. "
    "Read all the images carefully, and respond to the human's questions with informative, helpful, detailed and "
    "polite answers. 这是一个好奇的人类和一个人工智能助手之间的对话。假设你扮演这个AI助手的角色。"
    "仔细阅读所有的图像，并对人类的问题做出信息丰富、有帮助、详细的和礼貌的回答。"
)
_YI_VL = """\
{% set own = messages[:1] | selectattr('role', 'eq', 'system') | list %}
{{- (own[0].content if own else "SYSTEM") + '\\n\\n' -}}
{% for message in messages[own | length:] %}
    {% if message.role == 'system' %}
        {{- raise_exception('only the first message may be a system message') -}}
    {% endif %}
    {{- ('### Assistant: ' if message.role == 'assistant' else '### Human: ') + message.content + '\\n' -}}
{% endfor %}
{{- '### Assistant:' -}}
""".replace("SYSTEM", _YI_VL_SYSTEM)


def is_yi_vl(config: Mapping[str, Any]) -> bool:
    return "mm_vision_tower" in config


def chat_style(folder: Path, config: Mapping[str, Any], override: str | os.PathLike[str] | None) -> ChatStyle:
    style = ChatStyle(find_templates(folder))
    if is_yi_vl(config):  # its tokenizer carries the template of the text model that it grew from
        style = ChatStyle({"default": _YI_VL}, stop=("###",), trim=True, add_bos=True)
    elif not style.templates and "xverse" in f"{config.get('model_type')} {config.get('architectures')}".lower():
        moe = bool(config.get("num_experts"))
        style = ChatStyle({"default": _XVERSE_MOE if moe else _XVERSE_DENSE}, tool_role=moe)
    if override is None:
        return style
    try:
        return ChatStyle({"default": Path(override).expanduser().read_text(encoding="utf-8-sig")})
    except (OSError, ValueError, TypeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidOption(f"chat_template must name a UTF-8 file, but {str(override)[:80]!r}: {reason}") from None
