"""The base of every request's model, and the naming of the fields that a route does not read."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar
from urllib.parse import quote

from pydantic import BaseModel, BeforeValidator, Discriminator, Field, SkipValidation, model_validator

from jaxinfer.errors import InvalidRequest

logger = logging.getLogger(__name__)

IGNORED_HEADER = "X-Jaxinfer-Ignored-Fields"
MAX_HEADER_NAMES, MAX_NAME_BYTES, MAX_LOGGED_NAMES = 16, 64, 1024

# Bookkeeping and hints on speed. They cannot change an answer, so they are never named or refused.
_OF_OPENAI = (
    "max_tool_calls", "metadata", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
    "safety_identifier", "service_tier", "store", "user", "verbosity",
)  # fmt: skip
_OF_VLLM_AND_SGLANG = (
    "guided_decoding_backend", "guided_whitespace_pattern", "request_id", "session_id",
    "spaces_between_special_tokens", "stream_interval",
)  # fmt: skip
_OF_LLAMA_CPP = (
    "cache_prompt", "id_slot", "n_cache_reuse", "n_keep", "return_progress", "t_max_prompt_ms", "timings_per_token",
)  # fmt: skip
HARMLESS = frozenset((*_OF_OPENAI, *_OF_VLLM_AND_SGLANG, *_OF_LLAMA_CPP))


class Part(BaseModel, frozen=True, strict=True):
    """An object in a request. Null is the same as absent, and other keys are allowed."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if type(given) is dict else given


class Body(Part, frozen=True, extra="allow"):
    """A request. A field that it does not declare is ignored, and the client is told so."""

    harmless: ClassVar[frozenset[str]] = HARMLESS

    model: str | None = Field(None, description="A name from /v1/models. Absent: the served model.")

    def given(self) -> dict[str, Any]:
        """The declared fields that the client sent."""
        return {name: value for name, value in vars(self).items() if name in self.model_fields_set}

    def ignored(self) -> list[str]:
        """Names or paths of what will have no effect. A subclass adds the values that it cannot honour."""
        return [name for name in self.model_extra or () if name not in self.harmless]


class AdaptableBody(Body, frozen=True):
    lora_path: SkipValidation[str | list[str | None] | None] = Field(
        None, description="The name of a loaded adapter, or one for each prompt. An adapter in model goes first."
    )


def or_string(kind: Any, as_item: Callable[[str], dict[str, Any]]) -> BeforeValidator:
    """Annotates a list of `kind` that a string may stand for. Unlike a union, it finds a fault where the fault is."""
    return BeforeValidator(
        lambda given: [as_item(given)] if type(given) is str else given, json_schema_input_type=str | list[kind]
    )


def by_type(known: Sequence[str], absent: str | None = None) -> Discriminator:
    """Chooses among members tagged with the `known` types, and one tagged "other"."""

    def choose(given: Any) -> str:
        kind = (given.get("type") or absent) if type(given) is dict else getattr(given, "type", None)
        return kind if kind in known else "other"  # type: ignore[return-value]

    return Discriminator(choose)


class IgnoredFields:
    """Logs each ignored field once, or under `strict` refuses it."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def check(self, names: Sequence[str]) -> None:
        if names and self._strict:
            message = f"{names[0]!r:.200} would have no effect here, and --strict-fields refuses it; leave it out"
            raise InvalidRequest(message, names[0].partition(".")[0][:200])
        self.log(names)

    def log(self, names: Sequence[str]) -> None:
        for name in map(_printable, names[:MAX_LOGGED_NAMES]):
            with self._lock:
                if name in self._logged or len(self._logged) >= MAX_LOGGED_NAMES:
                    continue
                self._logged.add(name)
            logger.warning("A request's field %s has no effect; --strict-fields would refuse it", name)


def ignored_header(names: Iterable[str]) -> dict[str, str]:
    distinct = list(dict.fromkeys(names))[:MAX_HEADER_NAMES]
    return {IGNORED_HEADER: ",".join(map(_printable, distinct))} if distinct else {}


def _printable(name: str) -> str:
    """Percent-encoded, so that a name cannot end a header or forge a line of the log."""
    return quote(name[:MAX_NAME_BYTES].encode(errors="replace")[:MAX_NAME_BYTES], safe="")
