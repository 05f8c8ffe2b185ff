import pytest

from tests.kernels import interpreters


@pytest.fixture
def interpreted(monkeypatch):
    interpreters.install(monkeypatch)
