"""Checks a request and works out, for each of its choices, what the engine must run and how to read the output."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

from jaxinfer.engine.request import Request
from jaxinfer.errors import InvalidRequest
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.chat.images import ImageReader
from jaxinfer.text.chat.messages import read_conversation
from jaxinfer.text.chat.prompt import ChatPrompt, encode_chat, render_chat
from jaxinfer.text.chat.tools import read_toolset
from jaxinfer.text.checks import optional, refuse, token_ids, unicode
from jaxinfer.text.choice import ChoiceSpec, Decoding
from jaxinfer.text.constraints import ConstraintBuilder, Constraints
from jaxinfer.text.grammar.output_format import OutputFormat, read_output_format
from jaxinfer.text.infill import Infill
from jaxinfer.text.model import TextModel
from jaxinfer.text.parsing.formats import HARMONY_STOPS, MESSAGE
from jaxinfer.text.parsing.markers import Markers
from jaxinfer.text.parsing.reply import Parsing
from jaxinfer.text.pause import Pause, no_pause
from jaxinfer.text.prompts import Truncation, echo_of, split_prompts
from jaxinfer.text.requests import ChatRequest, CompletionRequest, GenerationRequest
from jaxinfer.text.stop_patterns import PatternFinder, StopPatterns
from jaxinfer.text.tokenizer import NoTokenizer

R = TypeVar("R", bound=GenerationRequest)
T = TypeVar("T")

MAX_CHOICES = 4096  # prompts times n


class RequestBuilder:
    def __init__(
        self, model: TextModel, defaults: SamplingParams, vocab_size: int, context: int, images: ImageReader
    ) -> None:
        self._model, self._defaults = model, defaults
        self._vocab_size, self._context, self._images = vocab_size, context, images
        self._constraints = ConstraintBuilder(model, vocab_size)

    def render(self, request: ChatRequest, pause: Pause = no_pause) -> str:
        return _leniently(partial(self._render, pause=pause), request).text

    def count_tokens(self, request: ChatRequest, pause: Pause = no_pause) -> tuple[int, Mapping[str, str]]:
        """The whole prompt's length, even beyond the context, and the fields that had to be dropped."""

        def count(kept: ChatRequest) -> tuple[int, Mapping[str, str]]:
            prompt, add_special = self._render(kept, pause), bool(kept.add_special_tokens)
            read = partial(self._images.read, local=kept.local_images, pause=pause)
            tokens, _ = encode_chat(self._model, prompt, sys.maxsize, add_special, read)
            return len(tokens), kept.ignored

        return _leniently(count, request)

    def chat(self, request: ChatRequest, pause: Pause = no_pause) -> list[ChoiceSpec]:
        return _leniently(partial(self._chat, pause=pause), request)

    def completion(self, request: CompletionRequest, pause: Pause = no_pause) -> list[ChoiceSpec]:
        return _leniently(partial(self._completion, pause=pause), request)

    def encode(self, prompt: Any, add_special: bool = True, longest: int | None = None) -> list[int]:
        """A prompt that is plainly longer than `longest`, by default the context, is refused."""
        longest = longest or self._context
        if isinstance(prompt, str):
            return self._model.encode(prompt, longest, "prompt", add_special)
        if isinstance(prompt, Sequence) and len(prompt) > longest:
            raise self._model.too_long(longest, "prompt")
        return token_ids(prompt, self._vocab_size, "prompt")

    def infill(self, param: str) -> Infill:
        """If the model cannot fill in the middle, `param` is blamed."""
        if self._infill is None:
            raise refuse(param, "needs fill-in-the-middle tokens such as <|fim_prefix|>, which this model lacks")
        return self._infill

    @cached_property
    def _infill(self) -> Infill | None:
        return Infill.of(self._model.tokenizer, self._context)

    def _render(self, request: ChatRequest, pause: Pause) -> ChatPrompt:
        conversation = read_conversation(request, pause)
        toolset = read_toolset(conversation)
        return render_chat(self._model, request, conversation, toolset, self._images, pause)

    def _chat(self, request: ChatRequest, pause: Pause) -> list[ChoiceSpec]:
        model, params = self._model, request.params.with_defaults(self._defaults)
        if params.max_tokens == 0:
            raise refuse("max_tokens", "must be at least 1 in a chat")
        conversation = read_conversation(request, pause)
        toolset, output = read_toolset(conversation), read_output_format(request)
        budget = self._constraints.read_budget(request, output)
        prompt = render_chat(model, request, conversation, toolset, self._images, pause)
        pause()
        truncation, add_special = Truncation(request, params, self._context), bool(request.add_special_tokens)
        read = partial(self._images.read, local=request.local_images, pause=pause)
        whole, images = encode_chat(model, prompt, truncation.longest, add_special, read)
        tokens = truncation.apply(whole)
        if images and tokens is not whole:
            raise refuse("truncate_prompt_tokens", "cannot shorten a prompt that holds images")
        turn = "" if truncation.cuts_end and tokens is not whole else prompt.turn
        pause()

        tools = self._constraints.read_tools(toolset, output)
        calls = toolset if toolset and tools and tools.constrained else None
        parsing = Parsing(model.reasoning_format, tools, turn, request.separate_reasoning, trim=model.style.trim)
        if parsing.reasoning and not (request.include_reasoning or request.separate_reasoning):
            raise refuse("include_reasoning", "cannot be false while separate_reasoning is false")
        decoding = self._decoding(request, params, params.stop + model.style.stop)
        decoding = self._with_parser(decoding, parsing, output, constrained=bool(output or calls) or budget is not None)
        decoding = replace(
            decoding, stream_reasoning=request.stream_reasoning, include_reasoning=request.include_reasoning
        )
        constraints = self._constraints.build(params, output, calls, parsing, budget)
        return _choices(request, Request(tokens, params, images=tuple(images)), decoding, constraints, pause)

    def _completion(self, request: CompletionRequest, pause: Pause) -> list[ChoiceSpec]:
        params = request.params.with_defaults(self._defaults)
        request.check_token_limit(params)
        prompts = split_prompts(request.prompt)
        if len(prompts) * params.n > MAX_CHOICES:
            param = "n" if "n" in request.leniency.droppable else "prompt"
            raise refuse(param, f"asks for {len(prompts)} x {params.n} choices; the limit is {MAX_CHOICES}")
        if optional(request.suffix, str, "suffix"):
            params = self.infill("suffix").with_stops(params)
        decoding, output = self._decoding(request, params, params.stop), read_output_format(request)
        truncation, encoded = Truncation(request, params, self._context), []
        for prompt in prompts:
            whole = self._encode_completion(request, prompt, truncation.longest)
            tokens = truncation.apply(whole)
            if request.suffix and tokens is not whole:
                raise refuse("truncate_prompt_tokens", "cannot shorten a prompt with a suffix, whose markers must stay")
            encoded.append((prompt if tokens is whole else tokens, tokens))
            pause()
        constraints = self._constraints.build(params, output, None, Parsing(), None)
        score = request.echo and (params.logprobs is not None or params.max_tokens == 0)
        specs = []
        for prompt, tokens in encoded:
            own = replace(decoding, echo=echo_of(prompt, tokens, decoding)) if request.echo else decoding
            specs += _choices(request, Request(tokens, params, score_prompt=score), own, constraints, pause)
        return specs

    def _encode_completion(self, request: CompletionRequest, prompt: Any, longest: int) -> list[int]:
        add_special = request.add_special_tokens is not False
        if not request.suffix:
            return self.encode(prompt, add_special, longest)
        if request.echo:
            raise refuse("suffix", "cannot be combined with echo")
        prefix = prompt if isinstance(prompt, str) else self.encode(prompt)
        return self.infill("suffix").prompt(prefix, unicode(request.suffix, "suffix"), add_bos=add_special)

    def _decoding(self, request: GenerationRequest, params: SamplingParams, stops: tuple[str, ...]) -> Decoding:
        if (stops or params.stop_regex) and not self._model.has_tokenizer:
            raise NoTokenizer.refusal("a stop string", "stop" if stops else "stop_regex")
        special = self._model.tokenizer.special_ids if request.skip_special_tokens else frozenset()
        return Decoding(
            self._model.tokenizer,
            special,
            skipped=special,
            stops=Markers(stops) if stops else None,
            keep_stop=request.no_stop_trim,
            stop_rules=(partial(PatternFinder, StopPatterns(params.stop_regex)),) if params.stop_regex else (),
            logprobs=params.logprobs,
        )

    def _with_parser(
        self, decoding: Decoding, parsing: Parsing, output: OutputFormat | None, constrained: bool
    ) -> Decoding:
        """Special tokens that are markers go to the parser, and are skipped only after it."""
        if not (parsing.reasoning or parsing.tools or parsing.trim):
            return decoding
        reasoning = " ".join(parsing.reasoning.markers) if parsing.reasoning else ""
        markers = " ".join([reasoning, *(parsing.tools.format.markers if parsing.tools else ())])
        markers += "".join(HARMONY_STOPS) if MESSAGE in markers else ""
        shown = {token: text for text, token in self._model.tokenizer.special.items() if text in markers}
        skipped = [text for token, text in shown.items() if token in decoding.special]
        erased = [text for text in skipped if parsing.separate or text not in reasoning]
        if output and not output.whole:  # taking anything out of the answer could break its format
            erased = []
        special = () if constrained else tuple(shown.values())  # a grammar sees only text, and the parser must agree
        parsing = replace(parsing, special=special, erased=tuple(erased))
        return replace(decoding, parsing=parsing, skipped=decoding.special.difference(shown), marker_tokens=shown)


def _leniently(build: Callable[[R], T], request: R) -> T:
    """Try again without each field that is at fault and may be dropped."""
    while True:
        try:
            return build(request)
        except InvalidRequest as error:
            if error.param is None or error.param not in request.leniency.droppable:
                raise
            request = request.dropping(error.param, str(error))


def _choices(
    request: GenerationRequest, first: Request, decoding: Decoding, constraints: Constraints, pause: Pause
) -> list[ChoiceSpec]:
    params = first.params
    first = replace(first, priority=int(request.priority or 0), cache_salt=request.cache_salt or None)
    if params.prompt_logprobs is not None:  # the engine has one number of alternatives for the prompt and the output
        alternatives = max(params.logprobs or 0, params.prompt_logprobs)
        first = replace(first, params=params.replace(logprobs=alternatives), score_prompt=True)
    specs = []
    for choice in range(params.n):
        pause()
        own = replace(first, choice=choice, constraint=constraints.new())
        specs.append(ChoiceSpec(own, decoding, constraints.unenforced, request.ignored))
    return specs
