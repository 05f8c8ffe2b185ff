"""The routes for embeddings and scores, over tiny checkpoints and against transformers."""

from functools import partial

import numpy as np
import pytest
from jaxinfer_serving.wire import pooling as bodies

from jaxinfer.engine.options import EngineOptions
from jaxinfer.text.pipeline import Pipeline
from tests.reference.pooling import DOCUMENTS, INSTRUCTION, LABELS, QUERY, RERANKER, TEXTS, checkpoint, expected
from tests.serving.servers import serving, until
from tests.text.tiny_tokenizer import BOS, END

EMBEDDINGS, RERANK, SCORE = "/v1/embeddings", "/v1/rerank", "/v1/score"
assert_close = partial(np.testing.assert_allclose, atol=2e-5, rtol=0)


def served(name, storage):
    options = EngineOptions(dtype="float32", tp=1, max_num_seqs=8, max_step_tokens=8, page_size=4)
    return serving(Pipeline.load(checkpoint(name), options), storage)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with served(RERANKER, tmp_path_factory.mktemp("storage")) as client:
        yield client


def test_the_official_client_reads_embeddings_in_both_formats(reranker):
    """The reranker has the embedder's decoder, and without modules it too pools the last token."""
    tokens = [[BOS, *text.encode(), END] for text in DOCUMENTS]
    create = partial(reranker.openai.embeddings.create, model="org/tiny")
    for reply in (create(input=tokens), create(input=tokens, encoding_format="float")):
        assert [each.index for each in reply.data] == [0, 1, 2]
        assert_close([each.embedding for each in reply.data], expected("last")[:3])
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, tokens))
    assert_close(create(input=tokens[0], dimensions=10).data[0].embedding, expected("narrow")[0])
    assert_close(create(input="a<|end|>").data[0].embedding, expected("last")[1])


@pytest.mark.parametrize("path", [RERANK, "/v2/rerank", "/rerank"])
def test_reranking_sorts_by_the_odds_of_yes(reranker, path):
    ask = {"query": QUERY, "documents": [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]], "instruction": INSTRUCTION}
    reply, order = reranker.post(path, **ask), np.argsort(-expected("verdicts")).tolist()
    assert [(each["index"], each["document"]["text"]) for each in reply["results"]] == [(n, TEXTS[n]) for n in order]
    assert_close([each["relevance_score"] for each in reply["results"]], expected("verdicts")[order])
    assert reply["data"] == reply["results"]
    [best] = reranker.post(path, **ask, top_n=1, return_documents=False)["results"]
    assert best["index"] == order[0] and "document" not in best


def test_pairs_are_scored_in_order_under_either_name(reranker):
    for ask in ({"text_1": QUERY, "text_2": DOCUMENTS}, {"queries": [QUERY] * 3, "documents": DOCUMENTS}):
        data = reranker.post(SCORE, **ask, instruction=INSTRUCTION)["data"]
        assert_close([each["score"] for each in data], expected("verdicts"))


def test_labels_are_scored_after_the_query_and_each_item(reranker):
    def scores(**ask):
        return reranker.post("/score", label_token_ids=LABELS, **ask)["scores"]

    np.testing.assert_allclose(scores(query=QUERY, items=TEXTS), expected("labels"), rtol=1e-4)
    assert_close(scores(query=QUERY, items=TEXTS, apply_softmax=True), expected("labels_softmax"))
    swapped = scores(query=[97], items=[[BOS, *QUERY.encode()]], item_first=True, apply_softmax=True)
    assert_close(swapped, expected("labels_softmax")[1:2])


def test_a_classifier_names_its_likeliest_label(tmp_path):
    with served("classifier", tmp_path) as client:
        data = client.post("/classify", input=TEXTS)["data"]
        assert client.http.post("/v1/completions", json={"prompt": "a"}).status_code == 400
    assert_close([each["probs"] for each in data], expected("classifier"))
    assert [each["label"] for each in data] == [["red", "green", "blue"][n] for n in expected("classifier").argmax(1)]


def test_options_reach_the_engine_and_idle_ones_are_named(client):
    ask = {"input": "abc", "truncate_prompt_tokens": 3, "truncation_side": "left", "priority": 2, "cache_salt": "s"}
    client.post(EMBEDDINGS, **ask)
    [request] = client.engine.requests
    assert (request.prompt, request.priority, request.cache_salt) == ([BOS, *b"bc"], 2, "s")
    response = client.http.post(SCORE, json={"query": "a", "items": "b", "label_token_ids": [1], "text_1": "c"})
    assert response.headers["X-Jaxinfer-Ignored-Fields"] == "text_1"


def test_a_client_that_leaves_cancels_its_inputs(client):
    client.engine.running.clear()
    with client.connect(EMBEDDINGS, {"input": ["a", "b"]}):
        until(lambda: len(client.engine.live) == 2)
    until(lambda: not client.engine.live)


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        (EMBEDDINGS, {}, "input", "required"),
        (EMBEDDINGS, {"input": 5}, "input", "a string, a list of token ids"),
        (EMBEDDINGS, {"input": ""}, "input", "empty"),
        (EMBEDDINGS, {"input": [[]]}, "input", "empty"),
        (EMBEDDINGS, {"input": []}, "input", "1 to 2048"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "input", "1 to 2048"),
        (EMBEDDINGS, {"input": [1, "a"]}, "input", "not a token id"),
        (EMBEDDINGS, {"input": "a" * 5000}, "input", "longer than the context"),
        (EMBEDDINGS, {"input": ["a" * 4000] * 3}, "input", "10000 tokens in all"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "encoding_format", "base64"),
        (EMBEDDINGS, {"input": "a", "dimensions": 0}, "dimensions", "from 1"),
        (RERANK, {"query": "a", "documents": ["b"]}, "model", "not trained to score pairs"),
        (RERANK, {"query": "a", "documents": [{"image": "b"}]}, "documents", "must be a string"),
        (RERANK, {"query": "a", "documents": ["b"], "top_n": -1}, "top_n", "0"),
        (SCORE, {"text_1": ["a", "b"], "text_2": ["c"]}, "queries", "2 texts for 1"),
        (SCORE, {"text_1": "a", "queries": "a", "text_2": "c"}, "queries", "only one"),
        (SCORE, {"text_1": "a"}, "documents", "required"),
        (SCORE, {"query": "a", "items": [[1]], "label_token_ids": [1]}, "items", "texts if the query is"),
        (SCORE, {"query": "a", "items": "b", "label_token_ids": []}, "label_token_ids", "1 to 256"),
        (SCORE, {"query": "a", "items": "b", "label_token_ids": [10**6]}, "label_token_ids", "not a token id"),
        ("/classify", {"input": "a"}, "model", "no classifier"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(client, monkeypatch, path, body, param, words):
    monkeypatch.setattr(bodies, "MAX_TOKENS", 10000)
    response = client.http.post(path, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and words in error["message"]
    assert not client.engine.requests
