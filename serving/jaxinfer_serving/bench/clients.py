"""The two ways to time one request."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from typing import TYPE_CHECKING, Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from jaxinfer.sampling import SamplingParams
from jaxinfer.text.requests import ChatRequest, CompletionRequest
from jaxinfer_serving.bench.timing import Chat, Piece, Prompt, Stream

if TYPE_CHECKING:
    from jaxinfer.text.pipeline import Pipeline
    from jaxinfer_serving.bench.workloads import Workload

PATIENCE_SECONDS = 1800
# Sampling is on, so that experts are routed as for real text and a model cannot settle into a loop.
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.0, "seed": 1, "ignore_eos": True}
GREEDY = {"temperature": 0.0, "ignore_eos": True}

Json = dict[str, Any]


class InProcess:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def check(self, workload: Workload) -> None:
        """Refuse what cannot run, before minutes go into warming up."""
        context = self._pipeline.engine.max_model_len
        if workload.prompt_tokens and context < workload.context:
            raise ValueError(
                f"{workload.name} needs a context of {workload.context} tokens, and this engine has {context}; "
                f"give --max-model-len {workload.context}, if the model has that many positions"
            )
        for message in workload.chats:
            try:
                self._pipeline.render(ChatRequest(messages=_messages(Chat(message))))
            except ValueError as error:
                raise ValueError(f"{workload.name} needs a chat template: {error}") from None

    def generate(self, prompt: Prompt, tokens: int) -> Stream:
        sent, params = time.perf_counter(), SamplingParams(**_sampling(prompt, tokens))
        if isinstance(prompt, Chat):
            job = self._pipeline.chat(ChatRequest(messages=_messages(prompt), params=params))
        else:
            job = self._pipeline.complete(CompletionRequest(prompt=prompt, params=params))
        pieces = [Piece(time.perf_counter(), len(delta.token_ids)) for delta in job if delta.token_ids]
        _check_reply(job.usage.completion_tokens, tokens, len(pieces))
        return Stream(job.usage.prompt_tokens, sent, pieces)

    def tokenize(self, text: str) -> list[int]:
        return self._pipeline.tokenize(text, add_special=True)


class OverHttp:
    """`url` is the server's root, or its /v1."""

    def __init__(self, url: str, model: str, api_key: str | None = None) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"--url {url} must start with http:// or https://")
        self._root, self._model = url.rstrip("/").removesuffix("/v1"), model
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def generate(self, prompt: Prompt, tokens: int) -> Stream:
        body = _sampling(prompt, tokens) | {"stream": True, "stream_options": {"include_usage": True}}
        if isinstance(prompt, Chat):
            route, body["messages"] = "/v1/chat/completions", _messages(prompt)
        else:
            route, body["prompt"] = "/v1/completions", prompt
        usage: dict[str, int] = {}
        arrivals: list[float] = []
        sent = time.perf_counter()
        with self._post(route, body) as response:
            for now, chunk in _chunks(response):
                usage = chunk.get("usage") or usage
                for choice in chunk.get("choices") or ():
                    if _has_text(choice):
                        arrivals.append(now)
                    elif choice.get("finish_reason"):  # ends the last piece, whose tokens may have had no text
                        arrivals[-1:] = [now]
        _check_reply(usage.get("completion_tokens"), tokens, len(arrivals))
        return Stream(usage.get("prompt_tokens", 0), sent, _share_out(tokens, arrivals))

    def tokenize(self, text: str) -> list[int]:
        """The route is not OpenAI's. llama.cpp reads `content` and `add_special`; vLLM reads `prompt`."""
        with self._post("/tokenize", {"content": text, "add_special": True, "prompt": text}) as response:
            reply = json.load(response)
        if not (isinstance(reply, dict) and isinstance(tokens := reply.get("tokens"), list)):
            raise OSError(f"{self._root}/tokenize gave no list of tokens")
        return tokens

    @contextmanager
    def _post(self, route: str, body: Json) -> Iterator[HTTPResponse]:
        """A request that the server calls bad raises ValueError, as it would in process."""
        request = Request(self._root + route, json.dumps({"model": self._model, **body}).encode(), self._headers)
        try:
            with urlopen(request, timeout=PATIENCE_SECONDS) as response:
                yield response
        except HTTPError as error:
            kind = ValueError if error.code == HTTPStatus.BAD_REQUEST else OSError
            raise kind(
                f"{request.full_url} answered {error.code}: {error.read(500).decode(errors='replace')}"
            ) from None
        except (OSError, HTTPException, json.JSONDecodeError) as error:
            raise OSError(f"{request.full_url} failed: {getattr(error, 'reason', error)}") from None


def _sampling(prompt: Prompt, tokens: int) -> Json:
    return {"max_tokens": tokens, **(GREEDY if isinstance(prompt, Chat) else SAMPLING)}


def _messages(chat: Chat) -> list[Json]:
    return [{"role": "user", "content": chat.message}]


def _chunks(response: HTTPResponse) -> Iterator[tuple[float, Json]]:
    """Each chunk of an event stream, with the time at which it came."""
    for line in response:
        now, data = time.perf_counter(), line.removeprefix(b"data:").strip()
        if data.startswith(b"{"):
            chunk = json.loads(data)
            if "error" in chunk:
                raise OSError(chunk["error"])
            yield now, chunk


def _has_text(choice: Json) -> bool:
    """A chat opens with a chunk that holds only the role, before any token is ready."""
    delta = choice.get("delta") or {}
    return bool(choice.get("text") or any(delta.get(part) for part in ("content", "reasoning_content", "reasoning")))


def _share_out(tokens: int, arrivals: Sequence[float]) -> list[Piece]:
    """A chunk does not say how many tokens it holds. The first has prefill's one token; the others share the rest."""
    first, *later = arrivals
    if tokens == 1 or not later:
        return [Piece(first, tokens)]
    return [Piece(first, 1), *(Piece(arrival, (tokens - 1) / len(later)) for arrival in later)]


def _check_reply(generated: int | None, wanted: int, pieces: int) -> None:
    if generated != wanted:
        raise ValueError(
            f"asked for {wanted} tokens and got {generated}; the engine must have room for them in its context, "
            "honour ignore_eos and report usage"
        )
    if not pieces:
        raise ValueError(f"{wanted} tokens were counted, but none was streamed")
    if wanted > 16 and pieces == 1:
        raise ValueError(f"{wanted} tokens came in one piece, so their pace cannot be timed")
