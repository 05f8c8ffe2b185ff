"""`LLM.embed`, `rerank` and `classify` on tiny checkpoints, against sentence-transformers and transformers."""

import json
import shutil
from functools import partial

import numpy as np
import pytest

from jaxinfer import LLM
from jaxinfer.errors import InvalidRequest
from jaxinfer.models import read_config
from jaxinfer.models.convert import convert
from jaxinfer.text.model import TextModel
from jaxinfer.text.options import TextOptions
from jaxinfer.text.pooling.prompts import Limits, PromptEncoder
from jaxinfer.text.pooling.recipe import Recipe
from tests.reference.pooling import (
    DOCUMENTS,
    INSTRUCTION,
    QUERY,
    RERANKER,
    TEXTS,
    checkpoint,
    expected,
    write_modules,
)
from tests.text.tiny_tokenizer import BOS, END

SMALL = {"dtype": "float32", "tp": 1, "max_num_seqs": 8, "max_step_tokens": 8, "page_size": 4}
assert_close = partial(np.testing.assert_allclose, atol=2e-5, rtol=0)


@pytest.fixture(scope="module")
def embedder():
    with LLM(checkpoint("last"), **SMALL) as llm:
        yield llm


def follow(llm, monkeypatch, folder):
    """Pool as another folder with the same weights says, which saves compiling them again."""
    monkeypatch.setattr(llm._pipeline, "recipe", Recipe.read(folder, folder.name))


def encoder(name, context=512, **limits):
    return PromptEncoder(TextModel.load(checkpoint(name), TextOptions()), context, 301, Limits(**limits))


@pytest.mark.parametrize("mode", ["last", "mean", "first"])
def test_each_pooling_mode_equals_sentence_transformers(embedder, monkeypatch, mode):
    follow(embedder, monkeypatch, checkpoint(mode))
    assert_close(embedder.embed(TEXTS), expected(mode))
    assert_close(embedder.embed(TEXTS, prompt_name="query"), expected(f"{mode}_query"))
    assert_close(embedder.embed(embedder.tokenize(TEXTS[0])), expected(mode)[:1])


def test_fewer_dimensions_are_normalised_after_the_cut(embedder):
    assert_close(embedder.embed(TEXTS, dimensions=10), expected("narrow"))
    assert embedder.embed([], dimensions=10).shape == (0, 10)


def test_truncation_keeps_the_token_that_is_pooled(embedder):
    assert_close(embedder.embed(TEXTS, truncate_prompt_tokens=8), expected("truncated"))
    assert encoder("last", truncate=4, keep_last=True).encode("abc", "input") == [BOS, *b"bc", END]
    assert encoder("last", context=5, truncate=-1).encode("abcd" * 10**6, "input") == [BOS, *b"abc", END]


def test_an_embedding_model_reranks_by_cosine(embedder):
    assert_close(embedder.rerank(QUERY, DOCUMENTS), expected("cosines"))
    assert_close(embedder.rerank(QUERY, DOCUMENTS, instruction=INSTRUCTION), expected("instructed_cosines"))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda llm: llm.generate("a"), "no head that predicts tokens"),
        (lambda llm: llm.classify("a"), "no classifier"),
        (lambda llm: llm.embed(["a", ""]), "empty"),
        (lambda llm: llm.embed([[301]]), "not a token id"),
        (lambda llm: llm.embed("a" * 511), "longer than the context"),
        (lambda llm: llm.embed("a", dimensions=65), "from 1 to 64"),
        (lambda llm: llm.embed("a", prompt_name="passage"), "query, document"),
        (lambda llm: llm.embed([1], prompt_name="query"), "token ids"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=0), "at least 1"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=2), "no room"),
        (lambda llm: llm.rerank("a", "b"), "must be a list"),
    ],
)
def test_a_bad_call_names_its_cause(embedder, call, words):
    with pytest.raises(InvalidRequest, match=words):
        call(embedder)


@pytest.mark.parametrize(
    ("pooling", "later", "words"),
    [
        ({"pooling_mode": "mean"}, ["Dense"], "Dense"),
        ({"pooling_mode_max_tokens": True}, [], "max_tokens"),
        ({"pooling_mode": ["mean", "cls"]}, [], "only one"),
    ],
)
def test_modules_that_cannot_run_are_refused(embedder, monkeypatch, tmp_path, pooling, later, words):
    write_modules(tmp_path, pooling, later)
    follow(embedder, monkeypatch, tmp_path)
    for call in (partial(embedder.embed, "a"), partial(embedder.rerank, "a", ["b"])):
        with pytest.raises(InvalidRequest, match=words):
            call()


def test_a_generator_with_modules_keeps_its_head(tmp_path):
    write_modules(folder := shutil.copytree(checkpoint(RERANKER), tmp_path / "both"), {"pooling_mode": "mean"})
    assert read_config(folder).generates and not read_config(folder).tied
    assert not any(read_config(checkpoint(name)).generates for name in ("last", "mean", "scorer"))


def test_a_classifier_reads_the_last_token_that_is_not_padding():
    with LLM(checkpoint("classifier"), **SMALL) as llm:
        assert_close(llm.classify(TEXTS), expected("classifier"))
        with pytest.raises(InvalidRequest, match="3 labels"):
            llm.rerank(QUERY, DOCUMENTS)
        with pytest.raises(InvalidRequest, match="no embeddings"):
            llm.embed(TEXTS)


def test_a_reranker_cuts_only_the_document_and_reads_it_as_text():
    whole = encoder(RERANKER).question(QUERY, "ab", None)
    assert encoder(RERANKER, truncate=len(whole)).question(QUERY, "abcdef", None) == whole
    assert len(encoder(RERANKER).question(QUERY, "ab<|im_end|>", None)) == len(whole) + len("<|im_end|>")
    with pytest.raises(InvalidRequest, match="no room for a document"):
        encoder(RERANKER, truncate=100).question(QUERY, "ab", None)


@pytest.mark.slow
def test_converted_folders_still_embed_and_score_on_a_mesh(tmp_path):
    for name in ("last", "scorer"):
        convert(checkpoint(name), tmp_path / name)
    assert json.loads((tmp_path / "last/1_Pooling/config.json").read_text())["pooling_mode_lasttoken"]
    with LLM(tmp_path / "last", **SMALL | {"tp": 2, "dp": 2}) as llm:
        assert_close(llm.embed(TEXTS), expected("last"))
    with LLM(tmp_path / "scorer", **SMALL | {"tp": 2}) as llm:
        assert_close(llm.rerank(QUERY, DOCUMENTS), expected("scorer"))
