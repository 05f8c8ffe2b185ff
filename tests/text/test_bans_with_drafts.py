"""Speculation looks ahead through a copy of the constraint, and must leave the tokens as they were."""

from itertools import pairwise
from types import SimpleNamespace

import pytest

from jaxinfer.engine.request import Request
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.bans import BanConstraint, Bans
from tests.engine.driver import load, run, tokens
from tests.engine.test_drafts import EXPECTED, MODEL, SIZES, Replay

PROMPT, ALLOWED = EXPECTED.prompt[:5], range(10, 16)
BANNED = [(10, 11), (11, 11), (12, 10), (13, 14), (14, 12), (15, 15), (15, 13)]


def request(engine):
    words = {f"{first} {second}": [first, second] for first, second in BANNED}
    tokenizer = SimpleNamespace(encode_inside=lambda text, parse_special: words[text.strip()])
    params = SamplingParams(seed=1, temperature=5, max_tokens=40, bad_words=[*words], allowed_token_ids=[*ALLOWED])
    return Request(PROMPT, params, constraint=BanConstraint(Bans(params, tokenizer, engine.vocab_size), None))


@pytest.mark.slow
def test_a_seeded_request_with_bans_gives_the_same_tokens_with_drafts():
    with load(MODEL, **SIZES) as engine:
        plain = tokens(run(engine, request(engine))[0])
    assert set(plain) == set(ALLOWED) and not set(pairwise(plain)) & set(BANNED)
    with load(MODEL, drafter=Replay([PROMPT + plain], 7), **SIZES) as engine:
        assert tokens(run(engine, request(engine))[0]) == plain
