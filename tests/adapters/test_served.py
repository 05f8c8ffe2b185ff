"""Choosing, loading and unloading adapters over HTTP."""

import queue
import shutil
import threading
from types import SimpleNamespace

import pytest
from jaxinfer_serving.cli.commands import build_parser
from jaxinfer_serving.cli.flags import read_options
from jaxinfer_serving.completions import CompletionRoutes
from jaxinfer_serving.http.options import ServerOptions

from jaxinfer import SamplingParams
from jaxinfer.engine.adapters.library import Library
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.request import Request
from jaxinfer.errors import InvalidOption
from tests.adapters.conftest import NAMES
from tests.reference import adapters
from tests.reference.adapters import PROMPT
from tests.serving.servers import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES, serving
from tests.text.fake_engine import fake_pipeline

BODIES = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "Hi"},
    RESPONSES: {"input": "Hi"},
    MESSAGES: {"messages": HELLO, "max_tokens": 9},
    "/generate": {"text": "Hi"},
    "/completion": {"prompt": "Hi"},
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Its engine only records what it is asked."""
    pipeline = fake_pipeline(tmp_path_factory.mktemp("model"))
    pipeline.engine.adapters = Library(SimpleNamespace(read=lambda peft: peft, permanent=None))
    for name in ("a", "b"):
        pipeline.engine.adapters.load(name, adapters.folder("plain"))
    with serving(pipeline, tmp_path_factory.mktemp("storage"), model="base:7b", strict_fields=True) as client:
        yield client


@pytest.mark.parametrize("path", BODIES)
def test_every_generating_route_takes_an_adapter(client, path):
    for fields, chosen in [
        ({"model": "base:7b"}, None),
        ({"model": "a"}, "a"),
        ({"lora_path": "b"}, "b"),
        ({"model": "base:7b:a", "lora_path": "b"}, "a"),
    ]:
        client.post(path, **BODIES[path], **fields)
        assert client.engine.requests[-1].lora == chosen
    assert client.http.post(path, json=BODIES[path] | {"model": "base:7b:c"}).status_code == 404
    for wrong in (str(adapters.folder("plain")), ["a", "b"], 1, [["a"]]):
        response = client.http.post(path, json=BODIES[path] | {"lora_path": wrong})
        assert response.status_code == 400 and "lora_path" in response.text


def test_embeddings_take_an_adapter(client):
    for fields, chosen in [({}, None), ({"lora_path": "b"}, "b"), ({"model": "a", "lora_path": "b"}, "a")]:
        client.post("/v1/embeddings", input="Hi", **fields)
        assert client.engine.requests[-1].lora == chosen
    response = client.http.post("/v1/embeddings", json={"input": "Hi", "lora_path": "c"})
    assert response.status_code == 400 and "lora_path" in response.text


def test_a_list_gives_each_prompt_its_adapter_and_a_batch_line_chooses_too(client):
    client.post(COMPLETIONS, prompt=["x", "y", "z"], n=2, lora_path=["a", None, "b"])
    assert [request.lora for request in client.engine.requests[-6:]] == ["a", "a", None, None, "b", "b"]
    CompletionRoutes(client.service, in_batch=True).line(CHAT, {"messages": HELLO, "model": "a"}, lambda: None).end()
    assert client.engine.requests[-1].lora == "a"


def test_adapters_are_listed_with_their_parent_and_cannot_be_loaded_by_default(client):
    cards = client.http.get("/v1/models").json()["data"]
    assert {card["id"]: card.get("parent") for card in cards} == {"base:7b": None, "a": "base:7b", "b": "base:7b"}
    assert client.http.post("/v1/load_lora_adapter", json={"lora_name": "c", "lora_path": "."}).status_code == 404


def test_loading_needs_the_key_and_stays_inside_the_folder(llm, tmp_path):
    def post(path, name="new", **body):
        return client.http.post(path, json={"lora_name": name, **body}).status_code

    folder, outside = tmp_path / "adapters", shutil.copytree(adapters.folder("plain"), tmp_path / "outside")
    for name in ("good", "linked_file", "pickled", "dora"):
        shutil.copytree(adapters.folder("dora") if name == "dora" else outside, folder / name)
    (folder / "linked").symlink_to(outside)
    (folder / "linked_file/adapter_model.safetensors").unlink()
    (folder / "linked_file/adapter_model.safetensors").symlink_to(outside / "adapter_model.safetensors")
    (folder / "pickled/adapter_model.safetensors").rename(folder / "pickled/adapter_model.bin")
    with pytest.raises(InvalidOption, match="needs --api-key"):
        ServerOptions(lora_folder=str(folder))

    with serving(None, tmp_path / "storage", api_key="key", lora_folder=str(folder)) as client:
        client.service.attach(llm._pipeline)
        try:
            assert post("/v1/load_lora_adapter", lora_path="good") == 401
            client.http.headers["x-api-key"] = "key"
            for path in ("../outside", str(outside), "linked", "linked_file", "pickled", "dora", "absent", "a\0", ""):
                assert post("/load_lora_adapter", lora_path=path) == 400, path
            assert post("/v1/load_lora_adapter", "org/tiny", lora_path="good") == 400
            assert post("/v1/load_lora_adapter", lora_path="good") == 200
            assert post("/load_lora_adapter", lora_path=str(folder / "good")) == 400
            assert post("/load_lora_adapter", lora_path=str(folder / "good"), load_inplace=True) == 200
            reply = client.post(COMPLETIONS, model="new", prompt=PROMPT, temperature=0, return_token_ids=True)
            (expected,) = llm.generate([PROMPT], SamplingParams(temperature=0, max_tokens=16), lora="plain")
            assert reply["choices"][0]["token_ids"] == list(expected.token_ids)
            assert [post("/unload_lora_adapter"), post("/v1/unload_lora_adapter")] == [200, 404]
        finally:
            client.service.attach(None)  # other tests share the engine


def test_a_gateway_can_read_which_adapters_run_and_which_wait(llm, client, tmp_path):
    def sink(update):
        updates.put(update)
        resume.wait()  # holds the engine's thread

    assert "lora_requests_info" not in client.http.get("/metrics").text
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    updates, resume, engine = queue.SimpleQueue(), threading.Event(), llm._pipeline.engine
    with serving(None, tmp_path) as real:
        real.service.attach(llm._pipeline)
        ticket = engine.submit([Request(PROMPT[:2], params, lora=name) for name in NAMES], sink)
        try:
            updates.get()
            text = real.http.get("/metrics").text
        finally:
            ticket.cancel()
            resume.set()
            real.service.attach(None)  # other tests share the engine
    labels = 'max_lora="2",running_lora_adapters="patterns,plain",waiting_lora_adapters="some_layers"'
    assert f"vllm:lora_requests_info{{{labels}}} " in text


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-lora --lora-modules a=x b=y --max-loras 2 --max-cpu-loras 3 --max-lora-rank 8",
        "--lora-paths a=x b=y --max-loras-per-batch 2 --max-loaded-loras 3 --max-lora-rank 8",
    ],
)
def test_the_flags_of_vllm_and_sglang(flags):
    options = read_options(EngineOptions, build_parser().parse_args(["serve", "model", *flags.split()]))
    assert options == EngineOptions(lora={"a": "x", "b": "y"}, max_loras=2, max_cpu_loras=3, max_lora_rank=8)
