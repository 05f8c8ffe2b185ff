import pytest

from jaxinfer import LLM
from tests.reference import adapters, tiny

SMALL = {"dtype": "float32", "max_model_len": 48, "max_step_tokens": 16, "max_num_seqs": 4, "page_size": 4}
NAMES = ("plain", "patterns", "some_layers")


@pytest.fixture(scope="package")
def llm():
    """Three adapters share two slots, and the cache is too small for a full batch."""
    base = tiny.checkpoint("llama")
    lora = {name: adapters.folder(name) for name in NAMES}
    with LLM(base, **SMALL, tp=1, kv_cache_tokens=48, lora=lora, max_loras=2) as llm:
        yield llm
