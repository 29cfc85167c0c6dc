"""Which of a background's typical values may be told to anyone."""

from collections.abc import Sequence

import numpy as np

from whyphi.explain.background import Background
from whyphi.schemas.base import Cell
from whyphi.schemas.signature import Feature
from whyphi.tables.parser import RowParser

# The medians of fewer rows than this say too much about each of them.
_FEWEST_ROWS = 10


def anonymous_typical(background: Background, features: Sequence[Feature]) -> dict[str, Cell]:
    """By feature. There are none if together they would give one of its rows away."""
    if background.source_rows < _FEWEST_ROWS:
        return {}
    # The most frequent free text may well be one person's.
    places = [place for place, feature in enumerate(features) if feature.type != "text"]
    values = background.rows.values
    parser = RowParser(features, background.rows.unseen)
    [middle] = parser.parse([list(background.typical)]).rows.values
    # A mean or a median is its own typical row, and nobody's.
    alike = np.arange(len(values) if len(values) > 1 else 0)
    for place in places:
        column = values[alike, place]
        alike = alike[np.isnan(column) if np.isnan(middle[place]) else column == middle[place]]
    return {} if len(alike) else {features[at].name: background.typical[at] for at in places}
