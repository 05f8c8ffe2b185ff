"""The one way from a chat or a prompt to its output, shared by HTTP, batch files, the command line and `LLM`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from jaxinfer_convert import locate

from jaxinfer.engine.options import EngineOptions
from jaxinfer.sampling import SamplingParams, prepare
from jaxinfer.text.builder import RequestBuilder
from jaxinfer.text.chat.images import ImageReader
from jaxinfer.text.checks import expect, token_ids, unicode
from jaxinfer.text.choice import ChoiceSpec
from jaxinfer.text.job import Job, Waker
from jaxinfer.text.model import TextModel
from jaxinfer.text.options import TextOptions
from jaxinfer.text.pause import Pause, no_pause
from jaxinfer.text.pooling.pooler import Pooler
from jaxinfer.text.pooling.prompts import Limits, PromptEncoder
from jaxinfer.text.pooling.recipe import Recipe
from jaxinfer.text.requests import ChatRequest, CompletionRequest
from jaxinfer.text.tokenizer import NoTokenizer

if TYPE_CHECKING:
    from jaxinfer.engine.engine import Engine
    from jaxinfer.parallel.hosts import Leader

__all__ = ["Job", "Pipeline"]


class Pipeline:
    """Thread-safe. Every method but `close` may be slow and raise InvalidRequest: call them off the event loop."""

    folder: Path  # of the config and the tokenizer, after `load`

    def __init__(
        self, engine: Engine, model: TextModel, defaults: SamplingParams | None = None, recipe: Recipe | None = None
    ) -> None:
        self.engine, self.model = engine, model
        self.defaults = (defaults or SamplingParams()).with_defaults(model.defaults)
        self.chat_template = model.default_template.source if model.default_template else None
        self.has_vision = engine.config.vision is not None
        self.builder = RequestBuilder(
            model, self.defaults, engine.vocab_size, engine.max_model_len, ImageReader(engine.config)
        )
        self.recipe = recipe or Recipe()
        self.commit: str | None = None  # of a model from the hub
        self._waker = Waker()

    @classmethod
    def load(
        cls,
        model: str | PathLike[str],
        options: EngineOptions | None = None,
        text_options: TextOptions | None = None,
        defaults: SamplingParams | None = None,
        progress: bool = False,
        leader: Leader | None = None,
        **extras: Any,
    ) -> Self:
        """Fetch the model if need be and start its engine, which is not yet warmed up. `extras` go to `Engine.load`."""
        options = options or EngineOptions()
        files = locate(model, options.revision, options.base_model)
        text = TextModel.load(files.folder, text_options or TextOptions())
        if drafter := options.draft_checkpoint:
            text.check_drafter(drafter, locate(drafter).folder)
        # JAX takes seconds to import, so not before the folder is checked.
        from jaxinfer.engine import preflight
        from jaxinfer.engine.engine import Engine
        from jaxinfer.models import read_config

        # A default that the vocabulary cannot honour would fail every request.
        vocabulary = text.tokenizer if text.has_tokenizer else None
        defaults = (defaults or SamplingParams()).with_defaults(text.defaults)
        prepare(defaults, 0, read_config(files.folder, own_head=False).vocab_size, text.end_ids, vocabulary)

        if leader:
            from jaxinfer.engine.lockstep import lead_download

            files = lead_download(leader, files, options, progress)
        else:
            preflight.check_download(files, options)
            files.download(progress)
        extras |= {"vocabulary": vocabulary, "end_ids": text.end_ids, "progress": progress, "leader": leader}
        pipeline = cls(Engine.load(files, options, **extras), text, defaults, Recipe.read(files.folder, files.name))
        pipeline.commit = files.commit
        pipeline.folder = files.folder.absolute()
        return pipeline

    def chat(self, request: ChatRequest) -> Job:
        return self.start(self.builder.chat(request))

    def complete(self, request: CompletionRequest) -> Job:
        return self.start(self.builder.completion(request))

    def start(self, specs: Sequence[ChoiceSpec], background: bool = False) -> Job:
        """Run the choices of any number of requests as one job. In the `background`, it gives way to all others."""
        if background:
            specs = [replace(spec, request=replace(spec.request, background=True)) for spec in specs]
        return Job(self.engine, specs, self._waker)

    def pooler(self, limits: Limits, pause: Pause = no_pause) -> Pooler:
        """Prepares one request for embeddings or scores."""
        encoder = PromptEncoder(self.model, self.engine.max_model_len, self.engine.vocab_size, limits, pause)
        return Pooler(self.engine.config, self.recipe, self.model.tokenizer, encoder)

    def render(self, request: ChatRequest, pause: Pause = no_pause) -> str:
        """The text that `chat` would tokenize."""
        return self.builder.render(request, pause)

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
