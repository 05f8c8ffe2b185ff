import itertools

import pytest

from jaxinfer.text.options import TextOptions
from tests.text.fake_engine import fake_pipeline


@pytest.fixture
def pipeline_with(tmp_path):
    """Makes pipelines over fake engines, and closes them."""
    made, numbers = [], itertools.count()

    def make(script="Hello", reasoning="auto", tools="auto", folder=None, engine=None, defaults=None, **tokenizer):
        options = TextOptions(reasoning_parser=reasoning, tool_call_parser=tools)
        folder = folder or tmp_path / str(next(numbers))
        made.append(fake_pipeline(folder, script, options, defaults, tokenizer, **(engine or {})))
        return made[-1]

    yield make
    for pipeline in made:
        pipeline.close()
