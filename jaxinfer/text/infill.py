"""Prompts that ask a code model to fill in the middle of a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from jaxinfer.sampling import SamplingParams
from jaxinfer.text.checks import unicode
from jaxinfer.text.model import TextModel
from jaxinfer.text.pause import Pause, no_pause
from jaxinfer.text.tokenizer import Tokenizer
from jaxinfer.text.tokenizer.base import splitter

_MARKERS = (  # before the prefix, the suffix and the middle
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    (" <PRE>", " <SUF>", " <MID>"),  # the same, where they are ordinary pieces
)
_REPOSITORY, _FILE, _PADDING = "<|repo_name|>", "<|file_sep|>", "<|fim_pad|>"
_OTHERS = (_REPOSITORY, _FILE, _PADDING, "▁<EOT>", " <EOT>")  # a model that writes one has left the gap


@dataclass(frozen=True)
class OtherFile:
    name: str
    text: str


class Infill:
    def __init__(self, tokenizer: Tokenizer, markers: Sequence[str], context: int) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._ids = {text: token for text in (*markers, *_OTHERS) if (token := tokenizer.find(text)) is not None}
        self._prefix, self._suffix, self._middle = (self._ids[text] for text in markers)
        self._spelled = splitter(self._ids)
        self._stop_ids = tuple(self._ids[text] for text in _OTHERS if text in self._ids)

    @classmethod
    def of(cls, tokenizer: Tokenizer, context: int) -> Self | None:
        """None if the model lacks the tokens."""
        for markers in _MARKERS:
            if all(tokenizer.find(text) is not None for text in markers):
                return cls(tokenizer, markers, context)
        return None

    def with_stops(self, params: SamplingParams) -> SamplingParams:
        return params if params.ignore_eos else params.replace(stop_token_ids=params.stop_token_ids + self._stop_ids)

    def prompt(
        self,
        prefix: str | Sequence[int],
        suffix: str,
        others: Sequence[OtherFile] = (),
        reserve: int = 1,
        add_bos: bool = True,
        pause: Pause = no_pause,
    ) -> list[int]:
        """The earliest of the `others` are left out, as far as it takes to `reserve` room for the output."""
        before = self._encode(prefix, at_start=True) if isinstance(prefix, str) else prefix
        gap = [self._prefix, *before, self._suffix, *self._encode(suffix), self._middle]
        opening = list(self._tokenizer.bos_eos.bos if add_bos else ())
        files: list[int] = []
        heading, closing = self._section(_REPOSITORY, "myproject"), self._section(_FILE, "filename")
        room = self._context - reserve - len(opening) - len(heading) - len(closing) - len(gap)
        for other in reversed(others):
            pause()
            if self._tokenizer.surely_exceeds(unicode(other.name + other.text, "prompt"), self._context):
                break
            tokens = self._section(_FILE, other.name) + self._encode(other.text if heading else other.text + "\n\n")
            if len(files) + len(tokens) > room:
                break
            files[:0] = tokens
        return opening + (heading + files + closing if files else []) + gap

    def _section(self, marker: str, name: str) -> list[int]:
        knows_repositories = _REPOSITORY in self._ids and _FILE in self._ids
        return [self._ids[marker], *self._encode(name + "\n")] if knows_repositories else []

    def _encode(self, text: str, at_start: bool = False) -> list[int]:
        """As text. Qwen's markers are not special, so any that the text spells are encoded in two parts."""
        if self._tokenizer.surely_exceeds(unicode(text, "prompt"), self._context):
            raise TextModel.too_long(self._context, "prompt")
        cuts = [0, *(match.end() - 1 for match in self._spelled.finditer(text)), len(text)]
        first, *rest = (text[start:end] for start, end in pairwise(cuts))
        tokens = self._tokenizer.encode_plain(first) if at_start else self._tokenizer.encode_inside(first)
        return tokens + [token for part in rest for token in self._tokenizer.encode_inside(part)]
