import asyncio

from okazu.cluster.calls import Call

WORDS = [f"{number} ".encode() for number in range(50)]


async def counting(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    for word in WORDS:
        await asyncio.sleep(0.001)
        await send({"type": "http.response.body", "body": word, "more_body": word != WORDS[-1]})


def test_a_pause_gathers_tokens_but_holds_back_neither_the_first_nor_the_end():
    async def batches():
        async with asyncio.timeout(30):
            return [each async for each in Call("GET", "/").answered(counting, {}, lambda: 3600)]

    _, *parts = asyncio.run(batches())
    bodies = [each["body"] for [each] in parts]
    assert bodies == [*WORDS[:3], b"".join(WORDS[3:])]
    assert not parts[-1][0]["more_body"]
