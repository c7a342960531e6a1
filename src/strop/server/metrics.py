"""The server's figures, for Prometheus."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from strop.server.service import Service


class Metrics(Collector):
    """Where vLLM has a figure, it has vLLM's name, which routers and dashboards look for."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        service, now = self._service, self._service.backend.statistics()
        gauges = [
            ("vllm:num_requests_running", "Replies that are being sampled.", now["running"]),
            ("vllm:num_requests_waiting", "Replies that wait their turn.", max(service.replies - now["running"], 0)),
            ("vllm:kv_cache_usage_perc", "The share of the cache in use.", now["slots_used"] / now["slots"]),
            ("strop:cache_slots_used", "Slots of the cache, one a token, that replies hold.", now["slots_used"]),
            ("strop:cache_slots", "Slots of the cache.", now["slots"]),
        ]
        counters = [
            ("vllm:generation_tokens", "Tokens sampled for replies that have ended.", service.sampled_tokens),
            ("strop:computed_tokens", "Tokens that the model has run; a cached one is not.", now["computed_tokens"]),
        ]
        yield from (GaugeMetricFamily(*gauge) for gauge in gauges)
        yield from (CounterMetricFamily(*counter) for counter in counters)
