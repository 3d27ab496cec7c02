import pytest
from starlette.testclient import TestClient

from okazu.bundle.exports import Export
from okazu.cluster import gateway
from okazu.errors import OkazuError
from tests.cluster.test_relay import Replicas


@pytest.fixture
def built(tmp_path, monkeypatch):
    monkeypatch.setattr(gateway, "log_to_stderr", lambda _: None)
    export = Export(str(tmp_path), "digest")
    return lambda **given: gateway.Gateway(Replicas(), export, given, "deploy")


@pytest.mark.parametrize(("given", "status"), [({}, 401), ({"allow_anonymous": "1"}, 404)])
def test_with_no_key_the_gateway_refuses_another_machine(built, given, status):
    app = built(**given).__serve_build_asgi_app__()
    outside = TestClient(app, "http://localhost", client=("192.0.2.7", 50000))
    assert outside.get("/livez").status_code == 200
    assert outside.get("/admin/adapters").status_code == status


def test_an_empty_key_on_the_head_stops_the_gateway_unless_the_deploy_gave_one(built, monkeypatch):
    monkeypatch.setenv("OKAZU_API_KEY", "")
    built(api_key="key")
    with pytest.raises(OkazuError, match="OKAZU_API_KEY is set, but empty"):
        built()
