"""Checks a request and works out, for each of its choices, what the engine must run and how to read the output."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from jaxinfer.engine.request import Constraint, Image, Request
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.chat.prompt import encode_chat, render_chat
from jaxinfer.text.chat.tools import Offer, read_offer
from jaxinfer.text.checks import optional, refuse, token_ids
from jaxinfer.text.choice import Decoding, Echo, Plan
from jaxinfer.text.grammar.demand import Demand, read_demand
from jaxinfer.text.model import TextModel
from jaxinfer.text.parsing.calls import Tools
from jaxinfer.text.parsing.markers import Markers
from jaxinfer.text.parsing.reply import Parsing
from jaxinfer.text.requests import ChatRequest, CompletionRequest, Generation
from jaxinfer.text.tokenizer import NoTokenizer
from jaxinfer.text.tokenizer.incremental import Detokenizer

if TYPE_CHECKING:
    from jaxinfer.layers.config import VisionConfig
    from jaxinfer.text.grammar.compiler import Compiler

MAX_CHOICES = 4096  # prompts times n

NewConstraint = Callable[[], Constraint | None]


class Planner:
    def __init__(
        self, model: TextModel, defaults: SamplingParams, vocab_size: int, context: int, vision: VisionConfig | None
    ) -> None:
        self._model, self._defaults = model, defaults
        self._vocab_size, self._context, self._vision = vocab_size, context, vision
        self._compiler: Compiler | None = None
        self._compiler_lock = threading.Lock()

    def render(self, request: ChatRequest) -> str:
        return render_chat(self._model, request, read_offer(request), self._vision is not None).text

    def chat(self, request: ChatRequest) -> list[Plan]:
        model, params = self._model, request.params.with_defaults(self._defaults)
        if params.max_tokens == 0:
            raise refuse("max_tokens", "must be at least 1 in a chat")
        offer, demand = read_offer(request), read_demand(request)
        budget = self._read_budget(request, demand)
        prompt = render_chat(model, request, offer, self._vision is not None)
        tokens, images = encode_chat(model, prompt, self._context, self._vision, request.local_images)

        tools = self._tools(offer, demand)
        parsing = Parsing(model.reasoning_format, tools, prompt.turn, request.separate_reasoning, trim=model.style.trim)
        decoding = self._with_parser(self._decoding(request, params.stop + model.style.stop), parsing, demand)
        decoding = replace(decoding, stream_reasoning=request.stream_reasoning)
        calls = offer if offer and tools and (offer.required or tools.strict or tools.needs_marker) else None
        constraint = self._constraint(params, demand, calls, parsing, budget)
        return self._plans(tokens, params, decoding, constraint, images=images)

    def completion(self, request: CompletionRequest) -> list[Plan]:
        params = request.params.with_defaults(self._defaults)
        if params.max_tokens == 0 and not request.echo:
            raise refuse("max_tokens", "must be at least 1, unless echo is set")
        prompts = split_prompts(request.prompt)
        if len(prompts) * params.n > MAX_CHOICES:
            raise refuse("prompt", f"asks for {len(prompts)} x {params.n} choices; the limit is {MAX_CHOICES}")
        decoding, demand = self._decoding(request, params.stop), read_demand(request)
        encoded = [self.encode(prompt) for prompt in prompts]
        constraint = self._constraint(params, demand, None, Parsing(), None)
        score = request.echo and (params.logprobs is not None or params.max_tokens == 0)
        plans = []
        for prompt, tokens in zip(prompts, encoded, strict=True):
            own = replace(decoding, echo=self._echo(prompt, tokens, decoding)) if request.echo else decoding
            plans += self._plans(tokens, params, own, constraint, score_prompt=score)
        return plans

    def encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return self._model.encode(prompt, self._context, "prompt", add_special=True)
        if isinstance(prompt, Sequence) and len(prompt) > self._context:
            raise self._model.too_long(self._context, "prompt")
        return token_ids(prompt, self._vocab_size, "prompt")

    @staticmethod
    def _plans(
        tokens: list[int],
        params: SamplingParams,
        decoding: Decoding,
        constraint: NewConstraint,
        score_prompt: bool = False,
        images: tuple[Image, ...] = (),
    ) -> list[Plan]:
        requests = (Request(tokens, params, choice, constraint(), score_prompt, images) for choice in range(params.n))
        return [Plan(request, decoding) for request in requests]

    def _decoding(self, request: Generation, stops: tuple[str, ...]) -> Decoding:
        if stops and not self._model.has_tokenizer:
            raise NoTokenizer.refusal("a stop string", "stop")
        special = self._model.tokenizer.special_ids if request.skip_special_tokens else frozenset()
        return Decoding(
            self._model.tokenizer, special, special, Markers(stops) if stops else None, request.no_stop_trim
        )

    def _with_parser(self, decoding: Decoding, parsing: Parsing, demand: Demand | None) -> Decoding:
        """Special tokens that are markers go to the parser, and are skipped only after it."""
        if not (parsing.reasoning or parsing.tools or parsing.trim):
            return decoding
        reasoning = " ".join(parsing.reasoning.markers) if parsing.reasoning else ""
        markers = " ".join([reasoning, *(parsing.tools.format.markers if parsing.tools else ())])
        special = self._model.tokenizer.special
        shown = {text: token for text, token in special.items() if token in decoding.special and text in markers}
        erased = [text for text in shown if parsing.separate or text not in reasoning]
        if demand and not demand.whole:  # its grammar allows special tokens only in calls, so others were spelled out
            erased = []
        parsing = replace(parsing, erased=tuple(erased))
        return replace(decoding, parsing=parsing, skipped=decoding.special - set(shown.values()))

    def _echo(self, prompt: Any, tokens: list[int], decoding: Decoding) -> Echo:
        tokenizer, skipped = self._model.tokenizer, decoding.special
        if isinstance(prompt, str):  # it comes back as it was written
            skipped = frozenset(token for text, token in tokenizer.special.items() if text not in prompt)
        detokenizer, pieces, offsets = Detokenizer(tokenizer, (), skipped), [], [0]
        for token in tokens:
            pieces.append(detokenizer.add(token))
            offsets.append(offsets[-1] + len(pieces[-1]))
        text = prompt if isinstance(prompt, str) else "".join(pieces)
        return Echo(text, [min(offset, len(text)) for offset in offsets[:-1]])

    def _read_budget(self, request: ChatRequest, demand: Demand | None) -> int | None:
        budget = optional(request.thinking_budget, int, "thinking_budget")
        if budget is not None and budget < 0:
            raise refuse("thinking_budget", f"must be 0 or more, not {budget}")
        if budget is not None and self._model.reasoning_format is None:
            raise refuse("thinking_budget", "needs a reasoning parser, and this model has none; see --reasoning-parser")
        if budget is not None and demand and demand.whole:
            raise refuse("thinking_budget", "cannot be combined with a structural tag, which describes all the output")
        return budget

    def _tools(self, offer: Offer | None, demand: Demand | None) -> Tools | None:
        if not offer:
            return None
        strict = frozenset(each.name for each in offer.functions if each.strict)
        if demand and offer.required:
            raise refuse(demand.param, "cannot be combined with a required or named tool_choice")
        if demand and strict and (demand.whole or demand.node["type"] != "json_schema"):
            raise refuse(
                demand.param, "could spell a call, so it cannot go with strict tools; drop strict, or use JSON"
            )
        if self._model.tool_format:
            schemas, needs_marker = {each.name: each.schema for each in offer.functions}, demand and not demand.whole
            return Tools(self._model.tool_format, schemas, offer.parallel, strict, bool(needs_marker))
        if offer.required or strict:
            raise refuse("tools", "cannot be required or strict while --tool-call-parser is none")
        return None

    def _constraint(
        self, params: SamplingParams, demand: Demand | None, calls: Offer | None, parsing: Parsing, budget: int | None
    ) -> NewConstraint:
        if not (demand or calls or budget is not None):
            return lambda: None
        if not self._model.has_tokenizer:
            raise NoTokenizer.refusal("constrained output", demand.param if demand else "tools")
        from jaxinfer.text.grammar.compiler import Compiler

        with self._compiler_lock:  # indexing the vocabulary takes a moment, so the first request that needs it pays
            self._compiler = self._compiler or Compiler(self._model.tokenizer, self._vocab_size, self._model.end_ids)
        return self._compiler.prepare(demand, calls, parsing, budget, params.stop_token_ids)


def split_prompts(given: Any) -> list[Any]:
    """A string, a list of ids, or a list of either, as a list of prompts."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str):
        return [given]
    if not isinstance(given, list | tuple) or not given:
        raise refuse("prompt", "must be a string, a list of token ids, or a list of either, and not empty")
    several = isinstance(given[0], str | list | tuple) or getattr(given[0], "ndim", 0) > 0
    return list(given) if several else [given]
