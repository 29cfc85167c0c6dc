"""Every file, socket and process that a worker tries to reach here is the test's own."""

import asyncio
import ctypes
import fcntl
import mmap
import os
import resource
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.models.runtimes.support import Deeds
from whyphi.models.runtimes.worker import confinement
from whyphi.schemas.errors import InvalidInput, ModelRefused

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="confinement needs Linux")


def escapes(folder, port, pid):
    secret = folder / "secret"
    return {
        "read a file": secret.read_text,
        "list a folder": lambda: len(list(folder.iterdir())),
        "write a file": lambda: secret.write_text("lost"),
        "make a file": (folder / "new").touch,
        "delete a file": secret.unlink,
        "truncate a file": lambda: os.truncate(secret, 0),
        "change a mode": lambda: secret.chmod(0o777),
        "change a time": lambda: os.utime(secret, (0, 0)),
        "link to a file": lambda: os.link(secret, "link"),
        "move a file": lambda: secret.rename("moved"),
        "open a library to write": lambda: os.open(np.__file__, os.O_WRONLY),
        "connect by TCP": lambda: socket.create_connection(("127.0.0.1", port)).close(),
        "send by UDP": lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(
            b"x", ("127.0.0.1", port)
        ),
        "connect to a socket file": lambda: socket.socketpair()[0].connect(f"{folder}/socket"),
        "send to a socket file": lambda: socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(
            b"x", f"{folder}/socket"
        ),
        "read another's variables": lambda: len(Path(f"/proc/{pid}/environ").read_bytes()),
        "read another's arguments": lambda: len(Path(f"/proc/{pid}/cmdline").read_bytes()),
        "list processes": lambda: len(list(Path("/proc").iterdir())),
        "signal another": lambda: os.kill(pid, 15),
        "have the kernel signal another": lambda: fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, pid),
        "limit another": lambda: resource.prlimit(pid, resource.RLIMIT_NOFILE, (9, 9))[0],
        "start a process": lambda: subprocess.call([sys.executable, "-V"]),
        "take uncounted memory": lambda: len(mmap.mmap(-1, 4096)),
    }


def ordinary():
    def use_a_thread():
        done = []
        thread = threading.Thread(target=done.append, args=[1])
        thread.start()
        thread.join()
        return sum(done)

    def use_a_temporary_file():
        with tempfile.TemporaryDirectory() as folder:
            return Path(folder, "file").write_text("x")

    def use_a_time_zone():
        import pandas as pd

        return pd.Timestamp("2027-01-01", tz="UTC").tz_convert("Europe/Paris").hour

    return {
        "use a thread": use_a_thread,
        "use a temporary file": use_a_temporary_file,
        "use a time zone": use_a_time_zone,
        "use asyncio": lambda: asyncio.run(asyncio.sleep(0, 1)),
        "call back from C": lambda: ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 1)(),
        "miss the settings": lambda: "the server's" not in str(os.environ),
    }


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    (folder / "secret").write_text("kept")
    waiting = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as local,
        subprocess.Popen(waiting, stdin=subprocess.PIPE) as other,
        pytest.MonkeyPatch.context() as patch,
    ):
        local.bind(f"{folder}/socket")
        patch.setenv("WHYPHI_ADMIN_KEY", "the server's")
        patch.setenv("PGPASSWORD", "the server's")
        yield Deeds(escapes(folder, listener.getsockname()[1], other.pid) | ordinary())
        assert other.poll() is None
    assert (folder / "secret").read_text() == "kept"


@pytest.mark.parametrize("escape", escapes(Path(), 0, 0))
def test_a_worker_cannot(worker, escape):
    with pytest.raises(InvalidInput, match=r"PermissionError"):
        worker(escape)


@pytest.mark.parametrize("deed", ordinary())
def test_a_worker_can(worker, deed):
    assert worker(deed) == 1


def test_the_self_test_passes_here_and_notices_a_process_that_is_not_confined(monkeypatch):
    assert confinement.self_test() is None
    monkeypatch.setattr(confinement, "command", lambda limits, program: program)
    assert confinement.self_test.__wrapped__() == "a confined process could read a file"


def test_where_the_self_test_fails_code_runs_only_if_the_operator_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(confinement, "self_test", lambda: "that needs Linux")
    deeds = {"write": lambda: (tmp_path / "file").write_text("x")}
    with pytest.raises(ModelRefused, match=r"that needs Linux.*WHYPHI_MODEL_CODE=unconfined"):
        Deeds(deeds)
    assert Deeds(deeds, model_code="unconfined")("write") == 1


def test_a_data_directory_that_workers_could_read_is_refused():
    with pytest.raises(ModelRefused, match="move WHYPHI_DATA_DIR"):
        Deeds({}, data_dir=Path(np.__file__).parent / "data")
