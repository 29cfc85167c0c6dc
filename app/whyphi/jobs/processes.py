"""Starts a local worker. It stands alone so that the heavy imports run at low priority."""

import os
import signal
import threading
import time


def start_local_worker(server: int, niceness: int) -> None:
    os.nice(niceness)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the server, which then ends this
    threading.Thread(target=_end_with, args=(server,), daemon=True).start()


def _end_with(server: int) -> None:
    # The kernel's own notice would come when the thread that started this process ends.
    while os.getppid() == server:
        time.sleep(0.2)
    os._exit(1)
