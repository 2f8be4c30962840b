"""Prometheus metrics, under llama-server's names so that its dashboards work."""

from collections import defaultdict
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cli.serve.engine_thread import EngineThread, Ticket
from runtime.generation.events import Stats

_COUNTERS = {
    "llamacpp:prompt_tokens": "Prompt tokens that were read.",
    "llamacpp:prompt_tokens_cached": "Prompt tokens that were found in the cache.",
    "llamacpp:prompt_seconds": "The time that requests spent on their prompts.",
    "llamacpp:tokens_predicted": "Generated tokens.",
    "llamacpp:tokens_predicted_seconds": "The time that requests spent decoding.",
    "llamacpp:spec_decode_num_draft_tokens": "Drafted tokens.",
    "llamacpp:spec_decode_num_accepted_tokens": "Drafted tokens that were accepted.",
    "longdraft:preemptions": "Times that a request gave up its pages.",
    "longdraft:recoveries": "Times that a request went on in a fresh worker.",
}


class Metrics(Collector):
    """The counters grow when the engine ends a request, which can be after its client has left."""

    def __init__(self, engine: EngineThread, pages: int) -> None:
        self._engine = engine
        self._pages = pages
        self._totals = defaultdict[str, float](float)
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def add(self, ticket: Ticket, stats: Stats) -> None:
        prompt = ticket.prefilled - ticket.cached, ticket.cached, stats.prompt_seconds
        reply = ticket.generated, stats.generate_seconds, stats.drafted, stats.accepted
        for name, amount in zip(_COUNTERS, (*prompt, *reply, stats.preemptions, stats.recoveries), strict=True):
            self._totals[name] += amount

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        for name, description in _COUNTERS.items():
            yield CounterMetricFamily(name, description, self._totals[name])
        usage = self._engine.usage
        waiting = max(len(self._engine.open) - usage.slots, 0)
        yield GaugeMetricFamily("llamacpp:requests_processing", "Sequences that hold a slot.", usage.slots)
        yield GaugeMetricFamily("llamacpp:requests_deferred", "Sequences that wait for a slot.", waiting)
        share = usage.pages / self._pages
        yield GaugeMetricFamily("llamacpp:kv_cache_usage_ratio", "The share of pages that sequences hold.", share)
