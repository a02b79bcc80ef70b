"""marks.csv: the sheet in which a person marks the written answers.

Grading adds rows to it and never takes a mark or a comment away.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from steadfit.course.grading.notebooks import Cell
from steadfit.course.grading.records import Record
from steadfit.course.grading.spreadsheets import read_table, unpadded, write_table
from steadfit.course.grading.submissions import Submission
from steadfit.course.identity import canonical
from steadfit.course.source import Homework, Role, text_digest
from steadfit.errors import InputError

COLUMNS = (
    "student",
    "question",
    "mark",
    "out_of",
    "comment",
    "recheck",
    "answer",
    "key",
    "version",
)
_NUMBER = re.compile(r"(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d\d?)?")
_EXCERPT = 1000


@dataclass(frozen=True)
class Mark:
    """What a person has entered for one student and one question."""

    score: float | None
    comment: str
    recheck: bool  # the answer has changed since it was marked


class MarkSheet:
    """The rows of marks.csv, by the student's key and the question.

    Rows are matched by `key`, because a spreadsheet may turn the name 007 into 7.
    """

    def __init__(self, path: Path, homework: Homework, submissions: Sequence[Submission]) -> None:
        self._path, self._homework = path, homework
        self._points = {part.name: part.points for part in homework.questions}
        self._rows: dict[tuple[str, str], dict[str, str]] = {}
        keys = {canonical(one.student): one.key for one in submissions}
        same, alike = defaultdict(set), defaultdict(set)
        for one in submissions:
            same[unpadded(canonical(one.student))].add(one.key)
            alike[_roughly(one.student)].add(one.key)
        known = {one.key for one in submissions}
        table = read_table(path, ("student", "question", "mark")) if path.exists() else {}
        for line, row in table.items():
            name = canonical(row["student"])
            possible = same[unpadded(name)] or alike[_roughly(name)]
            only = next(iter(possible)) if len(possible) == 1 else ""
            row["key"] = row.get("key") or keys.get(name, only)
            if possible and row["key"] in known - possible:
                raise InputError(
                    f"{path}, line {line}: the key is not that of {row['student']}. "
                    "If the row was copied from another student's, clear its key."
                )
            if fault := self._fault(row):
                raise InputError(f"{path}, line {line}: {fault}")
            self._rows[row["key"], row["question"]] = row

    def _fault(self, row: dict[str, str]) -> str:
        question, mark = row["question"], row["mark"]
        if not row["key"]:
            return f"no submission is from {row['student']!r}."
        if (row["key"], question) in self._rows:
            return f"{row['student']} has a second row for {question}."
        if not mark:
            return ""
        if question not in self._points:
            return f"{self._homework.name} has no question {question!r}."
        if not _NUMBER.fullmatch(mark) or _number(mark) > self._points[question]:
            return f"the mark {mark!r} is not a number from 0 to {self._points[question]:g}."
        return ""

    def gather(self, submission: Submission, record: Record) -> None:
        """Give each of a student's written answers a row, and note which marks are out of date."""
        for part in self._homework.questions:
            answer, place = record.answer(part.name), (submission.key, part.name)
            is_written = part.role is Role.WRITTEN
            if not ((is_written and answer) or place in self._rows):
                continue
            row = self._rows.setdefault(place, {"mark": ""})
            # An override is out of date once the score that it replaces has changed.
            passed = part.name in record.verdicts and record.verdicts[part.name].score > 0
            version = _version(answer) if is_written else "passed" if passed else "failed"
            if row["mark"] and (row.get("version") or version) != version:
                row["recheck"] = "yes"
            row.update(
                student=submission.student,
                question=part.name,
                out_of=f"{part.points:g}",
                answer=" ".join(" ".join(cell.source for cell in answer).split())[:_EXCERPT],
                key=submission.key,
                version=version,
            )

    def mark(self, submission: Submission, question: str) -> Mark:
        row = self._rows.get((submission.key, question), {})
        score = _number(row["mark"]) if row.get("mark") else None
        return Mark(score, row.get("comment", ""), bool(row.get("recheck")))

    def save(self) -> None:
        """Write the sheet, a question at a time, with any columns that the marker has added."""
        order = {name: position for position, name in enumerate(self._points)}
        rows = sorted(
            self._rows.values(),
            key=lambda row: (order.get(row["question"], len(order)), row["student"].casefold()),
        )
        columns = list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)]))
        write_table(self._path, columns, map(_with_numbers, rows))


def _roughly(student: str) -> str:
    """A name without what a spreadsheet or a typist drops: leading zeros and accents."""
    letters = unicodedata.normalize("NFKD", unpadded(canonical(student)))
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def _number(text: str) -> float:
    return float(text.replace(",", "."))


def _with_numbers(row: dict[str, str]) -> dict[str, str | float]:
    numbers = [name for name in ("mark", "out_of") if _NUMBER.fullmatch(row.get(name, ""))]
    return {**row, **{name: _number(row[name]) for name in numbers}}


def _version(answer: list[Cell]) -> str:
    """Begins with a letter, so that no spreadsheet takes it for a number."""
    content = [(cell.source.strip(), cell.attachments) for cell in answer]
    return "v" + text_digest(repr(content))[:8]
