"""Works out which tokens a request's choices may draw: its grammar, its calls, its thinking budget and its bans."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from jaxinfer.engine.request import Constraint
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.bans import BanConstraint, Bans
from jaxinfer.text.chat.tools import ToolSet
from jaxinfer.text.checks import optional, refuse
from jaxinfer.text.grammar.output_format import OutputFormat
from jaxinfer.text.model import TextModel
from jaxinfer.text.parsing.calls import Tools
from jaxinfer.text.parsing.reply import Parsing
from jaxinfer.text.requests import ChatRequest
from jaxinfer.text.tokenizer import NoTokenizer

if TYPE_CHECKING:
    from jaxinfer.text.grammar.compiler import Compiler

log = logging.getLogger(__name__)


class Constraints(NamedTuple):
    new: Callable[[], Constraint | None]  # makes one choice's
    unenforced: tuple[str, ...] = ()


class ConstraintBuilder:
    def __init__(self, model: TextModel, vocab_size: int) -> None:
        self._model, self._vocab_size = model, vocab_size
        self._compiler: Compiler | None = None
        self._compiler_lock = threading.Lock()

    def read_budget(self, request: ChatRequest, output: OutputFormat | None) -> int | None:
        budget = optional(request.thinking_budget, int, "thinking_budget")
        if budget is not None and budget < 0:
            raise refuse("thinking_budget", f"must be 0 or more, not {budget}")
        if budget is not None and self._model.reasoning_format is None:
            raise refuse("thinking_budget", "needs a reasoning parser, and this model has none; see --reasoning-parser")
        if budget is not None and output and output.param == "structural_tag":
            raise refuse(output.param, "describes all the output, so it cannot be combined with a thinking budget")
        if budget is not None and output and output.whole:
            raise refuse("thinking_budget", "cannot be combined with a structural tag, which describes all the output")
        return budget

    def read_tools(self, toolset: ToolSet | None, output: OutputFormat | None) -> Tools | None:
        if not toolset:
            return None
        strict = frozenset(each.name for each in toolset.functions if each.strict)
        if output and toolset.required:
            raise refuse(output.param, "cannot be combined with a required or named tool_choice")
        if output and output.whole and toolset.restricted:
            raise refuse(output.param, "describes the calls itself, so it cannot go with allowed_tools")
        if output and strict and (output.whole or output.node["type"] != "json_schema"):
            raise refuse(
                output.param, "could spell a call, so it cannot go with strict tools; drop strict, or use JSON"
            )
        if self._model.tool_format:
            schemas, needs_marker = {each.name: each.schema for each in toolset.functions}, output and not output.whole
            constrained = bool(toolset.required or toolset.restricted or strict or needs_marker)
            return Tools(self._model.tool_format, schemas, toolset.parallel, strict, bool(needs_marker), constrained)
        if toolset.required or strict:
            raise refuse("tools", "cannot be required or strict while --tool-call-parser is none")
        return None

    def build(
        self,
        params: SamplingParams,
        output: OutputFormat | None,
        calls: ToolSet | None,
        parsing: Parsing,
        budget: int | None,
    ) -> Constraints:
        grammar = self._grammar(params, output, calls, parsing, budget)
        if not (params.bad_words or params.allowed_token_ids):
            return grammar
        bans = Bans(params, self._model.tokenizer, self._vocab_size)
        return grammar._replace(new=lambda: BanConstraint(bans, grammar.new()))

    def _grammar(
        self,
        params: SamplingParams,
        output: OutputFormat | None,
        calls: ToolSet | None,
        parsing: Parsing,
        budget: int | None,
    ) -> Constraints:
        if not (output or calls or budget is not None):
            return Constraints(lambda: None)
        if not self._model.has_tokenizer:
            raise NoTokenizer.refusal("constrained output", output.param if output else "tools")
        from jaxinfer.text.grammar.compiler import Compiler

        with self._compiler_lock:  # indexing the vocabulary takes a moment, so the first request that needs it pays
            self._compiler = self._compiler or Compiler(self._model.tokenizer, self._vocab_size, self._model.end_ids)
        new, unenforced = self._compiler.prepare(output, calls, parsing, budget, params.stop_token_ids)
        for keyword in unenforced:
            _log_unenforced(keyword[:64])
        return Constraints(new, unenforced)


@lru_cache(1024)
def _log_unenforced(keyword: str) -> None:
    """Once for each."""
    log.warning(
        "a schema's %r cannot be enforced in full, so output may break it; `strict` refuses such a schema", keyword
    )
