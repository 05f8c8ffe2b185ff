"""All that a checkpoint's folder says about text. It is read before the weights, so a mistake shows at once."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from jaxinfer_convert import CheckpointError

from jaxinfer.errors import InvalidOption, InvalidRequest
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.chat.derive import derive_reasoning_format, derive_tool_format
from jaxinfer.text.chat.fitting import FittedTemplate
from jaxinfer.text.chat.style import ChatStyle, chat_style, is_yi_vl
from jaxinfer.text.chat.template import Template, template_variables
from jaxinfer.text.checks import unicode
from jaxinfer.text.options import TextOptions
from jaxinfer.text.parsing import formats
from jaxinfer.text.tokenizer import NoTokenizer, Tokenizer, load_tokenizer
from jaxinfer.text.tokenizer.base import read_optional
from jaxinfer.text.tokenizer.guard import unguard

MOST_RENAMED = 0.01  # of the ids that a drafter shares with the model


@dataclass(frozen=True)
class TextModel:
    tokenizer: Tokenizer
    style: ChatStyle
    default_template: Template | None
    fitted: Mapping[bool, FittedTemplate]  # by whether tools are offered
    reasoning_format: formats.ReasoningFormat | None
    tool_format: formats.ToolFormat | None
    end_ids: frozenset[int]
    defaults: SamplingParams  # from generation_config.json
    parse_special: bool = False  # what messages spell of special tokens is read as those tokens
    for_images: FittedTemplate | None = None  # if a chat that holds any has a template of its own
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template, unless a request sets them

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
        if default and reasoning is None and options.reasoning_parser == "auto":
            reasoning = derive_reasoning_format(default)
        has_format = with_tools and (with_tools.knows_tools or with_tools.knows_calls)
        tools = formats.tool_format(
            options.tool_call_parser, with_tools.source if with_tools and has_format else "", has_token
        )

        harmony = any(format and format.harmony for format in (reasoning, tools))
        spelled = [tokenizer.named.get("eos_token"), "<|eom_id|>", *(formats.HARMONY_STOPS if harmony else ())]
        ends = {*end_ids, *(tokenizer.find(text) for text in spelled if text)}
        ends -= {tokenizer.find(formats.END)} if harmony else set()  # it ends a message, not the turn
        defaults = SamplingParams.from_generation_config(generation)
        end_set = frozenset(token for token in ends if token is not None)
        if with_tools and tools and options.tool_call_parser == "auto":
            end_tokens = [text for token in end_set if (text := tokenizer.decode([token]))]
            tools = derive_tool_format(with_tools, tools, end_tokens)
        fits = {each: FittedTemplate(each, tools, style.tool_role) for each in (default, with_tools) if each}
        fitted = {offered: fits[each] for offered, each in ((False, default), (True, with_tools)) if each}
        for_images = FittedTemplate(templates["images"], tools, style.tool_role) if "images" in templates else None
        model = cls(
            tokenizer, style, default, fitted, reasoning, tools, end_set, defaults, options.parse_special, for_images
        )
        variables = template_variables(options.default_chat_template_kwargs, "default_chat_template_kwargs")
        return replace(model, variables=variables)

    @property
    def parsers(self) -> str:
        reasoning = formats.name_of(self.reasoning_format, formats.REASONING_FORMATS)
        tools = formats.name_of(self.tool_format, formats.TOOL_FORMATS)
        return f"parsers for reasoning: {reasoning} and for tools: {tools}"

    @property
    def has_tokenizer(self) -> bool:
        return not isinstance(self.tokenizer, NoTokenizer)

    @property
    def reads_turn(self) -> bool:
        """Whether parsing depends on how the prompt opens the assistant's turn."""
        return self.reasoning_format is not None or bool(self.tool_format and self.tool_format.harmony)

    @property
    def harmony(self) -> bool:
        return any(format and format.harmony for format in (self.reasoning_format, self.tool_format))

    @cached_property
    def marker_tokens(self) -> frozenset[str]:
        """The special tokens in the markers of reasoning and calls, without those that end a turn."""
        markers = " ".join(text for each in (self.reasoning_format, self.tool_format) if each for text in each.markers)
        special = self.tokenizer.special.items()
        return frozenset(text for text, token in special if text in markers and token not in self.end_ids)

    def check_drafter(self, name: str, folder: Path) -> None:
        """Refuse one whose ids mean other things. Fine-tunes rename a few, and a head has no tokenizer of its own."""
        ours, theirs = self.tokenizer, load_tokenizer(folder)
        shared = min(ours.size, theirs.size)
        unlike = sum(ours.token_bytes(token) != theirs.token_bytes(token) for token in range(shared))
        if unlike > MOST_RENAMED * shared:
            raise InvalidOption(
                f"the drafter {name} has another tokenizer: {unlike} of {shared} ids differ; use one of the same family"
            )

    def template(self, with_tools: bool, with_images: bool = False) -> FittedTemplate:
        template = self.for_images if with_images and self.for_images else self.fitted.get(with_tools)
        if template is None:
            message = "this model has no chat template; give one with --chat-template FILE (chat_template= in Python)"
            raise InvalidRequest(message, "messages")
        return template

    def encode(self, text: str, limit: int, param: str, add_special: bool) -> list[int]:
        """Tokenize a prompt, unless it is plainly longer than `limit` tokens."""
        if self.tokenizer.surely_exceeds(unguard(unicode(text, param)), limit):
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
