"""What the engine asks, token by token, about a constrained choice. Nothing here raises: its thread serves everyone."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.checks import refuse
from jaxinfer.text.parsing.harmony import reply_parser
from jaxinfer.text.parsing.reply import Parsing, Phase
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tokenizer.incremental import Detokenizer


@dataclass(frozen=True)
class Grammar:
    """Compiled, and shared between choices: each runs its own copy of the matcher."""

    matcher: LLMatcher
    usable: np.ndarray  # the mask of ordinary tokens, and of the special ones that the grammar spells out
    param: str


class Cursor:
    """One choice's place in a grammar."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self._matcher = grammar, grammar.matcher.deep_copy()
        self._moved = False

    def mask(self) -> np.ndarray:
        usable = self._grammar.usable
        return np.frombuffer(self._matcher.compute_bitmask(), np.int32, len(usable)) & usable

    def advance(self, token: int) -> bool:
        """Stays where it is if the token does not fit."""
        self._moved = True
        return self._matcher.try_consume_tokens([token]) == 1

    def restart(self) -> None:
        if self._moved:
            self._matcher, self._moved = self._grammar.matcher.deep_copy(), False

    @property
    def complete(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def failure(self) -> InvalidRequest | None:
        return unenforceable(self._grammar.param, self._matcher.get_error()) if self._matcher.is_error() else None


def unenforceable(param: str, error: str) -> InvalidRequest:
    """llguidance's message, without its listing of our Lark, which the client never wrote."""
    reason = error.split("\n   1 |")[0].split("\n<")[0]
    reason = reason.replace("NoExtensionBias", "it matches nothing")
    reason = reason.split("): ", 1)[-1] if reason.startswith("at ") else reason
    lines = [line for line in reason.splitlines() if not line.startswith(" ")]
    return refuse(param, f"cannot be enforced: {' '.join(lines)[:400]}")


@dataclass(frozen=True)
class Rules:
    """What one request's choices must obey."""

    tokenizer: Tokenizer
    answer: Grammar | None
    thought: Grammar | None  # any reasoning, and the way from it to the answer
    parsing: Parsing
    budget: int | None
    spell: Callable[[str], list[int]]
    ends: frozenset[int]
    end_mask: np.ndarray


class OutputConstraint:
    """Leaves the reasoning free, closes it when the budget is spent, and holds the answer to its grammar."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._answer = Cursor(rules.answer) if rules.answer else None
        self._thought = Cursor(rules.thought) if rules.thought else None  # None once the answer has surely begun
        self._may_answer = self._thought is None or self._thought.complete
        self._forced: list[int] = []
        self._generated = 0
        watches = rules.thought or rules.budget is not None
        self._parser = reply_parser(rules.parsing) if watches else None
        self._detokenizer = Detokenizer(rules.tokenizer, (), skipped=())
        self._check_budget()

    @property
    def failure(self) -> InvalidRequest | None:
        """Why nothing is allowed any more, if the grammar outgrew llguidance's limits."""
        return self._answer.failure if self._answer else None

    def fill_mask(self, mask: np.ndarray) -> None:
        if self._forced:
            mask[:] = 0
            mask.view(np.uint32)[self._forced[0] // 32] = 1 << self._forced[0] % 32
        elif self._answer:
            allowed = self._thought.mask() if self._thought else np.zeros_like(self._rules.end_mask)
            if self._may_answer:
                allowed |= self._answer.mask()
                if self._answer.complete and not self._answer.failure:
                    allowed |= self._rules.end_mask
            mask &= allowed

    def advance(self, token: int) -> None:
        self._generated += 1
        if token in self._rules.ends and not self._forced:  # with ignore_eos, more may follow
            return
        if self._parser and (self._thought or self._rules.budget is not None):
            self._parser.feed(self._detokenizer.add(token))
            self._parser.content.clear()
            self._parser.reasoning.clear()
        if self._forced:
            self._forced.pop(0)
        elif self._answer:
            self._advance_grammars(self._answer, token)
        self._check_budget()

    def _advance_grammars(self, answer: Cursor, token: int) -> None:
        if not (self._thought and self._parser and self._thought.advance(token)):
            self._thought, self._may_answer = None, True
            answer.advance(token)
        elif self._parser.phase is Phase.UNDECIDED:  # part of a start marker, which the answer may begin with too
            self._may_answer = self._may_answer and answer.advance(token)
        else:
            answer.restart()
            self._may_answer = self._thought.complete

    def _check_budget(self) -> None:
        parser, budget, format = self._parser, self._rules.budget, self._rules.parsing.reasoning
        if not (parser and format) or budget is None or self._forced:
            return
        if parser.phase is Phase.REASONING and self._generated >= budget:
            begun = parser.undecided_text  # the model may be part of the way through the marker
            end = next((end.removeprefix(begun) for end in format.ends if end.startswith(begun)), format.ends[0])
            self._forced = self._rules.spell(end + format.bridge)
            self._thought, self._may_answer = None, True
