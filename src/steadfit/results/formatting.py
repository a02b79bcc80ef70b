"""Numbers rounded to their errors, and tables of text."""

import html
import math
from collections.abc import Sequence

MOST_LISTED = 12
LEAST_EVIDENCE_ERROR = 0.001  # sets the digits of an evidence that is exact


def rounded(value: float, error: float) -> tuple[str, str, int]:
    """A value and its error, to the error's second digit, and the power of ten that they share.

    >>> rounded(2.25341, 0.1166), rounded(3.2e-15, 4.1e-17)
    (('2.25', '0.12', 0), ('3.200', '0.041', -15))
    """
    if not (math.isfinite(value) and math.isfinite(error) and error > 0):
        return f"{value:.6g}", f"{error:.2g}", 0
    place = int(f"{error:.1e}".partition("e")[2]) - 1
    power = math.floor(math.log10(max(abs(value), error)))
    place = max(place, power - 16)
    if power >= -3 and place <= 2:
        power = 0
    digits = max(power - place, 0)
    value, error = (round(number, -place) / 10.0**power + 0.0 for number in (value, error))
    return f"{value:.{digits}f}", f"{error:.{digits}f}", power


def with_error(value: float, error: float) -> str:
    """
    >>> with_error(32.57, 20.3), with_error(3.2e-15, 4.1e-17)
    ('33 ± 20', '(3.200 ± 0.041)e-15')
    """
    number, spread, power = rounded(value, error)
    return f"({number} ± {spread})e{power}" if power else f"{number} ± {spread}"


def evidence(value: float, error: float) -> str:
    """A log evidence, whose error may be far below any difference that matters."""
    return with_error(value, max(error, LEAST_EVIDENCE_ERROR))


def printable(text: object) -> str:
    """A label from a user's file, with nothing in it that a terminal would act on."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def listed(items: Sequence[object], total: int, most: int = MOST_LISTED) -> str:
    """The first few items of a list that is `total` long."""
    shown = ", ".join(map(printable, items[:most]))
    return shown + (f" and {total - most:,} more" if total > most else "")


def as_text(title: str, rows: Sequence[tuple[str, str]], notes: Sequence[str]) -> str:
    """Rows of a name and a value, aligned on the ± sign."""
    width = max((len(name) for name, _ in rows), default=0)
    lead = max((value.find("±") for _, value in rows), default=0)
    lines = [
        f"  {name:<{width}}  {' ' * (lead - value.find('±')) * ('±' in value)}{value}"
        for name, value in rows
    ]
    return "\n".join([title, *lines, *notes])


def as_html(title: str, rows: Sequence[tuple[str, str]], notes: Sequence[str]) -> str:
    # The classes keep a notebook from reading dollar signs in a label as mathematics.
    cells = "".join(
        f'<tr><th style="text-align:left">{html.escape(name)}</th>'
        f'<td style="text-align:left">{html.escape(value)}</td></tr>'
        for name, value in rows
    )
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(title)}</b></p>'
        f"<table>{cells}</table><p>{'<br>'.join(map(html.escape, notes))}</p></div>"
    )
