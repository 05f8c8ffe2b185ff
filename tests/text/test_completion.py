import json

import numpy as np
import pytest

from jaxinfer import SamplingParams
from jaxinfer.errors import InvalidRequest
from jaxinfer.text.requests import CompletionRequest
from tests.text.asking import chat, complete
from tests.text.tiny_tokenizer import BOS, END, THINKING_TEMPLATE, TURN, write_tokenizer


def test_choices_are_numbered_by_prompt_and_each_prompt_counts_once(pipeline_with):
    pipeline = pipeline_with(lambda request: f"{chr(request.prompt[-1])}{request.choice}")
    job = pipeline.complete(CompletionRequest.from_wire({"prompt": ["a", [98, 99], np.array([100])], "n": 2}))
    assert [(each.index, each.text) for each in job.results()] == list(enumerate(["a0", "a1", "c0", "c1", "d0", "d1"]))
    assert (job.usage.prompt_tokens, job.usage.completion_tokens, job.usage.reasoning_tokens) == (5, 18, None)


@pytest.mark.parametrize(("prompt", "tokens"), [("a", [BOS, 97]), ("<|bos|>a", [BOS, 97]), ([97], [97]), ("", [BOS])])
def test_text_gets_one_bos_and_ids_get_none(pipeline_with, prompt, tokens):
    assert complete(pipeline_with(), prompt=prompt).prompt_token_ids == tokens


@pytest.mark.parametrize(
    ("body", "count"), [({"max_tokens": None}, 16), ({"max_tokens": None, "n_predict": 3}, 3), ({"max_tokens": -1}, 47)]
)
def test_the_token_limit(pipeline_with, body, count):
    assert complete(pipeline_with("x" * 99, engine={"max_model_len": 50}), **body).text == "x" * count


def test_nothing_is_parsed(pipeline_with):
    assert complete(pipeline_with(template=THINKING_TEMPLATE), "<think>a</think>b").text == "<think>a</think>b"


@pytest.mark.parametrize(
    ("script", "body", "text", "matched"),
    [
        ("abcd", {"stop": ["cd", "bcd"]}, "a", "bcd"),
        ("abcd", {"stop": "bc", "include_stop_str_in_output": True}, "abc", "bc"),
        ("abcd", {"stop": "Hia"}, "abcd", END),
        ("abab", {"stop": "ab", "min_tokens": 2}, "ab", "ab"),
        ("abab", {"stop": "ab", "min_tokens": 1}, "", "ab"),
        ("ab", {"stop": "ab", "max_tokens": 2}, "", "ab"),
        ("a\0b", {"stop_token_ids": [0]}, "a", 0),
        ("abc", {"stop_token_ids": [98], "stop": "ab", "no_stop_trim": True}, "ab", 98),
        ("a<|turn|>b", {"no_stop_trim": True}, "ab", END),
        ("a<|turn|>b", {"skip_special_tokens": False}, "a<|turn|>b", END),
        ("a", {"skip_special_tokens": False, "no_stop_trim": True}, "a<|end|>", END),
        ("a<|end|>b!", {"ignore_eos": True, "stop": "!"}, "ab", "!"),
    ],
)
def test_how_a_choice_stops(pipeline_with, script, body, text, matched):
    result = complete(pipeline_with(), script, **body)
    assert (result.text, result.matched_stop, result.finish_reason) == (text, matched, "stop")


def test_a_character_that_the_prompt_began_is_finished(pipeline_with):
    first, *rest = "€".encode()
    assert complete(pipeline_with(), [*rest, 33], prompt=[97, first]).text == "€!"


@pytest.mark.parametrize("prompt", ["aéb", [BOS, *"aéb".encode()]])
def test_echo_puts_the_prompt_first_with_offsets_in_characters(pipeline_with, prompt):
    result = complete(pipeline_with(), "éc", prompt=prompt, echo=True, logprobs=0, max_tokens=3)
    assert (result.text, result.token_ids) == ("aébéc", list("éc".encode()))
    assert [entry.offset for entry in result.logprobs] == [0, 0, 1, 1, 2, 3, 3, 4]
    assert [entry.logprob for entry in result.logprobs] == [None] + [-0.5] * 7


@pytest.mark.parametrize("logprobs", [None, 1])
def test_echo_allows_scoring_without_generating(pipeline_with, logprobs):
    result = complete(pipeline_with(), prompt="a<|turn|>b", echo=True, logprobs=logprobs, max_tokens=0)
    assert (result.text, result.token_ids, result.finish_reason) == ("a<|turn|>b", [], "length")
    assert (result.logprobs and [entry.offset for entry in result.logprobs]) == (logprobs and [0, 0, 1, 9])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"prompt": None}, "must be a string"),
        ({"prompt": []}, "not empty"),
        ({"prompt": [1, "a"]}, "not a token id"),
        ({"prompt": [True]}, "not a token id"),
        ({"prompt": [-1]}, "not a token id"),
        ({"prompt": ["a", 1]}, "a list"),
        ({"prompt": "\udfff"}, "surrogate"),
        ({"prompt": ["a"] * 33, "n": 128}, "4096"),
        ({"max_tokens": 0}, "echo"),
    ],
)
def test_a_bad_completion_is_refused(pipeline_with, body, words):
    with pytest.raises(InvalidRequest, match=words):
        complete(pipeline_with(), **body)


def test_a_huge_prompt_is_refused_after_tokenizing_little_of_it(pipeline_with, monkeypatch):
    pipeline, seen = pipeline_with(), []
    encode = pipeline.model.tokenizer._encode
    monkeypatch.setattr(
        pipeline.model.tokenizer, "_encode", lambda text, **rest: seen.append(len(text)) or encode(text, **rest)
    )
    with pytest.raises(InvalidRequest) as caught:
        complete(pipeline, prompt="word " * 4_000_000)
    assert caught.value.code == "context_length_exceeded" and sum(seen) < 100_000


def test_the_end_set_is_the_union_of_every_source(pipeline_with, tmp_path):
    write_tokenizer(tmp_path, special=["<|eom_id|>"])
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 0}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, TURN]}))
    assert pipeline_with(folder=tmp_path).model.end_ids == {0, 1, TURN, END, 259}


def test_a_request_beats_the_flags_which_beat_the_generation_config(pipeline_with, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0.1, "top_p": 0.1, "top_k": 1}))
    pipeline = pipeline_with(folder=tmp_path, defaults=SamplingParams(temperature=0.2, top_p=0.2))
    chat(pipeline, temperature=0.3)
    params = pipeline.engine.requests[0].params
    assert (params.temperature, params.top_p, params.top_k) == (0.3, 0.2, 1)
