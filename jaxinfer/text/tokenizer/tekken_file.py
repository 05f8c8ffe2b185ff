"""Mistral's `tekken.json`: a block of special ids, then byte strings in the order in which they merge."""

from base64 import b64decode
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
from jaxinfer_convert import CheckpointError, read_json
from tokenizers import models, pre_tokenizers

from jaxinfer.text.tokenizer.base import BosEos, Tokenizer, TokenizerConfig
from jaxinfer.text.tokenizer.guard import unguard
from jaxinfer.text.tokenizer.json_file import byte_alphabet

# Files up to version 7 may list no special tokens, and then have these, from id 0 on.
_EARLY_VERSIONS = ("v1", "v2", "v3", "v7")
_EARLY_SPECIAL = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_NAMED = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}


class TekkenTokenizer(Tokenizer):
    def __init__(self, path: Path, config: TokenizerConfig) -> None:
        spec = read_json(path)
        try:
            names, ranked = _special_names(spec), _ranked_pieces(spec)
            self._backend = ranked_bpe(ranked, spec["config"]["pattern"], first_id=len(names))
        except Exception as error:  # the library raises nothing narrower
            reason = f"it has no {error}" if isinstance(error, KeyError) else error
            raise CheckpointError(f"{path} is not a usable tokenizer: {reason}; download it again") from None
        special = {name: token for token, name in enumerate(names)}
        named = _NAMED | dict(config.named)
        bos_eos = BosEos.configured(config, special.get(named["bos_token"]), special.get(named["eos_token"]))
        super().__init__([*map(str.encode, names), *ranked], special, named, bos_eos, pads_start=False)

    def _encode(self, text: str, parse_special: bool) -> list[int]:
        parts = self.special_pattern.split(text) if parse_special else [text]
        first, *rest = self._backend.encode_batch_fast(list(map(unguard, parts[::2])))
        tokens = first.ids
        for name, following in zip(parts[1::2], rest, strict=True):
            tokens += [self.special[name], *following.ids]
        return tokens


def _special_names(spec: dict[str, Any]) -> list[str]:
    if spec.get("special_tokens") is None and spec["config"]["version"] in _EARLY_VERSIONS:
        listed = dict(enumerate(_EARLY_SPECIAL))
    else:
        listed = {entry["rank"]: entry["token_str"] for entry in spec["special_tokens"]}
    return [listed.get(token, f"<SPECIAL_{token}>") for token in range(spec["config"]["default_num_special_tokens"])]


def _ranked_pieces(spec: dict[str, Any]) -> list[bytes]:
    """The file lists more than the model has ids for."""
    count = spec["config"]["default_vocab_size"] - spec["config"]["default_num_special_tokens"]
    if len(spec["vocab"]) < count:
        raise ValueError(f"it lists {len(spec['vocab'])} of its {count} tokens")
    return [b64decode(entry["token_bytes"]) for entry in spec["vocab"][:count]]


def ranked_bpe(ranked: Sequence[bytes], pattern: str, first_id: int) -> tokenizers.Tokenizer:
    """Any two tokens merge if together they spell a third, and the lowest-ranked result goes first.

    The order among one token's merges is of no account: whatever surrounds it, its bytes reach only one of the cuts.
    """
    characters = {byte: character for character, byte in byte_alphabet().items()}
    spellings = [piece.decode("latin-1").translate(characters) for piece in ranked]
    vocabulary = {spelling: first_id + rank for rank, spelling in enumerate(spellings)}
    merges = [
        (spelling[:cut], spelling[cut:])
        for spelling in spellings
        for cut in range(1, len(spelling))
        if spelling[:cut] in vocabulary and spelling[cut:] in vocabulary
    ]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))  # a word that is a token stays
    words = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    return backend
