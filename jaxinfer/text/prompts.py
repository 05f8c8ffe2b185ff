"""A completion's prompts, and how much of any prompt is kept."""

import sys
from typing import Any

from jaxinfer.sampling import SamplingParams
from jaxinfer.text.checks import refuse
from jaxinfer.text.choice import Decoding, Echo
from jaxinfer.text.requests import GenerationRequest
from jaxinfer.text.tokenizer.incremental import Detokenizer


class Truncation:
    def __init__(self, request: GenerationRequest, params: SamplingParams, context: int) -> None:
        self._keep, self.cuts_end = request.truncate_prompt_tokens, request.truncation_side == "right"
        if self._keep == -1:
            wanted = params.max_tokens
            self._keep = context - (wanted if wanted is not None and wanted < context else 1)
        self.longest = context if self._keep is None or self._keep > context else sys.maxsize  # before it is cut

    def apply(self, tokens: list[int]) -> list[int]:
        """The same list, if nothing is cut."""
        if self._keep is None or len(tokens) <= self._keep:
            return tokens
        return tokens[: self._keep] if self.cuts_end else tokens[-self._keep :]


def split_prompts(given: Any) -> list[Any]:
    """A string, a list of ids, or a list of either, as a list of prompts."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, str):
        return [given]
    if not isinstance(given, list | tuple) or not given:
        raise refuse("prompt", "must be a string, a list of token ids, or a list of either, and not empty")
    several = isinstance(given[0], str | list | tuple) or getattr(given[0], "ndim", 0) > 0
    return list(given) if several else [given]


def echo_of(prompt: Any, tokens: list[int], decoding: Decoding) -> Echo:
    tokenizer, skipped = decoding.tokenizer, decoding.special
    if isinstance(prompt, str):  # it comes back as it was written
        skipped = frozenset(token for text, token in tokenizer.special.items() if text not in prompt)
    detokenizer, pieces, offsets = Detokenizer(tokenizer, (), skipped), [], [0]
    for token in tokens:
        pieces.append(detokenizer.add(token))
        offsets.append(offsets[-1] + len(pieces[-1]))
    text = prompt if isinstance(prompt, str) else "".join(pieces)
    return Echo(text, [min(offset, len(text)) for offset in offsets[:-1]])
