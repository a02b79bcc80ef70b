"""Where a text table's header, units and rows are, and what separates their cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from steadfit.errors import InputError
from steadfit.io.tables.cells import is_missing, is_number, tidy
from steadfit.io.tables.names import are_units, loose, matches

# In order of preference, since a comma or a space can also stand inside a cell.
DELIMITERS = ("\t", ";", "|", ",", " ")
SAMPLE_LINES = 150

# "#N/A" and its kin are a spreadsheet's cells, and the rows that start with them are data.
COMMENT_MARK = r"#(?!N/A|[A-Z/0]{3,5}[!?])"
# "+---+" is the frame that TOPCAT and database shells draw round a table, and ``` Markdown's.
_COMMENT = re.compile(rf"\s*({COMMENT_MARK}|(```\w*|\+[-=+]{{2,}}\+) *$)")
_RULE = re.compile(r":?[-=]+:?")
_LEAD_IN = re.compile(r"(?i)^(col(umn)?s?|fields?|format|header|names)\s*:\s*")
_QUOTED_WORD = re.compile(r'"([^"]*)"|(\S+)')


@dataclass(frozen=True)
class Layout:
    delimiter: str  # " " stands for any run of blanks
    names: list[str]
    units: list[str]  # empty without a row of units
    header: int | None  # the header's index among the lines
    start: int  # the index of the first line that may hold data
    sample: list[list[str]]  # the first rows

    @cached_property
    def rows_have_spare_cell(self) -> bool:
        """Whether a delimiter ends every row but the header."""
        return all(len(row) > len(self.names) and not row[-1].strip() for row in self.sample)

    def is_reordered_by(self, comment: str) -> bool:
        """Whether it is the header again, in another order, as where files have been joined."""
        if len(comment) < len(self.names) or self.names[0] not in comment:
            return False
        names = _names(comment, self.delimiter)
        return names != self.names and sorted(names) == sorted(self.names)


def is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def split_rows(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row that is neither empty nor a comment, after its first line's index."""
    kept = ("" if is_comment(line) else line for line in lines)
    if delimiter == " ":
        yield from ((at, cells) for at, cells in enumerate(map(_words, kept)) if cells)
        return
    reader, at = csv.reader(kept, delimiter=delimiter, skipinitialspace=True), 0
    for cells in reader:
        if any(map(str.strip, cells)):
            yield at, cells
        at = reader.line_num


def _words(line: str) -> list[str]:
    if '"' not in line and "#" not in line:
        return line.split()
    words = []
    for quoted, bare in _QUOTED_WORD.findall(line):
        if re.match(COMMENT_MARK, bare):
            break
        words.append(bare or quoted)
    return words


def find_layout(head: Sequence[str], wanted: Sequence[str], title: str) -> Layout:
    """The header is the line that names the wanted columns, or else the one above the data."""
    head = _shorten(head)
    if not any(line.strip() for line in head):
        raise InputError(f"{title} is empty.")
    text = "".join(head)
    rows = {mark: _rows_by_line(head, mark) for mark in DELIMITERS if mark in text or mark == " "}
    found = _header_by_name(head, rows, wanted) or _header_by_shape(head, rows, title)
    delimiter, header, names = found
    below = [(at, cells) for at, cells in rows[delimiter].items() if header is None or at > header]
    if header is None:
        below = below[_first_data_row(rows[delimiter], len(names)) :]
    below[:2] = [(at, cells) for at, cells in below[:2] if not _numbers_columns(cells)]
    units: list[str] = []
    if header is not None and _starts_with_units([cells for _, cells in below[:2]], names, wanted):
        units = [cell.strip() for cell in below.pop(0)[1]]
    elif header is not None:
        units = _commented_units(head[header + 1 : header + 2], delimiter, len(names))
        units = [] if _numbers_columns(units) else units
    if below and header is not None and _is_rule(below[0][1]):
        below.pop(0)
    start = below[0][0] if below else len(head)
    return Layout(delimiter, names, units, header, start, [cells for _, cells in below])


Rows = dict[int, list[str]]
Header = tuple[str, int | None, list[str]]


def _shorten(head: Sequence[str]) -> Sequence[str]:
    counted = (at for at, line in enumerate(head) if line.strip() and not is_comment(line))
    return head[: next(islice(counted, SAMPLE_LINES, None), None)]


def _rows_by_line(head: Sequence[str], delimiter: str) -> Rows:
    # One line at a time, so that a stray quote in a title does not swallow the table.
    return {at: cells for at, line in enumerate(head) if (cells := _cells(line, delimiter))}


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(split_rows([line], delimiter), (0, []))[1]
    except csv.Error:
        return []


def _names(line: str, delimiter: str) -> list[str]:
    """The names on a line, which may be a comment."""
    bare = line.lstrip(" #%") if line.lstrip(" ")[:1] in ("#", "%") else line
    names: list[str] = []
    for cell in _cells(_LEAD_IN.sub("", bare), delimiter):
        if delimiter == " " and names and re.fullmatch(r"\(.*\)|\[(?!\w+/[A-Z]\w?\]).*\]", cell):
            names[-1] += f" {cell}"  # a unit, as in "flux (Jy)", but no abundance, as in [Fe/H]
        else:
            # ZTF's light curves have commas in the header, and blanks in the rows.
            names.append(cell.strip().removesuffix("," * (delimiter == " ")))
    return names


def _has_number(cells: list[str]) -> bool:
    return any(map(is_number, cells))


class _Candidate(NamedTuple):
    header: Header
    score: tuple[bool, int, float, bool, int]
    named: int
    fitting: list[int]  # the lines below it that hold numbers, in as many cells as it has


def _candidates(
    head: Sequence[str], rows: dict[str, Rows], wanted: Sequence[str]
) -> Iterator[_Candidate]:
    """Each way to split a line so that it names a wanted column."""
    keys = [loose(name) for name in wanted]
    data = {mark: [at for at in rows[mark] if _has_number(rows[mark][at])] for mark in rows}
    for at, line in enumerate(head):
        text = loose(line)
        for rank, delimiter in enumerate(rows if any(key in text for key in keys) else ()):
            names = _names(line, delimiter)
            named = sum(bool(matches(name, names)) for name in wanted)
            # Bands may be named 100, 160, 250, but only on the first line of numbers.
            is_data = all(map(is_number, names)) and (
                named < len(wanted) or data[delimiter][:1] != [at]
            )
            if named and not is_data:
                below = [row for row in data[delimiter] if row > at]
                fitting = [row for row in below if len(rows[delimiter][row]) == len(names)]
                share = len(fitting) / max(len(below), 1)
                score = (share > 0.5, named, share, not is_comment(line), -rank)
                yield _Candidate((delimiter, at, names), score, named, fitting)


def _header_by_name(
    head: Sequence[str], rows: dict[str, Rows], wanted: Sequence[str]
) -> Header | None:
    best = None
    for candidate in _candidates(head, rows, wanted):
        if best is None or _replaces(candidate, best):
            best = candidate
    return None if best is None else best.header


def _replaces(later: _Candidate, earlier: _Candidate) -> bool:
    """A later line that fits as well is the header, unless it would skip the earlier one's rows."""
    skipped = sum(row < (later.header[1] or 0) for row in earlier.fitting)
    if later.named <= earlier.named and skipped > 1:  # a single row may be a line of remarks
        return False
    return later.score > earlier.score or (later.score == earlier.score and not skipped)


def _header_by_shape(head: Sequence[str], rows: dict[str, Rows], title: str) -> Header:
    widths = {mark: Counter(map(len, filter(_has_number, rows[mark].values()))) for mark in rows}
    most = max(counts.total() for counts in widths.values())
    for delimiter, counts in widths.items():
        width, count = counts.most_common(1)[0] if counts else (0, 0)
        if width > 1 and (3 * count > most or delimiter == " "):
            break
    else:
        raise InputError(f"{title} has no rows with two or more columns and a number in them.")
    first = list(rows[delimiter])[_first_data_row(rows[delimiter], width)]
    above = {at: _names(head[at], delimiter) for at in range(first)}
    fitting = [at for at, names in above.items() if len(names) == width and not _is_rule(names)]
    # A row of units may follow the header, but of the comments only the last can be a header.
    header = next((at for at in fitting if not is_comment(head[at])), None)
    last = first - 1 - bool(_commented_units(head[first - 1 : first], delimiter, width))
    if header is None and last in fitting and not _has_number(above[last]):
        header = last
    names = [f"col{at + 1}" for at in range(width)] if header is None else above[header]
    return delimiter, header, names


def _first_data_row(rows: Rows, width: int) -> int:
    """How many rows stand above the data. A ragged row of numbers is data, and will be refused."""
    return next(
        count
        for count, cells in enumerate(rows.values())
        if all(map(is_number, cells)) or (len(cells) == width and _has_number(cells))
    )


def _is_rule(cells: list[str]) -> bool:
    filled = [tidy(cell) for cell in cells if cell.strip()]
    return all(_RULE.fullmatch(cell) for cell in filled)


def _numbers_columns(cells: list[str]) -> bool:
    """Whether it is a journal's row of (1), (2), (3)."""
    return all(re.fullmatch(r"\(\d+\)", cell.strip()) for cell in cells)


def _starts_with_units(rows: list[list[str]], names: list[str], wanted: Sequence[str]) -> bool:
    """A row without a number holds units, unless it is only a row whose values are missing."""
    if not rows or len(rows[0]) != len(names) or _has_number(rows[0]) or _is_rule(rows[0]):
        return False
    used = [at for name in wanted for at in matches(name, names)] or range(len(names))
    return _is_rule(rows[-1]) or not all(is_missing(rows[0][at]) for at in used)


def _commented_units(lines: Sequence[str], delimiter: str, width: int) -> list[str]:
    """The cells of a comment that gives each column a unit, which a mere remark does not."""
    for line in filter(is_comment, lines):
        cells = [cell.strip() for cell in _cells(line.lstrip(" #"), delimiter)]
        if len(cells) == width and not _has_number(cells) and are_units(cells):
            return cells
    return []
