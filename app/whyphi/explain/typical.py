"""Which of a background's typical values may be told to anyone."""

from whyphi.explain.background import Background
from whyphi.schemas.signature import Feature

# The medians of fewer rows than this say too much about each of them.
_FEWEST_ROWS = 10


def is_anonymous(background: Background, feature: Feature) -> bool:
    # The most frequent free text may well be one person's.
    return background.source_rows >= _FEWEST_ROWS and feature.type != "text"
