"""A Jinja chat template, rendered as transformers renders it. Templates come with downloads, so they are sandboxed."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.chat.messages import Message, decode_arguments
from jaxinfer.text.tokenizer.base import read_optional


def find_templates(folder: Path) -> dict[str, str]:
    """A checkpoint's templates by name. The one for ordinary chat is "default"."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (main := folder / "chat_template.jinja").exists():
        files["default"] = main
    if files:
        return {name: path.read_text(encoding="utf-8-sig") for name, path in files.items()}
    for file in ("tokenizer_config.json", "chat_template.json"):
        if found := read_optional(folder / file).get("chat_template"):
            if isinstance(found, list):
                return {entry["name"]: entry["template"] for entry in found}
            return found if isinstance(found, dict) else {"default": found}
    return {}


class Template:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens

    @cached_property
    def _compiled(self) -> jinja2.Template:
        return _environment().from_string(self.source)

    def syntax_error(self) -> str | None:
        try:
            self._compiled  # noqa: B018
        except jinja2.TemplateSyntaxError as error:
            return f"line {error.lineno}: {error.message}"
        return None

    @cached_property
    def knows_tools(self) -> bool:
        if self.syntax_error():
            return False
        return any(name.name == "tools" for name in _environment().parse(self.source).find_all(nodes.Name))

    @cached_property
    def _wants_text_arguments(self) -> bool:
        """Most templates expect a past call's arguments as an object. Some paste them in, and need the JSON text."""

        def attempt(arguments: Any) -> str | None:
            call = {"id": "abcdefghi", "type": "function", "function": {"name": "probe", "arguments": arguments}}
            messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
            try:
                return self._render({"messages": messages})
            except InvalidRequest:
                return None

        from_object = attempt({"key": 1})
        return (from_object is None or "{'key': 1}" in from_object) and attempt('{"key": 1}') is not None

    def render(self, messages: list[Message], tools: list[Any] | None, variables: Mapping[str, Any]) -> str:
        """The conversation, then the opening of the assistant's turn."""
        return self._render({**variables, "messages": [self._adapt(message) for message in messages], "tools": tools})

    def _adapt(self, message: Message) -> Message:
        def adapt_call(call: Message) -> Message:
            arguments = call["function"]["arguments"]
            if not self._wants_text_arguments:
                arguments = decode_arguments(arguments)
            elif not isinstance(arguments, str):
                arguments = _tojson(arguments)
            return {**call, "function": {**call["function"], "arguments": arguments}}

        if message["role"] == "developer" and not any(role in self.source for role in ('"developer"', "'developer'")):
            return {**message, "role": "system"}
        if "tool_calls" in message:
            return {**message, "tool_calls": [adapt_call(call) for call in message["tool_calls"]]}
        return message

    def _render(self, variables: Mapping[str, Any]) -> str:
        usual = {**self._special_tokens, "tools": None, "documents": None, "add_generation_prompt": True}
        try:
            return self._compiled.render({**usual, **variables})
        except Exception as error:  # a template can fail in any way on messages that it was not written for
            reason = str(error)[:500].encode(errors="replace").decode()
            raise InvalidRequest(f"the chat template failed: {reason}", "messages") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment
