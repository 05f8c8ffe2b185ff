"""Text to token ids and back."""

from pathlib import Path

from jaxinfer.text.tokenizer.base import NoTokenizer, Tokenizer, TokenizerConfig

__all__ = ["NoTokenizer", "Tokenizer", "load_tokenizer"]


def load_tokenizer(folder: Path, prefer_sentencepiece: bool = False) -> Tokenizer:
    json_file, model_file = folder / "tokenizer.json", folder / "tokenizer.model"
    if not json_file.exists() and not model_file.exists():
        return NoTokenizer()
    config = TokenizerConfig.read(folder)
    if json_file.exists() and not (prefer_sentencepiece and model_file.exists()):
        from jaxinfer.text.tokenizer.json_file import JsonTokenizer

        return JsonTokenizer(json_file, config)
    from jaxinfer.text.tokenizer.model_file import SentencePieceTokenizer

    return SentencePieceTokenizer(model_file, config)
