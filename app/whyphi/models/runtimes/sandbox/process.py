"""The server's side of the sandbox: starts the launcher, and runs one worker to its end."""

import atexit
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Pipe

from pydantic import BaseModel

from whyphi.models.formats import LibraryFormat
from whyphi.models.policy import ModelPolicy
from whyphi.schemas.errors import ModelRefused, TooLarge, WhyphiError

LAUNCH_BYTES = 256
TIMED_OUT = b"timed out"
_INHERITED = (
    *("PATH", "HOME", "LANG", "LC_", "TZ", "TMPDIR", "LD_LIBRARY_PATH", "DYLD_", "SSL_CERT_"),
    *("NUMBA_", "XDG_CACHE_HOME", "WHYPHI_KERNEL_CACHE"),
)


class LaunchRequest(BaseModel):
    """Asks the launcher for a worker."""

    library: LibraryFormat | None  # to import before forking
    seconds: float
    memory_mb: int


def run_worker(
    request: bytes, library: LibraryFormat | None, policy: ModelPolicy
) -> tuple[bytes, bytes]:
    """The worker's answer: a problem as JSON, or nothing, and then a package."""
    launch = LaunchRequest(
        library=library, seconds=policy.load_seconds, memory_mb=policy.load_memory_mb
    )
    # A launcher that is dying can still take a request. The second try then starts a new one.
    answer = _try(request, launch, policy) or _try(request, launch, policy)
    if answer is None:
        raise WhyphiError("The process that checks uploads stops at once. See the server's log.")
    return answer


def _try(request: bytes, launch: LaunchRequest, policy: ModelPolicy) -> tuple[bytes, bytes] | None:
    (channel, their_channel), (lifeline, their_lifeline) = Pipe(), Pipe()
    with channel, lifeline:
        with their_channel, their_lifeline:
            _LAUNCHER.send(launch, [their_channel.fileno(), their_lifeline.fileno()])
        with suppress(OSError):  # a worker that stopped reading may still have answered
            channel.send_bytes(request)
        with suppress(OSError, EOFError):
            return channel.recv_bytes(2**24), channel.recv_bytes(policy.max_unpacked_mb * 2**20)
        channel.close()
        try:
            ending = lifeline.recv_bytes()
        except (OSError, EOFError):
            return None
    raise _why_ended(ending, policy)


def _why_ended(ending: bytes, policy: ModelPolicy) -> WhyphiError:
    if ending == TIMED_OUT:
        return TooLarge(
            f"Loading and checking the model took more than {policy.load_seconds:g} seconds. "
            "The operator can raise WHYPHI_LOAD_SECONDS.",
            code="model_too_slow",
        )
    status = int(ending)
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return ModelRefused(
        f"The model's library crashed on this file ({cause}). Either the file is damaged, and "
        f"should be saved again, or it needs more than the {policy.load_memory_mb:,} MB of "
        "WHYPHI_LOAD_MEMORY_MB."
    )


class _Launcher:
    """Started by the first upload, and again if it has died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def send(self, launch: LaunchRequest, descriptors: list[int]) -> None:
        message = launch.model_dump_json().encode().ljust(LAUNCH_BYTES)
        with self._lock:
            if self._running is not None:
                with suppress(OSError):
                    socket.send_fds(self._running[1], [message], descriptors)
                    return
            self.stop()
            self._running = _start_launcher()
            socket.send_fds(self._running[1], [message], descriptors)

    def stop(self) -> None:
        if self._running is not None:
            (process, control), self._running = self._running, None
            control.close()
            process.kill()
            process.wait()


def _start_launcher() -> tuple[subprocess.Popen[bytes], socket.socket]:
    # Other variables may hold keys and passwords, and an upload's code could read them.
    environment = {name: each for name, each in os.environ.items() if name.startswith(_INHERITED)}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    environment["PYTHONWARNINGS"] = "ignore"  # it shares the log, whose lines are all JSON
    # Thread pools don't survive a fork, and their stacks would count towards the memory limit.
    environment |= {f"{pool}_NUM_THREADS": "1" for pool in ("OMP", "OPENBLAS", "MKL")}
    control, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.launcher", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=environment,
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for the server, whose exit then ends this
        )
    return process, control


_LAUNCHER = _Launcher()
atexit.register(_LAUNCHER.stop)
