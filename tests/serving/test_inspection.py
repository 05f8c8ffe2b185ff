import json
import re

import jsonschema
import numpy as np
from jaxinfer_serving.metrics import Metrics
from prometheus_client.parser import text_string_to_metric_families

from jaxinfer.engine.expert_load import ExpertLoad
from jaxinfer.engine.loop import Stats
from jaxinfer.sampling import SamplingParams
from tests.serving.servers import HELLO, serving, until
from tests.text.fake_engine import fake_pipeline
from tests.text.tiny_tokenizer import BOS, END, TEMPLATE


def test_the_model_is_listed_under_each_of_its_names(client):
    assert [model.id for model in client.openai.models.list()] == ["alias", "org/tiny"]
    card = client.http.get("/v1/models/org/tiny").json()
    assert card.pop("created") > 1e9
    assert card == {"id": "org/tiny", "object": "model", "owned_by": "jaxinfer", "max_model_len": 4096}
    assert client.chat()["model"] == "alias"


def test_props_show_flags_over_the_generation_config(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_k": 20}))
    with serving(fake_pipeline(tmp_path, defaults=SamplingParams(top_k=5)), tmp_path / "storage") as client:
        props = client.http.get("/props").json()
    settings = props.pop("default_generation_settings")
    assert [settings["params"][name] for name in ("temperature", "top_k", "top_p")] == [0.6, 5, 1.0]
    assert settings["n_ctx"] == 4096 and props.pop("build_info").startswith("jaxinfer ")
    modalities = {"vision": False}
    assert props == {"total_slots": 256, "model_path": "org/tiny", "chat_template": TEMPLATE, "modalities": modalities}


def test_tokenize_and_detokenize(client):
    assert client.post("/tokenize", content="a<|end|>") == {"tokens": [97, END]}
    assert client.post("/tokenize", content="a", add_special=True) == {"tokens": [BOS, 97]}
    assert client.post("/tokenize", content="<|end|>", parse_special=False) == {"tokens": [*b"<|end|>"]}
    pieces = [{"id": 97, "piece": "a"}, {"id": 195, "piece": [195]}, {"id": 169, "piece": [169]}]
    assert client.post("/tokenize", content="aé", with_pieces=True) == {"tokens": pieces}
    assert client.post("/detokenize", tokens=[97, 195, 169, END]) == {"content": "aé<|end|>"}
    for tokens in ([10**6], [-1], ["a"], None):
        response = client.http.post("/detokenize", json={"tokens": tokens})
        assert (response.status_code, response.json()["error"]["param"]) == (400, "tokens")


def test_apply_template_gives_the_text_that_chat_tokenizes(client):
    body = {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": False}}
    prompt = client.post("/apply-template", **body)["prompt"]
    client.chat(**body)
    assert prompt.endswith("</think>\n\n")
    assert client.post("/tokenize", content=prompt)["tokens"] == list(client.engine.requests[0].prompt)


def test_metrics_count_tokens_and_requests(pipeline, tmp_path):
    """A request is recorded just after its last byte is sent. So wait for that, on a server no other test has used."""

    def read():
        families = text_string_to_metric_families(client.http.get("/metrics").text)
        return {sample.name.removeprefix("jaxinfer:"): sample.value for each in families for sample in each.samples}

    pipeline.engine.script = "Hello<|end|>"
    with serving(pipeline, tmp_path) as client:
        before = read()
        usage = client.chat()["usage"]
        client.stream()
        until(lambda: read()["inter_token_latency_seconds_count"] >= 2)
        gained = {name: value - before[name] for name, value in read().items()}
    assert gained["prompt_tokens_total"] == 2 * usage["prompt_tokens"]
    assert gained["tokens_predicted_total"] == 2 * usage["completion_tokens"]
    assert gained["time_to_first_token_seconds_count"] == gained["inter_token_latency_seconds_count"] == 2
    assert {"requests_processing", "requests_deferred", "kv_cache_usage_ratio", "n_decode_total"} < set(gained)


def test_metrics_give_the_load_on_each_expert_and_device():
    experts = {1: np.array([6, 0, 1, 1]), 3: np.array([2, 2, 2, 2])}
    load = ExpertLoad(experts, devices={1: np.array([6, 2]), 3: np.array([4, 4])})
    families = text_string_to_metric_families(Metrics("m").render(Stats(expert_load=load)).decode())
    found = {
        family.name.removeprefix("jaxinfer:moe_"): [(*each.labels.items(), each.value) for each in family.samples]
        for family in families
        if "moe" in family.name
    }
    assert found == {
        "expert_tokens": [(("expert", str(number)), total) for number, total in enumerate([8, 2, 3, 3])],
        "device_tokens": [(("device", "0"), 10), (("device", "1"), 6)],
        "expert_imbalance_ratio": [(("layer", "1"), 3), (("layer", "3"), 1)],
        "device_imbalance_ratio": [(("layer", "1"), 1.5), (("layer", "3"), 1)],
    }


def test_the_openapi_document_accepts_good_bodies_and_rejects_bad_ones(client):
    document = client.http.get("/openapi.json").json()
    schemas = document["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(document))) == set(schemas)
    schema = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    good = {"messages": HELLO, "stop": "x", "logit_bias": {"5": 1}, "logprobs": True, "top_k": 3, "regex": "Hello"}
    assert validator.is_valid(good) and client.chat(**good)
    assert not any(validator.is_valid(bad) for bad in ({}, good | {"top_k": "3"}, good | {"stream": 1}))
    assert not {"local_images", "background"} & set(schemas["ChatRequest"]["properties"])
    assert {"priority", "cache_salt", "extra_key"} <= set(schemas["CompletionRequest"]["properties"])
