"""Limits as people record them: signs in cells, or a column of signs, flags or thresholds."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse

import numpy as np

from steadfit.errors import InputError
from steadfit.io.tables.cells import LOWER, SIGNS, TEXT, UPPER, is_missing
from steadfit.io.tables.conditions import Condition, is_one_of, kinds_in
from steadfit.io.tables.names import loose, split_name
from steadfit.io.tables.selection import Numbers, Selection

_LIMIT_WORD = re.compile(r"(is_?)?(ul|(u|up|upper|lo|low|lower)?_?lim(it)?s?|censored)(_?flag)?")
# These words also name the ends of an interval, so they count only on a column of yes and no.
_FLAG_WORD = re.compile(r"(is_?)?(upper|lower|(non|un|not)_?det(ect(ed|ion))?)(_?flag)?")
_DETECTION_WORD = re.compile(r"(is_?det|(is_?)?detect(ed|ion))(_?flag)?")
_YES = re.compile(r"(?i)1([.,]0*)?|true|t|yes|y")
_NO_LIMIT = re.compile(r"(?i)[-+]?0([.,]0*)?|=|false|f|no|n")
_LONGEST_SIGN = 3  # or mark of a missing one, such as "---"


@dataclass(frozen=True)
class LimitColumns:
    """What the user said about the limits of one column of values."""

    upper: Sequence[Condition] = ()
    lower: Sequence[Condition] = ()
    upper_values: str | None = None
    lower_values: str | None = None
    signs: str | None = None

    def names(self) -> list[str]:
        flags = [condition.column for condition in (*self.upper, *self.lower)]
        return flags + [name for name in (self.upper_values, self.lower_values, self.signs) if name]


def with_limits(
    selection: Selection, at: int, told: LimitColumns, ignored: Collection[int]
) -> Numbers:
    """Column `at`, with every limit's threshold in its values and its side in its signs."""
    table = selection.table
    numbers = selection.numbers(at)
    if _is_aavso_magnitude(table.names, at) and not (numbers.signs == LOWER).any():
        numbers = replace(numbers, signs=-numbers.signs)
    named = {table.find(name) for name in told.names()}
    sign_column = table.find(told.signs) if told.signs else _cds_signs(selection, at, ignored)
    if sign_column is not None:
        strict = told.signs is not None or sign_column not in named
        numbers = _marked(selection, at, numbers, _signs_in(selection, sign_column, strict))
    if sign_column is None and not numbers.signs.any():
        _refuse_unexplained(selection, at, {*ignored, *named}, bool(named))
    for side, flags, own in (
        (UPPER, told.upper, told.upper_values),
        (LOWER, told.lower, told.lower_values),
    ):
        if flags:
            flagged = np.logical_or.reduce([selection.holds(flag) for flag in flags])
            numbers = _marked(selection, at, numbers, flagged * np.int8(side))
        if own:
            numbers = _with_thresholds(selection, at, numbers, table.find(own), side, bool(flags))
    for flag in {table.find(flag.column) for flag in (*told.upper, *told.lower)} - set(ignored):
        _refuse_other_flag_values(selection, at, flag, numbers)
    return numbers


def without_limits(selection: Selection, at: int, ignored: Collection[int]) -> Numbers:
    """A column of x, in which a limit would be taken for a measurement."""
    reason = "marks a limit on x, and only y can have limits. Swap the axes, or select other rows."
    if (sign_column := _cds_signs(selection, at, ignored)) is not None:
        selection.refuse(_signs_in(selection, sign_column, True) != 0, sign_column, reason)
    for other, name in enumerate(selection.table.names):
        if other not in ignored and _is_named_as_limit(name, selection.table.names[at], False):
            selection.refuse(_marks(selection, other), other, f"{reason} If not, ignore it.")
    return selection.unsigned(at, reason)


def _is_aavso_magnitude(names: Sequence[str], at: int) -> bool:
    """In the AAVSO's downloads, <14 means fainter than 14, which is a larger number."""
    return at == 1 and list(names[:3]) == ["JD", "Magnitude", "Uncertainty"]


def _cds_signs(selection: Selection, at: int, ignored: Collection[int]) -> int | None:
    """The column l_NAME. In capitals it may be a luminosity, so then it must hold a sign."""
    name = split_name(selection.table.names[at])[0]
    others = [(other, text) for other, text in enumerate(selection.table.names) if other != at]
    for other, text in sorted(others, key=lambda pair: pair[1] != f"l_{name}"):
        if other in ignored or loose(text) != loose(f"l_{name}"):
            continue
        if text == f"l_{name}" or kinds_in(selection.cells(other)) & set(SIGNS):
            return other
    return None


def _signs_in(selection: Selection, at: int, strict: bool) -> np.ndarray:
    cells = selection.cells(at).astype(TEXT)
    signs = np.zeros(len(cells), np.int8)
    for kind in sorted(kinds_in(cells) - {"="}):
        if kind in SIGNS:
            signs[cells == kind] = SIGNS[kind]
        elif strict:
            name = selection.table.names[at]
            selection.refuse(
                cells == kind,
                at,
                f"is neither < nor >. If it marks a limit, say which kind, as in upper "
                f"'{name}={kind}'. If not, ignore the column.",
            )
    return signs


def _marked(selection: Selection, at: int, numbers: Numbers, signs: np.ndarray) -> Numbers:
    selection.refuse(numbers.signs * signs < 0, at, "is marked as an upper and as a lower limit.")
    return replace(numbers, signs=np.where(signs != 0, signs, numbers.signs))


def _with_thresholds(
    selection: Selection, at: int, numbers: Numbers, own: int, side: int, flagged: bool
) -> Numbers:
    """Take thresholds from column `own`: on flagged rows or, without a flag, where y is missing."""
    limits = selection.numbers(own)
    name = selection.table.names[own]
    selection.refuse(limits.signs == -side, own, "has the sign of the other kind of limit.")
    thresholds = limits.values * limits.scale_to(numbers)
    present = np.isfinite(thresholds)
    if flagged:
        rows = numbers.signs == side
    else:
        rows = present
        selection.refuse(
            present & np.isfinite(numbers.values) & (numbers.signs != side),
            at,
            f"stands beside a limit in {name!r}. Name the flag that says which one counts, or the "
            "value that stands for missing.",
        )
    marked = _marked(selection, at, numbers, rows * np.int8(side))
    return replace(marked, values=np.where(rows, thresholds, numbers.values))


def _is_named_as_limit(name: str, of: str, bare_word_counts: bool = True) -> bool:
    """As "flux_ul", "fluxlim" and "LIM_flux" are for "flux", and "upper_limit" is for anything."""
    return any(map(_LIMIT_WORD.fullmatch, _words_of(name, of, bare_word_counts)))


def _words_of(name: str, of: str, bare_word_counts: bool = True) -> list[str]:
    """A column's name, and what is left of it without the name of the column it may describe."""
    name, own = loose(split_name(name)[0]), loose(split_name(of)[0])
    words = [name] * bare_word_counts
    rests = (name.removeprefix(own), name.removesuffix(own))
    return words + [rest.strip("_") for rest in rests if rest != name]


def _says_not_detected(selection: Selection, other: int, at: int) -> bool:
    """Whether a column of yes and no, such as "is_upper" or "detected", denies a detection."""
    words = _words_of(selection.table.names[other], selection.table.names[at])
    for name, denial in ((_FLAG_WORD, _YES), (_DETECTION_WORD, _NO_LIMIT)):
        if any(map(name.fullmatch, words)):
            kinds = kinds_in(selection.cells(other))
            is_flag = all(_YES.fullmatch(kind) or _NO_LIMIT.fullmatch(kind) for kind in kinds)
            return is_flag and any(map(denial.fullmatch, kinds))
    return False


def _marks(selection: Selection, at: int) -> np.ndarray:
    """Where a column holds something other than nothing, zero or false."""
    cells = selection.cells(at)
    if cells.dtype != TEXT:
        return np.isfinite(cells) & (cells != 0)
    return is_one_of(cells, filterfalse(_NO_LIMIT.fullmatch, kinds_in(cells)))


def _refuse_unexplained(
    selection: Selection, at: int, explained: Collection[int], any_named: bool
) -> None:
    """Stop at a column that seems to mark limits, whose meaning is not for us to guess."""
    names = selection.table.names
    for other, name in enumerate(names):
        if other == at or other in explained:
            continue
        name = name or f"col{other + 1}"
        is_neighbour = abs(other - at) == 1 and not loose(name).startswith("l_")
        if (
            (_is_named_as_limit(name, names[at]) and _marks(selection, other).any())
            or (is_neighbour and _holds_only_signs(selection, other))
            # Where the limits have been named, "detected" only says the same again.
            or (not any_named and _says_not_detected(selection, other, at))
        ):
            raise InputError(
                f"In {selection.table.title}, column {name!r} seems to mark limits on "
                f"{names[at]!r}. Say how: with upper or lower '{name}=VALUE' if it is a flag, "
                f"upper_values or lower_values {name!r} if it holds thresholds, or signs {name!r} "
                f"if it holds < and >. Otherwise, ignore {name!r}."
            )


def _refuse_other_flag_values(selection: Selection, at: int, flag: int, numbers: Numbers) -> None:
    """Where 0 marks detections and -1 upper limits, +1 is not a detection."""
    names = selection.table.names
    if _is_named_as_limit(names[flag], names[at]):
        marks, detected = _marks(selection, flag), numbers.signs == 0
        if (detected & ~marks).any():
            selection.refuse(
                detected & marks & np.isfinite(numbers.values),
                flag,
                "seems to mark another kind of limit. Name it with upper or lower or, if it is a "
                "detection, also list the column under ignore.",
            )


def _holds_only_signs(selection: Selection, at: int) -> bool:
    for cell in selection.table.first_row[at : at + 1]:
        if not (is_missing(cell) or cell.strip() in (*SIGNS, "=")):
            return False
    try:
        cells = selection.cells(at)
    except InputError:  # a column of arrays or times
        return False
    if cells.dtype != TEXT or (np.strings.str_len(cells) > _LONGEST_SIGN).any():
        return False
    kinds = kinds_in(cells) - {"="}
    return bool(kinds) and kinds <= set(SIGNS)
