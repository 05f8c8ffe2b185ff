"""One choice's place in a grammar, kept so that a slow grammar never stops the other threads.

llguidance lets go of the interpreter lock while it computes a mask, but not while it consumes a token. And the copies
of a matcher share one lexer behind a mutex, which they wait for with the interpreter lock held.
"""

from __future__ import annotations

import copy
import threading
import time
from dataclasses import dataclass

import numpy as np
from llguidance import LLExecutor, LLMatcher

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.checks import refuse

SLOW_MASK_SECONDS = 0.002  # after such a mask, consuming the token may be slow too
_NO_TOKEN = 2**32 - 1


@dataclass(frozen=True)
class Grammar:
    """Compiled, and shared between choices: each runs its own copy of `start`."""

    start: LLMatcher
    lock: threading.Lock  # held around every call on a copy, so that none waits for llguidance's mutex
    usable: np.ndarray  # the mask of ordinary tokens, and of the special ones that the grammar spells out
    param: str


class Matcher:
    """One thread at a time may call its methods. Any may read `failure`."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self._matcher = grammar, grammar.start.deep_copy()
        self._moved = False
        self._slow_mask: np.ndarray | None = None  # the mask at this place, if it took long
        self.failure: InvalidRequest | None = None  # set if the grammar outgrows llguidance's limits

    def mask(self) -> np.ndarray:
        with self._grammar.lock:
            began = time.thread_time()
            bits = self._matcher.compute_bitmask()
            slow = time.thread_time() - began > SLOW_MASK_SECONDS
            self._note_failure()
        usable = self._grammar.usable
        mask = np.frombuffer(bits, np.int32, len(usable))
        self._slow_mask = mask if slow else None
        return mask & usable

    def advance(self, token: int) -> bool:
        """Stays where it is if the token does not fit."""
        mask, self._slow_mask, self._moved = self._slow_mask, None, True
        with self._grammar.lock:
            if mask is not None and mask[token // 32] >> token % 32 & 1:
                fits = self._consume_in_parallel(token)
            else:
                fits = self._matcher.try_consume_tokens([token]) == 1
            self._note_failure()
        return fits

    def copy(self) -> Matcher:
        twin = copy.copy(self)
        with self._grammar.lock:
            twin._matcher = self._matcher.deep_copy()
        return twin

    def restart(self) -> None:
        if self._moved:
            self._matcher, self._moved = self._grammar.start.deep_copy(), False
            self._slow_mask = self.failure = None

    @property
    def complete(self) -> bool:
        with self._grammar.lock:
            return self._matcher.is_accepting()

    def _consume_in_parallel(self, token: int) -> bool:
        """The one way to consume without the interpreter lock. It takes two matchers, and a token that is allowed."""
        filler = self._grammar.start.deep_copy()
        fits, _ = LLExecutor(1).consume_token_par([(self._matcher, token), (filler, _NO_TOKEN)])
        return fits

    def _note_failure(self) -> None:
        if self._matcher.is_error():
            self.failure = unenforceable(self._grammar.param, self._matcher.get_error())


def unenforceable(param: str, error: str) -> InvalidRequest:
    """llguidance's message, without its listing of our Lark, which the client never wrote."""
    reason = error.split("\n   1 |")[0].split("\n<")[0]
    reason = reason.replace("NoExtensionBias", "it matches nothing")
    reason = reason.split("): ", 1)[-1] if reason.startswith("at ") else reason
    lines = [line for line in reason.splitlines() if not line.startswith(" ")]
    return refuse(param, f"cannot be enforced: {' '.join(lines)[:400]}")
