"""The one way from a chat or a prompt to its output, shared by HTTP, batch files, the command line and `LLM`."""

from __future__ import annotations

from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Self

from jaxinfer_convert import resolve

from jaxinfer.engine.options import EngineOptions
from jaxinfer.sampling import SamplingParams, prepare
from jaxinfer.text.checks import expect, token_ids, unicode
from jaxinfer.text.choice import Plan
from jaxinfer.text.job import Job, Waker
from jaxinfer.text.model import TextModel
from jaxinfer.text.options import TextOptions
from jaxinfer.text.planner import Planner
from jaxinfer.text.requests import ChatRequest, CompletionRequest
from jaxinfer.text.tokenizer import NoTokenizer

if TYPE_CHECKING:
    from jaxinfer.engine.engine import Engine

__all__ = ["Job", "Pipeline"]


class Pipeline:
    """Thread-safe. Every method but `close` may be slow and raise InvalidRequest: call them off the event loop."""

    def __init__(self, engine: Engine, model: TextModel, defaults: SamplingParams | None = None) -> None:
        self.engine, self.model = engine, model
        self.defaults = (defaults or SamplingParams()).with_defaults(model.defaults)
        self.chat_template = model.default_template.source if model.default_template else None
        self.has_vision = engine.config.vision is not None
        self.planner = Planner(model, self.defaults, engine.vocab_size, engine.max_model_len, engine.config.vision)
        self._waker = Waker()

    @classmethod
    def load(
        cls,
        model: str | PathLike[str],
        options: EngineOptions | None = None,
        text_options: TextOptions | None = None,
        defaults: SamplingParams | None = None,
        progress: bool = False,
        **extras: Any,
    ) -> Self:
        """Fetch the model if need be and start its engine, which is not yet warmed up. `extras` go to `Engine.load`."""
        folder = resolve(model, progress)
        text = TextModel.load(folder, text_options or TextOptions())
        from jaxinfer.engine.engine import Engine  # JAX takes seconds to import, so not before the folder is checked

        vocabulary = text.tokenizer if text.has_tokenizer else None
        engine = Engine.load(
            folder, options or EngineOptions(), vocabulary=vocabulary, end_ids=text.end_ids, progress=progress, **extras
        )
        pipeline = cls(engine, text, defaults)
        try:  # a default that the vocabulary cannot honour would fail every request
            prepare(pipeline.defaults, 0, engine.vocab_size, text.end_ids, vocabulary)
        except ValueError:
            engine.close()
            raise
        return pipeline

    def chat(self, request: ChatRequest) -> Job:
        return self.start(self.planner.chat(request))

    def complete(self, request: CompletionRequest) -> Job:
        return self.start(self.planner.completion(request))

    def start(self, plans: Sequence[Plan]) -> Job:
        """Run the plans of any number of requests as one job."""
        return Job(self.engine, plans, self._waker)

    def render(self, request: ChatRequest) -> str:
        """The text that `chat` would tokenize."""
        return self.planner.render(request)

    def tokenize(self, text: str, add_special: bool = False, parse_special: bool = True) -> list[int]:
        return self.model.tokenizer.encode(unicode(expect(text, str, "content"), "content"), add_special, parse_special)

    def detokenize(self, tokens: Sequence[int]) -> str:
        """Special tokens are spelled out. An unknown id is refused."""
        if not self.model.has_tokenizer:
            raise NoTokenizer.refusal("text", "tokens")
        size = max(self.engine.vocab_size, self.model.tokenizer.size)
        return self.model.tokenizer.decode(token_ids(tokens, size, "tokens"))

    def token_bytes(self, token: int) -> bytes:
        return self.model.tokenizer.token_bytes(token)

    def close(self) -> None:
        self.engine.close()
