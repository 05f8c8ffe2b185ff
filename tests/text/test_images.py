import base64
import io
import json
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from jaxinfer.errors import InvalidRequest
from jaxinfer.layers.vision.framing import CentreCrop
from jaxinfer.text.chat.images import ImageReader
from tests.text import references
from tests.text.asking import chat, chat_request
from tests.text.references import IMAGE_CASES, picture
from tests.text.tiny_tokenizer import BOS


def vision(pad=True):
    background = tuple(int(255 * value) for value in references.MEAN) if pad else None
    framing = CentreCrop(references.IMAGE_SIZE, background)
    return SimpleNamespace(framing=framing, marker=None, placeholder=0, tokens=lambda pixels: 4)


def read_pixels(source, vision, local):
    (view,) = ImageReader(SimpleNamespace(vision=vision, vocab_size=1)).read(source, local)
    return view.pixels


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def part(source):
    return {"type": "image_url", "image_url": {"url": source}}


def text(words):
    return {"type": "text", "text": words}


def png_claiming(width, height):
    data = bytearray(encoded(picture(2, 2)))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


PICTURE = url(encoded(picture(9, 20)))


@pytest.fixture
def yi_vl(pipeline_with, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"mm_vision_tower": "vit"}))
    return pipeline_with(" A cat. \n### Human:", folder=tmp_path, engine={"vision": vision()})


@pytest.mark.parametrize("case", range(len(IMAGE_CASES)))
def test_pixels_equal_those_of_clips_processor(case):
    width, height, pad = IMAGE_CASES[case]
    pixels = read_pixels(url(encoded(picture(width, height))), vision(pad), local=False)
    assert pixels.dtype == np.uint8
    np.testing.assert_allclose(
        (pixels / 255 - references.MEAN) / references.STD, np.load(references.PIXELS)[case], atol=1e-6
    )


@pytest.mark.parametrize(
    ("mode", "colour", "format"),
    [
        ("RGBA", (90, 90, 90, 255), "PNG"),
        ("L", 90, "JPEG"),
        ("LA", (90, 255), "PNG"),
        ("LA", (0, 165), "PNG"),  # over white
        ("RGBA", (0, 0, 0, 165), "WEBP"),
        ("CMYK", (0, 0, 0, 165), "JPEG"),
        ("CMYK", (165, 165, 165, 0), "JPEG"),
        ("I;16", 90 * 257, "PNG"),
        ("RGB", (90,) * 3, "WEBP"),
    ],
)
def test_every_mode_and_format_gives_the_same_grey(mode, colour, format):
    pixels = read_pixels(url(encoded(Image.new(mode, (8, 8), colour), format, lossless=True)), vision(), local=False)
    np.testing.assert_array_equal(pixels, 90)


def test_a_photo_is_turned_upright_whether_it_is_a_url_a_path_or_an_object(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    (path := tmp_path / "photo.png").write_bytes(encoded(picture(9, 20).rotate(90, expand=True), exif=exif))
    with Image.open(path) as opened:
        for source in (url(path.read_bytes()), path, str(path), opened):
            np.testing.assert_array_equal(
                read_pixels(source, vision(), local=True), read_pixels(PICTURE, vision(), False)
            )


@pytest.mark.parametrize("format", ["JPEG", "MPO", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_phones_photo_in_any_orientation_is_near_the_clean_one(format, orientation):
    y, x = np.indices((32, 48))
    clean = np.stack([5 * x, 7 * y, 255 - 3 * x], axis=-1).astype(np.uint8)
    # EXIF says where the stored first row and column belong: top left, top right, bottom right, bottom left.
    stored = clean[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    stored = Image.fromarray(stored.swapaxes(0, 1) if orientation > 4 else stored)
    exif = Image.Exif()
    exif[0x0112] = orientation
    second_frame = {"save_all": True, "append_images": [picture(4, 4)]} if format == "MPO" else {}  # a depth map
    file = encoded(stored, format, exif=exif, quality=95, **second_frame)
    expected = read_pixels(Image.fromarray(clean), vision(), local=True)
    np.testing.assert_allclose(read_pixels(url(file), vision(), local=False), expected.astype(int), atol=8)


def test_a_long_thin_image_is_not_padded_at_full_size(monkeypatch):
    monkeypatch.setattr("jaxinfer.layers.vision.framing.MOST_PIXELS", 1_000_000)
    assert read_pixels(Image.new("RGB", (900_000, 1)), vision(), local=True).shape == (14, 14, 3)
    with pytest.raises(InvalidRequest, match="too thin"):
        read_pixels(Image.new("RGB", (900_000, 1)), vision(pad=False), local=True)


def test_a_request_from_the_wire_cannot_name_a_file(yi_vl, tmp_path):
    picture(9, 20).save(path := tmp_path / "private.png")
    for image in (part(str(path)), part(path.as_uri()), {"type": "image", "image": str(path)}):
        with pytest.raises(InvalidRequest, match="send a data: URL"):
            chat(yi_vl, messages=[{"role": "user", "content": [image]}], local_images=True)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([part(None)], "data: URL"),
        ([part("data:image/png;base64,A")], "cannot be read"),
        ([part(url(encoded(picture(9, 20))[:200]))], "cannot be read"),
        ([part(url(encoded(picture(2, 2), "BMP")))], "not a PNG"),
        ([part(url(png_claiming(8000, 7000)))], "50 megapixels"),
        ([part(url(png_claiming(80000, 70000)))], "50 megapixels"),
        ([part(PICTURE)] * 17, "limit is 16"),
    ],
)
def test_a_bad_image_is_refused(yi_vl, parts, words):
    with pytest.raises(InvalidRequest, match=words):
        chat(yi_vl, messages=[{"role": "user", "content": parts}])


def test_yi_vl_is_talked_to_in_its_own_format_whatever_template_it_carries(yi_vl):
    turns = [("user", [text("What?"), part(PICTURE)]), ("assistant", "Noise."), ("user", "Sure?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    system, conversation = yi_vl.render(chat_request(messages=messages)).split("\n\n")
    assert system.startswith("This is a chat between an inquisitive human") and system.endswith("详细的和礼貌的回答。")
    assert (
        conversation == "### Human: <image_placeholder>\nWhat?\n### Assistant: Noise.\n### Human: Sure?\n### Assistant:"
    )
    result = chat(yi_vl, messages=messages)
    assert (result.text, result.matched_stop) == ("A cat.", "###")
    before, after = (piece.encode() for piece in f"{system}\n\n{conversation}".split("<image_placeholder>"))
    (request,) = yi_vl.engine.requests
    assert request.prompt == [BOS, *before, 0, 0, 0, 0, *after]
    assert [image.start for image in request.images] == [1 + len(before)]


def test_several_images_keep_their_places_and_order(yi_vl):
    other = url(encoded(picture(5, 5)))
    system = {"role": "system", "content": "S"}
    for content in (
        [part(PICTURE), text("or"), part(other)],
        [text("<image_placeholder>\nor\n<image_placeholder>"), part(PICTURE), part(other)],
    ):
        result = chat(yi_vl, messages=[system, {"role": "user", "content": content}])
        assert bytes(result.prompt_token_ids[1:]) == b"S\n\n### Human: \0\0\0\0\nor\n\0\0\0\0\n### Assistant:"
        np.testing.assert_array_equal(yi_vl.engine.requests[-1].images[1].pixels, read_pixels(other, vision(), False))
