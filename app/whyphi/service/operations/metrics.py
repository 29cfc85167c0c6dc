"""What a server counts, and how its workers' counts are added up.

prometheus_client's own multiprocess mode maps sparse files, so a full disk would kill a worker
with SIGBUS. Here each worker counts in memory and leaves a copy for the others every second.
"""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import orjson
from prometheus_client import Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily

from whyphi.audit.sealer import count_unsealed
from whyphi.jobs.job_store import count_open
from whyphi.schemas.errors import Unavailable
from whyphi.schemas.keys import Caller
from whyphi.service.core import Service
from whyphi.service.operations.shifts import ShiftGauges

_SECONDS = (0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_OF_THE_PROCESS = ("process_resident_memory_bytes", "process_cpu_seconds", "process_open_fds")
_OF_THE_STORE = {"whyphi_open_jobs": count_open, "whyphi_unsealed_records": count_unsealed}
_SHARE_SECONDS = 1.0
# A worker that has been silent for this long is gone: its counters stay, but not its gauges.
_SILENT_SECONDS = 10.0


class Metrics:
    """`shared` is a directory that all the workers of one server use, if there are several."""

    def __init__(self, service: Service, shared: Path | None) -> None:
        self._service = service
        self._requests = Counter(
            "whyphi_requests", "Requests answered.", ("method", "route", "status"), registry=None
        )
        self._latency = Histogram(
            "whyphi_request_seconds",
            "Time from a request's headers to the end of its answer.",
            ("method", "route", "explainer"),
            buckets=_SECONDS,
            registry=None,
        )
        # Finding a series by its labels takes longer than counting in it.
        self._series = cache(lambda metric, *labels: metric.labels(*labels))
        self._shifts = ShiftGauges(service.database)
        self._process = ProcessCollector(registry=None)
        self._file = shared and shared / f"{os.getpid()}-{time.time_ns()}.json"
        self._sharing = threading.Lock()
        self._stopping = threading.Event()
        if shared:
            threading.Thread(target=self._keep_sharing, name="metrics", daemon=True).start()

    def count(self, method: str, route: str, status: int, explainer: str, seconds: float) -> None:
        self._series(self._requests, method, route, status).inc()
        self._series(self._latency, method, route, explainer).observe(seconds)

    def text(self, caller: Caller) -> bytes:
        """The metrics in Prometheus's format, for the models that this key reaches. It blocks."""
        metrics = list(_summed(self._gather(caller), caller))
        return generate_latest(SimpleNamespace(collect=lambda: metrics))

    def _gather(self, caller: Caller) -> list[dict[str, Any]]:
        # Shared first, so that no later answer from another worker can be lower.
        families = self._share()
        for file in self._file.parent.glob("*.json") if self._file else ():
            if file != self._file:
                is_alive = abs(time.time() - file.stat().st_mtime) < _SILENT_SECONDS
                theirs = orjson.loads(file.read_bytes())
                families += [each for each in theirs if is_alive or each["type"] != "gauge"]
        # If the store is down, the other metrics matter most just then.
        with suppress(Unavailable), self._service.database.read() as connection:
            for name, count in _OF_THE_STORE.items():
                gauge = GaugeMetricFamily(name, "In the store.", count(connection))
                families.append(_as_data(gauge))
        return families + [_as_data(gauge) for gauge in self._shifts.collect(caller)]

    def close(self) -> None:
        self._stopping.set()
        self._share()

    def _keep_sharing(self) -> None:
        while not self._stopping.wait(_SHARE_SECONDS):
            self._share()

    def _share(self) -> list[dict[str, Any]]:
        with self._sharing:
            families = [_as_data(family) for family in self._own()]
            if self._file:
                with suppress(OSError):  # the others then go by the last copy
                    draft = self._file.with_suffix(".draft")
                    draft.write_bytes(orjson.dumps(families))
                    draft.replace(self._file)
        return families

    def _own(self) -> Iterator[Metric]:
        service, recorder = self._service, self._service.recorder
        for metric in (
            *(self._requests, self._latency, recorder.explanations, recorder.evaluations),
            *(recorder.decisions, recorder.warnings),
        ):
            yield from metric.collect()
        yield from (each for each in self._process.collect() if each.name in _OF_THE_PROCESS)
        queues = GaugeMetricFamily("whyphi_queue_depth", "Waiting or running.", labels=["queue"])
        for name, pool in service.pools.items():
            queues.add_metric([name], pool.depth)
        queues.add_metric(["recorder"], recorder.depth)
        yield queues
        yield GaugeMetricFamily("whyphi_cache_bytes", "Of loaded models.", service.cache.nbytes)
        yield GaugeMetricFamily("whyphi_workers", "Processes that serve requests.", 1)
        is_stopped = service.sealer.trouble() is not None
        yield GaugeMetricFamily("whyphi_sealing_stopped", "Workers that can't seal.", is_stopped)


def _as_data(family: Metric) -> dict[str, Any]:
    samples = [each[:3] for each in family.samples if not each.name.endswith("_created")]
    return {"name": family.name, "help": family.documentation, "type": family.type, "of": samples}


def _summed(families: Iterable[dict[str, Any]], caller: Caller) -> Iterator[Metric]:
    sums: dict[tuple[str, str, str], defaultdict[Any, float]] = {}
    for family in families:
        identity = family["name"], family["help"], family["type"]
        totals = sums.setdefault(identity, defaultdict(float))
        for name, labels, value in family["of"]:
            if "model" not in labels or caller.reaches(labels["model"]):
                totals[name, tuple(labels.items())] += value
    for identity, totals in sums.items():
        metric = Metric(*identity)
        for (name, labels), value in totals.items():
            metric.add_sample(name, dict(labels), value)
        yield metric
