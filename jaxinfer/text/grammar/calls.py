"""Tool calls as Lark, from the same parts that the parser reads."""

import json
import re
from collections.abc import Iterator, Sequence

from jaxinfer.text.chat.tools import Function
from jaxinfer.text.grammar.lark import ANY_TEXT, BLANKS, Lark, either
from jaxinfer.text.grammar.parameters import Parameters
from jaxinfer.text.parsing.calls import ARGUMENTS_KEYS, GAP, bare_head
from jaxinfer.text.parsing.formats import CALL_ID, CallPart, CallSyntax, ToolFormat


class Calls:
    def __init__(self, lark: Lark, format: ToolFormat, functions: Sequence[Function], parallel: bool) -> None:
        self._lark, self._format, self._functions = lark, format, functions
        self._parallel = parallel and not format.harmony  # there a call ends the turn

    def required(self, needs_marker: bool = False) -> str:
        """Calls and nothing else."""
        syntax = self._format.syntaxes[0]
        marker = either(map(self._lark.literal, syntax.markers))
        again = f"{self._lark.words(syntax.separator)} {marker} {self._run(syntax)}"
        more = f"({again})*" if syntax.marker_each and self._parallel else ""
        return f"{marker}{'?' if syntax.bare and not needs_marker else ''} {self._run(syntax)} {more}"

    def optional(self) -> str:
        """Free text, in which whatever starts like a call must go on as a valid one."""
        lark, syntaxes = self._lark, self._format.syntaxes
        if self._format.harmony:
            return self._optional_harmony()
        run = f"{lark.text_until(syntaxes[0].markers)} {either(map(self._run, syntaxes))}"
        bare = [either(self._bare_runs(syntaxes[0]))] if syntaxes[0].bare else []
        if not (syntaxes[0].closing or syntaxes[0].marker_each):  # free text after such a run could go on with it
            return either([*bare, run, ANY_TEXT])
        first = f"{bare[0]}?" if bare else ""
        return f"{first} ({run})* {ANY_TEXT}"

    def _optional_harmony(self) -> str:
        header = self._lark.rule(r"/( ?<\|channel\|>commentary)? ?(<\|constrain\|>)? ?(json)?<\|message\|>/")
        self._lark.literals += self._format.markers
        calls = (f"{self._lark.literal(each.name)} {header} {self._json(each)}" for each in self._functions)
        return either([ANY_TEXT, f"{self._lark.text_until(['to=functions.'])} {either(calls)}"])

    def _run(self, syntax: CallSyntax) -> str:
        """What follows a marker."""
        opening = f"{BLANKS} {self._lark.words(syntax.opening.strip())}" if syntax.opening else ""
        return self._lark.rule(f"{opening} {self._call(syntax)} {self._after_first_call(syntax)}")

    def _after_first_call(self, syntax: CallSyntax) -> str:
        words = self._lark.words
        repeats = self._parallel and not syntax.marker_each and not self._format.harmony
        more = f"({words(syntax.separator.strip())} {self._call(syntax)})*" if repeats else ""
        closing = f"({words(' ' + syntax.closing.lstrip())}){'?' if syntax.marker_each else ''}"
        return f"{more} {closing if syntax.closing else ''}"

    def _call(self, syntax: CallSyntax) -> str:
        options = (" ".join(self._part(syntax, part, each) for part in syntax.call) for each in self._functions)
        return self._lark.rule(f"{'' if self._format.harmony else BLANKS} {either(options)}")

    def _part(self, syntax: CallSyntax, part: str | CallPart, function: Function) -> str:
        lark = self._lark
        if isinstance(part, str):
            return lark.words(part.lstrip() if part is syntax.call[0] else part)
        if part is CallPart.NAME:
            return lark.literal(function.name)
        if part is CallPart.ID:
            return f"({lark.literal(CALL_ID)} /[a-zA-Z0-9]{{9}}/)?"
        if part is CallPart.SERIAL:
            return "/[a-zA-Z0-9_-]{1,40}/"
        if part is CallPart.ARGUMENTS:
            return self._json(function)
        if part is CallPart.PARAMETERS:
            return Parameters(lark, syntax.parameters, function.schema, function.strict).grammar()
        if syntax.name_key is None:
            return f"{lark.words(f'{{ {_quoted(function)}: ')} {self._json(function)} {lark.words(' }')}"
        heads = self._name_member(syntax, function), self._arguments_key(syntax)
        forms = zip(heads, self._tails(syntax, function), strict=True)
        own_id = f"({self._id_member(syntax)} {lark.words(', ')})?" if syntax.id_key else ""
        return either(f"{lark.words('{ ')} {own_id} {head} {tail}" for head, tail in forms)

    def _json(self, function: Function) -> str:
        return self._lark.json(function.schema, function.strict)

    def _name_member(self, syntax: CallSyntax, function: Function) -> str:
        return self._lark.words(f'"{syntax.name_key}": {_quoted(function)}')

    def _id_member(self, syntax: CallSyntax) -> str:
        return self._lark.words(f'"{syntax.id_key}": ') + ' /"[a-zA-Z0-9_-]{1,40}"/'

    def _arguments_key(self, syntax: CallSyntax) -> str:
        return either(self._lark.words(f'"{key}":') for key in dict.fromkeys([syntax.arguments_key, *ARGUMENTS_KEYS]))

    def _tails(self, syntax: CallSyntax, function: Function) -> tuple[str, str]:
        """The rest of a call's object after its name, or else after the key of its arguments."""
        comma, arguments = self._lark.words(", "), f"{BLANKS} {self._json(function)}"
        end = (f"({comma} {self._id_member(syntax)})? " if syntax.id_key else "") + self._lark.words(" }")
        return (
            f"{comma} {self._arguments_key(syntax)} {arguments} {end}",
            f"{arguments} {comma} {self._name_member(syntax, function)} {end}",
        )

    def _bare_runs(self, syntax: CallSyntax) -> Iterator[str]:
        """Each starts with the head that shows it to be a call."""
        lark, rest = self._lark, self._after_first_call(syntax)
        for function in self._functions:
            if syntax.call[0] is CallPart.NAME:  # then whitespace, and the arguments
                head = lark.rule(lark.regex(GAP + re.escape(function.name) + r"[ \t\r\n]"), lazy=True)
                yield f"{head} {BLANKS} {self._json(function)} {rest}"
                continue
            heads = f'"name"{GAP}:{GAP}{re.escape(_quoted(function))}', f'"(?:arguments|parameters)"{GAP}:'
            for head, tail in zip(heads, self._tails(syntax, function), strict=True):
                yield f"{lark.rule(lark.regex(bare_head(syntax) + head), lazy=True)} {tail} {rest}"


def _quoted(function: Function) -> str:
    return json.dumps(function.name, ensure_ascii=False)
