import json

import pytest
from jaxinfer_convert import CheckpointError

from jaxinfer.text.tokenizer import NoTokenizer, load_tokenizer
from tests.text.vocab_references import RECORD, TEXT, write_case

EXPECTED = json.loads(RECORD.read_text())


@pytest.mark.parametrize("case", EXPECTED)
def test_the_ids_are_those_of_transformers(case, tmp_path):
    assert load_tokenizer(write_case(tmp_path, *case.split())).encode(TEXT, add_special=True) == EXPECTED[case]


def test_merges_saved_on_windows_give_the_same_ids(tmp_path):
    merges = write_case(tmp_path, "Qwen2Tokenizer", "plain") / "merges.txt"
    merges.write_text(merges.read_text("utf-8") + "\n", "utf-8-sig", newline="\r\n")
    assert load_tokenizer(tmp_path).encode(TEXT, add_special=True) == EXPECTED["Qwen2Tokenizer plain"]


def test_an_unknown_class_is_named_and_not_guessed_at(tmp_path, caplog):
    assert isinstance(load_tokenizer(write_case(tmp_path, "BartTokenizer", "plain")), NoTokenizer)
    assert "that is BartTokenizer" in caplog.text


@pytest.mark.parametrize("line", ["a b c", "never seen"])
def test_a_damaged_merge_is_refused(line, tmp_path):
    (write_case(tmp_path, "GPT2Tokenizer", "plain") / "merges.txt").write_text(line)
    with pytest.raises(CheckpointError, match=r"merges.txt and vocab.json are not a usable tokenizer"):
        load_tokenizer(tmp_path)
