"""Data ranks that share one copy of the experts, through the engine."""

from tests.models.engines import assert_matches
from tests.reference import tiny


def test_ranks_that_share_the_experts_match_transformers():
    assert_matches(tiny.checkpoint("gpt_oss"), tiny.expected("gpt_oss"), ep=2, dp=2, dp_attention=True)
