"""Every family that sees against transformers, from the pictures in a chat to the logits and the greedy answer."""

import json
import shutil
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest
from jaxinfer_convert import CheckpointError
from jaxinfer_convert.quantized.lazy import as_quantized
from PIL import Image

from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import InvalidRequest
from jaxinfer.layers.vision.framing import BILINEAR, OwnSize, Tiles, TooThin
from jaxinfer.models import open_weights, read_config
from jaxinfer.models.convert import convert
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.pipeline import Pipeline
from jaxinfer.text.requests import ChatRequest
from tests.engine.driver import run, tokens
from tests.models.engines import TOLERANCE
from tests.models.params import assert_same_params
from tests.reference import tiny, vision
from tests.tiers import tiers

GREEDY = SamplingParams(temperature=0, max_tokens=vision.NEW_TOKENS, logprobs=0)
slow = pytest.mark.slow


def load(folder, drafter=None, **options):
    sizes = {"tp": 1, "ep": 1, "dp": 1, "max_num_seqs": 1, "max_step_tokens": 8, "max_model_len": 160}
    return closing(Pipeline.load(folder, EngineOptions(**{"dtype": "float32"} | sizes | options), drafter=drafter))


def choices(pipeline, messages, params=GREEDY, **fields):
    return pipeline.builder.chat(ChatRequest(messages=messages, params=params, local_images=True, **fields))


def assert_answers(name, updates):
    assert tokens(updates) == vision.expected(name).continuation
    logprobs = [update.logprobs.logprob for update in updates]
    np.testing.assert_allclose(logprobs, vision.manifest(name)["logprobs"], atol=TOLERANCE, rtol=0)


def assert_reads(name, pipeline):
    """Returns the engine's request. No sampler is compiled."""
    expected, (choice,) = vision.expected(name), choices(pipeline, vision.chat())
    assert choice.request.prompt == expected.prompt
    logits = pipeline.engine.logits(expected.prompt, choice.request.images)
    np.testing.assert_allclose(logits[:, vision.COLUMNS], expected.logits, atol=TOLERANCE, rtol=0)
    return choice.request


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl", pytest.param("qwen3_vl_moe", marks=slow)])
def test_family_matches_transformers_in_many_chunks(name):
    """The other families do so in `tests/engine/test_images.py`."""
    with load(vision.checkpoint(name)) as pipeline:
        request = assert_reads(name, pipeline)
        if name == "qwen2_5_vl":  # M-RoPE goes on in decode
            assert_answers(name, *run(pipeline.engine, request))


@pytest.mark.parametrize("name", tiers(vision.CASES, slow=["qwen3_vl"]))
def test_family_matches_transformers_in_one_chunk_on_two_devices(name):
    with load(vision.checkpoint(name), tp=2, max_step_tokens=128) as pipeline:
        assert_reads(name, pipeline)


@pytest.mark.parametrize("name", vision.CASES)
def test_a_config_reads_alike_as_transformers_5_saves_it(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(vision.manifest(name)["new_config"]))
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": vision.CASES[name].preprocessor}))
    assert read_config(tmp_path) == read_config(vision.checkpoint(name))


@pytest.mark.parametrize("name", tiers(vision.CASES, slow=["smolvlm"]))
def test_a_family_converts_to_orbax_and_back(name, tmp_path):
    convert(vision.checkpoint(name), tmp_path / "out")
    assert read_config(tmp_path / "out") == read_config(vision.checkpoint(name))
    assert_same_params(tmp_path / "out", vision.checkpoint(name), tp=2)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("gemma3", "vision_tower.", "vision_tower.vision_model."), ("qwen2_5_vl", "visual.", "model.visual.")],
)
def test_a_tower_loads_under_its_other_names(name, old, new, tmp_path):
    tensors = {key.replace(old, new): value for key, value in vision.tensors(name).items()}
    assert tensors.keys() != vision.tensors(name).keys()
    assert_same_params(vision.write_checkpoint(tmp_path, name, tensors), vision.checkpoint(name))


def test_qwen3_vls_experts_load_transposed_as_published(tmp_path):
    tensors = vision.tensors("qwen3_vl_moe")
    tensors |= {key: value.swapaxes(1, 2) for key, value in tensors.items() if ".experts." in key}
    assert_same_params(vision.write_checkpoint(tmp_path, "qwen3_vl_moe", tensors), vision.checkpoint("qwen3_vl_moe"))


def test_qwen3_vls_transposed_fp8_experts_stay_packed(tmp_path):
    tensors, random = vision.tensors("qwen3_vl_moe"), np.random.RandomState(0)
    stored = dict(tensors)
    for name in [name for name in tensors if ".experts." in name]:
        codes = (8 * tensors[name]).swapaxes(1, 2).astype(ml_dtypes.float8_e4m3fn)
        count, rows, columns = codes.shape
        scales = random.uniform(0.1, 0.2, (count, -(-rows // 8), -(-columns // 4))).astype(np.float32)
        stored |= {name: codes, f"{name}_scale_inv": scales}
        tensors[name] = (codes.astype(np.float32) * np.kron(scales, np.ones((8, 4), np.float32))[:, :rows, :columns]).mT
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 4]}}
    folder = tiny.write_folder(tmp_path, vision.CASES["qwen3_vl_moe"].config | fp8, stored)

    weights, home = open_weights(folder, read_config(folder)), "model.language_model.layers.1.mlp.experts"
    gate, up = np.split(tensors[f"{home}.gate_up_proj"], 2, axis=1)
    for name, expected in {"gate": gate, "up": up, "down": tensors[f"{home}.down_proj"]}.items():
        packed = as_quantized(weights.take(f"layers.1.mlp.experts.{name}.weight", expected.shape))
        assert packed is not None and packed.kind == "fp8"
        np.testing.assert_array_equal(packed.read(), expected)


def test_a_chat_with_images_gets_the_processors_template_and_any_other_the_tokenizers(tmp_path):
    folder = shutil.copytree(vision.checkpoint("qwen2_5_vl"), tmp_path / "model")
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    own, path = vision.template(vision.CASES["qwen2_5_vl"].marker), folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": "{{ '>' + messages[0].content }}"}))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": own}))
    with load(folder) as pipeline:
        assert choices(pipeline, vision.chat())[0].request.prompt == vision.expected("qwen2_5_vl").prompt
        assert choices(pipeline, [{"role": "user", "content": "Hi"}])[0].request.prompt == list(b">Hi")


@pytest.mark.parametrize("converted", [False, pytest.param(True, marks=slow)])
def test_a_checkpoint_without_its_tower_reads_text_and_says_why_not_images(converted, tmp_path):
    """Gemma 3 was once converted so."""
    tensors = {key: value for key, value in vision.tensors("gemma3").items() if key.startswith("language_model.")}
    folder = vision.write_checkpoint(tmp_path / "text", "gemma3", tensors)
    if converted:
        convert(folder, folder := tmp_path / "out")
    with load(folder) as pipeline:
        assert choices(pipeline, [{"role": "user", "content": "Hi"}])[0].request.prompt[2:6] == list(b"u\nHi")
        with pytest.raises(InvalidRequest, match="its checkpoint lacks the vision tower"):
            choices(pipeline, vision.chat())


@pytest.mark.parametrize(
    ("name", "file", "change", "words"),
    [
        ("gemma3", "preprocessor_config", {"do_pan_and_scan": True}, "do_pan_and_scan is true"),
        ("gemma3", "preprocessor_config", {"size": {"height": 8}}, "size must be 26 by 26"),
        ("gemma3", "config", {"mm_tokens_per_image": 16}, "cannot be pooled"),
        ("smolvlm", "preprocessor_config", {"do_normalize": False}, "do_normalize is false"),
        ("smolvlm", "preprocessor_config", {"max_image_size": {"longest_edge": 8}}, "longest_edge of 16"),
        ("smolvlm", "config", {"scale_factor": 3}, "3 at a time"),
        ("qwen3_vl", "preprocessor_config", {"merge_size": 1}, "merge_size is 1, but the tower's is 2"),
        ("qwen3_vl", "preprocessor_config", {"image_std": [1, 0, 1]}, "must be positive"),
        ("qwen2_5_vl", "config", {"rope_scaling": {"mrope_section": [1, 1, 1]}}, "add up to the 8 pairs"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(name, file, change, words, tmp_path):
    path = shutil.copytree(vision.checkpoint(name), tmp_path / name) / f"{file}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(CheckpointError, match=words):
        read_config(path.parent)


def test_pictures_of_any_shape_are_cut_as_transformers_cuts_them():
    tiles, own_size = Tiles(2048, 512, True, resample=0), OwnSize(28, 3136, 200704, resample=0)
    for case in json.loads((vision.DATA / "sizes.json").read_text()):
        picture, (rows, columns) = Image.new("L", case["size"]), case["tiles"]
        pieces = tiles(picture)
        assert [each.size for each in pieces if not isinstance(each, str)] == [(512, 512)] * (rows * columns + 1)
        assert pieces.count("\n") == rows + 1
        (view,) = own_size(picture)
        assert [view.height // 14, view.width // 14] == case["patches"]


@pytest.mark.parametrize(("least", "most"), [(1, 1), (4, 8), (64, 64), (4, 300)])
def test_no_picture_has_more_blocks_than_the_tower_is_compiled_for(least, most):
    framing = OwnSize(2, 4 * least, 4 * most, BILINEAR)
    for height in (1, 2, 3, 5, 9):
        for ratio in (1, 3, 50, 200):
            (view,) = framing(Image.new("L", (height * ratio, height)))
            assert 0 < view.width * view.height <= 4 * framing.most_blocks
    with pytest.raises(TooThin):
        framing(Image.new("L", (201, 1)))


def test_a_marker_in_a_users_words_is_only_text():
    content = [vision.text("<image> or <image_placeholder>?"), vision.chat()[0]["content"][1]]
    with load(vision.checkpoint("smolvlm")) as pipeline:
        (choice,) = choices(pipeline, [{"role": "user", "content": content}])
    assert bytes(choice.request.prompt[4:15]) == b"<image> or "
    assert [image.start for image in choice.request.images[:2]] == [17, 23]


def test_an_image_that_cannot_be_read_in_one_step_is_refused():
    refusal = pytest.raises(InvalidRequest, match="9 tokens must be read in one step")
    with load(vision.checkpoint("gemma3")) as pipeline, refusal:
        pipeline.start(choices(pipeline, vision.chat()))
