"""Grading a whole class."""

import json
from dataclasses import dataclass
from pathlib import Path

import psutil

from steadfit.course.files import replace_file
from steadfit.course.grading import STAMP
from steadfit.course.grading.grades import Grade, combine
from steadfit.course.grading.identities import assign_ids, read_roster
from steadfit.course.grading.marks import MarkSheet
from steadfit.course.grading.records import Record
from steadfit.course.grading.reports import write_reports
from steadfit.course.grading.runner import Runner
from steadfit.course.grading.sandbox import Limits, Sandbox
from steadfit.course.grading.submissions import find_submissions
from steadfit.course.source import Homework, load_homework
from steadfit.errors import InputError

FORMAT = 1
_WRITTEN = ("grades.csv", "summary.html", "marking.html", "feedback", "records")


@dataclass(frozen=True)
class Outcome:
    """The grades, and how many notebooks this run had to execute for them."""

    grades: list[Grade]
    executed: int
    out: Path

    def lines(self) -> list[str]:
        """A summary for the terminal."""
        lines = [f"Graded {len(self.grades)} submissions, running {self.executed} of them now."]
        for grade in self.grades:
            if grade.problems:
                name = "".join(c if c.isprintable() else "?" for c in grade.submission.student)
                lines.append(f"  {name}: {grade.status}")
        if waiting := sum(grade.to_mark for grade in self.grades):
            lines.append(
                f"{waiting} written answers wait in {self.out / 'marking.html'}. "
                "Enter their marks in marks.csv, then run this command again."
            )
        return [*lines, f"The grades are in {self.out / 'grades.csv'}."]


def grade(
    name: str,
    submissions: Path,
    out: Path,
    *,
    solutions: Path = Path("homework/solutions"),
    roster: Path | None = None,
    limits: Limits | None = None,
    isolate: bool = True,
    jobs: int | None = None,
) -> Outcome:
    """Grade a folder or a zip of submissions into `out`, reusing what is already done there."""
    homework = load_homework(solutions, name)
    private = [solutions, submissions, out, Path.home(), Path.cwd(), *filter(None, [roster])]
    sandbox = Sandbox(limits or Limits(), isolate, private)
    sandbox.require_working()
    if submissions.resolve().is_relative_to(out.resolve()):
        raise InputError(f"The output folder {out} must not hold the submissions.")
    found = find_submissions(submissions, homework, out)
    ids = assign_ids(found, read_roster(roster) if roster else {})
    _claim(out, homework)
    MarkSheet(out / "marks.csv", homework, found)  # a mistake in it should not wait for the run

    work = {one.key: (one.notebook, ids[one.key]) for one in found if one.notebook}
    runner = Runner(homework, sandbox, out / "records")
    records = runner.run_all(work, _workers(jobs, sandbox.limits))

    sheet = MarkSheet(out / "marks.csv", homework, found)
    grades = []
    for one in found:
        record = records.get(one.key, Record())
        sheet.gather(one, record)
        grades.append(combine(homework, one, ids.get(one.key, ""), record, sheet))
    sheet.save()
    write_reports(out, homework, grades)
    return Outcome(grades, len(runner.executed), out)


def _claim(out: Path, homework: Homework) -> None:
    """Mark `out` as this homework's, so that nobody's files and no other marks are overwritten."""
    stamp = out / STAMP
    if stamp.exists():
        try:
            stored = json.loads(stamp.read_bytes())
            owner, version = stored["homework"], int(stored["format"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{stamp} is damaged: {error}") from None
        if owner != homework.name:
            raise InputError(f"{out} holds the grades for {owner}. Choose another folder.")
        if version > FORMAT:
            raise InputError(f"{out} was written by a newer steadfit. Upgrade to use it.")
    elif taken := [out / name for name in _WRITTEN if (out / name).exists()]:
        raise InputError(f"{taken[0]} was not written by grading. Choose another folder.")
    replace_file(stamp, json.dumps({"format": FORMAT, "homework": homework.name}).encode())


def _workers(jobs: int | None, limits: Limits) -> int:
    """One notebook for each core, as far as the memory goes."""
    if jobs is None:
        fit = psutil.virtual_memory().available // (limits.megabytes * 2**20)
        return max(min(psutil.cpu_count() or 1, fit), 1)
    if jobs < 1:
        raise InputError(f"The number of jobs must be at least 1, not {jobs}.")
    return jobs
