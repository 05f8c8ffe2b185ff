"""Writes a grammar in llguidance's dialect of Lark.

Its lexer is greedy and never goes back. So free text, which would swallow whatever follows, is written together with
the string that ends it as one lazy lexeme.
"""

import json
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from jaxinfer.text.checks import refuse
from jaxinfer.text.grammar.schemas import one_of_as_any_of, relax, restate, rewrite
from jaxinfer.text.parsing.parameters import resolve

ANY_TEXT = "/(?s:.*)/"
BLANKS = "BLANKS?"

# Room for a line break and deep indentation, but not for a model to pad until its token limit.
_BLANKS = r"[ \t]{1,2}|(\r?\n){1,2}[ \t]{0,24}"
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_UNICODE_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|x([0-9a-fA-F]{2})|.)")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


class Lark:
    """Each method returns an expression to build others from."""

    def __init__(self, param: str) -> None:
        self.param = param  # the field to blame
        self.literals: list[str] = []
        self.unenforced: list[str] = []  # keywords of schemas that were left out
        self._rules: dict[tuple[str, str], str] = {}
        self._others: list[dict[str, str]] = []

    def source(self, start: str) -> str:
        # Without `no_forcing`, only the tokenizer's own way to cut a fixed string into tokens would be allowed.
        lines = ['%llguidance {"no_forcing": true}', f"start: {start}", f"BLANKS: /{_BLANKS}/"]
        lines += [f"{name}{attributes}: {body}" for (attributes, body), name in self._rules.items()]
        return json.dumps({"grammars": [{"name": "main", "lark_grammar": "\n".join(lines)}, *self._others]})

    def rule(self, body: str, lazy: bool = False) -> str:
        return self._rules.setdefault(("[lazy]" if lazy else "", body), f"rule_{len(self._rules)}")

    def lexeme(self, body: str) -> str:
        """Strings and regexes matched as one, so that none takes what belongs to the next."""
        return self._rules.setdefault((" ", body), f"LEXEME_{len(self._rules)}")

    def literal(self, text: str) -> str:
        self.literals.append(text)
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def words(self, text: str) -> str:
        """`text`, with a little whitespace or none in place of its own."""
        return " ".join(BLANKS if part.isspace() else self.literal(part) for part in re.findall(r"\s+|\S+", text))

    def text_until(self, ends: Iterable[str]) -> str:
        """Any text up to the first of `ends`, and that."""
        return self.rule(f"{ANY_TEXT} {either(map(self.literal, ends))}", lazy=True)

    def regex(self, pattern: str) -> str:
        return f"/{regex_to_lark(pattern, 'd')}/" if pattern else '""'

    def json(self, schema: Mapping[str, Any], strict: bool) -> str:
        """Unless `strict`, what cannot be enforced is left out and noted."""
        schema = rewrite(schema, partial(restate, resolve=partial(resolve, schema)))
        if not strict:
            schema = rewrite(schema, partial(relax, note=self.unenforced.append))
            looser = rewrite(schema, one_of_as_any_of)  # oneOf works only where its options plainly exclude each other
            if looser != schema and "oneOf" in LLMatcher.validate_grammar(
                json.dumps({"grammars": [{"json_schema": schema}]})
            ):
                schema = looser
                self.unenforced.append("oneOf")
        try:
            guided = {**_close_narrow_ranges(dict(schema)), "x-guidance": {"whitespace_pattern": _BLANKS}}
            return self.rule(f"%json {json.dumps(guided, allow_nan=False)}")
        except ValueError:
            raise refuse(self.param, "holds a schema with a number that is not finite") from None

    def gbnf(self, text: str) -> str:
        try:
            lark = gbnf_to_lark(_UNICODE_ESCAPE.sub(_spell_escape, text))
        except Exception as error:  # the converter raises nothing narrower
            raise refuse(self.param, f"is not a valid grammar: {str(error)[:300]}") from None
        # A grammar without recursion can be one lexeme, which is exact wherever its rules overlap.
        regular = re.sub(r"(?m)^start:", "start: WHOLE_GRAMMAR\nWHOLE_GRAMMAR:", lark)
        name = f"grammar_{len(self._others)}"
        self._others.append({"name": name, "lark_grammar": lark if LLMatcher.validate_grammar(regular) else regular})
        return f"@{name}"


def _close_narrow_ranges(node: Any) -> Any:
    """llguidance lets a whole, exclusive bound through if the other is less than 1 away, so move it just inside."""
    if isinstance(node, list):
        return [_close_narrow_ranges(each) for each in node]
    if not isinstance(node, dict):
        return node
    schema = {key: value if key in ("const", "enum") else _close_narrow_ranges(value) for key, value in node.items()}
    bounds = {key: node[key] for key in _BOUNDS if type(node.get(key)) in (int, float) and abs(node[key]) < 1e9}
    for key in bounds.keys() & {"exclusiveMinimum", "exclusiveMaximum"}:
        inward = 1 if key == "exclusiveMinimum" else -1
        if bounds[key] % 1 == 0 and any(2e-6 < inward * (other - bounds[key]) < 1 for other in bounds.values()):
            schema[key] = round(bounds[key] + inward * 1e-6, 6)
    return schema


def _spell_escape(match: re.Match[str]) -> str:
    """The converter drops the leading zeros of such escapes, so put in the character itself where that is safe."""
    code = int(match[match.lastindex], 16) if match.lastindex else None
    if code is None or 0xD800 <= code < 0xE000:
        return match[0]
    return f"\\x{code:02x}" if code < 0x80 else chr(code)
