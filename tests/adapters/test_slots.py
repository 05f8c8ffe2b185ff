"""Many adapters in one engine."""

import queue
import shutil
from dataclasses import replace
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jaxinfer_convert import CheckpointError
from jaxinfer_convert.quantized.packed import Packed

from jaxinfer import LLM, SamplingParams, load_model
from jaxinfer.cache.groups import CacheGroups
from jaxinfer.cache.manager import CacheManager
from jaxinfer.engine.adapters.slots import Adapter, AdapterSlots
from jaxinfer.engine.config import EngineConfig
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.request import Request
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.engine.sequence import Sequence
from jaxinfer.errors import InvalidOption, InvalidRequest
from jaxinfer.kernels import Kernels
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.lora import AdaptedLinear
from jaxinfer.models import abstract_weights, read_config
from jaxinfer.models.convert import convert
from tests.adapters.conftest import NAMES, SMALL
from tests.reference import adapters, tiny
from tests.reference.adapters import CASES, PROMPT, ROWS

GREEDY = SamplingParams(temperature=0, max_tokens=12)
MIXED = [*NAMES, None, *NAMES[::-1]]


def outputs(llm, lora):
    return [list(result.token_ids) for result in llm.generate([PROMPT] * len(lora), GREEDY, lora=lora)]


def assert_each_is_greedy_for_its_adapter(llm):
    """`logits` runs one adapter alone and reads no cached prefix, and is itself compared with PEFT."""
    together = outputs(llm, MIXED)
    assert len(set(map(tuple, together))) == 1 + len(NAMES)
    for name, tokens in zip(MIXED, together, strict=True):
        logits = llm.logits(PROMPT + tokens[:-1], lora=name)
        assert logits[len(PROMPT) - 1 :].argmax(axis=1).tolist() == tokens
        if name:
            np.testing.assert_allclose(logits[: len(PROMPT)][ROWS], adapters.expected(name), atol=2e-3)


def test_a_mixed_batch_with_too_few_slots_and_pages_gives_each_its_own_tokens(llm):
    with patch.object(Scheduler, "_preempt", autospec=True, side_effect=Scheduler._preempt) as preempt:
        assert_each_is_greedy_for_its_adapter(llm)
    assert any(call.args[2].adapter for call in preempt.call_args_list)
    base = tiny.expected("llama")
    np.testing.assert_allclose(llm.logits(base.prompt), base.logits, atol=2e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options",
    [
        {"tp": 4},
        {"dp": 2, "tp": 2},
        {"speculate": "ngram"},
        {"speculate": "llama"},
        {"kernels": "gpu"},
        {"kernels": "tpu"},
    ],
    ids=str,
)
def test_a_mixed_batch_in_other_engines(options):
    options = options | ({"speculate": tiny.checkpoint("llama")} if options.get("speculate") == "llama" else {})
    options = SMALL | {"tp": 1} | options | ({"page_size": 16} if "kernels" in options else {})
    with LLM(
        tiny.checkpoint("llama"), **options, lora={name: adapters.folder(name) for name in NAMES}, max_loras=2
    ) as llm:
        assert_each_is_greedy_for_its_adapter(llm)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("case", "mesh"), [("fused", {"tp": 2}), ("hybrid", {"tp": 1}), ("beside_experts", {"dp": 2, "dp_attention": True})]
)
def test_other_families(case, mesh):
    with LLM(tiny.checkpoint(CASES[case][0]), **SMALL, **mesh, lora={"a": adapters.folder(case)}) as llm:
        np.testing.assert_allclose(llm.logits(PROMPT, lora="a")[ROWS], adapters.expected(case), atol=2e-3)


@pytest.mark.slow
def test_a_slot_beside_packed_weights_equals_a_merge_into_their_values(tmp_path):
    convert(tiny.checkpoint("llama"), base := tmp_path / "int4", quantize="int4")
    folder = adapters.folder("some_layers")
    merged = nnx.jit(lambda model: model(np.array([PROMPT])))(load_model(folder, base_model=base))
    with LLM(folder, **SMALL, tp=1, base_model=base) as llm:
        assert isinstance(llm.params["layers"][1]["attention"]["qkv"]["weight"], Packed)
        np.testing.assert_allclose(llm.logits(PROMPT), merged[0], atol=2e-3)
        with pytest.raises(InvalidOption, match="no slots"):
            llm.load_lora("another", folder)
        with pytest.raises(InvalidOption, match="an adapter beside packed weights"):
            llm.update_params({"model.norm.weight": np.ones(64, np.float32)})


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["plain", "dora"])
def test_a_quantised_base_with_slots_of_its_own_or_an_adapter_that_no_slot_holds(case, tmp_path):
    convert(tiny.checkpoint("llama"), base := tmp_path / "int8", quantize="int8")
    folder, name = adapters.folder(case), "a" if case == "plain" else None
    merged = nnx.jit(lambda model: model(np.array([PROMPT])))(load_model(folder, base_model=base))
    options = {"model": base, "lora": {name: folder}} if name else {"model": folder, "base_model": base}
    with LLM(**options, **SMALL, tp=2) as llm:
        np.testing.assert_allclose(llm.logits(PROMPT, lora=name), merged[0], atol=2e-3)


@pytest.mark.parametrize("stored", ["float32", "bfloat16", "bits"])
@pytest.mark.parametrize("tokens", [5, 40])
def test_each_form_of_the_matmul_equals_a_loop_over_tokens(stored, tokens):
    def drawn(*shape):
        return random.standard_normal(shape).astype(jnp.bfloat16)

    def held(factor):
        return jnp.asarray(factor.view(np.uint16) if stored == "bits" else factor.astype(stored))

    random = np.random.default_rng(0)
    x, a, parts = drawn(tokens, 6).astype("f4"), drawn(2, 3, 4, 6), [drawn(3, 4, 5), drawn(3, 4, 7)]
    chosen = np.arange(tokens) % 4
    base = Linear(Kernels(Hardware("cpu"), "float32"), nnx.Param(jnp.zeros((12, 6))), None)
    layer = AdaptedLinear(base, {"a": held(a), "b": list(map(held, parts))}, jnp.asarray(chosen))
    expected = np.zeros((tokens, 12))
    for token in np.flatnonzero(chosen):
        pairs = zip(a[:, chosen[token] - 1], (b[chosen[token] - 1] for b in parts), strict=True)
        expected[token] = np.concatenate([x[token] @ down.T.astype("f4") @ up.astype("f4") for down, up in pairs])
    rounds_between = stored == "bfloat16"  # as an accelerator does
    np.testing.assert_allclose(nnx.jit(lambda layer: layer(x))(layer), expected, atol=0.1 if rounds_between else 1e-4)


def test_score_and_stream_take_an_adapter(llm):
    expected = jax.nn.log_softmax(adapters.expected("plain")[0])[PROMPT[4]]
    adapted, base = llm.score(PROMPT[:4], [PROMPT[4:5]] * 2, lora=["plain", None])
    assert adapted == pytest.approx(float(expected), abs=2e-3) and abs(adapted - base) > 0.01
    streamed = [token for delta in llm.stream(PROMPT, GREEDY, lora="plain") for token in delta.token_ids]
    assert [streamed] == outputs(llm, ["plain"])


def test_trace_and_embed_take_an_adapter(llm):
    weights, last = tiny.tensors("llama"), llm.trace(PROMPT, lora="plain").hidden_states[-1, -1]
    eps = llm._pipeline.engine.config.norm_eps
    final = last / np.sqrt(np.mean(last**2) + eps) * weights["model.norm.weight"]
    np.testing.assert_allclose(weights["lm_head.weight"] @ final, adapters.expected("plain")[-1], atol=2e-3)
    np.testing.assert_allclose(llm.embed([PROMPT], lora="plain")[0], final / np.linalg.norm(final), atol=1e-4)


def test_loading_compiles_nothing_and_the_prefix_cache_goes_by_content(llm, tmp_path, caplog):
    def cached():
        updates = queue.SimpleQueue()
        llm._pipeline.engine.submit([Request(prompt, SamplingParams(max_tokens=1), lora="new")], updates.put)
        return updates.get().cached_tokens

    prompt, folder = PROMPT[::-1], shutil.copytree(adapters.folder("plain"), tmp_path / "new")
    llm.generate([prompt], GREEDY, lora="plain")
    llm.load_lora("new", folder)
    assert cached() == 8
    llm.generate([prompt], GREEDY)
    adapters.write(folder, adapters.config("plain") | {"lora_alpha": 5}, adapters.tensors("plain"))
    with pytest.raises(InvalidOption, match="loaded already"):
        llm.load_lora("new", folder)
    jax.config.update("jax_log_compiles", True)  # in every thread
    try:
        llm.load_lora("new", folder, replace=True)
        assert [cached(), cached()] == [0, 8]
    finally:
        jax.config.update("jax_log_compiles", False)
    assert "Compiling" not in caplog.text
    llm.unload_lora("new")
    with pytest.raises(InvalidRequest, match="lora='new' names no loaded adapter; use one of plain"):
        cached()


def test_unloading_waits_for_running_requests(llm):
    llm.load_lora("brief", adapters.folder("patterns"))
    engine, updates = llm._pipeline.engine, []
    engine.submit([Request(PROMPT, GREEDY, lora="brief")], updates.append)
    llm.unload_lora("brief")
    assert [[update.token for update in updates]] == outputs(llm, ["patterns"])


def test_params_are_those_of_an_engine_without_adapters_and_the_plan_counts_the_slots(llm):
    config = read_config(tiny.checkpoint("llama"))
    options = EngineOptions(**SMALL, tp=1)
    plain = EngineConfig.resolve(config, abstract_weights(config), options, jax.devices())
    assert plain.adapters is None and plain.slot_bytes == 0
    assert not any("adapter" in jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(llm.params))
    llm.update_params(llm.params)
    np.testing.assert_allclose(llm.logits(PROMPT, lora="plain")[ROWS], adapters.expected("plain"), atol=2e-3)

    widths = (3 * 64 + 64 + 2 * 32) + (64 + 64) + (2 * 64 + 2 * 50) + (50 + 64)  # in and out of each projection
    assert llm._pipeline.engine.engine_config.slot_bytes == 2 * widths * 2 * 6 * 4  # layers, slots, rank, bytes
    with pytest.raises(InvalidOption, match="leaves no room"):
        huge = replace(options, enable_lora=True, max_loras=1000, max_lora_rank=256)
        EngineConfig.resolve(config, abstract_weights(config), huge, jax.devices(), memory=10**9)


Q = "base_model.model.model.layers.0.self_attn.q_proj."


@pytest.mark.parametrize(
    ("case", "tensors", "named"),
    [
        ("dora", {}, "has DoRA in .* give its folder as the model"),
        ("saved", {}, "modules_to_save"),
        ("tokens", {}, "trainable tokens"),
        ("experts", {}, r"changes .*experts\..*no slots"),
        ("plain", {Q + "lora_B.weight": np.full((64, 4), np.inf, np.float32)}, "not finite"),
        ("plain", {Q + "lora_B.weight": np.ones((60, 4), np.float32)}, "does not fit this model"),
    ],
)
def test_what_a_slot_cannot_hold_is_refused_by_name(llm, case, tensors, named, tmp_path):
    adapters.write(tmp_path, adapters.config(case), adapters.tensors(case) | tensors)
    with pytest.raises(CheckpointError, match=named):
        llm.load_lora("bad", tmp_path)
    assert llm._pipeline.engine.adapters.names == list(NAMES)


def test_an_adapter_is_refused_before_its_base_is_loaded():
    with patch("jaxinfer.engine.startup.load_params") as load, pytest.raises(CheckpointError, match="bad has DoRA"):
        LLM(tiny.checkpoint("llama"), **SMALL, tp=1, lora={"bad": adapters.folder("dora")})
    load.assert_not_called()


def test_options_in_every_spelling():
    given = ("a=x=y", "org/b", '{"name": "c", "path": "z"}', '{"lora_name": "d", "lora_path": "w", "pinned": false}')
    assert EngineOptions(lora=given).adapters == {"a": "x=y", "org/b": "org/b", "c": "z", "d": "w"}
    for options, named in [
        ({"lora": ("a=x", "a=y")}, "a twice"),
        ({"lora": "folder"}, "must be like"),
        ({"lora": ('{"name": "a", "path": "x", "pinned": true}',)}, "pinned"),
        ({"max_loras": 2}, "add enable_lora"),
    ]:
        with pytest.raises(InvalidOption, match=named):
            EngineOptions(**options)


def test_the_longest_unused_adapter_gives_up_its_slot():
    slots, (a, b, c) = AdapterSlots(2), (Adapter(digest, ()) for digest in (b"a", b"b", b"c"))
    assert [slots.acquire(a), slots.acquire(b), slots.acquire(a)] == [1, 2, 1]
    assert slots.take_loads() == {1: a, 2: b} and not slots.admits(c, "rank")
    for adapter in (a, b, a):
        slots.release(adapter)
    assert slots.admits(c, "rank") and [slots.acquire(c), slots.acquire(a)] == [2, 1]
    assert slots.take_loads() == {2: c}


def test_a_busy_rank_cannot_keep_a_slot_from_another():
    def add(scheduler, digest):
        scheduler.add(sequence := Sequence(Request([1], GREEDY), 8, 4, 0, print, object(), Adapter(digest, ())))
        return sequence

    def admitted():
        return [sequence for scheduler in (busy, other) for sequence in scheduler.schedule((), {}).admitted]

    slots = AdapterSlots(1)
    busy, other = (Scheduler(CacheManager(CacheGroups.of([None]), 16, 4, 4, True, range(0)), 16, slots) for _ in "ab")
    first, waiting = add(busy, b"a"), add(other, b"b")
    assert admitted() == [first]
    second = add(busy, b"a")
    assert admitted() == []
    busy.remove(first)
    assert admitted() == [waiting]
    backlog, resident = add(busy, b"c"), add(other, b"a")
    assert admitted() == []
    other.remove(waiting)
    assert admitted() == [second, resident]  # though the first rank still has a request that finds no slot

    late = add(other, b"d")
    add(busy, b"e")
    assert admitted() == []
    busy.remove(second)
    other.remove(resident)
    assert admitted() == [backlog]
    busy.remove(backlog)
    assert admitted() == [late]
