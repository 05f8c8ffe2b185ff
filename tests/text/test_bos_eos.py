import json

import pytest

from jaxinfer.text.tokenizer import load_tokenizer
from tests.text.asking import chat, complete
from tests.text.bos_references import FLAGS, RECORD, spell, write_case
from tests.text.tiny_tokenizer import BOS, TEMPLATE, TURN

ANSWERS = json.loads(RECORD.read_text())


@pytest.mark.parametrize("case", ANSWERS["4"])
def test_bos_and_eos_are_those_of_the_transformers_that_writes_such_files(tmp_path, case):
    tokenizer_class, post_processor = case.split()
    left_to_the_file = post_processor not in ("none", "byte_level") or tokenizer_class == "unstated"
    for place, flags in enumerate(FLAGS):
        version = "5" if left_to_the_file and not flags else "4"
        tokenizer = load_tokenizer(write_case(tmp_path, tokenizer_class, post_processor, flags))
        assert spell(tokenizer.encode("a", add_special=True)) == ANSWERS[version][case].split()[place], flags
        assert tokenizer.encode("a") == [ord("a")]


def test_with_deepseeks_files_every_kind_of_prompt_gets_one_bos(pipeline_with, tmp_path):
    write_case(tmp_path, "LlamaTokenizerFast", "byte_level", {"add_bos_token": True, "chat_template": TEMPLATE})
    pipeline = pipeline_with(folder=tmp_path)
    assert complete(pipeline, prompt="a").prompt_token_ids == [BOS, ord("a")]
    assert complete(pipeline, prompt="<|bos|>a").prompt_token_ids == [BOS, ord("a")]
    assert chat(pipeline).prompt_token_ids[:2] == [BOS, TURN]
