"""The `jaxinfer` command over the fake engine, which repeats its prompt. MODEL is a folder with a tokenizer."""

from pathlib import Path

from jaxinfer_serving.cli import main

from jaxinfer.text.pipeline import Pipeline
from tests.text.fake_engine import fake_pipeline


def load(model, options, text_options, defaults, progress):
    return fake_pipeline(Path(model), lambda request: request.prompt[1:], text_options, defaults, delay=0.002)


if __name__ == "__main__":
    Pipeline.load = load
    main()
