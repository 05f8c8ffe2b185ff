"""Compiles a request's grammars while its caller waits, so that the engine never does."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.bans import token_mask
from jaxinfer.text.chat.tools import Function, ToolSet
from jaxinfer.text.grammar.calls import Calls
from jaxinfer.text.grammar.constraint import ConstraintSpec, OutputConstraint
from jaxinfer.text.grammar.lark import BLANKS, Lark, either
from jaxinfer.text.grammar.matcher import Grammar, unenforceable
from jaxinfer.text.grammar.output_format import OutputFormat, check_size
from jaxinfer.text.grammar.structural import Structure
from jaxinfer.text.parsing.formats import CHANNEL, CONSTRAIN, MESSAGE, ReasoningFormat, ToolFormat
from jaxinfer.text.parsing.harmony import open_header
from jaxinfer.text.parsing.reply import Parsing, Phase
from jaxinfer.text.tokenizer import Tokenizer

_CACHED_GRAMMARS = 32
_DEEP_STACK = 256 << 20  # address space, most of it never touched
_STACK_SIZE_LOCK = threading.Lock()  # the size of new threads' stacks is one setting for the process


class _Vocabulary:
    """llguidance's view of the tokens.

    Special tokens are shown as plain text, so that a grammar need not know how a marker is tokenized; each grammar's
    `usable` mask then hides the rest. End tokens are our business too, so llguidance gets a dummy past the last id.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: frozenset[int]) -> None:
        self.tokens = [b"" if token in ends else tokenizer.token_bytes(token) for token in range(size)]
        self.tokens = [b"" if piece.startswith(b"\xff") else piece for piece in self.tokens] + [b"\xff<end>"]
        self.eos_token_id = size
        self.special_token_ids = [size]

    def __call__(self, text: bytes) -> list[int]:
        return []  # asked for only to force a tokenization, which our grammars turn off


class Compiler:
    """Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, end_ids
        vocabulary = _Vocabulary(tokenizer, vocab_size, end_ids)
        self._index = LLTokenizer(TokenizerWrapper(vocabulary))
        spelled = {token for token, piece in enumerate(vocabulary.tokens[:-1]) if piece}
        self._ordinary = self._mask(spelled - tokenizer.special_ids)
        self._matcher = lru_cache(_CACHED_GRAMMARS)(self._new_matcher)

    def prepare(
        self,
        output: OutputFormat | None,
        calls: ToolSet | None,
        parsing: Parsing,
        budget: int | None,
        stop_ids: Sequence[int],
    ) -> tuple[Callable[[], OutputConstraint], tuple[str, ...]]:
        """Returns what makes each choice's constraint, and the schemas' keywords that it does not enforce.

        Given both, the answer fits the output format or is calls.
        """
        lark = Lark(output.param if output else "tools")
        answer = _on_a_deep_stack(partial(self._answer, lark, output, calls, parsing)) if output or calls else None
        thought = None
        if answer and parsing.reasoning and not (output and output.whole):
            thought = self._thought(parsing.reasoning, parsing.opening()[0])
        ends = self._end_ids | (self._tokenizer.special_ids & set(stop_ids))
        spec = ConstraintSpec(
            self._tokenizer, answer, thought, parsing, budget, self._index.greedy_tokenize, ends, self._mask(ends)
        )
        return partial(OutputConstraint, spec), tuple(dict.fromkeys(lark.unenforced))

    def _answer(self, lark: Lark, output: OutputFormat | None, toolset: ToolSet | None, parsing: Parsing) -> Grammar:
        options = [self._formatted(lark, output, parsing)] if output else []
        if toolset:
            calls = self._calls(lark, toolset, parsing)
            options.append(
                calls.required(needs_marker=bool(output)) if output or toolset.required else calls.optional()
            )
        return self._compile(lark, either(options))

    def _formatted(self, lark: Lark, output: OutputFormat, parsing: Parsing) -> str:
        header = ""
        if (
            parsing.reasoning
            and parsing.reasoning.harmony
            and not output.whole
            and "final" not in (open_header(parsing.turn) or "")
        ):
            header = f"{lark.literal(CHANNEL + 'final')} {lark.literal(f' {CONSTRAIN}json')}? {lark.literal(MESSAGE)}"
        return f"{header} {Structure(lark, output.strict).chain([output.node], follow='')}"

    def _calls(self, lark: Lark, toolset: ToolSet, parsing: Parsing) -> Calls:
        assert parsing.tools
        format = parsing.tools.format
        check_size((each.schema for each in toolset.functions if each.strict or toolset.required), "tools")
        functions = [
            each if each.strict else self._loosened(lark, each, format, toolset.required) for each in toolset.functions
        ]
        return Calls(lark, format, functions, toolset.parallel)

    def _loosened(self, lark: Lark, function: Function, format: ToolFormat, required: bool) -> Function:
        """A function that is not strict keeps its schema only in a required call, and if it can be enforced."""
        if required:
            try:
                trial = Lark("tools")
                if not LLMatcher.validate_grammar(trial.source(Calls(trial, format, [function], False).required())):
                    return function
            except InvalidRequest:
                pass
            lark.unenforced.append("parameters")
        return replace(function, schema={"type": "object"})

    def _thought(self, format: ReasoningFormat, phase: Phase) -> Grammar | None:
        if phase is Phase.ANSWER:
            return None
        lark = Lark("reasoning")
        lark.literals += format.markers
        after = lark.literal(format.bridge) if format.bridge else BLANKS
        if format.wrapper:
            after += f" ({lark.literal(format.wrapper[0])} {BLANKS})?"
        block = f"{lark.text_until(format.ends)} {after}"
        start = either(map(lark.literal, format.starts))
        return self._compile(lark, block if phase is Phase.REASONING else f"({start} {block})?")

    def _compile(self, lark: Lark, start: str) -> Grammar:
        matcher, lock = self._matcher(lark.source(start), lark.param)
        literals = "\0".join(lark.literals)
        spelled = self._mask(token for text, token in self._tokenizer.special.items() if text in literals)
        return Grammar(matcher, lock, self._ordinary | spelled, lark.param)

    def _new_matcher(self, source: str, param: str) -> tuple[LLMatcher, threading.Lock]:
        matcher = LLMatcher(self._index, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        trial = matcher.deep_copy()
        trial.compute_bitmask()  # some grammars fail only here, and it is better now than after a 200
        if trial.is_error():
            raise unenforceable(param, trial.get_error())
        return matcher, threading.Lock()

    def _mask(self, tokens: Iterable[int]) -> np.ndarray:
        return token_mask(tokens, self._vocab_size)


def _on_a_deep_stack(build: Callable[[], Grammar]) -> Grammar:
    """llguidance recurses along `$ref`s, and a long chain of them would overflow a usual stack and end the process."""
    with ThreadPoolExecutor(1) as thread:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(_DEEP_STACK)
            try:
                grammar = thread.submit(build)
            finally:
                threading.stack_size(usual)
        return grammar.result()
