"""What the engine asks, token by token, about a constrained choice. Nothing here raises."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.grammar.matcher import Grammar, Matcher
from jaxinfer.text.parsing.harmony import reply_parser
from jaxinfer.text.parsing.reply import Parsing, Phase
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tokenizer.incremental import Detokenizer


@dataclass(frozen=True)
class ConstraintSpec:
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
    """Leaves the reasoning free, closes it when the budget is spent, and holds the answer to its grammar.

    One thread at a time may use a constraint. Different constraints, even of one request, may run at once.
    """

    def __init__(self, spec: ConstraintSpec) -> None:
        self._spec = spec
        self._answer = Matcher(spec.answer) if spec.answer else None
        self._thought = Matcher(spec.thought) if spec.thought else None  # None once the answer has surely begun
        self._may_answer = self._thought is None or self._thought.complete
        self._forced: list[int] = []
        self._generated = 0
        self._parser = reply_parser(spec.parsing) if self._watching else None
        self._parsed: list[str] = []
        self._detokenizer = Detokenizer(spec.tokenizer, (), skipped=())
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
            allowed = self._thought.mask() if self._thought else np.zeros_like(self._spec.end_mask)
            if self._may_answer:
                allowed |= self._answer.mask()
                if self._answer.complete and not self._answer.failure:
                    allowed |= self._spec.end_mask
            mask &= allowed

    def advance(self, token: int) -> None:
        self._generated += 1
        if token in self._spec.ends and not self._forced:  # with ignore_eos, more may follow
            return
        if self._parser and self._watching:
            self._parsed.append(self._detokenizer.add(token))
            self._parser.feed(self._parsed[-1])
            self._parser.content.clear()
            self._parser.reasoning.clear()
        if self._forced:
            self._forced.pop(0)
        elif self._answer:
            self._advance_grammars(self._answer, token)
        self._check_budget()

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._answer, twin._thought = (matcher and matcher.copy() for matcher in (self._answer, self._thought))
        twin._forced, twin._detokenizer = list(self._forced), copy.copy(self._detokenizer)
        twin._parsed = list(self._parsed)
        if self._watching:  # a parser is a coroutine, so a new one reads the text again
            twin._parser = reply_parser(self._spec.parsing)
            twin._parser.feed("".join(self._parsed))
        return twin

    @property
    def _watching(self) -> bool:
        """Whether it still matters where the reasoning ends."""
        return self._thought is not None or self._spec.budget is not None

    def _advance_grammars(self, answer: Matcher, token: int) -> None:
        if not (self._thought and self._parser and self._thought.advance(token)):
            self._thought, self._may_answer = None, True
            answer.advance(token)
        elif self._parser.phase is Phase.UNDECIDED:  # part of a start marker, which the answer may begin with too
            self._may_answer = self._may_answer and answer.advance(token)
        else:
            answer.restart()
            self._may_answer = self._thought.complete

    def _check_budget(self) -> None:
        parser, budget, format = self._parser, self._spec.budget, self._spec.parsing.reasoning
        if not (parser and format) or budget is None or self._forced:
            return
        if parser.phase is Phase.REASONING and self._generated >= budget:
            begun = parser.undecided_text  # the model may be part of the way through the marker
            end = next((end.removeprefix(begun) for end in format.ends if end.startswith(begun)), format.ends[0])
            self._forced = self._spec.spell(end + format.bridge)
            self._thought, self._may_answer = None, True
