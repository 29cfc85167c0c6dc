"""A job's progress, as one line that is drawn over itself."""

import shutil
import sys
from datetime import timedelta

from whyphi.schemas.jobs import Job

_BAR_WIDTH = 20


def is_watched() -> bool:
    """Whether a person is likely to be looking: at a terminal, or in a notebook."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class ProgressBar:
    """Plain text on stderr, since a notebook shows that without any widget."""

    def __init__(self, is_shown: bool) -> None:
        self._is_shown = is_shown
        self._width = 0

    def show(self, job: Job) -> None:
        if not self._is_shown:
            return
        progress = job.progress
        share = progress.done / max(progress.total, 1)
        bar = ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
        line = f"{job.status} [{bar}] {progress.done:,}/{progress.total:,} {progress.unit}"
        if progress.seconds_left is not None:
            line += f", {timedelta(seconds=round(progress.seconds_left))} left"
        # A line that wraps can't be drawn over.
        line = line[: shutil.get_terminal_size().columns - 1].ljust(self._width)
        self._width = len(line)
        print(f"\r{line}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._width:
            print("\r" + " " * self._width + "\r", end="", file=sys.stderr, flush=True)
