import json
import re
import sys

import bentoml
import pytest

from tests.clients.conftest import examples
from tests.harness.processes import run
from tests.harness.projects import CRON, CRON_PROMPT, TICKET, TICKET_PROMPT
from tests.harness.tools import environment

OPENLLM = {
    "0.5.7": ("openllm-client==0.5.7", "openllm-core==0.5.7"),
    "0.4.44": (
        *("openllm-client==0.4.44", "openllm-core==0.4.44", "attrs==23.2.0", "packaging"),
        "click-option-group",
    ),
}
AGENTS = ("langchain-openai==1.8.11", "smolagents==1.26.0")


def printed(server, requirements, code):
    """The lines that this code prints, with the server in place of localhost:3000."""
    code = code.replace("http://localhost:3000", server.url)
    env = {"OPENLLM_AUTH_TOKEN": "key", "OPENAI_API_KEY": "key", "HF_HUB_OFFLINE": 1}
    env["LITELLM_LOCAL_MODEL_COST_MAP"] = True  # Otherwise it downloads its prices.
    return run(None, environment(*requirements) / "python", "-c", code, **env).stdout.splitlines()


def promised(code):
    return re.findall(r"^ *# (.*)", code, re.MULTILINE)


@pytest.mark.parametrize("version", OPENLLM)
def test_openllms_client_runs_the_docs_example_and_its_other_calls(server, version):
    [(_, code)] = examples("from-openllm.md")
    more = f"""
import asyncio, openllm_client
print(client.health(), client._metadata.model_id)
reply = client.generate({CRON_PROMPT!r}, adapter_name="plain", temperature=0, stop=["*"])
print(reply.outputs[0].text)
async def main():
    other = openllm_client.AsyncHTTPClient("http://localhost:3000")
    print((await other.generate(prompt, adapter_name="cron", temperature=0)).outputs[0].text)
    stream = other.generate_stream(prompt, adapter_name="cron", temperature=0, max_new_tokens=2)
    print([(chunk.text, chunk.token_ids) async for chunk in stream])
asyncio.run(main())
"""
    if version == "0.4.44":
        more += "assert client.helpers.messages([dict(role='user', content='Hi')]).endswith('>\\n')"
    expected = [*promised(code), "True smollm2-q8", "30 6 ", CRON, "[('3', 35), ('0', 32)]"]
    assert printed(server, OPENLLM[version], code + more) == expected


@pytest.mark.parametrize("page", ["from-vllm.md", "from-llama-server.md"])
def test_the_docs_curl_examples_print_what_they_say(server, page):
    [(_, code)] = examples(page)
    curl = 'curl() { command curl -H "Authorization: Bearer key" "$@"; echo; }\n'
    lines = run(None, "sh", "-ec", curl + code.replace("http://localhost:3000", server.url)).stdout
    assert promised(code) and set(promised(code)) <= set(lines.splitlines())


def test_curl_with_no_content_type_reaches_an_adapter(server):
    body = json.dumps({"model": "plain", "prompt": CRON_PROMPT, "temperature": 0})
    command = [
        "curl",
        "-s",
        "-H",
        "Authorization: Bearer key",
        f"{server.url}/generate",
        "-d",
        body,
    ]
    assert json.loads(run(None, *command).stdout)["completion"] == CRON


def test_bentomls_client_finds_prompt_and_the_users_own_method(server):
    with bentoml.SyncHTTPClient(server.url, token="key") as client:
        assert client.prompt(CRON_PROMPT, model="cron", temperature=0) == CRON
        assert client.prompt("Hi", json_schema={"enum": [7]}, top_k=1).strip() == "7"
        assert client.schedule(CRON_PROMPT) == CRON
        with pytest.raises(bentoml.exceptions.BentoMLException, match="Did you mean cron"):
            client.prompt("Hi", model="corn")
    assert "/prompt" in server.call("GET", "/docs.json").json()["paths"]


def test_langchain_and_smolagents_reach_an_adapter(server):
    code = f"""
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from smolagents import OpenAIModel

url = "http://localhost:3000/v1"
chat = ChatOpenAI(model="cron", base_url=url, temperature=0)
print(chat.invoke({CRON_PROMPT!r}).content)
print("".join(chunk.content for chunk in chat.stream({CRON_PROMPT!r})))

class Ticket(BaseModel):
    category: str
    priority: str
    product: str
    order: str

chat = ChatOpenAI(model="support", base_url=url, temperature=0)
print(chat.with_structured_output(Ticket).invoke({TICKET_PROMPT!r}).model_dump_json())
messages = [{{"role": "user", "content": [{{"type": "text", "text": {CRON_PROMPT!r}}}]}}]
print(OpenAIModel("cron", api_base=url, temperature=0)(messages, stop_sequences=["END"]).content)
"""
    whole, streamed, ticket, agent = printed(server, AGENTS, code)
    assert (whole, streamed, json.loads(ticket), agent) == (CRON, CRON, TICKET, CRON)


def test_the_python_api_runs_with_no_server(project):
    code = examples("python.md")[0][1]
    code += f"""
    import asyncio
    async def main():
        whole = await llm.agenerate({CRON_PROMPT!r}, model="cron", temperature=0)
        pieces = [p async for p in llm.astream({CRON_PROMPT!r}, model="cron", temperature=0)]
        print("\\n" + whole.finish_reason, "".join(pieces))
    asyncio.run(main())
    try:
        llm.generate("Hi", temprature=0)
    except okazu.OkazuError as error:
        print(error)
import psutil
print(psutil.Process().children())
"""
    lines = run(project, sys.executable, "-c", code, OKAZU_ENGINE="llamacpp").stdout.splitlines()
    assert (lines[0], lines[-3], lines[-1]) == (CRON, f"stop {CRON}", "[]")
    assert "Did you mean temperature?" in lines[-2]
