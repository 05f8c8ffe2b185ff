import json
from base64 import b64encode

import pytest
from jaxinfer_convert import CheckpointError

from jaxinfer.text.tokenizer import load_tokenizer

WORDS = ["Hello", "World's", "中文", "abc", "123", "45", " ", " x", "!\n", "HTTPServer"]
ACROSS_WORDS = ["oW", "文a", "34", "  "]  # they would merge first, were the text not cut there
PIECES = [bytes([byte]) for byte in range(256)] + [each.encode() for each in ACROSS_WORDS + WORDS if each != " "]
BOS, THINK = len(PIECES), len(PIECES) + 22


@pytest.fixture
def folder(tmp_path):
    lines = [b"%s %d" % (b64encode(piece), rank) for rank, piece in enumerate(PIECES)]
    (tmp_path / "tiktoken.model").write_bytes(b"\n".join(lines) + b"\n")
    added = {BOS: {"content": "[BOS]", "special": True}, THINK: {"content": "<think>", "special": False}}
    config = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


def test_words_end_at_capitals_at_chinese_and_after_three_digits(folder):
    tokenizer, text = load_tokenizer(folder), "".join(WORDS)
    assert tokenizer.encode(text, add_special=True) == [PIECES.index(word.encode()) for word in WORDS]
    assert tokenizer.decode(tokenizer.encode(text + "é🌍")) == text + "é🌍"


def test_the_ids_after_the_ranks_are_named_by_the_config_or_reserved(folder):
    tokenizer, reserved = load_tokenizer(folder), f"<|reserved_token_{BOS + 255}|>"
    assert tokenizer.encode(f"[BOS]<think>{reserved}") == [BOS, THINK, BOS + 255] and tokenizer.size == BOS + 256
    assert tokenizer.encode("[BOS]<think>", parse_special=False) == [*b"[BOS]", THINK]


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("tiktoken.model", "version https://git-lfs", "not a usable tokenizer"),
        ("tiktoken.model", "IQ== 0\nIg== 1", "single bytes are missing"),
        ("tokenizer_config.json", '{"tokenizer_class": "Other"}', "that is Other"),
    ],
)
def test_a_file_that_is_not_kimis_is_refused(folder, file, text, words):
    (folder / file).write_text(text)
    with pytest.raises(CheckpointError, match=words):
        load_tokenizer(folder)
