"""A process that has only imported the libraries, and forks a fresh worker for each upload.

Importing takes seconds and forking takes milliseconds. `multiprocessing`'s own fork server would
run the program's main module again in each worker, and would let workers outlive the server.

    server -- launcher -- supervisor -- worker

The launcher and each supervisor hold one end of a socket to the server, and stop when it closes,
however the server ended. A supervisor runs no library code, so a stuck worker can't block it.
"""

import math
import os
import resource
import select
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from whyphi.models.runtimes.sandbox import worker
from whyphi.models.runtimes.sandbox.process import LAUNCH_BYTES, TIMED_OUT, LaunchRequest
from whyphi.models.runtimes.worker.confinement import limit_memory


def main(control: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that supervisors leave no zombies
    while True:
        message, descriptors, _, _ = socket.recv_fds(control, LAUNCH_BYTES, 2)
        if not message:
            return
        launch = LaunchRequest.model_validate_json(message)
        channel, lifeline = (Connection(descriptor) for descriptor in descriptors)
        with channel, lifeline:
            worker.preload(launch.library)
            if os.fork() == 0:
                control.close()
                _exit_after(_supervise, launch, channel, lifeline)


def _supervise(launch: LaunchRequest, channel: Connection, lifeline: Connection) -> None:
    """Tells the server how the worker ended, having ended all that it started."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    ended, held_by_worker = os.pipe()
    scratch = tempfile.mkdtemp(prefix="whyphi-upload-")
    pid = os.fork()
    if pid == 0:
        lifeline.close()
        _exit_after(_work, launch, channel, scratch)
    with suppress(OSError):  # both sides set the group, since either may run first
        os.setpgid(pid, pid)
    channel.close()
    os.close(held_by_worker)
    ready, _, _ = select.select([ended, lifeline.fileno()], [], [], launch.seconds)
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    shutil.rmtree(scratch, ignore_errors=True)
    lifeline.send_bytes(str(status).encode() if ready else TIMED_OUT)


def _work(launch: LaunchRequest, channel: Connection, scratch: str) -> None:
    os.setpgid(0, 0)
    signal.alarm(math.ceil(launch.seconds) + 5)  # in case the supervisor itself is killed
    limit_memory(_memory_in_use() + launch.memory_mb * 2**20)
    # Libraries print parts of a bad file, which don't belong in the server's log.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, sys.stdout.fileno())
    os.dup2(nowhere, sys.stderr.fileno())
    worker.serve(channel, scratch)


def _memory_in_use() -> int:
    """What the libraries took, which is not held against an upload."""
    statistics = Path("/proc/self/statm")
    pages = int(statistics.read_text().split()[5]) if statistics.exists() else 0
    return pages * resource.getpagesize()


def _exit_after(function: Callable[..., None], *arguments: object) -> None:
    """A forked process must never return into its parent's loop."""
    status = 1
    try:
        function(*arguments)
        status = 0
    finally:
        os._exit(status)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
