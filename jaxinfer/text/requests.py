"""What a front end asks of the pipeline. Fields have the names and shapes of OpenAI's protocol and its extensions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from numbers import Integral
from typing import Any, ClassVar, Self

from jaxinfer.sampling import FIELDS, SamplingParams
from jaxinfer.text.body import (
    ALIASES,
    GUIDED,
    MAX_SALT_LENGTH,
    SYNONYMS,
    TOKEN_LIMITS,
    droppable_in,
    is_blank,
    read_field,
    read_salt,
    read_structured_outputs,
    read_token_limit,
    read_what_fits,
    without_aliases,
)
from jaxinfer.text.chat.conversation import Conversation
from jaxinfer.text.checks import brief, expect, optional, refuse, unicode

Prompt = str | Sequence[int]
Json = Mapping[str, Any]

NOT_ON_THE_WIRE = ("params", "local_images", "conversation", "leniency")


@dataclass(frozen=True)
class Leniency:
    """What becomes of a body's fields that cannot be honoured, but are no reason to refuse it."""

    droppable: Mapping[str, str] = field(default_factory=dict)  # the request's name for each, and the body's
    ignored: Mapping[str, str] = field(default_factory=dict)  # the body's name for each that was dropped, and why


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """What chats and completions share. At most one field may constrain the output."""

    _ALSO_READS: ClassVar[tuple[str, ...]] = ()

    params: SamplingParams = field(default_factory=SamplingParams)
    no_stop_trim: bool = False  # keep the stop string or the stop token's text
    skip_special_tokens: bool = True
    response_format: Json | None = None
    json_schema: Json | str | None = None
    regex: str | None = None
    ebnf: str | None = None
    structured_outputs: Json | None = None
    structural_tag: Json | str | None = None
    add_special_tokens: bool | None = None  # None: for a prompt of text, but not for a chat
    truncate_prompt_tokens: int | None = None  # how many to keep; -1 is as many as fit
    truncation_side: str | None = None  # the side that is cut off: left, unless it is right
    priority: int | None = 0  # lower goes first
    cache_salt: str | None = None  # cached prefixes are shared only under equal salts
    leniency: Leniency = field(default=Leniency(), compare=False)  # `from_wire` sets it

    def __post_init__(self) -> None:
        if not isinstance(self.params, SamplingParams):
            raise refuse("params", f"must be a SamplingParams, not {type(self.params).__name__}")
        for flag in fields(self):
            if flag.type is bool:
                expect(getattr(self, flag.name), bool, flag.name)
        optional(self.add_special_tokens, bool, "add_special_tokens")
        keep = optional(self.truncate_prompt_tokens, int, "truncate_prompt_tokens")
        if keep is not None and keep < 1 and keep != -1:
            raise refuse("truncate_prompt_tokens", f"must be at least 1, or -1 for as many as fit, not {keep}")
        if self.truncation_side not in (None, "left", "right"):
            raise refuse("truncation_side", f"must be left or right, not {brief(self.truncation_side)}")
        if not (self.priority is None or _is_whole(self.priority)):
            raise refuse("priority", f"must be an integer, where lower goes first, not {brief(self.priority)}")
        salt = optional(self.cache_salt, str, "cache_salt") or ""
        if len(unicode(salt, "cache_salt")) > MAX_SALT_LENGTH:
            raise refuse("cache_salt", f"has {len(salt)} characters, and the limit is {MAX_SALT_LENGTH}")

    @classmethod
    @cache
    def wire_fields(cls) -> frozenset[str]:
        """Every top-level name that `from_wire` reads."""
        sampling = [name for each in FIELDS for name in (each.name, *each.aliases)]
        names = {*cls._own_fields(), *cls._ALSO_READS, *sampling, *SYNONYMS.values(), *TOKEN_LIMITS, *GUIDED}
        return frozenset({*names, "extra_key", *(alias for alias, name in ALIASES.items() if name in names)})

    @classmethod
    def from_wire(cls, body: Json, strict: bool = False) -> Self:
        """Read a JSON body. Unless `strict`, some fields are dropped if they cannot be honoured: see `ignored`."""
        known = cls.wire_fields()
        body = {name: value for name, value in body.items() if name in known or name == "stream"}
        droppable = [] if strict else droppable_in(body)
        if not droppable:
            return cls._read(without_aliases(body))
        request, ignored = read_what_fits(lambda kept: cls._read(without_aliases(kept)), body, droppable)
        # What an alias stands for cannot be dropped if it was given by its own name too.
        stands_alone = [name for name in droppable if name not in ALIASES or body.get(ALIASES[name]) is None]
        names = {ALIASES.get(name, name): name for name in stands_alone if name not in ignored}
        return replace(request, leniency=Leniency(names, ignored))

    @property
    def ignored(self) -> Mapping[str, str]:
        """The body's fields that were dropped, and why. The builder may drop more: see `ChoiceSpec.ignored`."""
        return self.leniency.ignored

    def dropping(self, name: str, reason: str) -> Self:
        """Without one of `leniency.droppable`."""
        droppable = dict(self.leniency.droppable)
        ignored = {**self.ignored, droppable.pop(name): reason}
        defaults = {each.name: each.default for each in fields(self)}
        change = {name: defaults[name]} if name in defaults else {"params": self.params.replace(**{name: None})}
        return replace(self, leniency=Leniency(droppable, ignored), **change)  # type: ignore[arg-type]

    @classmethod
    def _own_fields(cls) -> list[str]:
        return [each.name for each in fields(cls) if each.name not in NOT_ON_THE_WIRE]

    @classmethod
    def _read(cls, body: Json) -> Self:
        scores = body.get("prompt_logprobs")
        if scores is False:
            body = {**body, "prompt_logprobs": None}
        elif scores is not None and body.get("stream"):
            raise refuse("prompt_logprobs", "cannot be streamed; set stream to false")
        given = {name: read_field(body, name) for name in cls._own_fields()}
        given |= {"cache_salt": read_salt(body), "structured_outputs": read_structured_outputs(body)}
        params = SamplingParams.from_wire(body)
        return cls(params=params, **{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True, kw_only=True)
class ChatRequest(GenerationRequest):
    _ALSO_READS = ("top_logprobs", "echo", "chat_template")

    messages: Sequence[Json] = ()
    tools: Sequence[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool = True
    documents: Sequence[Json] | None = None
    thinking_budget: int | None = None
    reasoning_effort: str | None = None
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    include_reasoning: bool = True
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    parse_special: bool | None = None  # whether messages can spell special tokens; None leaves it to the model's option
    conversation: Conversation | None = None  # from another protocol, in place of the messages and the fields for tools
    local_images: bool = False  # images may be paths or PIL images; never set this for input from the network

    @classmethod
    def _read(cls, body: Json) -> Self:
        logprobs = optional(body.get("logprobs"), bool, "logprobs")
        top = optional(body.get("top_logprobs"), int, "top_logprobs")
        if top is not None and not logprobs:
            raise refuse("top_logprobs", "needs logprobs to be true")
        if top is not None and not 0 <= top <= 20:
            raise refuse("top_logprobs", f"must be from 0 to 20, not {top}")
        if body.get("echo"):
            raise refuse("echo", "is not supported in a chat; use /v1/completions")
        if body.get("chat_template"):
            raise refuse("chat_template", "is never taken from a request; start the server with --chat-template FILE")
        limit = read_token_limit(body, TOKEN_LIMITS, least=1, default=None)
        return super()._read({**body, "max_tokens": limit, "logprobs": (top or 0) if logprobs else None})


@dataclass(frozen=True, kw_only=True)
class CompletionRequest(GenerationRequest):
    prompt: Prompt | Sequence[Prompt] = ()
    suffix: str | None = None  # the text after the output, for a model that can fill in the middle
    echo: bool = False  # put the prompt in front of the text and the logprobs; allows `max_tokens=0`

    @classmethod
    def _read(cls, body: Json) -> Self:
        limit = read_token_limit(body, ("max_tokens", *TOKEN_LIMITS), least=0, default=16)
        suffix = None if is_blank(body.get("suffix")) else body["suffix"]
        request = super()._read({**body, "max_tokens": limit, "suffix": suffix})
        request.check_token_limit(request.params)
        return request

    def check_token_limit(self, params: SamplingParams) -> None:
        if params.max_tokens == 0 and not self.echo and params.prompt_logprobs is None:
            raise refuse("max_tokens", "must be at least 1, unless echo or prompt_logprobs is set")


def _is_whole(value: Any) -> bool:
    """A table's export writes 1.0 for 1 in a column with gaps."""
    return value.is_integer() if isinstance(value, float) else isinstance(value, Integral) and type(value) is not bool
