"""How often a stream writes: after every token on a quiet server, and in larger pieces on a busy one.

Waking and writing cost far more than a token does, and take the interpreter from the engine's thread. So a stream
pauses after a write, for longer the more there are, and then takes all that has come. A few streams never pause.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

PAUSE_PER_CHOICE, SHORTEST_PAUSE, LONGEST_PAUSE = 0.0003, 0.0015, 0.1  # seconds; 256 streams pause for 77 ms
TICK = 0.001  # pauses end only this often, so that one timer and one turn of the event loop serve several streams


class Pacer:
    """For the streams of one event loop."""

    def __init__(self) -> None:
        self._choices = 0
        self._ticks: dict[int, asyncio.Event] = {}  # those that some stream waits for

    @contextmanager
    def streaming(self, choices: int) -> Iterator[None]:
        self._choices += choices
        try:
            yield
        finally:
            self._choices -= choices

    async def pause(self) -> None:
        seconds = min(self._choices * PAUSE_PER_CHOICE, LONGEST_PAUSE)
        if seconds <= SHORTEST_PAUSE:
            return
        loop = asyncio.get_running_loop()
        tick = round((loop.time() + seconds) / TICK)
        if tick not in self._ticks:
            self._ticks[tick] = asyncio.Event()
            loop.call_at(tick * TICK, self._end_pauses, tick)
        await self._ticks[tick].wait()

    def _end_pauses(self, tick: int) -> None:
        self._ticks.pop(tick).set()
