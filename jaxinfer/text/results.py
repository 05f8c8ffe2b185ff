"""What the pipeline gives back: deltas while a choice runs, and the result that they add up to."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from jaxinfer.text.events import Event, Finished, FinishReason, Reasoning, Text, merge


class TokenLogprob(NamedTuple):
    """A token and its log-probability under the model's own logits."""

    token_id: int
    token: str  # `raw` as text; a token that is not valid UTF-8 on its own is written `bytes:\xe2\x82`
    raw: bytes
    logprob: float | None  # may be -inf; None for the first token of an echoed prompt
    top: tuple["TokenLogprob", ...] = ()  # the likeliest tokens in this place, best first; this one may not be there
    offset: int = 0  # characters of a completion's text before this token


class PromptLogprob(NamedTuple):
    """A token in one place of the prompt."""

    logprob: float  # may be -inf
    rank: int  # 1 is the likeliest
    decoded_token: str  # as `TokenLogprob.token`


PromptLogprobs = list[dict[int, PromptLogprob] | None]
"""None for the first token. Then, by id, the prompt's own token and the likeliest ones in its place."""


@dataclass(frozen=True)
class ToolCall:
    index: int  # counts one choice's calls from 0
    id: str
    name: str
    arguments: str  # a JSON object, unless the choice ended in the middle of a call that a grammar enforced

    def as_dict(self) -> dict[str, Any]:
        """The call as an assistant's message holds it."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class _DeltaFields(NamedTuple):
    """Programs unpack these eight, so there can be no more."""

    index: int  # type: ignore[assignment]  # prompt number * n + choice
    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()  # each comes once, when it has ended
    token_ids: Sequence[int] = ()  # generated since the last delta; their text may still be held back
    logprobs: Sequence[TokenLogprob] | None = None  # one for each of `token_ids`, after those of an echoed prompt
    finish_reason: FinishReason | None = None
    matched_stop: str | int | None = None  # the stop string, or the stop token's id


class Delta(_DeltaFields):
    """What is new in one choice. Exactly one delta, the choice's last, has a `finish_reason`; it may hold text too."""

    # Not part of the tuple, and set only on the few deltas that need them.
    ordered: Sequence[Event] = ()  # the reasoning, text and pieces of calls, where the fields do not tell their order

    @property
    def events(self) -> list[Event]:
        """What is new, in the order in which the model wrote it."""
        events = list(self.ordered) or [
            kind(text) for kind, text in ((Reasoning, self.reasoning), (Text, self.text)) if text
        ]
        return [*events, Finished(self.finish_reason, self.matched_stop)] if self.finish_reason else events


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int  # each prompt counts once, whatever `n` is
    completion_tokens: int
    cached_tokens: int = 0
    reasoning_tokens: int | None = None  # None without a reasoning parser
    accepted_drafts: int = 0
    rejected_drafts: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, repr=False)
class Result:
    """One finished choice."""

    index: int
    text: str
    token_ids: list[int]  # with the stop token, if one ended the choice
    finish_reason: FinishReason
    matched_stop: str | int | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = None
    prompt_token_ids: Sequence[int] = ()
    events: Sequence[Event] = field(default=(), compare=False)  # one for each run of reasoning, text or arguments
    prompt_logprobs: PromptLogprobs | None = None

    @classmethod
    def join(
        cls,
        deltas: Sequence[Delta],
        prompt_token_ids: Sequence[int] = (),
        prompt_logprobs: PromptLogprobs | None = None,
    ) -> Self:
        """Add up all the deltas of one choice."""
        last = deltas[-1]
        assert last.finish_reason is not None
        return cls(
            index=last.index,
            text="".join(delta.text for delta in deltas),
            token_ids=[token for delta in deltas for token in delta.token_ids],
            finish_reason=last.finish_reason,
            matched_stop=last.matched_stop,
            reasoning="".join(delta.reasoning for delta in deltas) or None,
            tool_calls=[call for delta in deltas for call in delta.tool_calls],
            logprobs=None if last.logprobs is None else [entry for delta in deltas for entry in delta.logprobs or ()],
            prompt_token_ids=prompt_token_ids,
            events=merge(event for delta in deltas for event in delta.events),
            prompt_logprobs=prompt_logprobs,
        )

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to a conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_dict() for call in self.tool_calls]
        return message

    def __repr__(self) -> str:
        extras = "".join(
            f", {name}={value!r}" for name in ("reasoning", "tool_calls") if (value := getattr(self, name))
        )
        return f"Result(text={self.text!r}{extras}, {len(self.token_ids)} tokens, finish_reason={self.finish_reason!r})"

    def _repr_html_(self) -> str:
        def block(text: str) -> str:
            return f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre>'

        thought = f"<details><summary>Reasoning</summary>{block(self.reasoning)}</details>" if self.reasoning else ""
        calls = "".join(block(f"{call.name}({call.arguments})") for call in self.tool_calls)
        footer = f"<small>{len(self.token_ids)} tokens, finished by {self.finish_reason}</small>"
        return f"<div>{thought}{block(self.text)}{calls}{footer}</div>"
