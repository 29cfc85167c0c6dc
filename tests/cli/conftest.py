import signal
import sys
from typing import NamedTuple

import pytest

from tests.support.server import ADMIN_KEY
from whyphi.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(any_server, monkeypatch, capsys, tmp_path):
    """Runs a command in this process, in an empty directory, and checks its exit code."""
    monkeypatch.setenv("WHYPHI_URL", any_server.url)
    monkeypatch.setenv("WHYPHI_KEY", ADMIN_KEY)
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["whyphi", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        outcome = Outcome(exit.value.code or 0, *capsys.readouterr())
        assert outcome.status == status, outcome
        if status > 1:
            assert outcome.err.startswith("Error: ")
            assert outcome.err.count("\n") == 1
        return outcome

    handlers = {each: signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGHUP)}
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    yield run
    for each, handler in handlers.items():
        signal.signal(each, handler)
