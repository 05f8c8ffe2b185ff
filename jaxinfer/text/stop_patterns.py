"""`stop_regex`. RE2 does the matching, since it takes linear time whatever a client sends."""

from collections.abc import Sequence
from typing import Any

from jaxinfer.text.checks import brief, refuse

WINDOW = 1024  # bytes of earlier output that a match may reach back into
MAX_INSTRUCTIONS = 5000  # of all the compiled patterns; each token may cost this many steps for each byte of the window
_CHARACTER = 4  # bytes at most


class StopPatterns:
    """Compiled, and shared between choices."""

    def __init__(self, patterns: Sequence[str]) -> None:
        import re2

        options = re2.Options()
        options.log_errors, options.never_capture, options.max_mem = False, True, 1 << 20
        self.compiled: dict[str, Any] = {}
        for pattern in patterns:
            try:
                self.compiled[pattern] = re2.compile(pattern.encode(), options)
            except re2.error as error:
                cause = error.args[0].decode(errors="replace")[:200]
                raise refuse("stop_regex", f"holds {brief(pattern)}, which RE2 cannot compile: {cause}") from None
            if self.compiled[pattern].search(b""):
                raise refuse("stop_regex", f"holds {brief(pattern)}, which matches an empty text")
            if sum(each.programsize for each in self.compiled.values()) > MAX_INSTRUCTIONS:
                raise refuse("stop_regex", "is too large once compiled; use fewer or smaller counted repeats")


class PatternFinder:
    """Watches one choice's text."""

    def __init__(self, patterns: StopPatterns) -> None:
        self._patterns = patterns.compiled
        self._recent = b""
        self._start = 0  # no match starts before this; what is there serves only `^` and `\b`

    def feed(self, new: str, armed: bool) -> tuple[str, str | None]:
        """`new` up to the end of a match, and the pattern. One that is completed while not `armed` never counts."""
        if not new:
            return new, None
        seen, text = len(self._recent), self._recent + new.encode()
        ends = {
            pattern: match.end()
            for pattern, compiled in self._patterns.items()
            if (match := compiled.search(text, self._start))
        }
        if ends and armed:
            first = min(ends, key=ends.__getitem__)
            return text[seen : ends[first]].decode(errors="ignore"), first
        start = len(text) if ends else max(self._start, len(text) - WINDOW)
        dropped = max(0, start - _CHARACTER)
        self._recent, self._start = text[dropped:], start - dropped
        return new, None
