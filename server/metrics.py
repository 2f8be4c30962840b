"""Prometheus metrics, under llama-server's names so that its dashboards work."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from longdraft.runtime.generation.events import Stats
from longdraft.server.request_queue import OpenSequence, RequestQueue

_COUNTERS = {
    "llamacpp:prompt_tokens": "Prompt tokens that were read.",
    "llamacpp:prompt_tokens_cached": "Prompt tokens that were found in the cache.",
    "llamacpp:prompt_seconds": "The time that requests spent on their prompts.",
    "llamacpp:tokens_predicted": "Generated tokens.",
    "llamacpp:tokens_predicted_seconds": "The time that requests spent decoding.",
    "llamacpp:spec_decode_num_draft_tokens": "Drafted tokens.",
    "llamacpp:spec_decode_num_accepted_tokens": "Drafted tokens that were accepted.",
    "longdraft:preemptions": "Times that a request gave up its pages.",
    "longdraft:expert_cache_lookups": "Experts that decoding steps looked for in a GPU's cache.",
    "longdraft:expert_cache_hits": "Experts that they found there.",
    "longdraft:recoveries": "Times that a request went on in a fresh worker.",
}


class Metrics(Collector):
    """The counters grow when the engine ends a sequence, which can be after its client has left."""

    def __init__(self, queue: RequestQueue, pages: int) -> None:
        self._queue = queue
        self._pages = pages
        self._totals = dict.fromkeys(_COUNTERS, 0.0)
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def add(self, sequence: OpenSequence, stats: Stats) -> None:
        amounts = {
            "llamacpp:prompt_tokens": sequence.prefilled_tokens - sequence.cached_tokens,
            "llamacpp:prompt_tokens_cached": sequence.cached_tokens,
            "llamacpp:prompt_seconds": stats.prompt_seconds,
            "llamacpp:tokens_predicted": sequence.generated_tokens,
            "llamacpp:tokens_predicted_seconds": stats.generate_seconds,
            "llamacpp:spec_decode_num_draft_tokens": stats.drafted,
            "llamacpp:spec_decode_num_accepted_tokens": stats.accepted,
            "longdraft:preemptions": stats.preemptions,
            "longdraft:expert_cache_lookups": stats.expert_cache_lookups or 0,
            "longdraft:expert_cache_hits": round(stats.expert_cache_hits),
            "longdraft:recoveries": stats.recoveries,
        }
        for name, amount in amounts.items():
            self._totals[name] += amount

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        for name, description in _COUNTERS.items():
            yield CounterMetricFamily(name, description, self._totals[name])
        usage = self._queue.thread.executor.usage
        waiting = max(len(self._queue.open) - usage.slots, 0)
        yield GaugeMetricFamily("llamacpp:requests_processing", "Sequences that hold a slot.", usage.slots)
        yield GaugeMetricFamily("llamacpp:requests_deferred", "Sequences that wait for a slot.", waiting)
        share = usage.pages / self._pages
        yield GaugeMetricFamily("llamacpp:kv_cache_usage_ratio", "The share of pages that sequences hold.", share)
        meaning = "After failures: 1 if the model runs without graphs, and 2 if it runs without drafts too."
        yield GaugeMetricFamily("longdraft:fallback_level", meaning, self._queue.thread.executor.fallback_level)
