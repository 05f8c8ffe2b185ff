"""Images over HTTP, through the real engine and a tiny Yi-VL."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from jaxinfer.engine.options import EngineOptions
from jaxinfer.text.pipeline import Pipeline
from tests.reference import tiny
from tests.serving.servers import CHAT, MESSAGES, RESPONSES, serving
from tests.text.references import picture
from tests.text.test_images import encoded, part, text, url
from tests.text.tiny_tokenizer import write_tokenizer


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = shutil.copytree(tiny.checkpoint("yi_vl"), tmp_path_factory.mktemp("vision") / "model")
    write_tokenizer(folder)
    options = EngineOptions(dtype="float32", tp=1, max_num_seqs=8, max_step_tokens=8)  # an image is 16 tokens
    with serving(Pipeline.load(folder, options), tmp_path_factory.mktemp("storage")) as client:
        yield client


def asking(*parts):
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": [*parts, text("What?")]}]
    return {"messages": messages, "max_tokens": 3, "temperature": 0, "logprobs": True}


def test_the_pixels_decide_the_answer_whatever_the_file_and_the_neighbours(client):
    def logprobs(parts):
        return [entry["logprob"] for entry in client.post(CHAT, **asking(*parts))["choices"][0]["logprobs"]["content"]]

    photo, exif = picture(9, 20), Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    files = [
        encoded(photo),
        encoded(photo, "WEBP", lossless=True),
        encoded(photo.convert("RGBA")),
        encoded(photo.rotate(90, expand=True), exif=exif),
        encoded(picture(20, 9).convert("L"), "JPEG"),
    ]
    with ThreadPoolExecutor(6) as pool:
        first, *same, other, without = pool.map(logprobs, [*([part(url(file))] for file in files), []])
    np.testing.assert_allclose(same, [first] * 3, atol=1e-5)
    assert min(abs(first[0] - other[0]), abs(first[0] - without[0])) > 1e-3
    assert client.http.get("/props").json()["modalities"] == {"vision": True}


def test_every_protocol_shows_the_model_the_same_image_from_a_user_or_a_tool(client, monkeypatch):
    seen, submit = [], client.engine.submit
    monkeypatch.setattr(client.engine, "submit", lambda requests, sink: seen.extend(requests) or submit(requests, sink))
    address = url(encoded(picture(9, 20)))
    chats = [part(address), text("What?")]
    items = [{"type": "input_image", "image_url": address}, {"type": "input_text", "text": "What?"}]
    source = {"type": "base64", "media_type": "image/png", "data": address.partition(",")[2]}
    blocks = [{"type": "image", "source": source}, text("What?")]
    system = {"role": "system", "content": "S"}
    result = {"type": "tool_result", "tool_use_id": "c", "content": blocks}
    for path, field, message in [
        (CHAT, "messages", {"role": "user", "content": chats}),
        (RESPONSES, "input", {"role": "user", "content": items}),
        (MESSAGES, "messages", {"role": "user", "content": blocks}),
        (RESPONSES, "input", {"type": "function_call_output", "call_id": "c", "output": items}),
        (MESSAGES, "messages", {"role": "user", "content": [result]}),
    ]:
        client.post(path, max_tokens=1, **{field: [system, message]})
    assert seen[0].prompt == seen[1].prompt == seen[2].prompt != seen[3].prompt == seen[4].prompt
    np.testing.assert_array_equal([request.images[0].pixels for request in seen], [seen[0].images[0].pixels] * 5)
    counted = client.post(f"{MESSAGES}/count_tokens", messages=[system, {"role": "user", "content": blocks}])
    assert counted["input_tokens"] == len(seen[0].prompt)


def test_an_image_that_is_not_in_the_request_is_refused(client):
    response = client.http.post(CHAT, json=asking(part(f"{client.url}/health")))
    assert response.status_code == 400 and "nothing is fetched" in response.json()["error"]["message"]
