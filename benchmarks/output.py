"""Markdown tables, as docs/speed.md shows them."""


def heading(*columns, text=(0,)):
    """The columns whose places are in `text` are aligned left, and the numbers right."""
    line(*columns)
    rules = ("---" if place in text else "--:" for place in range(len(columns)))
    print(f"|{'|'.join(rules)}|", flush=True)


def line(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def figure(value):
    """Three significant digits, with no exponent for a large number."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ratio(value):
    return f"{value:,.0f}x" if value >= 10 else f"{value:.1f}x"
