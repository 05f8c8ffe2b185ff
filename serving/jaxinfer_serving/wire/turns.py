"""A chat's or a completion's reply as a turn of a session."""

from collections.abc import Sequence

from jaxinfer.text.pause import Pause
from jaxinfer.text.results import Delta, Result, Usage
from jaxinfer_serving.sessions import Turn
from jaxinfer_serving.wire.replies import ChatReply, Json, Reply
from jaxinfer_serving.wire.writer import Writer


class TurnWriter(Writer):
    """Writes as `reply` does, and records a completion's tokens as they go, or a chat's message at its end."""

    def __init__(self, reply: Reply, turn: Turn) -> None:
        self._reply, self._turn = reply, turn
        self._deltas: list[Delta] = []

    def whole(self, results: Sequence[Result], usage: Usage, pause: Pause) -> Json:
        (result,) = results
        self._turn.extend([self._reply.message(result)] if isinstance(self._reply, ChatReply) else result.token_ids)
        self._turn.finish()
        return self._reply.whole(results, usage, pause)

    def opening(self, choices: int) -> str:
        return self._reply.opening(choices)

    def events(self, delta: Delta) -> str:
        if isinstance(self._reply, ChatReply):
            self._deltas.append(delta)
            if delta.finish_reason:
                self._turn.extend([self._reply.message(Result.join(self._deltas))])
        else:
            self._turn.extend(delta.token_ids)
        if delta.finish_reason:
            self._turn.finish()
        return self._reply.events(delta)

    def closing(self, usage: Usage) -> str:
        return self._reply.closing(usage)

    def failed(self, error: Exception) -> str:
        self._turn.finish()
        return self._reply.failed(error)

    def release(self) -> None:
        self._turn.finish()
