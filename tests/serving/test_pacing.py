import asyncio

import pytest
from jaxinfer_serving.http.pacing import TICK, Pacer


def pause_together(choices: int, streams: int) -> tuple[list[float], int]:
    """The delays of the timers that these streams set, on a clock that stands still; and how many streams waited."""

    async def run():
        loop, pacer, timers = asyncio.get_running_loop(), Pacer(), []
        loop.time = lambda: 100.0
        loop.call_at = lambda when, *call: timers.append((when - 100.0, call))
        with pacer.streaming(1000):  # these have ended, and no longer count
            pass
        with pacer.streaming(choices):
            tasks = [asyncio.create_task(pacer.pause()) for _ in range(streams)]
            await asyncio.sleep(0)
        waiting = sum(not task.done() for task in tasks)
        if streams > 1:
            tasks.pop().cancel()  # a client that leaves must not take the others' timer with it
        for _, (callback, *arguments) in timers:
            callback(*arguments)
        await asyncio.gather(*tasks)
        return [delay for delay, _ in timers], waiting

    return asyncio.run(run())


def test_a_few_streams_never_pause():
    assert pause_together(4, 4) == ([], 0)


@pytest.mark.parametrize(("choices", "seconds"), [(64, 0.019), (256, 0.077), (5000, 0.1)])
def test_many_streams_pause_for_longer_the_more_there_are_and_share_a_timer(choices, seconds):
    assert pause_together(choices, 20) == ([pytest.approx(seconds, abs=TICK / 2)], 20)
