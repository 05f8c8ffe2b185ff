"""The routes that read a vector from each prompt and generate nothing: embeddings, reranking, scores and classes."""

import asyncio
import base64
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxinfer.text.pause import Pause
from jaxinfer.text.pooling.pooler import Pooler
from jaxinfer.text.pooling.task import PoolingJob, PoolingTask
from jaxinfer_serving.http.routing import Operation, Router
from jaxinfer_serving.service import Service
from jaxinfer_serving.wire.pooling import ClassifyBody, EmbeddingsBody, PoolingBody, RerankBody, ScoreBody
from jaxinfer_serving.wire.replies import Json
from jaxinfer_serving.workers import Pool


class _Started(NamedTuple):
    task: PoolingTask
    job: PoolingJob


class PoolingRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    def operations(self, router: Router) -> list[Operation]:
        return [
            router.awaiting("/v1/embeddings", EmbeddingsBody, self.embed),
            *(router.awaiting(path, RerankBody, self.rerank) for path in ("/v1/rerank", "/v2/rerank", "/rerank")),
            *(router.awaiting(path, ScoreBody, self.score) for path in ("/v1/score", "/score")),
            router.awaiting("/classify", ClassifyBody, self.classify),
        ]

    async def embed(self, body: EmbeddingsBody, pool: Pool) -> Json:
        """A vector for each input."""
        vectors, common = await self._run(
            body, pool, lambda pooler: pooler.embeddings(body.inputs(), body.dimensions, body.prompt_name)
        )
        write = _as_base64 if body.encoding_format == "base64" else _as_numbers
        data = [
            {"object": "embedding", "index": index, "embedding": partial(write, vector)}
            for index, vector in enumerate(vectors)
        ]
        return {"object": "list", "data": data, **common}

    async def rerank(self, body: RerankBody, pool: Pool) -> Json:
        """Sort documents by their relevance to a query."""
        texts = body.texts()
        scores, common = await self._run(
            body, pool, lambda pooler: pooler.relevance([(body.query, text) for text in texts], body.instruction)
        )
        results = []
        for index in np.argsort(-scores, kind="stable").tolist()[: body.top_n or None]:
            document = {"document": {"text": texts[index]}} if body.return_documents else {}
            results.append({"index": index, "relevance_score": float(scores[index]), **document})
        return {"id": _new_id("rerank"), "results": results, "data": results, **common}  # clients read one or the other

    async def score(self, body: ScoreBody, pool: Pool) -> Json:
        """Score pairs of texts, or with `label_token_ids` the tokens that may follow each item."""
        if (labels := body.label_token_ids) is not None:
            rows, common = await self._run(
                body, pool, lambda pooler: pooler.label_probabilities(body.joined_items(), labels, body.apply_softmax)
            )
            return {"object": "scoring", "scores": [partial(_as_numbers, row) for row in rows], **common}
        scores, common = await self._run(body, pool, lambda pooler: pooler.relevance(body.pairs(), body.instruction))
        data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores.tolist())]
        return {"id": _new_id("score"), "object": "list", "created": int(time.time()), "data": data, **common}

    async def classify(self, body: ClassifyBody, pool: Pool) -> Json:
        """A classifier's probabilities for each input."""
        names = self._service.pipeline.recipe.label_names
        rows, common = await self._run(body, pool, lambda pooler: pooler.classes(body.inputs()))
        data = [
            {"index": index, "label": names.get(str(best)), "probs": partial(_as_numbers, row), "num_classes": len(row)}
            for index, (row, best) in enumerate(zip(rows, rows.argmax(axis=1), strict=True))
        ]
        return {"id": _new_id("classify"), "object": "list", "created": int(time.time()), "data": data, **common}

    async def _run(
        self, body: PoolingBody, pool: Pool, prepare: Callable[[Pooler], PoolingTask]
    ) -> tuple[np.ndarray, Json]:
        """The task's answer, and the fields that every reply has. If this is cancelled, so is the engine's work."""
        name, pipeline = self._service.check_name(body.model), self._service.pipeline
        if body.lora_path is not None:
            pipeline.engine.adapters.get(body.lora_path, "lora_path")
        lora = body.lora_path if name in self._service.names else self._service.adapter_named(name) or name

        def start(pause: Pause) -> _Started:
            task = prepare(pipeline.pooler(body.limits, pause))
            task = task.having(priority=body.priority, cache_salt=body.cache_salt, lora=lora)
            return _Started(task, PoolingJob(pipeline.engine, task.requests))

        task, job = await pool.run(start, undo=lambda started: started.job.cancel())
        try:
            vectors = await asyncio.wrap_future(job.vectors)
        finally:
            job.cancel()
        usage = {"prompt_tokens": task.prompt_tokens, "total_tokens": task.prompt_tokens}
        return await pool.run(lambda pause: task.answer(vectors)), {"model": name, "usage": usage}


def _new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(12)}"


def _as_numbers(vector: np.ndarray) -> list[float]:
    """The JSON encoder calls this for each row, and so lets the engine's thread run in between."""
    return vector.tolist()


def _as_base64(vector: np.ndarray) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()
