"""Drive a Runner as a dialect would. The fake engine's answer starts with the weights' name."""

import asyncio

import pytest

from okazu.generation import GenerationRequest, RequestError, Sampling
from tests.harness.processes import samples_in, total


def submit(runner, model, *prompts, tokens=2):
    requests = [GenerationRequest(each, Sampling(max_tokens=tokens)) for each in prompts or ["Hi"]]
    return runner.submit(runner.routes.find(model), requests)


async def text_of(sequences):
    [(answer, _)] = await asyncio.wait_for(sequences.whole(), 60)
    return answer.text


async def weights_for(runner, model):
    return (await text_of(submit(runner, model))).split()[0].partition(":")[0]


async def error_of(sequences):
    with pytest.raises(RequestError) as caught:
        await asyncio.wait_for(sequences.whole(), 60)
    return caught.value


async def under_way(runner, model):
    """A request that has had its first tokens. With FAKE_TOKEN_SECONDS, it goes on for long."""
    sequences = submit(runner, model, tokens=8000)
    await asyncio.wait_for(anext(sequences), 60)
    return sequences


def metric(runner, name, **labels):
    return total(samples_in(runner.metrics(), f"okazu_{name}"), **labels)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)
