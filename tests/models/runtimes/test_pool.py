import ctypes
import gc
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.models.runtimes.support import Deeds
from whyphi.schemas.errors import InvalidInput, ModelRefused, RemoteFailure, RemoteTimeout


def babble():
    """Writes where the worker's own answer belongs."""
    descriptor = int(sys.argv[1].strip("[").partition(",")[0])
    os.write(descriptor, b"\xff" * 100)


DEEDS = {
    "pid": os.getpid,
    "raise": lambda: 1 / 0,
    "segfault": lambda: ctypes.string_at(0),
    "hang": lambda: time.sleep(600),
    "hoard": lambda: len(bytearray(2**31)),
    "babble": babble,
}


@pytest.fixture(scope="module")
def run():
    return Deeds(DEEDS, code_memory_mb=1024)


def test_an_exception_is_the_rows_fault_and_the_worker_lives_on(run):
    pid = run("pid")
    with pytest.raises(InvalidInput, match="ZeroDivisionError"):
        run("raise")
    assert run("pid") == pid != os.getpid()


@pytest.mark.parametrize(
    ("deed", "message"),
    [
        ("segfault", r"crashed \(Segmentation fault\)"),
        ("hoard", "ran out of memory.*1,024 MB.*WHYPHI_CODE_MEMORY_MB"),
        ("babble", "wrong size"),
    ],
)
def test_a_fault_costs_one_call(run, deed, message):
    pid = run("pid")
    with pytest.raises(RemoteFailure, match=message):
        run(deed)
    assert not psutil.pid_exists(int(pid))
    assert run("pid") != pid


def test_others_are_served_during_a_hang_and_workers_end_with_their_pool():
    run = Deeds(DEEDS, code_seconds=600)
    hung = psutil.Process(int(run("pid")))
    with ThreadPoolExecutor(1) as threads:
        hanging = threads.submit(run, "hang")
        while (other := int(run("pid"))) == hung.pid:
            time.sleep(0.01)
        assert not hanging.done()
        hung.kill()
        assert isinstance(hanging.exception(), RemoteFailure)
    del run, hanging
    gc.collect()
    assert not psutil.pid_exists(other)


def test_a_call_has_a_time_limit():
    with pytest.raises(RemoteTimeout, match=r"0.2 seconds.*WHYPHI_CODE_SECONDS"):
        Deeds(DEEDS, code_seconds=0.2)("hang")


def test_the_operator_can_forbid_code():
    with pytest.raises(ModelRefused, match="WHYPHI_MODEL_CODE forbids"):
        Deeds(DEEDS, model_code="forbidden")
