"""Kimi's `tiktoken.model`: byte strings in the order in which they merge, and after them a block of special ids."""

import json
from base64 import b64decode
from dataclasses import replace
from pathlib import Path

import tokenizers
from jaxinfer_convert import CheckpointError

from jaxinfer.text.tokenizer.base import AddedToken, BosEos, TokenizerConfig
from jaxinfer.text.tokenizer.json_file import JsonTokenizer
from jaxinfer.text.tokenizer.tekken_file import ranked_bpe

CLASS = "TikTokenTokenizer"  # the file does not say how text is cut into words, so only this one's is known
RESERVED = 256

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    r"[\p{Han}]+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def load_tiktoken(path: Path, config: TokenizerConfig) -> JsonTokenizer:
    if config.tokenizer_class != CLASS:
        stated = config.tokenizer_class or "not stated"
        raise CheckpointError(f"{path} needs the tokenizer_class {CLASS} in tokenizer_config.json; that is {stated}")
    ranked = _read_ranked(path)
    backend = ranked_bpe(ranked, "|".join(_WORDS), first_id=0)
    backend.decoder = tokenizers.decoders.ByteLevel()
    ids = range(len(ranked), max([len(ranked) + RESERVED, *(token + 1 for token in config.added)]))
    added = [config.added.get(token, AddedToken(f"<|reserved_token_{token}|>", special=True)) for token in ids]
    backend.add_tokens([tokenizers.AddedToken(entry.content, normalized=False) for entry in added])
    config = replace(config, special=config.special | {entry.content for entry in added if entry.special})
    return JsonTokenizer(path, config, json.loads(backend.to_str()), BosEos())


def _read_ranked(path: Path) -> list[bytes]:
    """A line has a token's bytes, in base64, and its rank."""
    try:
        rows = [line.split() for line in path.read_bytes().splitlines() if line.strip()]
        pieces = {int(rank): b64decode(spelling, validate=True) for spelling, rank in rows}
        if sorted(pieces) != list(range(len(rows))) or sum(len(piece) == 1 for piece in pieces.values()) != 256:
            raise ValueError("some ranks or single bytes are missing")
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} is not a usable tokenizer: {error}; download it again") from None
    return [pieces[rank] for rank in range(len(rows))]
