"""A result's parameters as a LaTeX table."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from steadfit.results.formatting import LEAST_EVIDENCE_ERROR, printable, rounded
from steadfit.results.intervals import ONE_SIGMA, quantiles, tails

if TYPE_CHECKING:
    from steadfit.results.base import Result

_GREEK = zip(
    "αβγδεϵζηθικλμνξπρςστυφϕχψωΓΔΘΛΞΠΣΥΦΨΩ",
    """alpha beta gamma delta varepsilon epsilon zeta eta theta iota kappa lambda mu nu xi pi rho
    varsigma sigma tau upsilon varphi phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon
    Phi Psi Omega""".split(),  # noqa: SIM905
    strict=True,
)
_ESCAPES = str.maketrans("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo") | str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {letter: f"$\\{name}$" for letter, name in _GREEK}
    | {"−": "$-$", "′": "$'$", "″": "$''$", "≤": r"$\le$", "≥": r"$\ge$", "☉": r"$\odot$"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # After the \\ that ends a row, these would be taken as its options.
        "[": "{[}",
        "*": "{*}",
    }
)
_LIGATURE = re.compile(r"(?<=-)(?=-)|(?<=[!?])(?=`)")


def to_latex(result: "Result") -> str:
    r"""A `tabular` that needs no package: a row for each parameter, or for each object.

    A posterior is given as its median and the two sides of its central 68% interval.
    """
    head, *rows = _object_rows(result) if result.is_catalogue else _parameter_rows(result)
    lines = [" & ".join(row) + r" \\" for row in (head, *rows)]
    body = [r"\hline", lines[0], r"\hline", *lines[1:], r"\hline"]
    return "\n".join([rf"\begin{{tabular}}{{l{'r' * (len(head) - 1)}}}", *body, r"\end{tabular}"])


def _object_rows(result: "Result") -> list[Sequence[str]]:
    labels = map(escaped, result.to_table()["object"].tolist())
    columns = [_cells(result, name) for name in result.values]
    return [["Object", *map(escaped, result.values)], *zip(labels, *columns, strict=True)]


def _parameter_rows(result: Any) -> list[Sequence[str]]:
    rows: list[Sequence[str]] = [["Parameter", "Value"]]
    rows += [[escaped(name), *_cells(result, name)] for name in result.values]
    rows += [[escaped(name), f"{_plain(float(at))} (fixed)"] for name, at in result.fixed.items()]
    if (evidence := getattr(result, "log_evidence", None)) is not None and evidence.isfinite():
        error = max(float(result.log_evidence_error), LEAST_EVIDENCE_ERROR)
        rows.append([r"$\ln Z$", _with_errors(float(evidence), error, error)])
    return rows


def escaped(text: object) -> str:
    r"""Text that LaTeX prints as it is.

    >>> print(escaped("Ω_m & 5%"))
    $\Omega$\_m \& 5\%
    """
    composed = unicodedata.normalize("NFC", printable(text))
    return _LIGATURE.sub("{}", composed.translate(_ESCAPES))


def _cells(result: Any, name: str) -> list[str]:
    value = result.values[name]
    minus = plus = result.errors[name]
    if hasattr(result, "log_evidence"):
        low, high = quantiles(result.unwrapped_samples()[name], tails(ONE_SIGMA))
        minus, plus = value - low, high - value
    columns = (part.reshape(-1).tolist() for part in (value, minus, plus))
    return [_with_errors(*numbers) for numbers in zip(*columns, strict=True)]


def _with_errors(value: float, minus: float, plus: float) -> str:
    if not math.isfinite(value):
        return "---"
    if not (math.isfinite(minus + plus) and min(minus, plus) > 0):
        return _plain(value)
    number, spread, power = rounded(value, min(minus, plus))
    digits = len(number.partition(".")[2])
    wider = f"{max(minus, plus) / 10.0**power:.{digits}f}"
    below, above = (spread, wider) if minus < plus else (wider, spread)
    if minus == plus or below == above:
        text = rf"({number} \pm {spread})" if power else rf"{number} \pm {spread}"
    else:
        text = f"{number}^{{+{above}}}_{{-{below}}}"
    return rf"${text} \times 10^{{{power}}}$" if power else f"${text}$"


def _plain(value: float) -> str:
    number, _, power = f"{value:.10g}".partition("e")
    return rf"${number} \times 10^{{{int(power)}}}$" if power else f"${number}$"
