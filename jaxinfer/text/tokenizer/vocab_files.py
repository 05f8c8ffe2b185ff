"""`vocab.json` and `merges.txt`: a byte-level BPE, whose way of cutting text into words only its class's name tells."""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import tokenizers
from jaxinfer_convert import CheckpointError, read_json
from tokenizers import decoders, models, normalizers, pre_tokenizers

from jaxinfer.text.tokenizer.base import BosEos, TokenizerConfig
from jaxinfer.text.tokenizer.json_file import JsonTokenizer

END = "<|endoftext|>"  # the EOS of all these classes, unless the config names another


class Recipe(NamedTuple):
    composes: bool = False  # text is put in Unicode's NFC first
    words: str | None = None  # a pattern that takes the place of GPT-2's
    heeds_add_bos: bool = True


_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
    r"[^\r\n\p{L}\p{N}]?\p{L}+",
    r"\p{N}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)

RECIPES = {
    "GPT2Tokenizer": Recipe(),
    "CodeGenTokenizer": Recipe(),
    "GPTNeoXTokenizer": Recipe(composes=True),
    "Qwen2Tokenizer": Recipe(composes=True, words="|".join(_QWEN_WORDS), heeds_add_bos=False),
}


def load_vocab_files(folder: Path, config: TokenizerConfig, recipe: Recipe) -> JsonTokenizer:
    config = replace(config, named={"eos_token": END, **config.named}, special=config.special | {END})
    backend = tokenizers.Tokenizer(_read_bpe(folder))
    if recipe.composes:
        backend.normalizer = normalizers.NFC()
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.prefix_space), use_regex=not recipe.words)
    cuts = [pre_tokenizers.Split(tokenizers.Regex(recipe.words), "isolated")] if recipe.words else []
    backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, as_bytes])
    backend.decoder = decoders.ByteLevel()
    for _, entry in sorted(config.added.items()):
        backend.add_tokens([tokenizers.AddedToken(entry.content, lstrip=entry.lstrip, rstrip=entry.rstrip)])
    bos, eos = (backend.token_to_id(config.named.get(role, END)) for role in ("bos_token", "eos_token"))
    bos_eos = BosEos.configured(config, bos if config.add_bos and recipe.heeds_add_bos else None, eos)
    return JsonTokenizer(folder / "vocab.json", config, json.loads(backend.to_str()), bos_eos)


def _read_bpe(folder: Path) -> models.BPE:
    vocabulary, path = read_json(folder / "vocab.json"), folder / "merges.txt"
    try:
        lines = path.read_text("utf-8-sig").splitlines()
        merges = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
        return models.BPE(vocabulary, [(left, right) for left, right in merges])
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{path} and vocab.json are not a usable tokenizer: {error}") from None
