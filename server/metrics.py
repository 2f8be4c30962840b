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


def _so_far(sequence: OpenSequence) -> dict[str, float]:
    return {
        "llamacpp:prompt_tokens": sequence.prefilled_tokens - sequence.cached_tokens,
        "llamacpp:prompt_tokens_cached": sequence.cached_tokens,
        "llamacpp:prompt_seconds": sequence.prompt_seconds,
        "llamacpp:tokens_predicted": sequence.generated_tokens,
        "llamacpp:tokens_predicted_seconds": sequence.generate_seconds,
    }


class Metrics(Collector):
    """They cover all models. Tokens and seconds count as they pass, and the rest when the engine ends a sequence."""

    def __init__(self) -> None:
        self.queues: list[RequestQueue] = []  # of the loaded models
        self._ended = dict.fromkeys(_COUNTERS, 0.0)
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def add(self, sequence: OpenSequence, stats: Stats) -> None:
        amounts = _so_far(sequence) | {
            "llamacpp:spec_decode_num_draft_tokens": stats.drafted,
            "llamacpp:spec_decode_num_accepted_tokens": stats.accepted,
            "longdraft:preemptions": stats.preemptions,
            "longdraft:expert_cache_lookups": stats.expert_cache_lookups or 0,
            "longdraft:expert_cache_hits": round(stats.expert_cache_hits),
            "longdraft:recoveries": stats.recoveries,
        }
        for name, amount in amounts.items():
            self._ended[name] += amount

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        under_way = [_so_far(sequence) for queue in self.queues for sequence in queue.open.values()]
        for name, description in _COUNTERS.items():
            yield CounterMetricFamily(name, description, self._ended[name] + sum(x.get(name, 0) for x in under_way))
        executors = [queue.thread.executor for queue in self.queues]
        running = sum(executor.usage.slots for executor in executors)
        yield GaugeMetricFamily("llamacpp:requests_processing", "Sequences that hold a slot.", running)
        waiting = max(len(under_way) - running, 0)
        yield GaugeMetricFamily("llamacpp:requests_deferred", "Sequences that wait for a slot.", waiting)
        share = sum(executor.usage.pages for executor in executors) / max(sum(x.pages for x in self.queues), 1)
        yield GaugeMetricFamily("llamacpp:kv_cache_usage_ratio", "The share of pages that sequences hold.", share)
        meaning = "After failures: 1 if a model runs without graphs, and 2 if it runs without drafts too."
        level = max((executor.fallback_level for executor in executors), default=0)
        yield GaugeMetricFamily("longdraft:fallback_level", meaning, level)
        yield GaugeMetricFamily("longdraft:models_loaded", "Models that are in memory.", len(self.queues))
