import asyncio
import random

import pytest

from okazu.engines.vllm.steps import Reports


@pytest.mark.anyio
@pytest.mark.parametrize("seed", range(20))
async def test_the_two_kinds_of_report_never_share_a_batch_and_labels_get_quick_again(seed):
    reports, draw, batch, kinds = Reports(), random.Random(seed), [], []

    async def run(kind, steps):
        batch.append(kind)
        assert len(set(batch)) == 1
        for _ in range(draw.randint(1, steps)):
            await asyncio.sleep(0)
        batch.remove(kind)

    async def step(fields, top):
        [(kind, ids)] = fields.items()
        kinds.append(kind)
        await run(kind, 3)
        return {id: -id for id in ids}

    async def classify():
        for _ in range(30):
            assert await reports.of_chosen(step, [3, 1, 2]) == [-3, -1, -2]

    async def chat():
        async with reports.of_likeliest():
            await run("allowed_token_ids", 20)

    await asyncio.gather(classify(), classify(), chat(), classify())
    assert "allowed_token_ids" in kinds and set(kinds[-40:]) == {"logprob_token_ids"}
