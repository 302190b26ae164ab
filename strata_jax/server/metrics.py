"""The figures that /metrics gives to Prometheus."""

from collections.abc import Callable

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram

from strata_jax.api.result import Result
from strata_jax.api.runtime import Runtime
from strata_jax.scheduling.loop import Leader

# The engine's counters, each with its meaning.
_COUNTERS = {
    "windows": "Decode windows that answers were in",
    "drafted": "Draft tokens proposed",
    "accepted": "Draft tokens accepted",
    "guesses": "Windows started on a guess",
    "guesses_held": "Guesses that held",
    "set_aside": "Times that an answer gave up its slot",
    "expert_hits": "Uses of an expert that was on its device",
    "expert_misses": "Uses of an expert that was not",
    "expert_swaps": "Experts brought to a device",
}
_PHASES = ("queue", "prefill", "decode")
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    """Tokens and counters are added when an answer ends, so those of a dropped request are left out."""

    def __init__(self, runtime: Runtime) -> None:
        self._registry = prometheus_client.CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="strata", registry=self._registry)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(name, meaning, namespace="strata", registry=self._registry).set_function(read)

        self.requests = counter(
            "requests", "Requests by status; 499 if the client left first", "route", "status"
        )
        self._prompt = counter("prompt_tokens", "Tokens of prompts")
        self._cached = counter("cached_tokens", "Tokens of prompts that came from the prefix cache")
        self._generated = counter("generated_tokens", "Tokens of answers")
        self._counters = {name: counter(name, meaning) for name, meaning in _COUNTERS.items()}
        self._seconds = Histogram(
            "strata_phase_seconds",
            "An answer's time in each phase",
            ["phase"],
            registry=self._registry,
            buckets=_SECONDS,
        )
        loop, plan = runtime.loop, runtime.plan
        assert isinstance(loop, Leader)
        load, pages = loop.scheduler.load, plan.capacity.pages
        gauge("answers_running", "Answers that have a slot", lambda: load().running)
        gauge("answers_waiting", "Answers that wait for one", lambda: load().waiting)
        gauge("slots", "Answers that can run at once", lambda: plan.slots)
        gauge(
            "kv_pool_used_ratio",
            "The share of pages that running answers hold",
            lambda: 1 - load().free_pages / pages,
        )
        gauge("prefix_cache_bytes", "State that is kept for later requests", lambda: load().cached_bytes)
        gauge("experts", "Experts in all layers", lambda: plan.experts)
        gauge("experts_resident", "Those of them that are on a device", lambda: plan.resident_experts)
        prometheus_client.ProcessCollector(registry=self._registry)

    def count_result(self, result: Result) -> None:
        self._prompt.inc(result.prompt_tokens)
        self._cached.inc(result.reused_tokens)
        self._generated.inc(len(result.token_ids))
        for name, counter in self._counters.items():
            counter.inc(result.counters[name])
        for phase in _PHASES:
            self._seconds.labels(phase).observe(result.timings[f"{phase}_s"])

    def exposition(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)
