"""A figure becomes a file."""

import threading
import warnings
from io import BytesIO
from typing import Any, Literal

from matplotlib import rc_context
from matplotlib.figure import Figure

ChartFormat = Literal["svg", "png", "pdf"]

# matplotlib's settings belong to the whole process.
_lock = threading.Lock()

_SETTINGS: dict[Any, Any] = {
    # Text stays text, which the reader's own fonts can draw in any script.
    "svg.fonttype": "none",
    "svg.hashsalt": "whyphi",
    "pdf.fonttype": 42,
    "savefig.bbox": "standard",
}
_BROWSER_FONTS: dict[Any, Any] = {
    "font.sans-serif": ["Segoe UI", "Helvetica Neue", "Arial", "DejaVu Sans"]
}

# Without dates, the same figure gives the same bytes.
_METADATA: dict[ChartFormat, dict[str, None]] = {
    "svg": dict.fromkeys(("Creator", "Date", "Format", "Type")),
    "png": {},
    "pdf": {"CreationDate": None},
}


def render(figure: Figure, format: ChartFormat) -> bytes:
    """Safe to call from several threads, each with its own figure."""
    file = BytesIO()
    settings = _SETTINGS | _BROWSER_FONTS if format == "svg" else _SETTINGS
    with _lock, rc_context(settings), warnings.catch_warnings():
        if format == "svg":
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        figure.savefig(file, format=format, dpi=144, metadata=_METADATA[format])
    return file.getvalue()
