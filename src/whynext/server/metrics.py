"""The Prometheus metrics of /metrics. No label contains an id or a name."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from whynext.server.batcher import Worker
from whynext.server.model_loader import ModelLoader

_LATENCY_BUCKET_SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    def __init__(self, model_loader: ModelLoader, worker: Worker) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        ProcessCollector(registry=registry)
        self._requests = Counter("whynext_requests", "Requests answered.", ["route", "status"], registry=registry)
        self._latency = Histogram(
            "whynext_request_seconds",
            "Time to answer, waiting included.",
            ["route"],
            registry=registry,
            buckets=_LATENCY_BUCKET_SECONDS,
        )
        gauges = {
            "waiting_queries": ("Queries that wait for the model.", lambda: worker.waiting),
            "model_version": ("The version that is served.", lambda: model_loader.current.number),
            "model_stale": ("1 while the folder's newest version cannot be loaded.", lambda: model_loader.is_stale),
            "orphaned_tokens": (
                "Tokens whose supplier the served version lacks.",
                lambda: len(model_loader.current.orphaned_grants),
            ),
        }
        for name, (description, get_value) in gauges.items():
            Gauge(f"whynext_{name}", description, registry=registry).set_function(get_value)

    def record_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._latency.labels(route).observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)
