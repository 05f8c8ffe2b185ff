"""Prometheus metrics, under llama.cpp's names where it has one."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prometheus_client import Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from jaxinfer_serving.vllm_metrics import VllmMetrics, lora_requests_info

if TYPE_CHECKING:
    from jaxinfer.engine.adapters.slots import AdapterUse
    from jaxinfer.engine.expert_load import ExpertLoad
    from jaxinfer.engine.loop import Stats
    from jaxinfer.text.pipeline import Job

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60)


class Metrics:
    def __init__(self, model_name: str) -> None:
        self.vllm = VllmMetrics(model_name)
        self.first_token = _histogram("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.between_tokens = _histogram("inter_token_latency_seconds", "A request's mean time between tokens.")

    def record(self, job: Job, arrived: float) -> None:
        """Called once, as a request ends, so that tokens pay nothing for being measured."""
        ended = time.monotonic()
        self.vllm.record(job, arrived, ended)
        if job.first_token_time is None:
            return
        self.first_token.observe(job.first_token_time - arrived)
        if (gaps := job.usage.completion_tokens / job.size - 1) > 0:
            self.between_tokens.observe((ended - job.first_token_time) / gaps)

    def render(self, stats: Stats, adapters: AdapterUse | None = None) -> bytes:
        return generate_latest(_Snapshot(self, stats, adapters))


def _histogram(name: str, doc: str) -> Histogram:
    return Histogram(f"jaxinfer:{name}", doc, buckets=SECONDS, registry=None)


@dataclass(frozen=True)
class _Snapshot:
    metrics: Metrics
    stats: Stats
    adapters: AdapterUse | None

    def collect(self) -> Iterator[Metric]:
        stats = self.stats
        for name, value, doc in [
            ("prompt_tokens_total", stats.prompt_tokens, "Prompt tokens read."),
            ("prompt_seconds_total", stats.prompt_seconds, "Time spent reading prompts."),
            ("tokens_predicted_total", stats.generated_tokens, "Tokens generated."),
            ("tokens_predicted_seconds_total", stats.decode_seconds, "Time spent generating."),
            ("n_decode_total", stats.steps, "Steps run."),
            ("spec_decode_num_draft_tokens_total", stats.checked_drafts, "Drafts that the model checked."),
            ("spec_decode_num_accepted_tokens_total", stats.accepted_drafts, "Drafts that were accepted."),
        ]:
            yield CounterMetricFamily(f"jaxinfer:{name}", doc, value)
        for name, value, doc in [
            ("prompt_tokens_seconds", stats.prompt_tokens / (stats.prompt_seconds or 1), "Prompt tokens a second."),
            ("predicted_tokens_seconds", stats.generated_tokens / (stats.decode_seconds or 1), "New tokens a second."),
            ("requests_processing", stats.running, "Sequences running."),
            ("requests_deferred", stats.waiting, "Sequences waiting."),
            ("n_busy_slots_per_decode", stats.step_rows / (stats.steps or 1), "Mean sequences in a step."),
            ("kv_cache_usage_ratio", stats.cache_use, "Share of the cache that sequences hold, 0 to 1."),
        ]:
            yield GaugeMetricFamily(f"jaxinfer:{name}", doc, value)
        yield from self.metrics.first_token.collect()
        yield from self.metrics.between_tokens.collect()
        if stats.expert_load:
            yield from _expert_metrics(stats.expert_load)
        yield from self.metrics.vllm.collect(stats)
        if self.adapters:
            yield lora_requests_info(self.adapters)


def _expert_metrics(load: ExpertLoad) -> Iterator[Metric]:
    """A series for each expert of each layer would be 15,000 for DeepSeek-V3, so each metric has one label."""
    for label, by_layer in (("expert", load.experts), ("device", load.devices)):
        doc = f"Tokens routed to each {label}, summed over the layers."
        tokens = CounterMetricFamily(f"jaxinfer:moe_{label}_tokens_total", doc, labels=[label])
        for number, total in enumerate(map(sum, zip(*(each.tolist() for each in by_layer.values()), strict=True))):
            tokens.add_metric([str(number)], total)
        doc = f"The busiest {label}'s tokens over the mean, in each layer. 1 is even."
        imbalance = GaugeMetricFamily(f"jaxinfer:moe_{label}_imbalance_ratio", doc, labels=["layer"])
        for layer, counts in by_layer.items():
            imbalance.add_metric([str(layer)], counts.max() / counts.mean() if counts.any() else 1)
        yield from (tokens, imbalance)
