"""The ids that transformers gives for a `vocab.json` and a `merges.txt`, under each tokenizer class.

`python -m tests.text.vocab_references` records the installed version's answers.
"""

import json
import tempfile
from pathlib import Path

from tokenizers import pre_tokenizers

RECORD = Path(__file__).with_name("reference_vocab.json")

CLASSES = ("GPT2Tokenizer", "CodeGenTokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer")
FLAGS = {"plain": {}, "spaced": {"add_prefix_space": True}, "bos": {"add_bos_token": True}}

# Most of these merge across a place where only some of the classes cut the text.
MERGES = ("1 2", "Ġ a", "' S", "( a", ". Ċ", "Ċ Ċ", "Ã ©", "à ¤", "à¤ ķ", "à¤ķ à¤", "# #")
TEXT = "a a'S 123 (a).\n\ne\u0301 \u0915\u093f ##<|endoftext|>a<|turn|> a"


def write_case(folder, tokenizer_class, flags):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in MERGES)]
    tokens.append("<|endoftext|>")
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES, ""]), "utf-8")
    added = {len(tokens) - 1: "<|endoftext|>", len(tokens): "<|turn|>"}
    config = {"tokenizer_class": tokenizer_class, **FLAGS[flags]}
    config["added_tokens_decoder"] = {index: {"content": text, "special": True} for index, text in added.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def main():
    from transformers import AutoTokenizer

    lines = []
    for tokenizer_class in CLASSES:
        for flags in FLAGS:
            with tempfile.TemporaryDirectory() as folder:
                ids = AutoTokenizer.from_pretrained(write_case(Path(folder), tokenizer_class, flags)).encode(TEXT)
            lines.append(f'"{tokenizer_class} {flags}": {json.dumps(ids)}')
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
