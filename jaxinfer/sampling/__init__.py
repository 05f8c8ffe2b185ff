"""From logits to tokens."""

from jaxinfer.sampling.params import FIELDS, MAX_LOGPROBS, Field, SamplingParams
from jaxinfer.sampling.vocabulary import Vocabulary

__all__ = ["FIELDS", "MAX_LOGPROBS", "Field", "SamplingParams", "Vocabulary"]
