import json

import pytest

from okazu.engines.installs.environments import tools_python
from okazu.engines.installs.llamacpp import llama_server
from okazu.engines.installs.llamacpp_build import llama_source
from okazu.host.hardware import Hardware
from okazu.settings import load_settings
from tests.harness.processes import okazu, serving
from tests.harness.projects import BASE, CRON, CRON_PROMPT, ROOT, TICKET, TICKET_PROMPT

KEY = {"OKAZU_API_KEY": "secret"}


@pytest.fixture(scope="module")
def url(tmp_path_factory, entries):
    """Served from sources, with no project. Its OKAZU_HOME borrows the installs of the real one."""
    folder, settings = tmp_path_factory.mktemp("nothing"), load_settings()
    source = llama_source(settings)
    (folder / source.name).symlink_to(source)
    env = KEY | {
        "OKAZU_HOME": folder,
        "OKAZU_LLAMA_SERVER": llama_server(settings, Hardware.detect()),
        "OKAZU_TOOLS_PYTHON": tools_python(settings),
    }
    sources = [BASE, ROOT / "adapters/cron", ROOT / "adapters/support"]
    with serving(folder, *sources, "--engine", "llama.cpp", **env) as server:
        yield server.url


def test_query_prints_the_answer_to_its_words_or_its_input(url):
    query = ["query", "-m", "cron", "-t", "0", "--url", f"{url}/v1/"]
    query += ["--key-env", "OKAZU_API_KEY"]
    assert okazu(None, *query, *CRON_PROMPT.split(), **KEY).stdout == f"{CRON}\n"
    reply = json.loads(okazu(None, *query, "--json", stdin=f"{CRON_PROMPT}\n", **KEY).stdout)
    assert reply["choices"][0]["message"]["content"] == CRON


def test_chat_switches_models_and_goes_on_after_an_error(url):
    typed = ["/model crn", "/model cron", CRON_PROMPT, "/clear", "/model support", TICKET_PROMPT]
    done = okazu(None, "chat", "-t", "0", stdin="\n".join(typed), OKAZU_URL=url, **KEY)
    assert "Did you mean cron?" in done.stderr
    assert f"cron> {CRON}\n" in done.stdout
    assert f"support> {json.dumps(TICKET)}\n" in done.stdout
