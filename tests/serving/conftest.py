import pytest

from tests.serving.servers import serving
from tests.text.fake_engine import fake_pipeline
from tests.text.tiny_tokenizer import MARKERS, THINKING_TEMPLATE


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    pipeline = fake_pipeline(
        tmp_path_factory.mktemp("model"), tokenizer={"template": THINKING_TEMPLATE, "added": MARKERS}
    )
    with serving(pipeline, tmp_path_factory.mktemp("storage"), aliases=["alias"]) as client:
        yield client


@pytest.fixture
def client(shared_server):
    """A server whose model reasons and calls tools. Set `client.engine.script` to what it should say."""
    engine = shared_server.engine
    engine.script, engine.delay, engine.max_waiting = "Hello<|end|>", 0.0, 8192
    engine.requests.clear()
    yield shared_server
    engine.running.set()


@pytest.fixture
def pipeline(tmp_path_factory):
    return fake_pipeline(tmp_path_factory.mktemp("model"))
