"""A function's schema as Lark, where the arguments are written one by one."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jaxinfer.text.checks import refuse
from jaxinfer.text.grammar.lark import ANY_TEXT, BLANKS, Lark, either
from jaxinfer.text.parsing.formats import KEY, ParameterSyntax
from jaxinfer.text.parsing.parameters import Schema, alternatives

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_UNCONSTRAINING = _ANNOTATIONS | {"type", "$defs", "definitions", "$ref"}


class Parameters:
    """Unless `strict`, what cannot be enforced is left out and noted."""

    def __init__(self, lark: Lark, syntax: ParameterSyntax, schema: Schema, strict: bool) -> None:
        self._lark, self._syntax, self._schema, self._strict = lark, syntax, schema, strict

    def grammar(self) -> str:
        """The arguments, in one fixed order."""
        lark, schema = self._lark, self._schema
        properties, required = schema.get("properties"), schema.get("required", [])
        separator = lark.words(self._syntax.separator.strip())
        if properties is None and schema.keys() <= _UNCONSTRAINING - {"$ref"}:
            return f"({self._any_element()} ({separator} {self._any_element()})*)?"
        if (
            not isinstance(properties, Mapping)
            or not isinstance(required, list)
            or any(key not in list(properties) for key in required)
        ):
            raise refuse(lark.param, "needs an object's schema, with every required key among its properties")
        self._check_keywords(schema, {"properties", "required", "additionalProperties"})
        first = later = '""'  # the elements from one on, if none has come before it, and if one has
        for key in reversed(sorted(properties, key=str.lower) if self._syntax.sorts_keys else list(properties)):
            element = lark.rule(self._element(key, properties[key]))
            first = lark.rule(f"{element} {later}" + ("" if key in required else f" | {first}"))
            later = lark.rule(f"({separator} {element}){'' if key in required else '?'} {later}")
        return first

    def _any_element(self) -> str:
        lark, syntax = self._lark, self._syntax
        if KEY in syntax.after:
            raise refuse(lark.param, "needs a function's schema to list its properties, in this model's format")
        key = lark.regex(
            (r"\w+" if syntax.quote else syntax.key_character + "+") + re.escape(syntax.between.split()[0])
        )
        between = lark.words(syntax.between.strip().removeprefix(syntax.between.split()[0]))
        value = self._value("", [{"type": "string"}], {} if syntax.quote or syntax.type_words else None)
        return lark.rule(f"{BLANKS} {lark.words(syntax.before.strip())} {key} {between} {value}")

    def _element(self, key: str, entry: Any) -> str:
        syntax, options = self._syntax, alternatives(self._schema, entry)
        strings = [option for option in options if option.get("type") == "string"]
        others = [option for option in options if option.get("type") != "string"]
        rest: Schema | None = {"anyOf": others} if others else None
        if not strings or syntax.quote in ("'", '"'):  # where strings have such quotes, JSON's are as good
            rest = entry if isinstance(entry, Mapping) else {"allOf": [entry]}
        head = self._lark.words(syntax.before.lstrip()) + " " + self._lark.literal(key)
        return f"{BLANKS} {head} {self._lark.words(syntax.between.rstrip())} {self._value(key, strings, rest)}"

    def _value(self, key: str, strings: list[Schema], rest: Schema | None) -> str:
        """A string that fits one of `strings`, or JSON that fits `rest`; and then the end of the element."""
        lark, syntax = self._lark, self._syntax
        end = syntax.after.replace(KEY, key)
        if syntax.quote in ("'", '"'):
            options = [spelling for each in strings for spelling in self._quoted_strings(each)]
        elif syntax.quote:
            options = [f"{lark.literal(syntax.quote)} {self._bare_string(each, '', syntax.quote)}" for each in strings]
        else:
            options = [f"{self._type(True)} {self._bare_string(each, syntax.padding, end)}" for each in strings]
        if rest is None:
            return either(options)
        if options and not syntax.quote and not syntax.type_words:
            kinds = [each.get("type") for each in rest["anyOf"]]
            if any(each.keys() <= _UNCONSTRAINING | {"format"} for each in strings):
                for other in rest["anyOf"]:  # text that spells one of these is read as one
                    self._check_keywords(other, set())
                return either(options)  # any text is a valid string, so the other types add no spelling
            if kinds == ["null"]:
                return either([*options, *(lark.literal(syntax.padding + word + end) for word in ("null", "None"))])
        definitions = {name: self._schema[name] for name in ("$defs", "definitions") if name in self._schema}
        value = lark.json({**rest, **definitions}, self._strict)
        return either(
            [*options, f"{self._type(False)} {BLANKS} {value} {lark.words(' ' + end.lstrip()) if end else ''}"]
        )

    def _quoted_strings(self, schema: Schema) -> list[str]:
        """Spellings in the model's own quotes, where they are simple. JSON's are allowed beside them."""
        lark, quote = self._lark, self._syntax.quote
        if schema.keys() <= _UNCONSTRAINING:
            return [lark.regex(rf"{quote}([^{quote}\\]|\\.)*{quote}")] if quote == "'" else []
        choices = schema["enum"] if schema.keys() <= _UNCONSTRAINING | {"enum"} else None
        plain = [each for each in choices if re.fullmatch(r"[\w .-]+", str(each))] if isinstance(choices, list) else []
        return [lark.literal(quote + each + quote) for each in plain if isinstance(each, str)]

    def _type(self, is_string: bool) -> str:
        words = dict.fromkeys(word for kind, word in self._syntax.type_words if (kind == "string") == is_string)
        after = self._lark.words(self._syntax.after_type.rstrip())
        return f"{either(map(self._lark.literal, words))} {after}" if words else ""

    def _bare_string(self, schema: Schema, padding: str, end: str) -> str:
        """It is written without escapes."""
        lark = self._lark
        self._check_keywords(schema, {"enum", "const", "minLength", "maxLength"})
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(choices, list):
            return either(lark.literal(padding + choice + end) for choice in choices if isinstance(choice, str))
        if "minLength" not in schema and "maxLength" not in schema:
            return lark.text_until([end.lstrip()])
        body = lark.regex(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
        body = lark.lexeme(f"{body} & ~({ANY_TEXT} {lark.literal(end.lstrip())} {ANY_TEXT})")
        return lark.rule(f"{json.dumps(padding) if padding else ''} {body} {lark.literal(end)}", lazy=True)

    def _check_keywords(self, schema: Schema, known: set[str]) -> None:
        unknown = sorted(schema.keys() - known - _UNCONSTRAINING)
        if unknown and self._strict:
            raise refuse(self._lark.param, f"uses {unknown[0][:40]!r}, which cannot be enforced in this model's calls")
        self._lark.unenforced += unknown
