import asyncio
import time

import pytest

from okazu.threads import in_own_thread


@pytest.mark.anyio
@pytest.mark.parametrize("steps", range(4))
async def test_a_cancel_that_comes_with_the_result_is_not_lost(steps):
    async def poll():
        await in_own_thread(lambda: time.sleep(0.01), 60)
        await asyncio.sleep(0.2)

    task = asyncio.create_task(poll())
    await asyncio.sleep(0)
    time.sleep(0.05)  # The result arrives while the loop stands still.
    for _ in range(steps):
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
