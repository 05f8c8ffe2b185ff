"""Images beside everything else that the engine does. No neighbour, cache hit, preemption or draft changes a token."""

import queue
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from PIL.Image import fromarray

from jaxinfer.engine import warmup
from jaxinfer.engine.admission import check_images
from jaxinfer.engine.request import Image
from jaxinfer.engine.scheduler import Scheduler
from jaxinfer.errors import InvalidRequest
from jaxinfer.models import read_config
from tests.engine.driver import compilations, greedy, run, tokens
from tests.models.test_seeing import assert_answers, assert_reads, choices, load
from tests.reference import vision
from tests.text.references import picture
from tests.tiers import tiers

slow = pytest.mark.slow


class Script:
    """Drafts what follows in one known text, which is right for that text and wrong for any other."""

    max_drafts = 3

    def __init__(self, name):
        expected = vision.expected(name)
        self.text = np.array(expected.prompt + expected.continuation, np.int32)

    def propose(self, history, lengths):
        return jnp.asarray(self.text).at[lengths[:, None] + jnp.arange(self.max_drafts)].get(mode="clip")


def crowd(pipeline):
    """Plain text; the chat; and others whose first picture differs in its pixels alone, and in its shape alone."""
    photo = np.asarray(picture(50, 31))
    pictures = [fromarray(each) for each in (photo, 255 - photo, photo.reshape(50, 31, 3))]
    chats = [choices(pipeline, vision.chat(each))[0].request for each in pictures]
    return [greedy(list(range(20)), 30, logprobs=0), *chats]


def run_with_an_interruption(engine, request):
    """At its first token, more urgent requests arrive for every slot."""
    urgent, news = [replace(greedy([1, 2], 3), priority=-1)] * engine.max_num_seqs, queue.SimpleQueue()

    def receive(update):
        while urgent:
            engine.submit([urgent.pop()], lambda _: None)
        news.put(update)

    engine.submit([request], receive)
    return [news.get(timeout=900) for _ in range(request.params.max_tokens)]


def logprobs(updates):
    return [update.logprobs.logprob for update in updates]


@slow
@pytest.mark.parametrize(("name", "dp", "step"), [("qwen3_vl", 2, 8), ("gemma3", 1, 12), ("qwen3_5", 1, 8)])
def test_an_answer_does_not_depend_on_neighbours_the_prefix_cache_preemption_or_drafts(name, dp, step, monkeypatch):
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda *args: preempted.append(args[2].request) or preempt(*args))
    sizes = {"dp": dp, "max_num_seqs": 3, "page_size": 4, "max_step_tokens": step}
    with load(vision.checkpoint(name), drafter=Script(name), **sizes) as pipeline:
        assert_reads(name, pipeline)
        engine, requests = pipeline.engine, crowd(pipeline)
        alone = [run(engine, replace(each, cache_salt=str(n)))[0] for n, each in enumerate(requests)]
        text, chat, *others = alone
        assert_answers(name, chat)
        assert chat[-1].drafts.accepted > 0
        assert min(abs(logprobs(chat)[0] - logprobs(other)[0]) for other in (text, *others)) > 1e-3

        order = [1, 0, 2, 3, 0, 2, 1, 0, 3]
        results = run(engine, *(requests[number] for number in order))
        assert any(updates[0].cached_tokens > requests[1].images[1].start for updates in results)
        results.append(run_with_an_interruption(engine, requests[3]))
        assert preempted[-1] is requests[3]
        for number, updates in zip([*order, 3], results, strict=True):
            assert tokens(updates) == tokens(alone[number])
            np.testing.assert_allclose(logprobs(updates), logprobs(alone[number]), atol=1e-4)


@pytest.mark.parametrize("kernels", tiers(["gpu", "tpu"], slow=["gpu"]))
def test_gemmas_images_are_right_with_the_tuned_kernels(kernels):
    with load(vision.checkpoint("gemma3"), kernels=kernels, max_step_tokens=64) as pipeline:
        assert pipeline.engine.engine_config.choices["attention"].backend == kernels
        assert_reads("gemma3", pipeline)


@slow
def test_a_cached_prefix_may_end_inside_an_image_whose_tokens_see_each_other():
    with load(vision.checkpoint("gemma3"), page_size=4, max_step_tokens=9) as pipeline:
        (choice,) = choices(pipeline, vision.chat())
        request, image_end = choice.request, choice.request.images[1].start + 9
        pipeline.engine.logits(request.prompt[:image_end], request.images)
        (updates,) = run(pipeline.engine, request)
    assert image_end - 9 < updates[0].cached_tokens < image_end
    assert_answers("gemma3", updates)


@slow
@pytest.mark.parametrize(("name", "step"), [("qwen3_vl", 8), pytest.param("gemma3", 9, marks=pytest.mark.exhaustive)])
def test_no_picture_compiles_anything_after_warm_up(name, step):
    with load(vision.checkpoint(name), max_step_tokens=step) as pipeline:
        warmup.Compilation.of(pipeline.engine._runner.programs).start().wait(progress=False)
        with compilations() as seen:
            pipeline.engine.warm_up()
            for size in [(50, 31), (1, 1), (200, 1), (30, 30), (13, 64)]:
                (result,) = pipeline.start(choices(pipeline, vision.chat(picture(*size)))).results()
                assert result.token_ids
        assert seen == []


@pytest.mark.parametrize(
    ("images", "words"),
    [
        ([Image(0, np.zeros((8, 8, 3), np.float32))], "cannot read float32 pixels"),
        ([Image(0, np.zeros((8, 6, 3), np.uint8))], r"of shape \(8, 6, 3\)"),
        ([Image(17, np.zeros((8, 8, 3), np.uint8))], "needs 4 prompt tokens"),
        ([Image(start, np.zeros((8, 8, 3), np.uint8)) for start in (0, 3)], "after those of the last"),
        ([Image(start, np.zeros((4, 4, 3), np.uint8)) for start in range(17)], "the limit is 16"),
    ],
)
def test_images_that_do_not_suit_the_tower_or_the_prompt_are_refused(images, words):
    config = read_config(vision.checkpoint("qwen2_5_vl"))
    with pytest.raises(InvalidRequest, match=words):
        check_images(replace(greedy([1] * 20), images=tuple(images)), config.vision, max_step_tokens=8)
