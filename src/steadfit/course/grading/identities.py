"""Deciding which ID, and so which data, each submission is graded with."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from steadfit.course.grading.notebooks import declared_id
from steadfit.course.grading.spreadsheets import read_table, unpadded
from steadfit.course.grading.submissions import Submission
from steadfit.course.identity import canonical
from steadfit.errors import InputError


def read_roster(path: Path) -> dict[str, str]:
    """Each student's ID, by their canonical name."""
    roster: dict[str, str] = {}
    for line, row in read_table(path, ("student", "id")).items():
        if not row["student"] or not row["id"]:
            raise InputError(f"{path}, line {line}: a student and an id are both needed.")
        if roster.setdefault(canonical(row["student"]), row["id"]) != row["id"]:
            raise InputError(f"{path}, line {line}: {row['student']} has two different IDs.")
    if not roster:
        raise InputError(f"{path} lists no students.")
    return roster


def assign_ids(submissions: Sequence[Submission], roster: Mapping[str, str]) -> dict[str, str]:
    """The ID for each submission that can be run, by its key. Doubts go in its `problems`.

    A student's own code gives right answers under any ID. Only numbers copied from someone else
    are lost when the ID is corrected.
    """
    typed = {one.key: declared_id(one.notebook) for one in submissions if one.notebook}
    runnable = [one for one in submissions if one.key in typed]
    owners = {canonical(one.student): canonical(one.student) for one in submissions}
    owners |= {canonical(student_id): name for name, student_id in roster.items()}
    ids = {one.key: _choose(one, typed[one.key], roster, owners) for one in runnable}

    users = Counter(map(canonical, ids.values()))
    named_by_id = sum(canonical(one.student) == canonical(typed[one.key]) for one in runnable)
    for one in runnable:
        chosen, name = ids[one.key], canonical(one.student)
        if roster and name not in roster:
            one.problems["not in roster"] = "The roster does not have this name."
        if users[canonical(chosen)] > 1 and owners.get(canonical(chosen)) != name:
            one.problems["shared ID"] = f"Another submission uses the ID {chosen!r} too."
        elif not roster and canonical(chosen) != name and 2 * named_by_id > len(runnable):
            one.problems["unexpected ID"] = f"The ID {chosen!r} is not the name of the file."
    return ids


def _choose(
    submission: Submission, typed: str, roster: Mapping[str, str], owners: Mapping[str, str]
) -> str:
    name = canonical(submission.student)
    own = roster.get(name, submission.student)
    instead = f"It was graded on the data for {own!r}."
    if not canonical(typed):
        submission.problems["no ID"] = f"The notebook does not set STUDENT_ID. {instead}"
    elif owners.get(canonical(typed), name) != name:
        submission.problems["classmate's ID"] = f"The ID {typed!r} is a classmate's. {instead}"
    elif name in roster and canonical(own) not in (canonical(typed), unpadded(canonical(typed))):
        submission.problems["wrong ID"] = f"The ID {typed!r} is not the roster's. {instead}"
    else:
        return typed
    return own
