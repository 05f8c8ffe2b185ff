"""The Python front door."""

import difflib
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import fields, replace
from numbers import Integral
from os import PathLike
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np

from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import InvalidOption, InvalidRequest
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.adapters import Lora, names_for, with_adapters
from jaxinfer.text.builder import MAX_CHOICES, split_prompts
from jaxinfer.text.checks import expect, refuse
from jaxinfer.text.choice import ChoiceSpec
from jaxinfer.text.options import TextOptions
from jaxinfer.text.pipeline import Pipeline
from jaxinfer.text.pooling.prompts import Limits
from jaxinfer.text.requests import NOT_ON_THE_WIRE, ChatRequest, CompletionRequest, Json, Prompt
from jaxinfer.text.results import Delta, Result

if TYPE_CHECKING:
    from jaxinfer.engine.trace import Trace

Chat = Sequence[Json]
Params = SamplingParams | Sequence[SamplingParams] | None  # one for all the inputs, or one for each


class LLM:
    """A model on this machine's devices. Thread-safe: calls from several threads are batched together.

    `model` is a hub id or a folder. `options` are the fields of `EngineOptions` and `TextOptions`. Each shape is
    compiled when it is first used, unless `warm_up` has compiled them all. `logits_fn(logits, history, length)` is a
    pure JAX function that changes one row's logits before the sampler sees them. See docs/python.md.
    """

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        progress: bool | None = None,
        logits_fn: Callable[..., Any] | None = None,
        **options: Any,
    ) -> None:
        engine_names, text_names = _names(EngineOptions), _names(TextOptions)
        _check_keywords(options, engine_names + text_names, InvalidOption)
        self._name = str(model)
        self._progress = (sys.stderr.isatty() or "ipykernel" in sys.modules) if progress is None else progress
        self._pipeline = Pipeline.load(
            model,
            EngineOptions(**{name: options[name] for name in engine_names if name in options}),
            TextOptions(**{name: options[name] for name in text_names if name in options}),
            progress=self._progress,
            logits_fn=logits_fn,
        )
        # The engine's thread keeps the weights alive, so dropping the last reference must stop it. That takes a new
        # thread, since the garbage collector may run on the engine's own.
        self._finalizer = weakref.finalize(self, threading.Thread(target=self._pipeline.close).start)
        self._finalizer.atexit = False
        if logits_fn is not None:
            try:
                _check_logits_fn(logits_fn, self._pipeline.engine.vocab_size, self._pipeline.engine.max_model_len)
            except InvalidOption:
                self.close()
                raise

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, lora: Lora = None, **options: Any
    ) -> list[Result]:
        """Continue each prompt, which is text or token ids. The results are in order, `params.n` for each prompt.

        `options` are the other fields of `CompletionRequest`, such as `echo`, `regex` and `json_schema`.
        """
        _check_keywords(options, _COMPLETION_KEYWORDS, InvalidRequest)
        inputs = _listed(prompts)
        requests = [
            CompletionRequest(prompt=[prompt], params=own, **options)
            for prompt, own in zip(inputs, _each(params, len(inputs)), strict=True)
        ]
        return self._run([spec for request in requests for spec in self._pipeline.builder.completion(request)], lora)

    @overload
    def chat(self, messages: Chat, params: Params = None, *, lora: Lora = None, **options: Any) -> Result: ...
    @overload
    def chat(
        self, messages: Sequence[Chat], params: Params = None, *, lora: Lora = None, **options: Any
    ) -> list[Result]: ...
    def chat(
        self, messages: Chat | Sequence[Chat], params: Params = None, *, lora: Lora = None, **options: Any
    ) -> Result | list[Result]:
        """The assistant's next turn. A list of chats, or `params.n` above 1, gives a list.

        `options` are the other fields of `ChatRequest`, such as `tools`, `response_format` and `chat_template_kwargs`.
        """
        several = _starts_with(messages, list | tuple)
        chats = messages if several else [messages]
        pairs = zip(chats, _each(params, len(chats)), strict=True)
        results = self._run([spec for chat, own in pairs for spec in self._chat_choices(chat, own, options)], lora)
        return results if several or len(results) > 1 else results[0]

    def stream(
        self, messages: Chat | Prompt, params: SamplingParams | None = None, *, lora: Lora = None, **options: Any
    ) -> Generator[Delta]:
        """Like `chat`, or like `generate` if given a prompt, but piece by piece. Leaving the loop cancels the rest."""
        (params,) = _each(params, 1)
        if isinstance(messages, str | np.ndarray) or _starts_with(messages, Integral):
            _check_keywords(options, _COMPLETION_KEYWORDS, InvalidRequest)
            prompt: Any = messages
            specs = self._pipeline.builder.completion(CompletionRequest(prompt=prompt, params=params, **options))
        else:
            specs = self._chat_choices(messages, params, options)
        specs = with_adapters(specs, lora, self._pipeline.engine.adapters)

        def deltas() -> Generator[Delta]:  # a bad request has raised by now, but nothing runs until it is read
            yield from self._pipeline.start(specs)

        return deltas()

    def score(self, prompt: Prompt, continuations: Sequence[Prompt], *, lora: Lora = None) -> list[float]:
        """The log-probability of each continuation after `prompt`.

        Texts are joined and then tokenized, so a token that spans the join is counted as the continuation's.
        """
        builder = self._pipeline.builder
        context = builder.encode(prompt)
        wholes = []
        for continuation in expect(continuations, list, "continuations"):
            if isinstance(continuation, str) and isinstance(prompt, str):
                wholes.append(builder.encode(prompt + continuation))
            elif isinstance(continuation, str):
                raise refuse("continuations", "must be token ids when the prompt is")
            else:
                wholes.append(context + builder.encode(continuation))
        starts = [len(commonprefix([context, whole])) for whole in wholes]  # noqa: RUF071
        if 0 in starts:
            raise refuse("prompt", "must have a token that all continuations leave whole: a first token has no score")
        results = self.generate(wholes, SamplingParams(max_tokens=0, min_tokens=0, logprobs=0), lora=lora, echo=True)
        return [
            sum((entry.logprob or 0.0 for entry in (result.logprobs or [])[start:]), 0.0)
            for result, start in zip(results, starts, strict=True)
        ]

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        lora: str | None = None,
    ) -> np.ndarray:
        """Float32 [texts, width], pooled as the model's sentence-transformers files say.

        Without such files, a row is the last token's final state at unit length. `prompt_name` picks a prefix from
        those files, such as "query". `dimensions` keeps the first values. `truncate_prompt_tokens` keeps the first
        tokens of a longer text, and -1 as many as fit.
        """
        pooler = self._pipeline.pooler(Limits(truncate_prompt_tokens))
        return pooler.embeddings(_listed(texts), dimensions, prompt_name).having(lora=lora).run(self._pipeline.engine)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
        lora: str | None = None,
    ) -> np.ndarray:
        """Float32 [documents]: how relevant each is to `query`, from a reranker, a classifier or an embedding model."""
        pairs = [(query, document) for document in expect(documents, list, "documents")]
        pooler = self._pipeline.pooler(Limits(truncate_prompt_tokens))
        return pooler.relevance(pairs, instruction).having(lora=lora).run(self._pipeline.engine)

    def classify(
        self, texts: Prompt | Sequence[Prompt], *, truncate_prompt_tokens: int | None = None, lora: str | None = None
    ) -> np.ndarray:
        """Float32 [texts, labels]: the probabilities that a `...ForSequenceClassification` checkpoint gives."""
        pooler = self._pipeline.pooler(Limits(truncate_prompt_tokens))
        return pooler.classes(_listed(texts)).having(lora=lora).run(self._pipeline.engine)

    def logits(self, prompt: Prompt, *, lora: Lora = None) -> np.ndarray:
        """Float32 [tokens, vocabulary], through the engine's own forward path."""
        (name,) = names_for(1, lora, self._pipeline.engine.adapters)
        return self._pipeline.engine.logits(self._pipeline.builder.encode(prompt), lora=name)

    def trace(self, prompt: Prompt, *, lora: str | None = None) -> "Trace":
        """The hidden states after every layer, and each MoE layer's chosen experts and their weights."""
        return self._pipeline.engine.trace(self._pipeline.builder.encode(prompt), lora)

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` would give the model."""
        return self._pipeline.tokenize(text, add_special=True)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self._pipeline.detokenize(token_ids)

    @property
    def params(self) -> Any:
        """The Flax param tree."""
        return self._pipeline.engine.params

    def update_params(self, tree: Any) -> None:
        """Change the weights, once running requests have finished. No step is compiled again.

        `tree` is a model from `load_model` or its state, some arrays under a checkpoint's names, or a whole tree shaped
        like `params`. See docs/training.md.
        """
        self._pipeline.engine.update_params(tree)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the present weights, the config and the tokenizer to a new folder, which loads on any mesh."""
        from jaxinfer.models.convert import local_target, write_orbax

        target, engine = local_target(folder), self._pipeline.engine
        write_orbax(target, engine.canonical_tensors(), {}, self._pipeline.folder, engine.config, self._progress)

    def sleep(self) -> None:
        """Free the cache's memory for a trainer, once running requests have finished. The weights stay."""
        self._pipeline.engine.sleep()

    def wake(self) -> None:
        """Take that memory back, with an empty prefix cache. Nothing is compiled."""
        self._pipeline.engine.wake()

    def load_lora(self, name: str, path: str | PathLike[str], *, replace: bool = False) -> None:
        """Read a PEFT folder or hub id, which calls may then choose with `lora=name`. Nothing is compiled."""
        self._pipeline.engine.adapters.load(name, path, replace)

    def unload_lora(self, name: str) -> None:
        """Forget an adapter, and wait for the calls that use it."""
        self._pipeline.engine.unload_adapter(name)

    def warm_up(self) -> None:
        """Compile every shape now, so that no later call has to wait."""
        self._pipeline.engine.warm_up(progress=self._progress)

    def close(self) -> None:
        """Stop the engine and free the devices' memory."""
        self._finalizer.detach()
        self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LLM {self._name}: {self._pipeline.engine.summary if self._finalizer.alive else 'closed'}>"

    def _chat_choices(self, messages: Any, params: SamplingParams, options: Mapping[str, Any]) -> list[ChoiceSpec]:
        _check_keywords(options, _CHAT_KEYWORDS, InvalidRequest)
        return self._pipeline.builder.chat(ChatRequest(messages=messages, params=params, local_images=True, **options))

    def _run(self, specs: Sequence[ChoiceSpec], lora: Lora = None) -> list[Result]:
        """In turns, since the engine's queue is bounded. An interrupt cancels the job that is being read."""
        specs, results = with_adapters(specs, lora, self._pipeline.engine.adapters), []
        for start in range(0, len(specs), MAX_CHOICES):
            job = self._pipeline.start(specs[start : start + MAX_CHOICES])
            try:
                results += [replace(result, index=start + result.index) for result in job.results()]
            finally:
                job.cancel()
        return results


def _listed(prompts: Any) -> list[Any]:
    return [] if isinstance(prompts, list | tuple) and not prompts else split_prompts(prompts)


def _each(params: Params, count: int) -> Sequence[SamplingParams]:
    if not isinstance(params, list | tuple):
        return [SamplingParams() if params is None else params] * count  # type: ignore[list-item]
    if len(params) != count:
        raise refuse("params", f"has {len(params)} entries for {count} inputs; give one for each, or one for all")
    return params


def _starts_with(messages: Any, kind: Any) -> bool:
    return bool(expect(messages, list, "messages")) and isinstance(messages[0], kind)


def _check_logits_fn(function: Callable[..., Any], vocab_size: int, context: int) -> None:
    """Trace it once now, since a function that raises inside a step would stop the engine."""
    import jax

    row = [((1, vocab_size), np.float32), ((1, context), np.int32), ((1,), np.int32)]
    try:
        result = jax.eval_shape(jax.vmap(function), *(jax.ShapeDtypeStruct(*each) for each in row))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise InvalidOption(
            f"logits_fn(logits, history, length) must work under jax.jit, but raised {cause}"
        ) from error
    if getattr(result, "shape", None) != (1, vocab_size):
        found = jax.tree.map(lambda array: list(array.shape[1:]), result)
        raise InvalidOption(f"logits_fn must return one array of shape [{vocab_size}], not {found}")


def _names(record: type, *left_out: str) -> list[str]:
    return [field.name for field in fields(record) if field.name not in left_out]


_CHAT_KEYWORDS = _names(ChatRequest, "messages", *NOT_ON_THE_WIRE)
_COMPLETION_KEYWORDS = _names(CompletionRequest, "prompt", *NOT_ON_THE_WIRE)


def _check_keywords(given: Mapping[str, Any], known: Sequence[str], error: type[ValueError]) -> None:
    for name in given:
        if name in _names(SamplingParams):
            raise error(f"{name} is a sampling field; pass SamplingParams({name}=...) with each call")
        if name not in known:
            raise error(
                f"{name} is not an option here; use {', '.join(difflib.get_close_matches(name, known) or known)}"
            )
