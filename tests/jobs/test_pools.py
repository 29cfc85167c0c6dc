import gc
import os
import signal
from contextlib import closing

from loky.backend.queues import SimpleQueue

from whyphi.jobs.pools import LocalPool, WorkerDied


def die_while_answering():
    [results] = [each for each in gc.get_objects() if type(each) is SimpleQueue]
    os.write(results._writer.fileno(), (1000).to_bytes(4) + b"only the start")
    os.kill(os.getpid(), signal.SIGKILL)


class FatalOrder:
    def __reduce__(self):
        return die_while_answering, ()


def test_a_worker_that_dies_halfway_through_its_answer_is_noticed():
    with closing(LocalPool(1, niceness=0)) as pool:
        assert isinstance(pool.submit(FatalOrder()).exception(timeout=120), WorkerDied)
