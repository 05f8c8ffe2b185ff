"""What is settled before loading: the mesh, and the sizes."""

from dataclasses import replace

import jax
import pytest

from jaxinfer.engine.blueprint import Blueprint, DoesNotFit
from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import InvalidOption
from jaxinfer.models import abstract_weights, read_config
from tests.engine.driver import load
from tests.reference import tiny


def draw(name="granitemoe", memory=None, **options):
    config = read_config(tiny.checkpoint(name))
    return Blueprint.draw(config, abstract_weights(config), EngineOptions(**options), jax.devices(), memory)


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("llama", {}, (2, 1, 2)),  # two KV heads, so a wider copy would repeat the cache
        ("granitemoe", {}, (2, 2, 1)),
        ("granitemoe", {"dp": 1}, (1, 4, 1)),
        ("granitemoe", {"tp": 2}, (1, 1, 2)),
        ("llama", {"ep": 3}, (1, 3, 1)),
    ],
)
def test_the_mesh_follows_the_options_and_otherwise_uses_every_device(name, options, shape):
    assert draw(name, **options).mesh.devices.shape == shape


def test_a_model_too_large_for_a_narrow_copy_gets_a_wider_one():
    config = replace(read_config(tiny.checkpoint("llama")), mlp_width=1_000_000)  # 768 MB
    for memory, shape in ((600e6, (2, 1, 2)), (400e6, (1, 1, 4))):
        blueprint = Blueprint.draw(config, abstract_weights(config), EngineOptions(), jax.devices(), int(memory))
        assert blueprint.mesh.devices.shape == shape


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ep": 3}, "ep=3 does not divide"),
        ({"ep": 2, "tp": 4}, "8 devices, but there are 4"),
        ({"dp": 5}, "5 devices"),
        ({"tp": 0}, "tp=0"),
        ({"dtype": "float16"}, "float16"),
        ({"page_size": 24}, "power of two"),
        ({"max_model_len": 10_000}, "more than the model's"),
        ({"max_model_len": 128, "kv_cache_tokens": 64}, "more than the cache's 64"),
        ({"max_num_seqs": 9, "max_step_tokens": 8}, "raise max_step_tokens"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(options, words):
    with pytest.raises(InvalidOption, match=words):
        draw(**options)


def test_the_context_shrinks_to_the_cache_with_a_notice(caplog):
    with load(kv_cache_tokens=64, max_model_len=None) as engine:
        assert engine.max_model_len == 64
    assert "context is cut" in caplog.text


def test_a_model_that_does_not_fit_is_refused_with_what_to_try():
    with pytest.raises(DoesNotFit, match="try quantize"):
        draw(memory=10_000)
