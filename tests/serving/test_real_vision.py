"""SmolVLM on its real weights, against transformers' processor and greedy answer."""

import json

import numpy as np
import pytest
from PIL import Image

from jaxinfer import LLM, SamplingParams
from tests.reference import real, vision
from tests.serving.servers import CHAT, serving
from tests.text.test_images import encoded, part, text, url

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def llm():
    sizes = {"tp": 1, "max_num_seqs": 1, "max_step_tokens": 64, "max_model_len": 1024}
    with LLM(real.fetch(vision.REAL_MODEL), dtype="float32", **sizes) as llm:
        yield llm


def asking(image):
    return [{"role": "user", "content": [image, text(vision.REAL_QUESTION)]}]


def files_with_the_same_pixels():
    photo, exif = vision.real_picture(), Image.Exif()
    exif[0x0112] = 8  # the phone was on its side
    cut_out = np.array(photo.convert("RGBA"))
    cut_out[cut_out.min(axis=2) == 255] = 0  # the white becomes transparent black
    yield encoded(photo)
    yield encoded(photo.rotate(-90, expand=True), "WEBP", lossless=True, exif=exif)
    yield encoded(Image.fromarray(cut_out))
    yield encoded(Image.fromarray(cut_out).quantize(4))


def test_smolvlm_gives_transformers_prompt_and_answer_in_python_and_over_http(llm, tmp_path):
    expected = json.loads(vision.REAL_OUTPUT.read_text())
    greedy = {"temperature": 0, "max_tokens": len(expected["continuation"])}
    result = llm.chat(asking({"type": "image", "image": vision.real_picture()}), SamplingParams(logprobs=0, **greedy))
    assert (result.prompt_token_ids, result.token_ids) == (expected["prompt"], expected["continuation"])
    np.testing.assert_allclose([each.logprob for each in result.logprobs], expected["logprobs"], atol=2e-3)

    with serving(llm._pipeline, tmp_path) as client:
        for file in files_with_the_same_pixels():
            reply = client.post(CHAT, messages=asking(part(url(file))), **greedy)
            assert reply["choices"][0]["message"]["content"] == expected["text"]
            assert reply["usage"]["prompt_tokens"] == len(expected["prompt"])
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 300  # so the pixels are equal
