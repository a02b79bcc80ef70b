"""What grading writes: grades.csv, feedback, the class summary and the answers to mark."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from steadfit.course.files import replace_file
from steadfit.course.grading.grades import Grade
from steadfit.course.grading.markup import cell_html, code_styles
from steadfit.course.grading.notebooks import read_cell
from steadfit.course.grading.spreadsheets import write_table
from steadfit.course.source import Homework, Part, Role

_LONGEST_FILE_NAME = 50
_FAILURES_SHOWN = 3
_PAGES = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
_PAGES.filters.update(cell_html=cell_html, g="{:g}".format)
_PAGES.globals.update(code_styles=code_styles)


def write_reports(out: Path, homework: Homework, grades: Sequence[Grade]) -> None:
    """Write everything but marks.csv."""
    pages = _feedback_names(grades)
    rows = [_row(grade, page) for grade, page in zip(grades, pages, strict=True)]
    write_table(out / "grades.csv", list(rows[0]), rows)
    for grade, page in zip(grades, pages, strict=True):
        # This page gets the homework's name and nothing else of it, so it cannot show a secret.
        _render(out / page, "feedback.html", {"name": homework.name, "grade": grade})
    summary = {
        "name": homework.name,
        "students": list(zip(grades, pages, strict=True)),
        "questions": [_statistics(part, grades) for part in homework.questions],
    }
    _render(out / "summary.html", "summary.html", summary)
    written = [
        {"name": part.name, "prompt": read_cell(prompt.public), "model": read_cell(part.secret)}
        for prompt, part in zip(homework.parts, homework.parts[1:], strict=False)
        if part.role is Role.WRITTEN
    ]
    marking = {"name": homework.name, "questions": written, "grades": grades}
    _render(out / "marking.html", "marking.html", marking)


def _row(grade: Grade, page: str) -> dict[str, str | float]:
    return {
        "student": grade.submission.student,
        "score": grade.score,
        "max_score": grade.max_score,
        "status": grade.status,
        **{name: "" if item.score is None else item.score for name, item in grade.items.items()},
        "to_mark": grade.to_mark,
        "student_id": grade.student_id,
        "details": " ".join(grade.problems.values()),
        "feedback": page,
    }


def _feedback_names(grades: Sequence[Grade]) -> list[str]:
    """File names that are safe everywhere, and differ even where case is ignored."""
    words = (re.sub(r"[^\w-]+", "_", one.submission.student) for one in grades)
    names = [word[:_LONGEST_FILE_NAME].strip("_-") for word in words]
    uses = Counter(name.casefold() for name in names)
    return [
        f"feedback/{name}.html"
        if name and uses[name.casefold()] == 1
        else f"feedback/{name}_{grade.submission.key}.html"
        for name, grade in zip(names, grades, strict=True)
    ]


def _statistics(part: Part, grades: Sequence[Grade]) -> dict[str, Any]:
    ran = [grade for grade in grades if grade.record.cells]
    scores = [score for grade in ran if (score := grade.items[part.name].score) is not None]
    verdicts = [grade.record.verdicts.get(part.name) for grade in ran]
    failures = [one.private or one.reason for one in verdicts if one and one.score < part.points]
    # Each student has their own numbers, so failures are grouped without them.
    kinds = defaultdict(list)
    for text in failures:
        kinds[re.sub(r"(?<!\w)-?\d[\d.e+-]*", "", text)].append(text)
    commonest = sorted(kinds.values(), key=len, reverse=True)[:_FAILURES_SHOWN]
    return {
        "name": part.name,
        "points": part.points,
        "mean": fmean(scores) if scores else None,
        "full": scores.count(part.points),
        "zero": scores.count(0),
        "unmarked": len(ran) - len(scores),
        "failures": [(texts[0], len(texts)) for texts in commonest],
    }


def _render(path: Path, template: str, values: dict[str, Any]) -> None:
    replace_file(path, _PAGES.get_template(template).render(values).encode())
