import asyncio
from types import SimpleNamespace

import pytest

from okazu.api.app import add_admin_routes, create_app
from okazu.cluster.calls import Call
from okazu.cluster.changes import Change
from okazu.cluster.replica import Replica
from tests.harness.inprocess import fake_runner


@pytest.mark.anyio
async def test_a_replicas_refusal_of_an_upload_is_the_reply(stub):
    add_admin_routes(app := create_app(None))
    app.state.runner = fake_runner(stub)
    upload = asyncio.ensure_future(asyncio.sleep(0, b"not an archive"))
    change = Change(1, "cron", Call("PUT", "/admin/adapters/cron"), (upload,))
    reply = await Replica._apply(SimpleNamespace(_app=app), change)
    assert reply.status_code == 400 and b"not a plain tar archive" in reply.body
