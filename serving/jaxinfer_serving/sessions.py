"""SGLang's sessions: trees of turns, each a prompt and its output. They are kept on the host, and pin no cache pages.

A turn's prompt and output are token ids or, in a chat, messages.
"""

import threading
import time
import uuid
from array import array
from collections.abc import Callable, Iterable, MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from jaxinfer.errors import InvalidRequest
from jaxinfer_serving.memory import ENTRY_BYTES, Memory
from jaxinfer_serving.wire.bodies import Part

MAX_ID_LENGTH = 256


class SessionParams(Part, frozen=True):
    id: str = Field(description="From /open_session.")
    rid: str | None = Field(None, description="The turn to continue. Absent: there is no history.")
    offset: int = Field(0, description="Keep this many of the history's tokens; if negative, drop that many. 0: all.")
    replace: bool = Field(False, description="First abort that turn and forget those after it; with no rid, all.")
    drop_previous_output: bool = Field(False, description="The history is that turn's prompt alone.")


@dataclass
class _Session:
    id: str
    timeout: float | None
    used_at: float
    turns: dict[str, "Turn"] = field(default_factory=dict)  # each comes after the one that it continues


class Turn:
    """Build the prompt from `history`. Once the job runs call `start`, `extend` with what is sent, and `finish`."""

    def __init__(self, sessions: "Sessions", session: _Session, params: SessionParams, rid: str, chat: bool) -> None:
        self._sessions, self.session, self.params, self.rid, self.chat = sessions, session, params, rid, chat
        self.history: list[Any] = []
        self.prompt: Sequence[Any] = ()
        self.output: MutableSequence[Any] = [] if chat else array("i")
        self.abort: Callable[[], None] | None = None  # while it runs
        self.size = 0  # in bytes

    def after_history(self, tokens: Sequence[int], bos: tuple[int, ...]) -> list[int]:
        """The whole prompt, with one BOS at most."""
        repeats_bos = self.history and tuple(tokens[: len(bos)]) == bos
        return [*self.history, *tokens[len(bos) if repeats_bos else 0 :]]

    def start(self, prompt: Sequence[Any], abort: Callable[[], None]) -> None:
        """Join the session. Only now does `replace` act, so that a request that is refused changes nothing."""
        self.prompt, self.abort, self.history = list(prompt) if self.chat else array("i", prompt), abort, []
        self.size = ENTRY_BYTES + self._size_of(self.prompt)
        self._sessions.add(self)

    def extend(self, output: Iterable[Any]) -> None:
        self.output.extend(output)

    def finish(self) -> None:
        """Call it before the client can learn of the end. It is harmless to call it again."""
        if self.abort is not None:
            self.size, self.abort = self.size + self._size_of(self.output), None
            self._sessions.note_use(self.session)

    def _size_of(self, items: Sequence[Any]) -> int:
        return len(repr(items)) + ENTRY_BYTES * len(items) if self.chat else 4 * len(items)


class Sessions:
    """Thread-safe."""

    def __init__(self, memory: Memory, clock: Callable[[], float] = time.monotonic) -> None:
        self._memory, self._clock = memory, clock
        self._lock = threading.RLock()

    def open(self, id: str | None, timeout: float | None) -> str:
        """The session closes by itself once it has been idle for `timeout` seconds."""
        id = id or uuid.uuid4().hex
        with self._lock:
            if self._find(id):
                raise InvalidRequest(f"session {id!r:.80} is open already; close it, or use another id", "session_id")
            self._memory.put(("session", id), _Session(id, timeout, self._clock()), len(id))
        return id

    def close(self, id: str) -> None:
        """Its running turns go on."""
        with self._lock:
            self._memory.pop(("session", id))

    def begin(self, params: SessionParams, rid: str, chat: bool = False) -> Turn:
        """A new turn named `rid`, with its history."""
        if chat and params.offset:
            raise _refuse("offset counts tokens, and a chat's history is messages; leave it out")
        with self._lock:
            if (session := self._find(params.id)) is None:
                raise _refuse(f"id {params.id!r:.80} is no open session; open one at /open_session")
            turn = Turn(self, session, params, rid, chat)
            if params.rid is not None:
                turn.history = _history(session, params, chat)
            if rid in session.turns and rid not in _replaced_by(turn):
                raise InvalidRequest(f"rid {rid!r:.80} names an earlier turn of this session; use a new one", "rid")
            session.used_at = self._clock()
        return turn

    def add(self, turn: Turn) -> None:
        with self._lock:
            turns = turn.session.turns
            ended = [turns.pop(rid) for rid in _replaced_by(turn)]
            if turn.params.replace and turn.params.rid in turns:
                ended.append(turns[turn.params.rid])
            turns[turn.rid] = turn
            self.note_use(turn.session)
        for abort in [each.abort for each in ended]:
            if abort:
                abort()

    def note_use(self, session: _Session) -> None:
        with self._lock:
            session.used_at, key = self._clock(), ("session", session.id)
            if self._memory.get(key) is session:  # it may have been closed, or forgotten
                self._memory.put(key, session, sum(turn.size for turn in session.turns.values()))

    def _find(self, id: str) -> _Session | None:
        session = self._memory.get(("session", id))
        is_due = session and session.timeout is not None and self._clock() - session.used_at > session.timeout
        if is_due and not any(turn.abort for turn in session.turns.values()):
            self.close(id)
            return None
        return session


def _history(session: _Session, params: SessionParams, chat: bool) -> list[Any]:
    if params.rid not in session.turns:
        raise _refuse(f"rid {params.rid!r:.80} is no turn of this session")
    earlier = session.turns[params.rid]
    if earlier.chat != chat:
        kind = "a chat's" if earlier.chat else "a prompt's"
        raise _refuse(f"rid {params.rid!r:.80} is {kind} turn, which this route cannot continue")
    if earlier.abort and not params.replace:
        raise _refuse(f"rid {params.rid!r:.80} is still running; wait for its end, or set replace")
    history = [*earlier.prompt, *(() if params.drop_previous_output else earlier.output)]
    return history[: params.offset or None]


def _replaced_by(turn: Turn) -> set[str]:
    """The turns that continue the one which `turn` continues, at any remove."""
    root, later = turn.params.rid, set()
    for rid, each in turn.session.turns.items() if turn.params.replace else ():
        if root is None or each.params.rid == root or each.params.rid in later:
            later.add(rid)
    return later


def _refuse(problem: str) -> InvalidRequest:
    return InvalidRequest(f"session_params.{problem}", "session_params")
