"""The line of figures that each copy of the server logs once a minute."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

from tandem.aws.cloud import Cloud
from tandem.aws.logs import group_of

MARK = "tandem metrics:"
# How the copies' figures make the endpoint's. Percentiles do not add up, so the worst copy's stands for all.
FIGURES = {
    "waiting": "sum",
    "running": "sum",
    "cache_used": "max",
    "requests": "sum",
    "errors": "sum",
    "prompt_tokens_per_s": "sum",
    "tokens_per_s": "sum",
    "first_token_p50_ms": "max",
    "first_token_p99_ms": "max",
    "between_tokens_p50_ms": "max",
    "between_tokens_p99_ms": "max",
}
_EVERY_MS = 60_000
_JITTER_MS = 5_000
_FRESH_MS = 150_000  # an interval, and CloudWatch's delay
Figures = dict[str, float]


def parse_line(line: str) -> Figures | None:
    """None for any other line. A later server may log more figures."""
    pairs = dict(re.findall(r"(\w+)=([0-9]{1,15}(?:\.[0-9]+)?)(?!\S)", line.partition(MARK)[2]))
    return {name: float(pairs[name]) for name in FIGURES} if pairs.keys() >= FIGURES.keys() else None


def latest(cloud: Cloud, endpoint: str) -> Figures | None:
    start_ms = int(time.time() * 1000) - _FRESH_MS - _EVERY_MS
    query = {"logGroupName": group_of(endpoint), "startTime": start_ms, "filterPattern": f'"{MARK}"'}
    return _combine(cloud.each("logs", "FilterLogEvents", "events", **query), start_ms + _EVERY_MS)


def _combine(events: Iterable[Mapping[str, Any]], fresh_ms: int) -> Figures | None:
    """An instance has one stream, and each copy on it has one line in the stream's last interval."""
    streams: dict[str, list[tuple[int, Figures]]] = {}
    for event in events:
        if figures := parse_line(event["message"]):
            streams.setdefault(event["logStreamName"], []).append((event["timestamp"], figures))
    copies = []
    for lines in streams.values():
        if (last_ms := max(when for when, _ in lines)) >= fresh_ms:
            copies += [figures for when, figures in lines if when > last_ms - _EVERY_MS + _JITTER_MS]
    if not copies:
        return None
    columns = {name: [figures[name] for figures in copies] for name in FIGURES}
    return {name: round(math.fsum(each) if FIGURES[name] == "sum" else max(each), 3) for name, each in columns.items()}
