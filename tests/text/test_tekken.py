import json
import random
import re
from base64 import b64encode
from itertools import pairwise

import pytest
from jaxinfer_convert import CheckpointError

from jaxinfer.text.tokenizer import load_tokenizer
from tests.text.asking import complete
from tests.text.tiny_tokenizer import write_tokenizer

PATTERN, SPECIAL = r" ?[^\s\d]+|\d|\s+", 24
# No two tokens spell "cbcb", so only the word itself becomes it. The last token is beyond the model's ids.
MERGED = [b"bc", b"ab", b"aa", b"abc", b" a", b"aab", b"aaaa", b" abc", b"cbcb", "é".encode(), b"12", b"ca"]
PIECES = [bytes([byte]) for byte in range(256)] + MERGED


def write_tekken(folder, version="v7", **fields):
    sizes = {"default_vocab_size": SPECIAL + len(PIECES) - 1, "default_num_special_tokens": SPECIAL}
    vocab = [{"rank": rank, "token_bytes": b64encode(piece).decode()} for rank, piece in enumerate(PIECES)]
    spec = {"config": {"pattern": PATTERN, "version": version, **sizes}, "vocab": vocab, **fields}
    (folder / "tekken.json").write_text(json.dumps(spec))
    return folder


def naive_encode(text):
    """tiktoken's rule: of a word's neighbouring parts, join the two that make the lowest-ranked token, and repeat."""
    ranks, tokens = {piece: rank for rank, piece in enumerate(PIECES[:-1])}, []
    for word in map(str.encode, re.findall(PATTERN, text)):
        parts = [word] if word in ranks else [bytes([byte]) for byte in word]
        while joins := [(ranks[a + b], place) for place, (a, b) in enumerate(pairwise(parts)) if a + b in ranks]:
            _, place = min(joins)
            parts[place : place + 2] = [parts[place] + parts[place + 1]]
        tokens += [SPECIAL + ranks[part] for part in parts]
    return tokens


def test_tokens_are_those_of_merging_by_rank(tmp_path):
    tokenizer, rng = load_tokenizer(write_tekken(tmp_path)), random.Random(0)
    for text in ["", "cbcb", *("".join(rng.choices("aaabbcc 12é\n🌍", k=20)) for _ in range(300))]:
        assert tokenizer.encode(text) == naive_encode(text)
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_an_early_file_has_mistrals_usual_special_tokens(tmp_path):
    tokenizer, text = load_tokenizer(write_tekken(tmp_path)), "[INST]abc[/INST]<SPECIAL_23></s>"
    assert tokenizer.encode(text, add_special=True) == [1, 3, *naive_encode("abc"), 4, 23, 2]
    assert tokenizer.encode_plain(text) == naive_encode(text)
    assert tokenizer.special_ids == set(range(SPECIAL))


def test_a_later_file_lists_its_special_tokens(tmp_path):
    listed = [{"rank": rank, "token_str": name} for rank, name in enumerate(["<unk>", "<s>", "</s>", "[THINK]"])]
    tokenizer = load_tokenizer(write_tekken(tmp_path, "v13", special_tokens=listed))
    assert tokenizer.encode("<s>[THINK][INST]", add_special=True) == [1, 3, *naive_encode("[INST]")]


def test_a_completion_starts_with_bos_ends_at_eos_and_can_be_constrained(pipeline_with, tmp_path):
    pipeline = pipeline_with(" abc", folder=write_tekken(tmp_path))
    result = complete(pipeline, prompt="ab")
    assert (result.text, result.prompt_token_ids, result.matched_stop) == (" abc", [1, *naive_encode("ab")], 2)
    assert complete(pipeline, prompt="ab", regex="é12").text == "é12"


def test_a_tokenizer_json_is_preferred(tmp_path):
    write_tokenizer(write_tekken(tmp_path))
    assert load_tokenizer(tmp_path).encode("abc") == list(b"abc")


@pytest.mark.parametrize(
    ("fields", "reason"), [({"version": "v13"}, "no 'special_tokens'"), ({"vocab": []}, "lists 0 of its 267 tokens")]
)
def test_a_damaged_file_is_named(tmp_path, fields, reason):
    with pytest.raises(CheckpointError, match=rf"tekken\.json is not a usable tokenizer.*{reason}"):
        load_tokenizer(write_tekken(tmp_path, **fields))
