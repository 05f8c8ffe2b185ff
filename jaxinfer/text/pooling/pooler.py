"""Checks a request for embeddings or scores, and works out what the engine must read and how to finish its vectors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxinfer.engine.request import MAX_LABELS, Pooling, Request
from jaxinfer.errors import InvalidRequest
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.checks import brief, expect, optional, refuse, token_ids
from jaxinfer.text.pooling.prompts import PromptEncoder
from jaxinfer.text.pooling.recipe import Recipe
from jaxinfer.text.pooling.task import PoolingTask
from jaxinfer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jaxinfer.layers.config import ModelConfig

Pairs = Sequence[tuple[str, str]]  # each is a query and a document

_NO_TOKENS = SamplingParams(max_tokens=0)


class Pooler:
    """For one request. An input is a text or token ids."""

    def __init__(self, config: ModelConfig, recipe: Recipe, tokenizer: Tokenizer, encoder: PromptEncoder) -> None:
        self._config, self._recipe, self._tokenizer, self._encoder = config, recipe, tokenizer, encoder

    def embeddings(
        self, inputs: Sequence[Any], dimensions: int | None = None, prompt_name: str | None = None
    ) -> PoolingTask:
        """[inputs, dimensions]."""
        width = self._embedding_width()
        if optional(dimensions, int, "dimensions") is not None and dimensions not in range(1, width + 1):
            raise refuse("dimensions", f"must be from 1 to {width}, not {dimensions}")
        prefix = self._prefix(self._recipe.default_prompt if prompt_name is None else prompt_name)
        if prompt_name is not None and not all(isinstance(each, str) for each in inputs):
            raise refuse("prompt_name", "is for texts, and cannot go with token ids")
        if any(isinstance(each, str) and not each for each in inputs):
            raise refuse("input", "holds an empty text; give at least one token")

        def finish(vectors: np.ndarray) -> np.ndarray:
            kept = vectors[:, :dimensions]
            return _unit(kept) if self._recipe.normalize else kept

        return PoolingTask([self._embedding(each, prefix, "input") for each in inputs], width, finish)

    def relevance(self, pairs: Pairs, instruction: str | None = None) -> PoolingTask:
        """[pairs]."""
        for query, document in pairs:
            expect(query, str, "query")
            expect(document, str, "documents")
        optional(instruction, str, "instruction")
        if self._config.labels:
            return self._last_class(pairs, instruction)
        if self._recipe.yes_or_no:
            return self._verdicts(pairs, instruction)
        if self._recipe.embeds or not self._config.generates:
            return self._cosines(pairs, instruction)
        raise InvalidRequest(
            "this model was not trained to score pairs; use an embedding model, a classifier, "
            "or a Qwen3-Reranker with 'reranker' in its name",
            "model",
        )

    def classes(self, inputs: Iterable[Any], param: str = "input") -> PoolingTask:
        """[inputs, labels]: a classifier's probabilities."""
        if not (labels := self._config.labels):
            raise InvalidRequest("this model is no classifier; use a ...ForSequenceClassification", "model")
        requests = []
        for each in inputs:
            tokens = self._encoder.encode(each, param)
            last = next((place for place in reversed(range(len(tokens))) if tokens[place] != self._recipe.pad_id), 0)
            requests.append(Request(tokens, _NO_TOKENS, pooling=Pooling(range(last, last + 1))))
        return PoolingTask(requests, labels, _sigmoid if labels == 1 or self._recipe.multi_label else _softmax)

    def label_probabilities(self, inputs: Iterable[Any], labels: Sequence[int], softmax: bool) -> PoolingTask:
        """[inputs, labels]: how likely each label is as the next token; with `softmax`, among the labels alone."""
        ids = tuple(token_ids(labels, self._config.vocab_size, "label_token_ids"))
        if not 1 <= len(ids) <= MAX_LABELS:
            raise refuse("label_token_ids", f"must have 1 to {MAX_LABELS} ids, not {len(ids)}")
        requests = [_labelled(self._encoder.encode(each, "items"), ids) for each in inputs]
        return PoolingTask(requests, len(ids), _softmax if softmax else np.exp)

    def _embedding_width(self) -> int:
        if self._config.labels:
            raise InvalidRequest("this model is a classifier, and gives no embeddings", "model")
        if self._recipe.problem:
            raise InvalidRequest(f"this model cannot embed: {self._recipe.problem}", "model")
        return self._config.hidden_size

    def _prefix(self, name: str | None) -> str:
        prompts = self._recipe.prompts
        if optional(name, str, "prompt_name") is not None and name not in prompts:
            raise refuse("prompt_name", f"is {brief(name)}, and this model's are: {', '.join(prompts) or 'none'}")
        return "" if name is None else prompts[name]

    def _embedding(self, given: Any, prefix: str, param: str) -> Request:
        prefix = prefix if isinstance(given, str) else ""
        tokens = self._encoder.encode(prefix + given if prefix else given, param)
        skipped = self._encoder.prefix_length(prefix) if prefix and not self._recipe.include_prompt else 0
        text = range(min(skipped, len(tokens) - 1), len(tokens))
        positions = {"last": text[-1:], "mean": text, "first": text[:1]}[self._recipe.mode]
        return Request(tokens, _NO_TOKENS, pooling=Pooling(positions))

    def _last_class(self, pairs: Pairs, instruction: str | None) -> PoolingTask:
        if (labels := self._config.labels) > 2:
            raise InvalidRequest(f"this classifier has {labels} labels, so no one score; classify with it", "model")
        if instruction is not None:
            raise refuse("instruction", "has no place in a classifier's prompt; put it in the query")
        task = self.classes((query + document for query, document in pairs), "documents")
        return PoolingTask(task.requests, labels, lambda logits: task.finish(logits)[:, -1])

    def _verdicts(self, pairs: Pairs, instruction: str | None) -> PoolingTask:
        yes, no = self._tokenizer.find("yes"), self._tokenizer.find("no")
        if yes is None or no is None:
            raise InvalidRequest("this model's tokenizer lacks 'yes' or 'no', so it is no Qwen3-Reranker", "model")
        requests = [_labelled(self._encoder.question(*pair, instruction), (yes, no)) for pair in pairs]
        return PoolingTask(requests, 2, lambda logprobs: _softmax(logprobs)[:, 0])

    def _cosines(self, pairs: Pairs, instruction: str | None) -> PoolingTask:
        """A text is embedded once, however many pairs it is in."""
        width, prompts = self._embedding_width(), self._recipe.prompts
        default = self._prefix(self._recipe.default_prompt)
        asking = prompts.get("query", default) if instruction is None else f"Instruct: {instruction}\nQuery:"
        telling = next((prompts[name] for name in ("document", "passage", "corpus") if name in prompts), default)
        rows: dict[tuple[str, str, str], int] = {}
        queries = [rows.setdefault((query, asking, "query"), len(rows)) for query, _ in pairs]
        documents = [rows.setdefault((document, telling, "documents"), len(rows)) for _, document in pairs]

        def finish(vectors: np.ndarray) -> np.ndarray:
            return (_unit(vectors[queries]) * _unit(vectors[documents])).sum(axis=1)

        return PoolingTask([self._embedding(text, prefix, param) for text, prefix, param in rows], width, finish)


def _labelled(tokens: list[int], labels: tuple[int, ...]) -> Request:
    return Request(tokens, _NO_TOKENS, pooling=Pooling(range(len(tokens) - 1, len(tokens)), labels))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
