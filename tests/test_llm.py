"""The Python front door, over the real engine."""

import _thread
import asyncio
import gc
import json
import random
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import jsonschema
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxinfer import LLM, SamplingParams
from jaxinfer.errors import EngineError
from jaxinfer.text.choice import Choice
from jaxinfer.text.results import Result
from tests.engine.driver import compilations, greedy
from tests.reference import tiny
from tests.text.asking import HELLO, calls_of, tool
from tests.text.references import picture
from tests.text.scripted import ANSWER, CALLING, THOUGHT, write_scripted
from tests.text.tiny_tokenizer import END, write_tokenizer

SMALL = {"dtype": "float32", "tp": 1, "max_num_seqs": 8, "max_step_tokens": 8}
GREEDY = SamplingParams(temperature=0, max_tokens=12)
ENDLESS = SamplingParams(ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(write_scripted(tmp_path_factory.mktemp("scripted")), **SMALL) as llm:
        yield llm


@pytest.fixture(scope="module")
def llama():
    """Random weights and no tokenizer."""
    with LLM(tiny.checkpoint("llama"), **SMALL, max_model_len=64) as llm:
        yield llm


def with_logits_fn(function):
    return LLM(tiny.checkpoint("llama"), **SMALL | {"max_num_seqs": 1}, max_model_len=64, logits_fn=function)


def is_idle(llm):
    llm.params  # noqa: B018  (waits its turn on the engine's thread)
    stats = llm._pipeline.engine.stats()
    return stats.running == stats.waiting == 0


def test_importing_loads_no_heavy_library_and_a_model_needs_none_for_grammars_images_or_http():
    program = (
        "import sys, jaxinfer; assert not {'jax', 'numpy', 'tokenizers'} & set(sys.modules);"
        "jaxinfer.LLM; assert not {'jax', 'llguidance', 'PIL', 'starlette', 'pydantic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_folder_without_a_tokenizer_serves_ids_in_order(llama):
    expected = tiny.expected("llama")
    short, long = llama.generate(
        [np.array(expected.prompt[:3]), expected.prompt], [GREEDY.replace(max_tokens=1), GREEDY]
    )
    assert short.token_ids == [expected.logits[2].argmax()]
    assert (long.token_ids, long.text, long.finish_reason) == (expected.continuation, "", "length")
    assert llama.generate(expected.prompt, GREEDY)[0].token_ids == expected.continuation
    for prompt in (np.array(expected.prompt), list(np.array(expected.prompt))):
        assert [token for delta in llama.stream(prompt, GREEDY) for token in delta.token_ids] == expected.continuation
    assert llama.generate([]) == []
    np.testing.assert_allclose(llama.logits(expected.prompt), expected.logits, atol=2e-3)


def test_scores_are_sums_of_the_reference_logprobs(llama):
    expected = tiny.expected("llama")
    prompt, logprobs = expected.prompt, log_softmax(expected.logits, axis=-1)
    sums = [logprobs[range(4, 20), prompt[5:21]].sum(), logprobs[4, 7], 0]
    np.testing.assert_allclose(llama.score(prompt[:5], [prompt[5:21], [7], []]), sums, atol=2e-3)


def test_a_prompts_tokens_are_ranked_as_their_logits_are(llama):
    prompt = list(range(3, 20))
    (result,) = llama.generate(prompt, SamplingParams(max_tokens=0, prompt_logprobs=2))
    rows = log_softmax(llama.logits(prompt), axis=-1)
    for token, row, place in zip(prompt[1:], rows, result.prompt_logprobs[1:], strict=False):
        order = np.argsort(-row).tolist()
        ranks = {each: order.index(each) + 1 for each in (token, *order[:2])}
        assert {each: entry.rank for each, entry in place.items()} == ranks
        np.testing.assert_allclose([place[each].logprob for each in ranks], row[list(ranks)], atol=1e-5)
    assert len(result.prompt_logprobs) == len(prompt) and result.logprobs is None


def test_text_is_scored_as_its_tokens_are(llm):
    likely, unlikely = llm.score("Hi", ["<think>", "</think>"])
    assert unlikely < likely - 30 and likely == llm.score(llm.tokenize("Hi"), [[259]])[0]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda llm: llm.generate("text"), "tokenizer"),
        (lambda llm: llm.generate([1], SamplingParams(stop="a")), "tokenizer"),
        (lambda llm: llm.generate([1], regex="a"), "tokenizer"),
        (lambda llm: llm.chat(HELLO), "chat template"),
        (lambda llm: llm.chat("Hello"), "messages must be a list"),
        (lambda llm: llm.stream(np.array([], int)), "empty"),
        (lambda llm: llm.generate([[]]), "empty"),
        (lambda llm: llm.generate([10**6]), "not a token id"),
        (lambda llm: llm.generate([1], {"temperature": 0}), "must be a SamplingParams"),
        (lambda llm: llm.generate([1], [GREEDY] * 2), "2 entries for 1"),
        (lambda llm: llm.generate([1], max_tokens=3), r"SamplingParams\(max_tokens"),
        (lambda llm: llm.chat(HELLO, tool=[]), "use tools"),
        (lambda llm: llm.score([], [[1]]), "first token"),
        (lambda _: LLM(tiny.checkpoint("llama"), max_len=8), "max_model_len"),
        (lambda llm: llm.update_params({}), "start from llm.params"),
        (lambda _: with_logits_fn(lambda logits: logits), "logits, history, length.*TypeError"),
        (lambda _: with_logits_fn(lambda logits, history, length: logits[:length]), "under jax.jit"),
        (lambda _: with_logits_fn(lambda logits, history, length: history), r"one array of shape .*, not \[64\]"),
    ],
)
def test_a_mistake_is_a_value_error_that_says_what_to_do(llama, call, words):
    with pytest.raises(ValueError, match=words):
        call(llama)


def test_reasoning_comes_apart_from_the_answer_streamed_or_not(llm):
    result = llm.chat(HELLO)
    assert (result.reasoning, result.text, result.finish_reason, result.matched_stop) == (THOUGHT, ANSWER, "stop", END)
    assert Result.join(list(llm.stream(HELLO)), result.prompt_token_ids) == result
    assert "".join(delta.text for delta in llm.stream("Hi")) == llm.generate("Hi")[0].text


def test_several_chats_or_choices_give_a_list(llm):
    assert [result.text for result in llm.chat([HELLO, HELLO])] == [ANSWER] * 2
    assert [result.index for result in llm.chat(HELLO, SamplingParams(n=3))] == [0, 1, 2]


def test_more_prompts_than_one_job_takes_keep_their_order(llm, monkeypatch):
    monkeypatch.setattr("jaxinfer.llm.MAX_CHOICES", 2)
    results = llm.generate(list("abcde"), SamplingParams(max_tokens=1), echo=True)
    assert [(result.index, result.text[0]) for result in results] == list(enumerate("abcde"))


def test_a_thinking_budget_and_a_constraint_act_through_the_engine(llm):
    result = llm.chat(HELLO, thinking_budget=3)
    assert (result.reasoning, result.text) == ("Two and two", ANSWER)
    result = llm.chat(HELLO, regex="It is [0-9]!")
    assert (result.reasoning, result.text[:6], result.text[7:]) == (THOUGHT, "It is ", "!")


@pytest.mark.slow
def test_a_tool_call_follows_reasoning(tmp_path):
    with LLM(write_scripted(tmp_path, CALLING), **SMALL) as llm:
        for choice in ("auto", "required"):
            result = llm.chat(HELLO, tools=[tool("add", a={"type": "integer"})], tool_choice=choice)
            assert (result.reasoning, calls_of(result), result.finish_reason) == (
                THOUGHT,
                [("add", {"a": 2})],
                "tool_calls",
            )


def random_schema(rng, depth=2):
    low = rng.randrange(-50, 50)
    leaves = [
        {"type": "integer", "minimum": low, "maximum": low + rng.randrange(200)},
        {"type": "number", "exclusiveMinimum": low, "maximum": low + 0.5},
        {"type": "string", "minLength": 1, "maxLength": rng.randint(1, 4)},
        {"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"},
        {"type": ["boolean", "null"]},
        {"enum": ['a "b"', "é", 1.5, None]},
        {"$ref": "#/$defs/shared"},
    ]
    if not depth:
        return rng.choice(leaves)
    children = [random_schema(rng, depth - 1) for _ in range(2)]
    record = {"properties": dict(zip("ab", children, strict=True)), "required": ["a"], "additionalProperties": False}
    branches = [{"type": "object", **record}, {"type": "array", "items": children[0], "minItems": 1, "maxItems": 2}]
    return rng.choice([*branches, {"anyOf": children}, children[0]])


def test_two_hundred_generations_under_varied_schemas_validate_or_run_out(llm):
    """Off its script the model draws evenly from whatever the mask allows."""
    rng = random.Random(0)
    schemas = [random_schema(rng) | {"$defs": {"shared": {"enum": [seed, -1]}}} for seed in range(200)]

    def generate(seed, schema):
        return llm.generate("a", SamplingParams(seed=seed, max_tokens=60, temperature=100), json_schema=schema)[0]

    with ThreadPoolExecutor(8) as pool:
        results = zip(schemas, pool.map(generate, range(200), schemas), strict=True)
        finished = [(schema, result) for schema, result in results if result.finish_reason != "length"]
    for schema, result in finished:
        jsonschema.validate(json.loads(result.text), schema)
    assert len(finished) > 100


def test_an_interrupt_cancels_the_work_and_leaves_the_model_usable(llm, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Choice, "add", lambda *_: _thread.interrupt_main())
        llm.generate(["a"] * 20, ENDLESS)
    assert is_idle(llm) and llm.chat(HELLO).text == ANSWER


def test_a_stream_that_is_left_or_never_read_leaves_nothing_running(llm):
    unread = llm.stream("a", ENDLESS)
    for _ in llm.stream("a", ENDLESS):
        break
    assert is_idle(llm) and next(unread).text.startswith("<think>")
    unread.close()


def test_it_works_inside_a_running_event_loop(llm):
    async def cell():
        return llm.chat(HELLO).text

    assert asyncio.run(cell()) == ANSWER


def test_results_are_readable_and_their_text_is_not_markup(llm):
    assert repr(llm.chat(HELLO)) == f"Result(text={ANSWER!r}, reasoning={THOUGHT!r}, 10 tokens, finish_reason='stop')"
    page = llm.generate("a")[0]._repr_html_()
    assert "&lt;think&gt;" in page and "<think>" not in page


def test_new_params_take_effect_with_no_compiling_and_no_stale_cache(llama):
    expected, original = tiny.expected("llama"), llama.params
    llama.generate(expected.prompt, GREEDY), llama.logits([1, 2])
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), original)
    with compilations() as seen:
        llama.update_params(zeros)
        jax.tree.map(lambda leaf: leaf.fill(1), zeros)  # the engine has its own copy
        assert not llama.logits([1, 2]).any()
        assert llama.generate(expected.prompt, GREEDY)[0].token_ids == [0] * 12  # and leaves zeros in the cache
        llama.update_params(original)
        assert llama.generate(expected.prompt, GREEDY)[0].token_ids == expected.continuation
    assert seen == []


def test_an_update_that_is_interrupted_while_it_waits_never_happens(llama, monkeypatch):
    expected, engine, resume = tiny.expected("llama"), llama._pipeline.engine, threading.Event()
    zeros = jax.tree.map(np.zeros_like, llama.params)
    engine.submit([greedy(expected.prompt)], lambda _: resume.wait())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Future, "result", lambda _: signal.raise_signal(signal.SIGINT))
        llama.update_params(zeros)
    resume.set()
    assert llama.generate(expected.prompt, GREEDY)[0].token_ids == expected.continuation


def test_a_dense_models_trace_starts_at_the_embeddings_and_has_no_experts(llama):
    prompt = tiny.expected("llama").prompt[:11]
    trace = llama.trace(prompt)
    np.testing.assert_array_equal(trace.hidden_states[0], tiny.tensors("llama")["model.embed_tokens.weight"][prompt])
    assert (trace.token_ids, trace.experts, trace.expert_weights) == (prompt, {}, {})
    assert "11 tokens" in repr(trace)


@pytest.mark.slow
def test_a_logits_function_steers_every_draw_but_no_logprob():
    def count_up(logits, history, length):
        return logits.at[history[length - 1] + 1].set(1e4)

    expected = tiny.expected("llama")
    with with_logits_fn(count_up) as llm:
        (result,) = llm.generate(expected.prompt[:3], SamplingParams(max_tokens=3, logprobs=0))
    assert result.token_ids == [expected.prompt[2] + step for step in (1, 2, 3)]
    assert result.logprobs[0].logprob == pytest.approx(log_softmax(expected.logits[2])[result.token_ids[0]], abs=2e-3)


def test_closing_or_dropping_a_model_stops_its_engine_and_frees_its_arrays():
    gc.collect()
    before = len(jax.live_arrays())
    with LLM(tiny.checkpoint("llama"), **SMALL, max_model_len=64) as llm:
        assert "float32" in repr(llm) and len(jax.live_arrays()) > before
    assert len(jax.live_arrays()) <= before
    assert "closed" in repr(llm)
    with pytest.raises(EngineError, match="closed"):
        llm.generate([1])
    thread = LLM(tiny.checkpoint("llama"), **SMALL, max_model_len=64)._pipeline.engine._thread
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()


@pytest.mark.slow
def test_an_image_given_as_a_path_or_an_object_reaches_the_model(tmp_path):
    folder = shutil.copytree(tiny.checkpoint("yi_vl"), tmp_path / "yi_vl")
    write_tokenizer(folder)
    picture(9, 20).save(path := tmp_path / "picture.png")
    parts = [{"type": "image", "image": source} for source in (path, picture(9, 20), picture(20, 9))]
    chats = [[{"role": "system", "content": ""}, {"role": "user", "content": [part]}] for part in parts]
    with LLM(folder, **SMALL) as llm:
        results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=1, logprobs=0))
    from_path, from_object, other = (result.logprobs[0].logprob for result in results)
    assert from_path == pytest.approx(from_object, abs=1e-5) != other


def test_priority_and_salt_reach_the_engine_from_every_method(llm, monkeypatch):
    engine, seen = llm._pipeline.engine, []
    submit = engine.submit
    monkeypatch.setattr(engine, "submit", lambda requests, sink: seen.extend(requests) or submit(requests, sink))
    options = {"params": GREEDY.replace(max_tokens=1), "priority": np.int64(-2), "cache_salt": "tenant"}
    llm.generate(["a", "b"], **options)
    llm.chat(HELLO, **options)
    list(llm.stream(HELLO, **options))
    list(llm.stream("a", **options))
    assert [(request.priority, request.cache_salt) for request in seen] == [(-2, "tenant")] * 5
