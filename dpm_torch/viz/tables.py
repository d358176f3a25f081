"""Tables of rates, as plain text."""

import math
from collections.abc import Mapping, Sequence


def percent_table(header: Sequence[str], rows: Mapping[str, Sequence[float]]) -> str:
    """Named rows of fractions, shown in percent. NaN is a dash."""
    body = [[name, *("-" if math.isnan(v) else f"{100 * v:.1f}" for v in values)] for name, values in rows.items()]
    widths = [max(len(cell) for cell in column) for column in zip(header, *body, strict=True)]
    lines = [
        "  ".join([name.ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))])
        for name, *cells in (header, ["-" * width for width in widths], *body)
    ]
    return "\n".join(lines)
