"""The two ways to time one request."""

from __future__ import annotations

import json
import time
from http.client import HTTPException
from typing import TYPE_CHECKING, Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from jaxinfer.sampling import SamplingParams
from jaxinfer.text.requests import CompletionRequest
from jaxinfer_serving.bench.workloads import SAMPLING, Stream

if TYPE_CHECKING:
    from jaxinfer.text.pipeline import Pipeline

PATIENCE_SECONDS = 1800


def in_process(pipeline: Pipeline, prompt: str, tokens: int) -> Stream:
    fields: dict[str, Any] = {"max_tokens": tokens, **SAMPLING}
    sent = time.perf_counter()
    job = pipeline.complete(CompletionRequest(prompt=prompt, params=SamplingParams(**fields)))
    arrivals = [time.perf_counter() for _ in job]
    return _checked(Stream(job.usage.prompt_tokens, sent, arrivals), job.usage.completion_tokens, tokens)


def over_http(url: str, model: str, api_key: str | None, prompt: str, tokens: int) -> Stream:
    """`url` is the server's root, or its /v1."""
    if not url.startswith(("http://", "https://")):
        raise ValueError(f"--url {url} must start with http:// or https://")
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, **SAMPLING}
    request = Request(
        url.rstrip("/").removesuffix("/v1") + "/v1/completions",
        json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode(),
        {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
    )
    usage: dict[str, int] = {}
    sent, arrivals = time.perf_counter(), []
    try:
        with urlopen(request, timeout=PATIENCE_SECONDS) as response:
            for line in response:
                now, data = time.perf_counter(), line.removeprefix(b"data:").strip()
                chunk = json.loads(data) if data.startswith(b"{") else {}
                if "error" in chunk:
                    raise OSError(chunk["error"])
                arrivals += [now] if chunk.get("choices") else []
                usage = chunk.get("usage") or usage
    except HTTPError as error:
        raise OSError(f"{request.full_url} answered {error.code}: {error.read(500).decode(errors='replace')}") from None
    except (OSError, HTTPException) as error:
        raise OSError(f"{request.full_url} failed: {getattr(error, 'reason', error)}") from None
    return _checked(Stream(usage.get("prompt_tokens", 0), sent, arrivals), usage.get("completion_tokens"), tokens)


def _checked(stream: Stream, generated: int | None, wanted: int) -> Stream:
    if generated != wanted:
        raise ValueError(
            f"asked for {wanted} tokens and got {generated}; the engine must have a context of 1024 tokens, "
            "honour ignore_eos and report usage"
        )
    if wanted > 16 and len(stream.arrivals) < 2:
        raise ValueError(f"{wanted} tokens came in one piece, so their pace cannot be timed")
    return stream
