"""Every family against transformers, through the engine: chunked prefill, then cached decode."""

import numpy as np
import pytest

from jaxinfer.engine.request import Image
from jaxinfer.models.convert import convert
from tests.models.engines import TOLERANCE, assert_matches, load, score
from tests.reference import tiny
from tests.reference.tiny_configs import VARIANTS
from tests.tiers import tier, tiers

QUICK = ("llama", "granitemoe", "qwen3_moe", "gemma3", "deepseek_v3", "gpt_oss")
# Between them, these have every kind of layer and of padding.
SHARDED = ("llama_tied", "granite", "xverse_moe", "olmoe", "deepseek_v3", "gpt_oss")
QUICK_VARIANTS = ("llama4", "phi3_long")


def meshes():
    for name in tiny.MAIN_NAMES:
        yield pytest.param(name, 1, 1, marks=tier(name, QUICK, slow=tiny.MAIN_NAMES))
        yield pytest.param(name, 2, 2, marks=tier(name, ["llama_tied"], slow=SHARDED))
    for name, ep, tp in [("llama_tied", 1, 2), ("olmoe", 1, 3), ("gpt_oss", 4, 1), ("gpt_oss", 1, 4)]:
        yield pytest.param(name, ep, tp, marks=tier(name, slow=["olmoe"]))


@pytest.mark.parametrize(("name", "ep", "tp"), list(meshes()))
def test_family_matches_transformers(name, ep, tp):
    assert_matches(tiny.checkpoint(name), tiny.expected(name), ep, tp)


def assert_logits(folder, name, **options):
    expected = tiny.expected(name)
    with load(folder, **options) as engine:
        np.testing.assert_allclose(engine.logits(expected.prompt), expected.logits, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("name", tiers(VARIANTS, QUICK_VARIANTS, slow=VARIANTS))
def test_variant_matches_transformers_in_many_chunks(name):
    assert_logits(tiny.checkpoint(name), name)


@pytest.mark.parametrize("name", tiers([*VARIANTS, "gemma4"], slow=["gemma4", "phi3"]))
def test_converted_family_matches_transformers_in_one_chunk_on_two_devices(name, tmp_path):
    convert(tiny.checkpoint(name), tmp_path / "out")
    assert_logits(tmp_path / "out", name, tp=2, step=64)


@pytest.mark.parametrize("tp", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_yi_vl_reads_an_image_as_transformers_does(tp):
    expected = tiny.expected_with_image()
    with load(tiny.checkpoint("yi_vl"), tp=tp) as engine:
        scores = score(engine, expected.prompt, (Image(expected.start, expected.pixels),))
    logprobs = expected.logits - np.log(np.exp(expected.logits).sum(axis=1, keepdims=True))
    after = np.arange(expected.start + len(expected.embeddings), len(expected.prompt))
    wanted = logprobs[after - 1, np.array(expected.prompt)[after]]
    np.testing.assert_allclose(scores[after - 1], wanted, atol=TOLERANCE, rtol=0)
