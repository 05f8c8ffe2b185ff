"""A Jinja chat template, rendered as transformers renders it. Templates come with downloads, so they are sandboxed."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.chat.conversation import IMAGE, Message, PastCall, in_parts
from jaxinfer.text.checks import optional, parse_json, plain, refuse
from jaxinfer.text.tokenizer.base import read_optional

_RESERVED = ("messages", "tools", "add_generation_prompt", "chat_template")


def template_variables(given: Any, param: str) -> dict[str, Any]:
    """Check those that a request or an option gives."""
    variables = plain(optional(given, dict, param) or {}, param)
    for name in _RESERVED:
        if name in variables:
            raise refuse(param, f"may not replace {name}")
    return variables


def find_templates(folder: Path) -> dict[str, str]:
    """A checkpoint's templates by name. The one for ordinary chat is "default"."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (main := folder / "chat_template.jinja").exists():
        files["default"] = main
    if files:
        return {name: path.read_text(encoding="utf-8-sig") for name, path in files.items()}
    tokenizers, processors = (_templates_in(folder / file) for file in ("tokenizer_config.json", "chat_template.json"))
    if tokenizers and "default" in processors:  # the tokenizer's may be that of the text model that this one grew from
        return tokenizers | {"images": processors["default"]}
    return tokenizers or processors


def _templates_in(file: Path) -> dict[str, str]:
    found = read_optional(file).get("chat_template") or {}
    if isinstance(found, list):
        return {entry["name"]: entry["template"] for entry in found}
    return found if isinstance(found, dict) else {"default": found}


def decode_arguments(arguments: Any) -> Any:
    """A past call's arguments as an object. Text that is not one stays text, or one bad call would end the chat."""
    try:
        decoded = plain(parse_json(arguments), "messages") if isinstance(arguments, str) else arguments
    except ValueError:
        return arguments
    return decoded if isinstance(decoded, dict) else arguments


def probe_tool(name: str, *keys: str) -> dict[str, Any]:
    """A tool that any template takes."""
    properties = {key: {"type": "string", "description": "Text."} for key in keys}
    parameters = {"type": "object", "properties": properties, "required": list(keys)}
    return {"type": "function", "function": {"name": name, "description": "Tries.", "parameters": parameters}}


class Template:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self.knows_calls = "tool_calls" in source
        self.knows_developer = any(role in source for role in ('"developer"', "'developer'"))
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
    def _names(self) -> set[str]:
        return (
            set()
            if self.syntax_error()
            else {each.name for each in _environment().parse(self.source).find_all(nodes.Name)}
        )

    @property
    def knows_tools(self) -> bool:
        return "tools" in self._names or self._takes_functions

    @property
    def knows_documents(self) -> bool:
        return "documents" in self._names

    @property
    def _takes_functions(self) -> bool:
        """FireFunction's template has variables of its own for the tools, as JSON text, and for the date."""
        return "tools" not in self._names and {"functions", "datetime"} <= self._names

    def _try_arguments(self, arguments: Any) -> str | None:
        call = {"id": "abcdefghi", "type": "function", "function": {"name": "probe", "arguments": arguments}}
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        for tools in (None, [probe_tool("probe")]):
            with suppress(InvalidRequest):
                return self._render({"messages": messages, "tools": tools})
        return None

    @cached_property
    def _wants_text_arguments(self) -> bool:
        """Most templates expect a past call's arguments as an object. Some paste them in, and need the JSON text."""
        from_object = self._try_arguments({"key": 1})
        return (from_object is None or "{'key': 1}" in from_object) and self._try_arguments('{"key": 1}') is not None

    @cached_property
    def _shows_broken_arguments(self) -> bool:
        return "unfinished" in (self._try_arguments('{"unfinished') or "")

    @cached_property
    def _wants_parts(self) -> bool:
        """Some that are made for images show a text only if it is in a list of parts."""

        def shows(content: Any) -> bool:
            with suppress(InvalidRequest):
                return "word0x" in self._render({"messages": [{"role": "user", "content": content}]})
            return False

        return not shows("word0x") and shows([{"type": "text", "text": "word0x"}])

    def render(self, messages: Sequence[Message], tools: list[Any] | None, variables: Mapping[str, Any]) -> str:
        """The conversation, then the opening of the assistant's turn."""
        return self._render({**variables, "messages": [self._as_dict(each) for each in messages], "tools": tools})

    def _as_dict(self, message: Message) -> dict[str, Any]:
        fields = {"role": message.role, "content": self._content(message), **message.extra}
        if message.reasoning:
            fields |= {"reasoning_content": message.reasoning, "thinking": message.reasoning}
        if message.calls:
            fields["tool_calls"] = [self._call_as_dict(call) for call in message.calls]
        if message.call_id is not None:
            fields["tool_call_id"] = message.call_id
        return fields

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        if not (message.images or self._wants_parts):
            return message.text
        parts = in_parts(message.text) if message.images else [message.text]
        return [{"type": "image"} if part == IMAGE else {"type": "text", "text": part} for part in parts]

    def _call_as_dict(self, call: PastCall) -> dict[str, Any]:
        arguments: Any
        if self._wants_text_arguments:
            arguments = call.arguments if isinstance(call.arguments, str) else _tojson(call.arguments)
        elif isinstance(arguments := decode_arguments(call.arguments), str) and not self._shows_broken_arguments:
            arguments = {"arguments": arguments}
        named = {} if call.id is None else {"id": call.id}
        return {"type": "function", **named, "function": {"name": call.name, "arguments": arguments}}

    def _render(self, variables: Mapping[str, Any]) -> str:
        usual = {**self._special_tokens, "tools": None, "documents": None, "add_generation_prompt": True}
        if self._takes_functions:
            functions = [tool["function"] for tool in variables.get("tools") or ()]
            usual |= {"functions": _tojson(functions, indent=2), "datetime": datetime.now().strftime("%b %d %Y")}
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
    value = list(value) if isinstance(value, Iterator) else value
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _OwnList(list[Any]):
    """A copy that a template has put in a namespace, and may use as a queue."""


def _namespace(*mappings: Any, **values: Any) -> Namespace:
    return Namespace(*mappings, **{key: _OwnList(each) if type(each) is list else each for key, each in values.items()})


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (type(obj) is _OwnList and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)


def _environment() -> _Sandbox:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    environment.filters["tojson"] = _tojson
    environment.globals["namespace"] = _namespace
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment
