"""How threads are shared between models and keys, and when work is stopped."""

import asyncio
import threading
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from whyphi.explain.background.rows import build_background
from whyphi.explain.engine import Engine
from whyphi.models import watch
from whyphi.models.encoders import unchanged
from whyphi.models.model import BlackBox, Model, Scorer
from whyphi.records.trace import RequestTrace, current_trace
from whyphi.schemas.errors import Overloaded
from whyphi.schemas.explanations import Options
from whyphi.schemas.signature import Feature, Signature
from whyphi.service.thread_pools import ThreadPool
from whyphi.tables.table import as_table


@asynccontextmanager
async def held_pool(**sizes):
    """Gives `ask`, whose work waits until the block ends or `release` is called."""
    pool, gate, started, tasks = ThreadPool("test", **sizes), threading.Semaphore(0), [], []

    async def call(model, key):
        current_trace.set(RequestTrace("id", key))
        version = SimpleNamespace(name=model, version=1)
        await pool.run_for(version, lambda: (started.append(model + key), gate.acquire()))

    async def ask(model, key, times=1):
        tasks.extend(asyncio.create_task(call(model, key)) for _ in range(times))
        await asyncio.sleep(0)
        return tasks[-times:]

    async def reach(count):
        async with asyncio.timeout(20):
            while len(started) < count:
                await asyncio.sleep(0.005)
        return started

    try:
        yield SimpleNamespace(ask=ask, reach=reach, release=gate.release, pool=pool)
    finally:
        gate.release(len(tasks))
        await asyncio.gather(*tasks, return_exceptions=True)
        pool.close()
    assert pool.depth == 0


def test_a_lone_caller_has_its_threads_and_no_model_has_them_all():
    async def scenario():
        async with held_pool(threads=4, spare=4, waiting=100) as held:
            for key in "12345":
                await held.ask("a", key, 10)
            await held.ask("b", "1")
            started = await held.reach(7)
            assert sorted(started) == ["a1"] * 4 + ["a2"] * 2 + ["b1"]

    asyncio.run(scenario())


def test_keys_take_turns_and_a_full_queue_drops_from_the_longest():
    async def scenario():
        async with held_pool(threads=1, waiting=6) as held:
            flood = await held.ask("a", "1", 8)
            await held.ask("a", "2", 2)
            await asyncio.wait(flood[5:], timeout=20)
            assert all(isinstance(each.exception(), Overloaded) for each in flood[5:])
            flood[4].cancel()
            for count in range(2, 7):
                held.release()
                started = await held.reach(count)
            assert started == ["a1", "a1", "a2", "a1", "a2", "a1"]

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("total", "calls", "stops_at"),
    [
        (1000, [(1, 10)] * 100, 3),  # a hundred seconds
        (1000, [(1, 100)] * 10, None),  # ten seconds
        (100_000, [(5, 1), (1, 99_999)], None),  # a slow start is not a pace
        (None, [(1, 10)] * 100, None),  # it may not become a job
        (0, [(4, 0)] * 10, 16),  # a front, whose calls are not evaluations
    ],
)
def test_work_is_too_slow_when_much_of_it_is_left(monkeypatch, total, calls, stops_at):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(watch, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def work():
        for seconds, evaluations in calls:
            try:
                watch.stop_if_unwanted()
            except watch.TooSlow:
                return clock.now
            clock.now += seconds
            watch.count_evaluations(evaluations)
        return None

    assert watch.Watch(lambda: False, total).run(work) == stops_at


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("checks_itself", [False, True])  # as remote models and workers do
def test_an_estimate_stops_within_a_row_and_the_row_is_not_blamed(threads, checks_itself):
    calls = []

    def predict(rows):
        calls.append(len(rows.values))
        if checks_itself:
            watch.stop_if_unwanted()
        return rows.values.prod(axis=1, keepdims=True)

    table = np.random.default_rng(0).normal(size=(22, 30))
    features = tuple(Feature(name=f"x{column}") for column in range(30))
    signature = Signature(features=features, task="regression", targets=(), units={"raw": "y"})
    model = Model(signature, {"raw": Scorer(unchanged(30), BlackBox(predict, "It counts."))})
    engine = Engine(model, build_background(as_table(table[2:]), features), {})
    plan = engine.plan(Options(explainer="permutation", max_evaluations=10**6, tolerance=1e-12))
    work = partial(engine.explain, plan, engine.parser.parse_any(table[:2]), threads=threads)
    calls.clear()
    with pytest.raises(watch.Abandoned):
        watch.Watch(lambda: len(calls) >= 2).run(work)
    assert len(calls) <= 1 + threads
