"""Structural tags as Lark. A plain schema, regex or grammar is a tree of one node."""

from collections.abc import Mapping
from typing import Any

from jaxinfer.text.checks import brief, expect, optional, refuse
from jaxinfer.text.grammar.lark import ANY_TEXT, BLANKS, Lark, either
from jaxinfer.text.grammar.output_format import read_schema
from jaxinfer.text.grammar.parameters import Parameters
from jaxinfer.text.parsing.formats import XML_PARAMETERS

Node = Mapping[str, Any]

_KEYS = {
    "const_string": {"value"},
    "regex": {"pattern"},
    "grammar": {"grammar"},
    "json_schema": {"json_schema"},
    "qwen_xml_parameter": {"json_schema"},
    "any_text": set(),
    "sequence": {"elements"},
    "or": {"elements"},
    "tag": {"begin", "content", "end"},
    "triggered_tags": {"triggers", "tags", "at_least_one", "stop_after_first"},
    "tags_with_separator": {"tags", "separator", "at_least_one", "stop_after_first"},
}


class Structure:
    """Each method also takes, and matches, what follows its nodes: a string, "" at the end, or None if it varies."""

    def __init__(self, lark: Lark, strict: bool) -> None:
        self._lark, self._strict = lark, strict

    def chain(self, nodes: list[Any], follow: str | None) -> str:
        items = [item for node in nodes for item in self._flatten(node)]
        parts = []
        for item in reversed(items):
            if isinstance(item, str):
                parts.append(self._lark.literal(follow or ""))
                follow = item
            else:
                parts.append(self._node(item, follow))
                follow = None
        return self._lark.rule(" ".join([self._lark.literal(follow or ""), *reversed(parts)]))

    def _flatten(self, node: Any) -> list[str | Node]:
        """Sequences and tags as a list of fixed strings and other nodes."""
        kind = expect(node, dict, self._lark.param).get("type")
        if not isinstance(kind, str) or kind not in _KEYS:
            raise refuse(self._lark.param, f"has a node of type {brief(kind)}; use {', '.join(_KEYS)}")
        for key, value in node.items():
            if value and key not in {"type", *_KEYS[kind]} and (key, value) != ("style", "json"):
                raise refuse(self._lark.param, f"has a {kind} node with {brief(key)}, which cannot be enforced")
        if kind == "sequence":
            return [item for element in self._field(node, "elements", list) for item in self._flatten(element)]
        if kind == "tag":
            items = [self._field(node, "begin"), *self._flatten(node.get("content")), self._field(node, "end")]
        else:
            items = [self._field(node, "value") if kind == "const_string" else node]
        return [item for item in items if item]

    def _node(self, node: Node, follow: str | None) -> str:
        lark, kind = self._lark, node["type"]
        after = lark.literal(follow or "")
        if kind == "regex":
            return lark.lexeme(f"{lark.regex(self._field(node, 'pattern'))} {after}")
        if kind == "grammar":
            return f"{lark.gbnf(self._field(node, 'grammar'))} {after}"
        if kind == "json_schema":
            return f"{lark.json(read_schema(node.get('json_schema'), lark.param), self._strict)} {after}"
        if kind == "qwen_xml_parameter":
            parameters = Parameters(
                lark, XML_PARAMETERS, read_schema(node.get("json_schema"), lark.param), self._strict
            ).grammar()
            return f"{parameters} {BLANKS} {lark.literal((follow or '').lstrip())}"
        if kind == "any_text":
            return self._free_text(follow)
        if kind == "or":
            return either(self.chain([element], follow) for element in self._items(node, "elements", dict))
        tags = [{"type": "tag", **tag} for tag in self._items(node, "tags", dict)]
        if any(tag["type"] != "tag" for tag in tags):
            raise refuse(lark.param, f"has a {kind} node whose tags are not all of type tag")
        needed, single = (
            optional(node.get(flag), bool, f"{lark.param}.{flag}") for flag in ("at_least_one", "stop_after_first")
        )
        if kind == "tags_with_separator":
            tag = lark.rule(either(self.chain([tag], None) for tag in tags))
            more = "" if single else f"({lark.literal(self._field(node, 'separator'))} {tag})*"
            return f"({tag} {more}){'' if needed else '?'} {after}"
        tag = self._text_then_tag(tags, self._items(node, "triggers", str))
        if single:
            return f"{tag} {after}" if needed else either([f"{tag} {after}", self._free_text(follow)])
        return f"{tag}{'+' if needed else '*'} {self._free_text(follow)}"

    def _text_then_tag(self, tags: list[dict[str, Any]], triggers: list[str]) -> str:
        rests: dict[str, list[str]] = {trigger: [] for trigger in triggers}
        for tag in tags:
            begin = self._field(tag, "begin")
            matching = [trigger for trigger in rests if trigger and begin.startswith(trigger)]
            if len(matching) != 1:
                raise refuse(self._lark.param, f"has the tag {brief(begin)}, which must start with exactly one trigger")
            self._lark.literals.append(begin)
            rests[matching[0]].append(self.chain([{**tag, "begin": begin.removeprefix(matching[0])}], None))
        for trigger, options in rests.items():
            if not options:
                raise refuse(self._lark.param, f"has the trigger {brief(trigger)}, which starts no tag")
        options = [f"{self._lark.text_until([trigger])} {either(rest)}" for trigger, rest in rests.items()]
        return self._lark.rule(either(options))

    def _free_text(self, follow: str | None) -> str:
        if follow is None:
            raise refuse(self._lark.param, "has free text with no end: put it last, in a tag or before a const_string")
        return self._lark.text_until([follow]) if follow else ANY_TEXT

    def _field(self, node: Node, key: str, kind: type = str) -> Any:
        return expect(node.get(key), kind, f"{self._lark.param}.{key}")

    def _items(self, node: Node, key: str, kind: type) -> list[Any]:
        if not self._field(node, key, list):
            raise refuse(f"{self._lark.param}.{key}", "must not be empty")
        return [expect(item, kind, f"{self._lark.param}.{key}") for item in node[key]]
