import pytest

from okazu.generation import Finish, RequestError
from tests.harness.inprocess import engines_of, fake_runner
from tests.harness.processes import is_gone
from tests.harness.processes import until as blocking_until
from tests.harness.projects import append
from tests.runner.driving import error_of, metric, submit, text_of, under_way, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def one_slot(stub):
    append(stub / "models/stub.yaml", "slots: 1")
    return lambda **env: fake_runner(stub, **{"FAKE_TOKEN_SECONDS": 0.02} | env).running()


def is_idle(runner):
    return metric(runner, "running") == metric(runner, "queue_depth") == 0


async def test_several_sequences_come_back_in_order_and_count_as_one_request(stub):
    async with fake_runner(stub).running() as runner:
        answers = await submit(runner, "stub", "a", "b b", "c c c").whole()
        assert [(answer.text, finish) for answer, finish in answers] == [
            ("base a", Finish("length", 1, 2)),
            ("base b b", Finish("length", 2, 2)),
            ("base c c c", Finish("length", 3, 2)),
        ]
        counts = ("requests_total", "prompt_tokens_total", "completion_tokens_total")
        assert [metric(runner, name, adapter="") for name in counts] == [1, 6, 6]


async def test_a_cancel_frees_the_slot_or_the_place_in_the_queue(one_slot):
    async with one_slot() as runner:
        running, waiting = await under_way(runner, "stub"), submit(runner, "stub", "die")
        await until(lambda: metric(runner, "queue_depth") == 1)
        waiting.cancel()
        running.cancel()
        submit(runner, "stub", "die").cancel()  # before its task has taken a step
        assert await text_of(submit(runner, "stub")) == "base Hi"
        assert (await error_of(running)).status == 499 and is_idle(runner)
        assert metric(runner, "errors_total", code="client_left") == 3
        assert metric(runner, "restarts_total") == 0


async def test_the_deadline_is_for_the_wait_and_not_for_the_answer(one_slot):
    async with one_slot(OKAZU_QUEUE_TIMEOUT=0.1) as runner:
        # The second sequence waits past the deadline too, but only for its own request's first.
        both, late = submit(runner, "stub", "a", "b", tokens=15), submit(runner, "stub")
        error = await error_of(late)
        assert (error.status, error.code) == (503, "queue_timeout")
        assert [finish.completion_tokens for _, finish in await both.whole()] == [15, 15]
        assert is_idle(runner)


async def test_a_request_is_queued_whole_or_not_at_all(one_slot):
    async with one_slot(OKAZU_MAX_QUEUE=2) as runner:
        running = await under_way(runner, "stub")
        with pytest.raises(RequestError, match="queue is full"):
            submit(runner, "stub", *"abc")
        fits = submit(runner, "stub", *"ab")
        running.cancel()
        assert [answer.text for answer, _ in await fits.whole()] == ["base a", "base b"]


async def test_one_sequences_error_ends_the_others(stub):
    append(stub / "models/stub.yaml", "context_length: 64\nslots: 2")
    async with fake_runner(stub).running() as runner:
        error = await error_of(submit(runner, "stub", "hang", "word " * 64))
        assert error.code == "context_length_exceeded"
        await until(lambda: is_idle(runner))
        assert metric(runner, "errors_total") == 1 and metric(runner, "restarts_total") == 0


async def test_a_request_that_never_reached_a_dead_engine_is_sent_again_first(one_slot):
    async with one_slot() as runner:
        [engine] = engines_of(runner)
        engine.kill()
        blocking_until(lambda: is_gone(engine))  # So the runner cannot have noticed yet.
        first, second = submit(runner, "stub", "a"), submit(runner, "stub", "b")
        assert await text_of(second) == "base b" and first.finished
        assert await text_of(first) == "base a"
        assert metric(runner, "restarts_total") == 1


async def test_an_answer_that_has_begun_is_never_sent_again(one_slot):
    async with one_slot() as runner:
        begun = await under_way(runner, "stub")
        engines_of(runner)[0].kill()
        assert (await error_of(begun)).code == "engine_stopped" and not begun.finished


async def test_an_answer_that_nobody_reads_frees_its_slot_and_stays_whole(one_slot):
    async with one_slot(FAKE_TOKEN_SECONDS=0) as runner:
        unread = submit(runner, "stub", tokens=1000)
        assert await text_of(submit(runner, "stub")) == "base Hi"
        assert await text_of(unread) == "base Hi" + "." * 998
