"""All that a checkpoint's folder says about text. It is read before the weights, so a mistake shows at once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from jaxinfer_convert import CheckpointError

from jaxinfer.errors import InvalidOption, InvalidRequest
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.chat.style import ChatStyle, chat_style, is_yi_vl
from jaxinfer.text.chat.template import Template
from jaxinfer.text.checks import unicode
from jaxinfer.text.options import TextOptions
from jaxinfer.text.parsing import formats
from jaxinfer.text.tokenizer import NoTokenizer, Tokenizer, load_tokenizer
from jaxinfer.text.tokenizer.base import read_optional


@dataclass(frozen=True)
class TextModel:
    tokenizer: Tokenizer
    style: ChatStyle
    default_template: Template | None
    tool_template: Template | None  # used when tools are offered
    reasoning_format: formats.ReasoningFormat | None
    tool_format: formats.ToolFormat | None
    end_ids: frozenset[int]
    defaults: SamplingParams  # from generation_config.json

    @classmethod
    def load(cls, folder: Path, options: TextOptions) -> Self:
        config, generation = read_optional(folder / "config.json"), read_optional(folder / "generation_config.json")
        tokenizer = load_tokenizer(folder, prefer_sentencepiece=is_yi_vl(config))
        end_ids = _listed_end_ids(config, config.get("text_config") or {}, generation)
        style = chat_style(folder, config, options.chat_template)
        named = dict(tokenizer.named)
        if end_ids and "eos_token" not in named:  # XVERSE names it nowhere else
            named["eos_token"] = tokenizer.decode(end_ids[:1])
        templates = {name: Template(source, named) for name, source in style.templates.items()}
        default = templates.get("default")
        if default and options.chat_template is not None and (problem := default.syntax_error()):
            raise InvalidOption(f"the chat template {options.chat_template} is not valid Jinja: {problem}")
        with_tools = templates.get("tool_use", default)

        def has_token(text: str) -> bool:
            return tokenizer.find(text) is not None

        reasoning = formats.reasoning_format(options.reasoning_parser, default.source if default else "", has_token)
        tool_source = with_tools.source if with_tools and with_tools.knows_tools else ""
        tools = formats.tool_format(options.tool_call_parser, tool_source, has_token)

        harmony = any(format and format.harmony for format in (reasoning, tools))
        spelled = [tokenizer.named.get("eos_token"), "<|eom_id|>", *(formats.HARMONY_STOPS if harmony else ())]
        ends = {*end_ids, *(tokenizer.find(text) for text in spelled if text)}
        ends -= {tokenizer.find(formats.END)} if harmony else set()  # it ends a message, not the turn
        defaults = SamplingParams.from_generation_config(generation)
        end_set = frozenset(token for token in ends if token is not None)
        return cls(tokenizer, style, default, with_tools, reasoning, tools, end_set, defaults)

    @property
    def has_tokenizer(self) -> bool:
        return not isinstance(self.tokenizer, NoTokenizer)

    @property
    def reads_turn(self) -> bool:
        """Whether parsing depends on how the prompt opens the assistant's turn."""
        return self.reasoning_format is not None or bool(self.tool_format and self.tool_format.harmony)

    def template(self, with_tools: bool) -> Template:
        template = self.tool_template if with_tools else self.default_template
        if template is None:
            message = "this model has no chat template; give one with --chat-template FILE (chat_template= in Python)"
            raise InvalidRequest(message, "messages")
        return template

    def encode(self, text: str, limit: int, param: str, add_special: bool) -> list[int]:
        """Tokenize a prompt, unless it is plainly longer than `limit` tokens."""
        if self.tokenizer.surely_exceeds(unicode(text, param), limit):
            raise self.too_long(limit, param)
        return self.tokenizer.encode(text, add_special)

    @staticmethod
    def too_long(limit: int, param: str) -> InvalidRequest:
        message = f"the prompt is longer than the context of {limit} tokens; shorten it"
        return InvalidRequest(message, param, "context_length_exceeded")


def _listed_end_ids(*configs: dict[str, Any]) -> list[int]:
    listed = [config.get("eos_token_id") for config in configs]
    ids = [token for entry in listed for token in (entry if isinstance(entry, list) else [entry]) if token is not None]
    if any(type(token) is not int for token in ids):
        raise CheckpointError(f"eos_token_id must be an integer or a list of them, not {ids}")
    return [token for token in ids if token >= 0]
