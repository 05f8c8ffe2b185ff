"""What the log will say of the request that is being answered. It never holds a prompt, a reply or a key."""

import re
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxinfer.text.pipeline import Job

MOST_CAUSE = 300  # characters

# A refusal may quote the request: as a string, a list or an object, perhaps cut short.
_QUOTED = re.compile(r"""(?<!\w)'(?:\\.|[^'\\])*'?|"(?:\\.|[^"\\])*"?|(?<!\w)[\[{].*|\n.*""", re.DOTALL)
# After these come the words of a chat template, the grammar's compiler or pydantic, which do not mark what they quote.
_RELAYED = re.compile(r"(template[^:]*: |cannot be enforced: |Input tag ).*", re.DOTALL)


@dataclass
class RequestRecord:
    request_id: str
    method: str
    path: str
    status: int | None = None
    seconds: float | None = None
    first_token_seconds: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    finish: str | None = None
    cause: str | None = None

    def note(self, job: "Job", arrived: float) -> None:
        usage = job.usage
        self.prompt_tokens, self.cached_tokens = usage.prompt_tokens, usage.cached_tokens
        self.completion_tokens, self.finish = usage.completion_tokens, "+".join(sorted(set(job.outcomes)))
        if job.first_token_time is not None:
            self.first_token_seconds = round(job.first_token_time - arrived, 3)


current: ContextVar[RequestRecord | None] = ContextVar("request", default=None)


def note_failure(message: str) -> None:
    if record := current.get():
        record.cause = without_quotes(message)


def without_quotes(message: str) -> str:
    plain = _RELAYED.sub(r"\1…", _QUOTED.sub("…", message[:MOST_CAUSE]))
    return "".join(letter if letter.isprintable() else "?" for letter in plain)
