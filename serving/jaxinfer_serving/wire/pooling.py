"""The requests for embeddings, reranking, scores and classes."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from jaxinfer.text.checks import expect, refuse
from jaxinfer.text.pooling.prompts import Limits
from jaxinfer_serving.wire.bodies import Body, Part

MAX_INPUTS, MAX_TOKENS = 2048, 2**22  # in one request

# Checked as they are read, since an error about a union would speak only of its first member.
Inputs = SkipValidation[str | list[int] | list[str] | list[list[int]]]
Texts = SkipValidation[str | list[str] | None]


class PoolingBody(Body, frozen=True):
    truncate_prompt_tokens: int | None = Field(None, description="Keep this many tokens; -1 is as many as fit.")
    truncation_side: Literal["left", "right"] = Field("right", description="The end that is cut off.")
    priority: int = Field(0, description="Lower is admitted first and preempted last.")
    cache_salt: str | None = Field(None, description="Cached prefixes are shared only under equal salts.")
    lora_path: str | None = Field(None, description="The name of a loaded adapter. An adapter in model goes first.")

    @property
    def limits(self) -> Limits:
        return Limits(self.truncate_prompt_tokens, self.truncation_side == "left", MAX_TOKENS)


class ClassifyBody(PoolingBody, frozen=True):
    input: Inputs

    def inputs(self) -> list[Any]:
        return _prompts(self.input, "input")


class EmbeddingsBody(ClassifyBody, frozen=True):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Keep the first values, and normalise after that.")
    prompt_name: str | None = Field(None, description="A prefix from config_sentence_transformers.json.")


class Document(Part, frozen=True):
    text: str


class RerankBody(PoolingBody, frozen=True):
    query: str
    documents: SkipValidation[list[str | Document]]
    top_n: Annotated[int, Field(ge=0, description="0 is all.")] = 0
    return_documents: bool = True
    instruction: str | None = None

    def texts(self) -> list[str]:
        documents = _bounded(expect(self.documents, list, "documents"), "documents")
        texts = (each.get("text") if isinstance(each, dict) else each for each in documents)
        return [expect(text, str, f"documents[{index}]'s text") for index, text in enumerate(texts)]


class ScoreBody(PoolingBody, frozen=True):
    """With `label_token_ids` it is SGLang's request, and otherwise vLLM's."""

    queries: Texts = None
    documents: Texts = None
    text_1: Texts = Field(None, description="Another name for `queries`.")
    text_2: Texts = Field(None, description="Another name for `documents`.")
    instruction: str | None = None

    label_token_ids: list[int] | None = Field(None, fail_fast=True)
    query: SkipValidation[str | list[int] | None] = None
    items: SkipValidation[str | list[int] | list[str] | list[list[int]] | None] = None
    apply_softmax: bool = False
    item_first: bool = False

    def ignored(self) -> list[str]:
        """What belongs to the other form has no effect."""
        of_pairs = "queries", "documents", "text_1", "text_2", "instruction"
        of_labels = "query", "items", "apply_softmax", "item_first"
        unread = of_labels if self.label_token_ids is None else of_pairs
        return [*super().ignored(), *(name for name in unread if name in self.model_fields_set)]

    def pairs(self) -> list[tuple[str, str]]:
        queries, documents = self._texts("queries", "text_1"), self._texts("documents", "text_2")
        if len(queries) not in (1, len(documents)):
            raise refuse("queries", f"has {len(queries)} texts for {len(documents)} documents; give 1, or as many")
        return list(zip(queries * (len(documents) // len(queries)), documents, strict=True))

    def joined_items(self) -> Iterator[Any]:
        """One at a time, since each repeats the query."""
        query: Any = self.query
        if type(query) not in (str, list):
            raise refuse("query", "must be a string or a list of token ids, which may be empty")
        for item in _prompts(self.items, "items"):
            if type(item) is not type(query):
                raise refuse("items", "must be texts if the query is, and token ids if it is")
            yield item + query if self.item_first else query + item

    def _texts(self, name: str, older_name: str) -> list[str]:
        given = [each for each in (name, older_name) if each in self.model_fields_set]
        if not given:
            raise refuse(name, f"or {older_name} is required, unless label_token_ids is given")
        if len(given) > 1:
            raise refuse(name, f"and {older_name} are one field; give only one")
        value = getattr(self, given[0])
        texts = [value] if isinstance(value, str) else _bounded(expect(value, list, given[0]), given[0])
        return [expect(text, str, f"{given[0]}[{index}]") for index, text in enumerate(texts)]


def _prompts(given: Any, name: str) -> list[Any]:
    if not isinstance(given, str | list):
        raise refuse(name, "must be a string, a list of token ids, or a list of either")
    return [given] if isinstance(given, str) or (given and type(given[0]) is int) else _bounded(given, name)


def _bounded(entries: list[Any], name: str) -> list[Any]:
    if not 1 <= len(entries) <= MAX_INPUTS:
        raise refuse(name, f"must have 1 to {MAX_INPUTS} entries, not {len(entries)}")
    return entries
