"""What every tokenizer offers, whichever file it came from."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from os.path import commonprefix
from pathlib import Path
from typing import Any, Self

from jaxinfer_convert import read_json

from jaxinfer.errors import InvalidRequest

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_CHUNK = 1 << 16  # characters tokenized at a time while checking a long text's length
_SEAM = 16  # more tokens than cutting a text in two can add


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def splitter(texts: Iterable[str]) -> re.Pattern[str]:
    """Its `split` gives text, one of `texts`, text, and so on. Of two that start in one place, the longer wins."""
    return re.compile(f"({_trie(sorted(set(texts) - {''})) or '(?!)'})")


def _trie(texts: list[str]) -> str:
    """A regex for sorted texts that tries each shared start once, since a tokenizer may have a thousand of them."""
    branches = []
    for _, group in groupby(filter(None, texts), key=lambda text: text[0]):
        start = commonprefix(alike := list(group))  # noqa: RUF071
        branches.append(re.escape(start) + _trie([text[len(start) :] for text in alike]))
    return f"(?:{'|'.join(branches)}){'?' if '' in texts else ''}" if branches else ""


@dataclass(frozen=True)
class AddedToken:
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False


@dataclass(frozen=True)
class TokenizerConfig:
    """The files that transformers keeps beside a tokenizer."""

    named: Mapping[str, str]  # such as "eos_token": "</s>"
    special: frozenset[str]
    added: Mapping[int, AddedToken]
    tokenizer_class: str | None  # without its "Fast"
    add_bos: bool | None  # None if not stated
    add_eos: bool | None
    prefix_space: bool | None  # for the files that do not say so themselves
    prefix_space_after_added: bool  # for SentencePiece

    @classmethod
    def read(cls, folder: Path) -> Self:
        def content(token: Any) -> str:
            return token["content"] if isinstance(token, dict) else token

        config = read_optional(folder / "tokenizer_config.json")
        if "added_tokens_decoder" not in config:  # the older layout
            config |= read_optional(folder / "special_tokens_map.json")
        extra = config.get("extra_special_tokens") or []
        named = {role: content(config[role]) for role in _ROLES if config.get(role)}
        named |= {role: content(token) for role, token in extra.items()} if isinstance(extra, dict) else {}
        listed = [*(config.get("additional_special_tokens") or []), *(extra if isinstance(extra, list) else [])]
        added = {token: AddedToken(text) for text, token in read_optional(folder / "added_tokens.json").items()}
        for token, entry in config.get("added_tokens_decoder", {}).items():
            flags = (bool(entry.get(flag)) for flag in ("special", "lstrip", "rstrip"))
            added[int(token)] = AddedToken(entry["content"], *flags)
        flagged = [token.content for token in added.values() if token.special]
        return cls(
            named=named,
            special=frozenset([*named.values(), *map(content, listed), *flagged]),
            added=added,
            tokenizer_class=str(config.get("tokenizer_class") or "").removesuffix("Fast") or None,
            add_bos=bool(config["add_bos_token"]) if "add_bos_token" in config else None,
            add_eos=bool(config["add_eos_token"]) if "add_eos_token" in config else None,
            prefix_space=config.get("add_prefix_space"),
            prefix_space_after_added=config.get("legacy") is not False,
        )


@dataclass(frozen=True)
class BosEos:
    """The ids that go before and after a prompt."""

    bos: tuple[int, ...] = ()
    eos: tuple[int, ...] = ()

    @classmethod
    def configured(cls, config: TokenizerConfig, bos: int | None, eos: int | None) -> Self:
        """For a file that has no say of its own: a BOS unless it is turned off, and an EOS if it is turned on."""
        return cls(
            bos=(bos,) if bos is not None and config.add_bos is not False else (),
            eos=(eos,) if eos is not None and config.add_eos else (),
        )


class Tokenizer(ABC):
    """Thread-safe. Decoding is a table of bytes, so it costs the same for every token however long the text is."""

    def __init__(
        self,
        pieces: Sequence[bytes],
        special: Mapping[str, int],
        named: Mapping[str, str],
        bos_eos: BosEos,
        pads_start: bool,
    ) -> None:
        self._pieces = pieces
        self.size = len(pieces)
        self.special = special
        self.special_ids = frozenset(special.values())
        self.named = named
        self.bos_eos = bos_eos
        self.pads_start = pads_start  # encoding puts a space in front of the text, and decoding takes it off

    @abstractmethod
    def _encode(self, text: str, parse_special: bool) -> list[int]:
        """With `parse_special`, a guarded spelling is text all the same, and its guard is left out."""

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return splitter(self.special)

    def encode(self, text: str, add_special: bool = False, parse_special: bool = True) -> list[int]:
        """`add_special` adds the model's usual BOS and EOS, but no BOS to a text that starts with one."""
        tokens = self._encode(text, parse_special)
        if not add_special:
            return tokens
        bos, eos = self.bos_eos.bos, self.bos_eos.eos
        has_bos = tuple(tokens[: len(bos)]) == bos
        return [*tokens, *eos] if has_bos else [*bos, *tokens, *eos]

    def encode_plain(self, text: str) -> list[int]:
        return self._encode(text, parse_special=False)

    def encode_inside(self, text: str, parse_special: bool = False) -> list[int]:
        """Text that follows other text, and so gets no space in front of it."""
        if self.pads_start:
            line_break, tokens = self._encode("\n", False), self._encode("\n" + text, parse_special)
            if tokens[: len(line_break)] == line_break:
                return tokens[len(line_break) :]
        return self._encode(text, parse_special)

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Whether the text is far too long, found out at a cost that follows `limit` and not the text."""
        count = 0
        for start in range(0, len(text) if len(text) > max(limit, _CHUNK) else 0, _CHUNK):
            count += len(self._encode(text[start : start + _CHUNK], parse_special=True)) - _SEAM
            if count > limit:
                return True
        return False

    def token_bytes(self, token: int) -> bytes:
        """Special tokens are spelled out. Ids that only pad the model's vocabulary have no bytes."""
        return self._pieces[token] if token < self.size else b""

    def decode(self, tokens: Iterable[int]) -> str:
        """A whole text, with its special tokens."""
        text = b"".join(map(self.token_bytes, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.pads_start else text

    def find(self, text: str) -> int | None:
        """The token that spells exactly `text`."""
        if text in self.special:
            return self.special[text]
        return self._pieces.index(text.encode()) if text.encode() in self._pieces else None


class NoTokenizer(Tokenizer):
    """Stands in where the folder has none: ids go in and come out, and the text is empty."""

    def __init__(self) -> None:
        super().__init__((), {}, {}, BosEos(), pads_start=False)

    def _encode(self, text: str, parse_special: bool) -> list[int]:
        raise self.refusal("text", "prompt")

    @staticmethod
    def refusal(what: str, param: str) -> InvalidRequest:
        files = "tokenizer.json, tokenizer.model, tekken.json or usable vocab.json"
        return InvalidRequest(f"{what} needs a {files}, which this model lacks; work with token ids", param)
