"""From what a user writes to what the device is given."""

import numpy as np
import pytest

from jaxinfer.errors import InvalidRequest
from jaxinfer.sampling import Breakers, SamplingParams, dry, prepare

PIECES = [b"a", b"b", b":", b"://", b"#", b"x#", b"##", b"\xc3", b"\xa9", b"ab"]


class Toy:
    """Tokenizes by the longest piece."""

    size = len(PIECES)

    def token_bytes(self, token):
        return PIECES[token]

    def encode_plain(self, text):
        data, tokens = text.encode(), []
        while data:
            piece = max((piece for piece in PIECES if data.startswith(piece)), key=len)
            data, tokens = data[len(piece) :], [*tokens, PIECES.index(piece)]
        return tokens


@pytest.mark.parametrize(
    "fields",
    [
        {"repeat_last_n": -1},
        {"dry_penalty_last_n": -1},
        {"temperature": 1e39},
        {"temperature": True},
        {"repeat_penalty": 1e-39},
        {"top_k": 1.5},
        {"samplers": ["top_q"]},
        {"typical_p": 0.5, "typ_p": 0.6},
        {"repeat_penalty": 1.1, "repetition_penalty": 1.2},
        {"max_tokens": 2, "min_tokens": 3},
    ],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(fields):
    with pytest.raises(InvalidRequest, match=list(fields)[-1]):
        SamplingParams(**fields)


def test_a_value_comes_from_the_request_then_the_flags_then_the_model():
    model = SamplingParams.from_generation_config({"temperature": 0.6, "top_k": 20, "top_p": 0.9, "max_tokens": 1})
    flags = SamplingParams.from_flags({"temperature": 0.7, "top_k": 30, "top_p": None})
    params = SamplingParams(temperature=1.0).with_defaults(flags).with_defaults(model)
    assert (params.temperature, params.top_k, params.top_p, params.max_tokens) == (1.0, 30, 0.9, None)


def test_one_spelling_of_the_penalty_displaces_a_default_in_the_other():
    params = SamplingParams(repeat_penalty=1.0).with_defaults(SamplingParams(repetition_penalty=1.3))
    assert params.repeat_penalty == params.repetition_penalty == 1


def test_a_model_that_does_not_sample_is_greedy_whatever_its_temperature():
    assert SamplingParams.from_generation_config({"do_sample": False, "temperature": 1.0}).temperature == 0


def test_a_bias_by_text_goes_to_each_of_its_tokens_and_adds_up():
    settings = prepare(SamplingParams(logit_bias=[["ab:", 2], [2, 1], ["#", False]]), 0, Toy.size, (), Toy())
    assert settings.bias.tolist() == [0, 0, 3, 0, -np.inf, 0, 0, 0, 0, 2]


@pytest.mark.parametrize(
    ("text", "sequences"),
    [
        (":", [[2], [3]]),
        ("##", [[6], [4, 4], [5, 4]]),
        ("#ab:", [[4, 9, 2], [5, 9, 2], [6, 9, 2]]),
        ("é", [[7, 8]]),
    ],
)
def test_a_breaker_is_every_way_to_spell_its_string(text, sequences):
    got, expected = Breakers.from_strings([text], Toy(), Toy.size), Breakers.from_sequences(sequences, Toy.size)
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(("breaker", "penalty"), [("é", 2.0**3), ("##", 2.0**0)])
def test_a_repeat_is_counted_only_from_a_breaker_of_two_tokens_on(breaker, penalty):
    history = np.array([0, 5, 4, 1, 1, 2, 0, 5, 4, 1, 1])  # "a x# # b b :", then all but its last token again
    breakers = Breakers.from_strings([breaker], Toy(), Toy.size)
    logits = dry(np.zeros(Toy.size, np.float32), history, len(history), multiplier=1.0, base=2.0, breakers=breakers)
    assert logits[2] == pytest.approx(-penalty)


def test_the_choices_of_a_request_read_its_bias_once():
    class Counted(tuple):
        reads = 0

        def __iter__(self):
            self.reads += 1
            return super().__iter__()

    params = SamplingParams()
    vars(params)["logit_bias"] = entries = Counted([(1, 2.0), (3, False)])
    biases = [prepare(params, choice, 4, (), None).bias.tolist() for choice in range(3)]
    assert (biases, entries.reads) == ([[0, 2, 0, -np.inf]] * 3, 1)
