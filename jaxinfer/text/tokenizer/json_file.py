"""`tokenizer.json`, through the tokenizers library."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from jaxinfer_convert import CheckpointError

from jaxinfer.text.tokenizer.base import BosEos, Tokenizer, TokenizerConfig
from jaxinfer.text.tokenizer.bos_eos import choose_bos_eos
from jaxinfer.text.tokenizer.guard import GUARD, random_digits, unguard

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_ALIAS = f";{random_digits()}:"


class JsonTokenizer(Tokenizer):
    def __init__(
        self, path: Path, config: TokenizerConfig, spec: dict[str, Any], bos_eos: BosEos | None = None
    ) -> None:
        for node in _nodes([spec.get("pre_tokenizer"), spec.get("decoder")]):
            if node.get("type") == "Metaspace" and "add_prefix_space" in node:  # an old field that is now rejected
                node["prepend_scheme"] = node.get("prepend_scheme", "always") if node["add_prefix_space"] else "never"
                del node["add_prefix_space"]
        try:
            self._backend = tokenizers.Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{path} is not a usable tokenizer: {error}") from None
        self._add_configured_tokens(config)
        added = self._backend.get_added_tokens_decoder()
        special = {entry.content: token for token, entry in added.items() if entry.special}
        pieces = self._read_pieces(spec)
        for token, entry in added.items():
            if entry.special or entry.content.isascii():  # the decoder has no say in these
                pieces[token] = entry.content.encode()
        probe = self._backend.encode("a", add_special_tokens=False).ids
        spelled = b"".join(pieces[token] for token in probe)
        pads_start = spelled == b" a" and self._backend.decode(probe) == "a"
        has_template = any(node.get("type") == "TemplateProcessing" for node in _nodes(spec.get("post_processor")))
        bos_eos = bos_eos or choose_bos_eos(self._backend, config, has_template)
        super().__init__(pieces, special, config.named, bos_eos, pads_start)

    def _add_configured_tokens(self, config: TokenizerConfig) -> None:
        """As transformers does, take in the tokens that only the files beside this one list, or call special."""
        for _, entry in sorted(config.added.items()):
            if self._backend.token_to_id(entry.content) is None:
                token = tokenizers.AddedToken(entry.content, lstrip=entry.lstrip, rstrip=entry.rstrip, normalized=False)
                self._backend.add_tokens([token])
        marked = {entry.content for entry in self._backend.get_added_tokens_decoder().values() if entry.special}
        unmarked = [text for text in sorted(config.special - marked) if self._backend.token_to_id(text) is not None]
        self._backend.add_special_tokens(unmarked)

    def _read_pieces(self, spec: dict[str, Any]) -> list[bytes]:
        decoder, kinds = self._backend.decoder, {node.get("type") for node in _nodes(spec.get("decoder"))}
        byte_fallback = "ByteFallback" in kinds or spec["model"].get("byte_fallback")
        alphabet = byte_alphabet()

        def spell(piece: str) -> bytes:
            if "ByteLevel" in kinds:
                try:
                    return bytes([alphabet[char] for char in piece])
                except KeyError:  # an added token, written as it is
                    return piece.encode()
            if byte_fallback and _BYTE_TOKEN.fullmatch(piece):
                return bytes([int(piece[3:5], 16)])
            # Decoding after another token keeps the space that would be dropped at the start of a text.
            return (decoder.decode(["a", piece])[1:] if decoder else " " + piece).encode()

        vocabulary = self._backend.get_vocab()
        pieces = [b""] * (max(vocabulary.values(), default=-1) + 1)
        for piece, token in vocabulary.items():
            pieces[token] = spell(piece)
        return pieces

    @cached_property
    def _plain_backend(self) -> tokenizers.Tokenizer:
        """A copy, because ignoring special tokens is a setting of the object, which threads share.

        It has an alias for each of them, which treats the whitespace around it alike and which no client can spell.
        """
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        added = self._backend.get_added_tokens_decoder()
        flags = ("lstrip", "rstrip", "normalized")
        aliases = [
            tokenizers.AddedToken(self._alias(text), **{flag: getattr(added[token], flag) for flag in flags})
            for text, token in self.special.items()
        ]
        backend.add_tokens(aliases)
        return backend

    def _alias(self, spelling: str) -> str:
        return f"{_ALIAS}{self.special[spelling]};"

    @cached_property
    def _aliased_ids(self) -> dict[int | None, int]:
        return {self._plain_backend.token_to_id(self._alias(text)): token for text, token in self.special.items()}

    def _encode_guarded(self, text: str) -> list[int]:
        aliased = unguard(self.special_pattern.sub(lambda found: self._alias(found[0]), text))
        tokens = self._plain_backend.encode_batch_fast([aliased], add_special_tokens=False)[0].ids
        return [self._aliased_ids.get(token, token) for token in tokens]

    def _encode(self, text: str, parse_special: bool) -> list[int]:
        if parse_special and GUARD in text:
            return self._encode_guarded(text)
        plain = not parse_special and any(spelling in text for spelling in self.special)
        backend = self._plain_backend if plain else self._backend
        # Unlike `encode`, the batch form lets other threads run.
        return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    for child in tree if isinstance(tree, list) else ():
        yield from _nodes(child)


def byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write a visible Latin-1 byte as itself, and the others in order from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + place): byte for place, byte in enumerate(hidden)}
