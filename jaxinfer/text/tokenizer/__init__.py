"""Text to token ids and back."""

import logging
from pathlib import Path

from jaxinfer_convert import read_json

from jaxinfer.text.tokenizer.base import NoTokenizer, Tokenizer, TokenizerConfig

__all__ = ["NoTokenizer", "Tokenizer", "load_tokenizer"]

log = logging.getLogger(__name__)


def load_tokenizer(folder: Path, prefer_sentencepiece: bool = False) -> Tokenizer:
    json_file, model_file, tekken_file = folder / "tokenizer.json", folder / "tokenizer.model", folder / "tekken.json"
    if not any(file.exists() for file in (json_file, model_file, tekken_file)):
        if (tiktoken_file := folder / "tiktoken.model").exists():
            from jaxinfer.text.tokenizer.tiktoken_file import load_tiktoken

            return load_tiktoken(tiktoken_file, TokenizerConfig.read(folder))
        return _from_vocab_files(folder) if (folder / "vocab.json").exists() else NoTokenizer()
    config = TokenizerConfig.read(folder)
    if json_file.exists() and not (prefer_sentencepiece and model_file.exists()):
        from jaxinfer.text.tokenizer.json_file import JsonTokenizer

        return JsonTokenizer(json_file, config, read_json(json_file))
    if model_file.exists():
        from jaxinfer.text.tokenizer.model_file import SentencePieceTokenizer

        return SentencePieceTokenizer(model_file, config)
    from jaxinfer.text.tokenizer.tekken_file import TekkenTokenizer

    return TekkenTokenizer(tekken_file, config)


def _from_vocab_files(folder: Path) -> Tokenizer:
    from jaxinfer.text.tokenizer.vocab_files import RECIPES, load_vocab_files

    config = TokenizerConfig.read(folder)
    if config.tokenizer_class in RECIPES and (folder / "merges.txt").exists():
        return load_vocab_files(folder, config, RECIPES[config.tokenizer_class])
    log.warning(
        f"{folder} takes token ids only. Its vocab.json needs a merges.txt, and a tokenizer_config.json whose "
        f"tokenizer_class is one of {', '.join(RECIPES)}; that is {config.tokenizer_class or 'not stated'}."
    )
    return NoTokenizer()
