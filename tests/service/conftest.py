import pytest


@pytest.fixture
def on_llamacpp(monkeypatch):
    monkeypatch.setenv("OKAZU_ENGINE", "llamacpp")
