"""The metrics that dashboards and gateways made for vLLM read."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

if TYPE_CHECKING:
    from jaxinfer.engine.adapters.slots import AdapterUse
    from jaxinfer.engine.loop import Stats
    from jaxinfer.text.pipeline import Job

SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)
TOKENS = tuple(first * 10**power for power in range(7) for first in (1, 2, 5))
FINISH_REASONS = ("stop", "length", "abort", "error")
HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "e2e_request_latency_seconds": "From a request's arrival to its end.",
    "request_queue_time_seconds": "From a request's arrival to its first step.",
    "request_prefill_time_seconds": "From a request's first step to its first token.",
    "request_decode_time_seconds": "From a request's first token to its end.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "inter_token_latency_seconds": "A request's mean time between tokens, counted once for each token.",
    "request_prompt_tokens": "Tokens in a request's prompts.",
    "request_generation_tokens": "Tokens in all of a request's choices.",
    "request_max_num_generation_tokens": "Tokens in a request's longest choice.",
}


class Histogram:
    """Unlike Prometheus's own, it can count a value many times at once."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self.sum += value * times

    @property
    def buckets(self) -> list[tuple[str, float]]:
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return list(zip(bounds, accumulate(self._counts), strict=True))


class VllmMetrics:
    """Only the event loop's thread uses it."""

    def __init__(self, model_name: str) -> None:
        self._labels = {"model_name": model_name, "engine": "0"}
        self._histograms = {name: Histogram(SECONDS if name.endswith("seconds") else TOKENS) for name in HISTOGRAMS}
        self._finished = dict.fromkeys(FINISH_REASONS, 0)

    def record(self, job: Job, arrived: float, ended: float) -> None:
        for reason in job.outcomes:
            self._finished[reason] += 1
        if job.first_token_time is None:
            return
        usage, first_token, longest = job.usage, job.first_token_time, job.longest_choice
        started = job.start_time or arrived
        values = {
            "time_to_first_token_seconds": first_token - arrived,
            "e2e_request_latency_seconds": ended - arrived,
            "request_queue_time_seconds": started - arrived,
            "request_prefill_time_seconds": first_token - started,
            "request_decode_time_seconds": ended - first_token,
            "request_prompt_tokens": usage.prompt_tokens,
            "request_generation_tokens": usage.completion_tokens,
            "request_max_num_generation_tokens": longest,
        }
        if longest > 1:
            values["request_time_per_output_token_seconds"] = gap = (ended - first_token) / (longest - 1)
            self._histograms["inter_token_latency_seconds"].observe(gap, max(usage.completion_tokens - job.size, 1))
        for name, value in values.items():
            self._histograms[name].observe(value)

    def collect(self, stats: Stats) -> Iterator[Metric]:
        names, labels = list(self._labels), list(self._labels.values())
        for kind, name, value, doc in [
            (GaugeMetricFamily, "num_requests_running", stats.running, "Sequences running."),
            (GaugeMetricFamily, "num_requests_waiting", stats.waiting, "Sequences waiting."),
            (GaugeMetricFamily, "kv_cache_usage_perc", stats.cache_use, "Share of the cache in use, 0 to 1."),
            (GaugeMetricFamily, "gpu_cache_usage_perc", stats.cache_use, "The same, under its older name."),
            (CounterMetricFamily, "prompt_tokens_total", stats.admitted_tokens, "Prompt tokens, cached or not."),
            (CounterMetricFamily, "generation_tokens_total", stats.generated_tokens, "Tokens generated."),
            (CounterMetricFamily, "num_preemptions_total", stats.preemptions, "Sequences preempted."),
            (CounterMetricFamily, "prefix_cache_queries_total", stats.admitted_tokens, "Prompt tokens looked up."),
            (CounterMetricFamily, "prefix_cache_hits_total", stats.cached_tokens, "Prompt tokens found in the cache."),
        ]:
            family = kind(f"vllm:{name}", doc, labels=names)
            family.add_metric(labels, value)
            yield family

        doc = "Always 1. Its labels give the size and the number of pages."
        info = GaugeMetricFamily("vllm:cache_config_info", doc, labels=[*names, "block_size", "num_gpu_blocks"])
        info.add_metric([*labels, str(stats.page_size), str(stats.pages)], 1)
        finished = CounterMetricFamily("vllm:request_success", "Choices ended.", labels=[*names, "finished_reason"])
        for reason, count in self._finished.items():
            finished.add_metric([*labels, reason], count)
        yield from (info, finished)

        for name, histogram in self._histograms.items():
            observed = HistogramMetricFamily(f"vllm:{name}", HISTOGRAMS[name], labels=names)
            observed.add_metric(labels, histogram.buckets, histogram.sum)
            yield observed


def lora_requests_info(use: AdapterUse) -> Metric:
    """Of several series, a gateway believes the one with the latest time."""
    labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
    info = GaugeMetricFamily("vllm:lora_requests_info", "The time. Its labels name the adapters in use.", labels=labels)
    info.add_metric([str(use.slots), ",".join(sorted(use.running)), ",".join(sorted(use.waiting))], time.time())
    return info
