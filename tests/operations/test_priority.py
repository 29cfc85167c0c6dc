from concurrent.futures import ThreadPoolExecutor, wait

from whyphi.service.priority import Priority


def test_long_work_pauses_until_the_last_quick_request_ends(monkeypatch):
    monkeypatch.setattr("whyphi.service.priority._LEAST_SHARE", 1e-5)
    priority, steps = Priority(), (sum(range(50_000)) for _ in range(3))
    with ThreadPoolExecutor() as pool:
        with priority:
            with priority:
                work = pool.submit(list, priority.giving_way(steps))
            assert not wait([work], 0.1).done
        assert len(work.result(20)) == 3


def test_long_work_ends_although_quick_requests_never_do():
    priority = Priority()
    with ThreadPoolExecutor() as pool, priority:
        assert pool.submit(list, priority.giving_way("abc")).result(20) == ["a", "b", "c"]
