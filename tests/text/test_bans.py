"""`bad_words`, `allowed_token_ids` and `stop_regex`."""

import random
import re

import numpy as np
import pytest

from jaxinfer.errors import InvalidRequest
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.requests import CompletionRequest
from tests.text.asking import chat, complete
from tests.text.tiny_tokenizer import END


def allowed_by(constraint):
    mask = np.full(9, -1, np.int32)
    constraint.fill_mask(mask)
    return set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")[:259]).tolist())


def constraint_of(pipeline, **body):
    return pipeline.builder.completion(CompletionRequest.from_wire({"prompt": "ab", **body}))[0].request.constraint


def test_a_token_is_forbidden_exactly_when_it_would_complete_a_bad_word(pipeline_with):
    words, rng, output = ["abc", " bb", "cabca", "d"], random.Random(0), ""
    constraint = constraint_of(pipeline_with(), bad_words=words)
    for _ in range(300):
        completing = {byte for byte in range(256) for word in words if (output + chr(byte)).endswith(word.strip())}
        assert allowed_by(constraint) == set(range(259)) - completing
        output += rng.choice("abc ")
        constraint.advance(ord(output[-1]))


def test_a_bad_word_is_forbidden_with_and_without_a_space_before_it(pipeline_with):
    pipeline = pipeline_with(added=["cat", " cat"])
    result = complete(pipeline, [259, 260, ord("!")], bad_words=["cat"])
    assert not {259, 260} & set(result.token_ids) and result.text.endswith("!")


def test_a_copy_looks_ahead_without_moving_the_original(pipeline_with):
    constraint = constraint_of(pipeline_with(), bad_words=["ab"], regex="[ac][bc]")
    scout = constraint.copy()
    scout.advance(ord("a"))
    assert (allowed_by(scout), allowed_by(constraint)) == ({ord("c")}, {ord("a"), ord("c")})
    constraint.advance(ord("c"))
    assert allowed_by(constraint) == {ord("b"), ord("c")}


def test_allowed_ids_forbid_the_end_token_too(pipeline_with):
    result = chat(pipeline_with("Hi<|end|>"), allowed_token_ids=[ord("x"), ord("i")], max_tokens=6)
    assert result.finish_reason == "length" and re.fullmatch(".i[xi]{4}", result.text)


def test_a_choice_ends_when_no_token_is_left(pipeline_with):
    body = {"prompt": "Hi", "n": 2, "regex": "aab", "allowed_token_ids": [ord("a"), ord("b"), END], "bad_words": ["ab"]}
    results = pipeline_with().complete(CompletionRequest.from_wire(body)).results()
    assert [(each.text, each.finish_reason, each.matched_stop) for each in results] == [("aa", "stop", None)] * 2


@pytest.mark.parametrize(
    ("fields", "text", "matched"),
    [
        ({"stop_regex": r"\d+ "}, "It is 42 ", r"\d+ "),
        ({"stop_regex": [r"\bor\b", "[0-9]é"]}, "It is 42 or", r"\bor\b"),
        ({"stop_regex": "^is"}, "It is 42 or 7é. It is", END),
        ({"stop_regex": "[.!?]$"}, "It is 42 or 7é.", "[.!?]$"),
        ({"stop_regex": "It", "min_tokens": 2}, "It is 42 or 7é. It", "It"),
        ({"stop_regex": "42", "stop": "42 and"}, "It is 42", "42"),
        ({"stop_regex": "7", "stop": " or"}, "It is 42", " or"),
    ],
    ids=str,
)
def test_a_stop_pattern_ends_the_text_after_its_match(pipeline_with, fields, text, matched):
    result = complete(pipeline_with(), "It is 42 or 7é. It is", **fields)
    assert (result.text, result.finish_reason, result.matched_stop) == (text, "stop", matched)


def test_what_follows_a_match_inside_its_token_is_cut(pipeline_with):
    assert complete(pipeline_with(added=["one; two"]), "one; two", stop_regex=";").text == "one;"


def test_a_match_reaches_back_1024_bytes(pipeline_with):
    pipeline = pipeline_with()
    for filler, matched in [(1023, "<.*>"), (1024, END)]:
        assert complete(pipeline, f"..<{'-' * filler}>", stop_regex="<.*>", max_tokens=-1).matched_stop == matched


def test_a_pattern_that_would_backtrack_for_ever_is_harmless(pipeline_with):
    assert complete(pipeline_with(), "a" * 200 + "!", stop_regex="(a+)+b").matched_stop == END


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("stop_regex", "(?=a)", "RE2 cannot compile"),
        ("stop_regex", "a*", "empty text"),
        ("stop_regex", ".{1000}", "too large"),
        ("allowed_token_ids", [259], "from 0 to 258"),
    ],
)
def test_from_python_what_cannot_be_honoured_is_refused(pipeline_with, name, value, cause):
    with pytest.raises(InvalidRequest, match=cause) as caught:
        pipeline_with().complete(CompletionRequest(prompt="a", params=SamplingParams(**{name: value})))
    assert caught.value.param == name
