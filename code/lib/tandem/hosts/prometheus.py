"""The meter, in Prometheus's text format."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, write_to_textfile
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from tandem.engine.meter import BOUNDS_S, STEPS_AN_OCTAVE, Histogram, Meter


def write_metrics(path: Path, meter: Meter, statuses: Mapping[int, int]) -> None:
    """Replaces the file in one step."""
    registry = CollectorRegistry()
    registry.register(_Reading(meter, statuses))
    write_to_textfile(str(path), registry)


@dataclass(eq=False)
class _Reading:
    meter: Meter
    statuses: Mapping[int, int]

    def collect(self) -> Iterable[Metric]:
        meter = self.meter
        yield GaugeMetricFamily("tandem_waiting_prompts", "Prompts that wait for cache or a place.", meter.waiting)
        yield GaugeMetricFamily("tandem_running_prompts", "Prompts in the batch.", meter.running)
        yield GaugeMetricFamily("tandem_cache_used_ratio", "The share of the cache in use.", meter.cache_used)
        yield CounterMetricFamily("tandem_prompt_tokens", "Tokens read.", meter.prompt_tokens)
        yield CounterMetricFamily("tandem_generated_tokens", "Tokens written.", meter.new_tokens)
        requests = CounterMetricFamily("tandem_requests", "Requests that have ended.", labels=["status"])
        for status, count in sorted({200: 0, **self.statuses}.items()):
            requests.add_metric([str(status)], count)
        yield requests
        yield _histogram("tandem_first_token_seconds", "From a prompt's admission to its first token.", meter.first_token)
        yield _histogram("tandem_between_tokens_seconds", "From one token to the next.", meter.between_tokens)


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    totals = list(accumulate(histogram.counts))
    buckets = [(str(bound), total) for bound, total in zip(BOUNDS_S, totals, strict=False)][::STEPS_AN_OCTAVE]
    return HistogramMetricFamily(name, meaning, [*buckets, ("+Inf", totals[-1])], histogram.total_s)
