"""Ending the process promptly after Ctrl-C, though another thread is inside XLA.

A compilation cannot be interrupted, and can take a minute. If Python tears itself down meanwhile, the process aborts.
So after an interrupt, every `atexit` handler runs and every file is flushed, and then the process ends on the spot.
"""

import atexit
import gc
import io
import os
import signal
import sys
import threading
from contextlib import suppress
from functools import cache

BRIEF_SECONDS = 0.25

_status: int | None = None


def end_with(status: int) -> None:
    """For a program that is about to exit with this status, and has no use for work that is still running."""
    global _status
    _status = status


def wait_for(thread: threading.Thread) -> bool:
    """Join a thread that uses XLA, but only briefly during an interrupt. Returns whether it has ended."""
    hurried = _status is not None or _ending_by_interrupt() or isinstance(sys.exception(), KeyboardInterrupt)
    thread.join(BRIEF_SECONDS if hurried else None)
    return not thread.is_alive()


@cache
def prepare() -> None:
    """Call this before giving XLA any long work."""
    # Python lets go of a handler's arguments once all handlers have run, even those that were registered earlier.
    atexit.register(lambda _: None, _LastAct())


class _LastAct:
    def __del__(self) -> None:
        if _status is not None:
            _flush_files()
            os._exit(_status)
        if _ending_by_interrupt():  # as Python itself would, so that a shell sees the signal
            _flush_files()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)


def _ending_by_interrupt() -> bool:
    """Nothing caught a KeyboardInterrupt. A prompt or a notebook also records one, but carries on."""
    return isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")


def _flush_files() -> None:
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):  # it is closed, or a broken pipe
                each.flush()
