"""Cells of text to numbers, with the signs that mark limits."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np

TEXT = np.dtypes.StringDType()
MISSING = frozenset(
    {"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "--", "---", "...", r"\nodata"}
)
UPPER, LOWER = -1, 1
SIGNS = {"<": UPPER, "<=": UPPER, "≤": UPPER, ">": LOWER, ">=": LOWER, "≥": LOWER}

_TYPOGRAPHY = str.maketrans({"−": "-", "–": "-", "—": "-", "‐": "-", "≤": "<", "≥": ">", "$": None})
# Normalised, 10³ would be 103.
_RAISED = str.maketrans(dict.fromkeys("⁰¹²³⁴⁵⁶⁷⁸⁹₀₁₂₃₄₅₆₇₈₉", "^"))
_NUMBER = re.compile(
    r"(?i)(?:(?P<limit>[<>])=?\s*)?(?P<sign>[-+]?)"
    r"(?P<digits>\d[\d.,]*|[.,]\d+|inf|infinity|nan)(?:[ed](?P<power>[-+]?\d+))?"
)
_GROUPED = {
    ".": re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_ADVICE = {
    r"\d\s*(±|\+/?-|\\pm)": "Put the value and its error in separate columns.",
    r"^\d{4}-\d\d-\d\d|^\d\d?/\d\d?/\d\d": "Convert dates to numbers, such as MJD.",
    r"\d\s*%$": "Put the % in the column's name, as in 'error (%)'.",
    r"\d.*\^": "Write a power of ten as in 1e3, and remove footnote marks.",
    r"": "If it stands for no data, name it as missing.",
}


class CellError(ValueError):
    """A cell that is not a number. The caller knows its line and column."""

    def __init__(self, row: int, reason: str) -> None:
        super().__init__(reason)
        self.row = row


def tidy(cell: str) -> str:
    """A cell with ordinary spaces, digits and signs."""
    return unicodedata.normalize("NFKC", cell.translate(_RAISED)).translate(_TYPOGRAPHY).strip()


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(tidy(cell)) is not None


def is_missing(cell: str) -> bool:
    return tidy(cell).lower() in MISSING


def shows_decimal_comma(cells: Iterable[str]) -> bool:
    """Whether some number has a comma that cannot be a thousands separator."""
    numbers = (_NUMBER.fullmatch(tidy(cell)) for cell in cells if "," in cell)
    return any(
        number["digits"].count(",") == 1 and not _GROUPED["."].fullmatch(number["digits"])
        for number in numbers
        if number
    )


def to_numbers(text: np.ndarray, decimal: str, stated: bool) -> tuple[np.ndarray, np.ndarray]:
    """The numbers, NaN where missing, and each one's limit sign: UPPER, LOWER or 0.

    `stated` says that the user gave the decimal mark, so that the other mark separates thousands.
    """
    if decimal == "." and not (np.strings.find(text, "_") >= 0).any():  # float() reads 1_0 as 10
        try:
            return _from_plain(text)
        except ValueError:
            pass
    plain = [_to_plain(cell, row, decimal, stated) for row, cell in enumerate(text.tolist())]
    return _from_plain(np.array(plain, dtype=TEXT))


def to_number(cell: str, decimal: str) -> int | float | None:
    """None unless the cell is a number, and no limit. An integer stays one: as floats,
    neighbouring source numbers of Gaia's are equal.
    """
    try:
        plain = _to_plain(cell, 0, decimal, stated=False)
        return int(plain) if plain.lstrip("+-").isdigit() else float(plain)
    except ValueError:
        return None


def _from_plain(text: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    signs = np.strings.startswith(text, ">").astype(np.int8) - np.strings.startswith(text, "<")
    bare = np.strings.lstrip(text, "<>")
    bare[text == ""] = "nan"
    return bare.astype(np.float64), signs


def _to_plain(cell: str, row: int, decimal: str, stated: bool) -> str:
    if is_missing(cell):
        return ""
    number = _NUMBER.fullmatch(tidy(cell))
    if number is None:
        advice = next(text for pattern, text in _ADVICE.items() if re.search(pattern, tidy(cell)))
        raise CellError(row, f"is not a number. {advice}")
    digits, other = number["digits"], "," if decimal == "." else "."
    if other in digits:
        if not (_GROUPED[decimal].fullmatch(digits) and (stated or decimal in digits)):
            raise CellError(row, _about_marks(decimal, stated))
        digits = digits.replace(other, "")
    if digits.count(decimal) > 1 or (number["power"] and digits.isalpha()):
        raise CellError(row, "is not a number.")
    power = f"e{number['power']}" if number["power"] else ""
    return f"{number['limit'] or ''}{number['sign']}{digits.replace(',', '.')}{power}"


def _about_marks(decimal: str, stated: bool) -> str:
    if stated:
        return f"is not a number with {decimal!r} as its decimal mark."
    if decimal == ",":
        return (
            "has a point, while other numbers have decimal commas. If points separate thousands, "
            "set decimal to ','."
        )
    return "has a comma, which could mark decimals or thousands. Set decimal to ',' or '.'."
