"""A line in the log every few seconds, while the engine has work."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from jaxinfer_serving import logs

if TYPE_CHECKING:
    from jaxinfer.engine.loop import Stats

logger = logging.getLogger(logs.LOAD)

PERIOD_SECONDS = 5.0


def log_load(before: Stats, now: Stats, seconds: float) -> None:
    if now.steps == before.steps and not now.running and not now.waiting:
        return
    asked, hits = now.admitted_tokens - before.admitted_tokens, now.cached_tokens - before.cached_tokens
    fields = {
        "prompt_tokens_per_second": round((now.prompt_tokens - before.prompt_tokens) / seconds, 1),
        "generated_tokens_per_second": round((now.generated_tokens - before.generated_tokens) / seconds, 1),
        "running": now.running,
        "waiting": now.waiting,
        "preempted": now.preemptions - before.preemptions,
        "cache_use": round(now.cache_use, 3),
        "prefix_hit_rate": round(hits / (asked or 1), 3),
    }
    line = (
        "Load: {prompt_tokens_per_second} prompt and {generated_tokens_per_second} new tokens/s; {running} running, "
        "{waiting} waiting, {preempted} preempted; cache {cache_use:.0%} full, {prefix_hit_rate:.0%} prefix hits"
    )
    logger.info("%s", line.format(**fields), extra={"fields": fields})
    if now.step_age > seconds and now.steps == before.steps:
        logger.warning("A step has been running for %.0f s", now.step_age)
