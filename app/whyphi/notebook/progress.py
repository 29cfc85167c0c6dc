"""A progress bar for a person who is waiting."""

import shutil
import sys
from datetime import timedelta

_WIDTH = 20


def is_watched() -> bool:
    """Whether a person is likely to be looking: at a terminal, or in a notebook."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


class ProgressBar:
    """One line on stderr, drawn over itself. A notebook shows that without any widget."""

    def __init__(self, is_shown: bool) -> None:
        self._is_shown = is_shown
        self._width = 0

    def show(
        self, status: str, done: int, total: int, unit: str, seconds_left: float | None
    ) -> None:
        if not self._is_shown:
            return
        bar = ("#" * round(done / max(total, 1) * _WIDTH)).ljust(_WIDTH, "-")
        line = f"{status} [{bar}] {done:,}/{total:,} {unit}"
        if seconds_left is not None:
            line += f", {timedelta(seconds=round(seconds_left))} left"
        # A line that wraps can't be drawn over.
        line = line[: shutil.get_terminal_size().columns - 1].ljust(self._width)
        self._width = len(line)
        print(f"\r{line}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._width:
            print("\r" + " " * self._width + "\r", end="", file=sys.stderr, flush=True)
