"""From the texts or token ids of one request for vectors to the prompts that the engine reads."""

from dataclasses import dataclass
from typing import Any

from jaxinfer.text.checks import expect, optional, refuse, token_ids, unicode
from jaxinfer.text.model import TextModel
from jaxinfer.text.pause import Pause, no_pause

MAX_TOKEN_CHARACTERS = 256  # a text that will be cut is first cut to this many for each token that is kept

# The prompt that Qwen3-Reranker was trained with.
_JUDGE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_VERDICT = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_DEFAULT_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@dataclass(frozen=True)
class Limits:
    truncate: int | None = None  # the tokens that a prompt keeps. -1 is as many as fit; None refuses a longer one
    keep_last: bool = False
    total_tokens: int | None = None  # in all the prompts, since a long query is repeated for every document

    def __post_init__(self) -> None:
        count = optional(self.truncate, int, "truncate_prompt_tokens")
        if count is not None and count < 1 and count != -1:
            raise refuse("truncate_prompt_tokens", f"must be at least 1, or -1 for as many as fit, not {count}")


class PromptEncoder:
    """`param` names the field that a refusal blames."""

    def __init__(
        self, model: TextModel, context: int, vocab_size: int, limits: Limits, pause: Pause = no_pause
    ) -> None:
        self._model, self._vocab_size, self._limits, self._pause = model, vocab_size, limits, pause
        self._most = context if limits.truncate in (None, -1) else min(limits.truncate or 0, context)
        self._total = 0

    def encode(self, given: Any, param: str) -> list[int]:
        """The tokens that the tokenizer puts around a text outlast a cut: a model may pool at the last of them."""
        self._pause()
        if isinstance(given, str):
            bos, eos = self._model.tokenizer.bos_eos.bos, self._model.tokenizer.bos_eos.eos
            body = self._tokenize(given, param)
            body = body[len(bos) :] if tuple(body[: len(bos)]) == bos else body
            if (room := self._most - len(bos) - len(eos)) < 1:
                raise refuse("truncate_prompt_tokens", "leaves no room beside the tokens that surround every text")
            tokens = [*bos, *self._fit(body, room, param), *eos]
        else:
            ids = expect(given.tolist() if hasattr(given, "tolist") else given, list, param)
            tokens = token_ids(self._fit(ids, self._most, param), self._vocab_size, param)
        if not tokens:
            raise refuse(param, "holds an empty text; give at least one token")
        return self._counted(tokens, param)

    def prefix_length(self, prefix: str) -> int:
        """How many tokens of a text that starts with `prefix` come before the rest."""
        tokenizer = self._model.tokenizer
        return len(tokenizer.encode(prefix, add_special=True)) - len(tokenizer.bos_eos.eos)

    def question(self, query: str, document: str, instruction: str | None) -> list[int]:
        """For Qwen3-Reranker. Only the document is ever cut, and what the texts spell of special tokens stays text."""
        self._pause()
        tokenizer, instruction = self._model.tokenizer, _DEFAULT_INSTRUCTION if instruction is None else instruction
        asking = unicode(f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>:", "query")
        if tokenizer.surely_exceeds(asking, self._most):
            raise self._model.too_long(self._most, "query")
        opening, closing = tokenizer.encode(_JUDGE) + tokenizer.encode_plain(asking), tokenizer.encode(_VERDICT)
        if (room := self._most - len(opening) - len(closing)) < 1:
            raise refuse("query", f"leaves no room for a document in {self._most} tokens; shorten it")
        told = self._fit(self._tokenize(f" {document}", "documents", parse_special=False), room, "documents")
        return self._counted(opening + told + closing, "documents")

    def _tokenize(self, text: str, param: str, parse_special: bool = True) -> list[int]:
        """At a cost that follows the context's length, and not the text's."""
        tokenizer = self._model.tokenizer
        if self._limits.truncate is not None:
            text = self._cut(text, self._most * MAX_TOKEN_CHARACTERS)
        elif tokenizer.surely_exceeds(unicode(text, param), self._most):
            raise self._model.too_long(self._most, param)
        return tokenizer.encode(unicode(text, param), parse_special=parse_special)

    def _fit(self, tokens: list[int], room: int, param: str) -> list[int]:
        if self._limits.truncate is None and len(tokens) > room:
            raise self._model.too_long(self._most, param)
        return self._cut(tokens, room)

    def _cut(self, items: Any, count: int) -> Any:
        return items[-count:] if self._limits.keep_last else items[:count]

    def _counted(self, tokens: list[int], param: str) -> list[int]:
        self._total += len(tokens)
        if (most := self._limits.total_tokens) is not None and self._total > most:
            raise refuse(param, f"makes more than {most} tokens in all; send it in several requests")
        return tokens
