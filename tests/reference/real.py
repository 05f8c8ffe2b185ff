"""What transformers computes, in float32, from the two real models that the tests use."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from jaxinfer_convert import CheckpointError, resolve

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MODELS = (SMOLLM, GRANITE)


@dataclass(frozen=True)
class Case:
    prompt: list[int]
    prompt_logprobs: list[float]  # of each prompt token but the first
    continuation: list[int]  # greedy, with no stop at an end token
    logprobs: list[float]  # of each token of the continuation


def fetch(model, weights=True):
    """The model's folder. A mirror of the hub may lack the Smol ones, whose tests are then skipped."""
    try:
        return resolve(model, weights=weights)
    except CheckpointError as error:
        if model.startswith("HuggingFaceTB/") and (status := re.search("the hub answered 40[34]", str(error))):
            pytest.skip(f"{model} is not to be had: {status[0]}")
        raise


def path(model):
    return Path(__file__).parent / "real_outputs" / f"{model.split('/')[1]}.json"


def cases(model):
    """Prompts of 5, 60, 250 and 700 tokens."""
    return [Case(**case) for case in json.loads(path(model).read_text())]
