"""What every tokenizer offers, whichever file it came from."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from jaxinfer_convert import read_json

from jaxinfer.errors import InvalidRequest

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_CHUNK = 1 << 16  # characters tokenized at a time while checking a long text's length
_SEAM = 16  # more tokens than cutting a text in two can add


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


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
    # The rest applies to SentencePiece only: a tokenizer.json says these things itself.
    add_bos: bool
    add_eos: bool
    prefix_space: bool
    prefix_space_after_added: bool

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
            add_bos=config.get("add_bos_token", True),
            add_eos=config.get("add_eos_token", False),
            prefix_space=config.get("add_prefix_space") is not False,
            prefix_space_after_added=config.get("legacy") is not False,
        )


class Tokenizer(ABC):
    """Thread-safe. Decoding is a table of bytes, so it costs the same for every token however long the text is."""

    def __init__(
        self, pieces: Sequence[bytes], special: Mapping[str, int], named: Mapping[str, str], pads_start: bool
    ) -> None:
        self._pieces = pieces
        self.size = len(pieces)
        self.special = special
        self.special_ids = frozenset(special.values())
        self.named = named
        self.pads_start = pads_start  # encoding puts a space in front of the text, and decoding takes it off

    @abstractmethod
    def _encode(self, text: str, add_special: bool, parse_special: bool) -> list[int]: ...

    def encode(self, text: str, add_special: bool = False, parse_special: bool = True) -> list[int]:
        """`add_special` adds the model's usual BOS and EOS, but no BOS to a text that starts with one."""
        tokens = self._encode(text, add_special, parse_special)
        doubled = add_special and len(tokens) > 1 and tokens[0] == tokens[1] and tokens[0] in self.special_ids
        return tokens[1:] if doubled and self._encode("", True, True)[:1] == tokens[:1] else tokens

    def encode_plain(self, text: str) -> list[int]:
        return self._encode(text, False, False)

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Whether the text is far too long, found out at a cost that follows `limit` and not the text."""
        count = 0
        for start in range(0, len(text) if len(text) > max(limit, _CHUNK) else 0, _CHUNK):
            count += len(self._encode(text[start : start + _CHUNK], False, True)) - _SEAM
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
        super().__init__((), {}, {}, pads_start=False)

    def _encode(self, text: str, add_special: bool, parse_special: bool) -> list[int]:
        raise self.refusal("text", "prompt")

    @staticmethod
    def refusal(what: str, param: str) -> InvalidRequest:
        message = f"{what} needs a tokenizer.json or tokenizer.model, which this model lacks; work with token ids"
        return InvalidRequest(message, param)
