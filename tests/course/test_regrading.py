"""Resuming, regrading and the marks that a person enters."""

import shutil
import signal
import subprocess
import sys
import time

import pytest
from course import classroom as room

from steadfit.course.grading.batch import grade
from steadfit.course.grading.marks import MarkSheet
from steadfit.course.grading.submissions import Submission, find_submissions
from steadfit.errors import InputError


def run(folder, out, solutions):
    return grade(room.NAME, folder, out, solutions=solutions, isolate=room.HAS_BUBBLEWRAP, jobs=1)


def test_an_interrupted_run_resumes(homework, solutions, tmp_path, monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)  # `make test` hides progress bars
    work = {name: room.attempt(homework, name) for name in "abc"}
    folder, out = room.hand_in(tmp_path / "in", work), tmp_path / "out"
    command = [sys.executable, "-m", "steadfit.course", "grade", room.NAME, folder, out, "--jobs=1"]
    command += ["--solutions", solutions, "--isolate", "yes" if room.HAS_BUBBLEWRAP else "no"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and len(list(out.glob("records/*.json"))) < 2:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        messages = process.communicate()[1]
    assert process.returncode == 130
    assert "0/3" in messages
    assert "again to carry on" in messages
    done = len(list(out.glob("records/*.json"))) - 1  # one is the solution's
    assert 1 <= done < 3

    outcome = run(folder, out, solutions)
    assert outcome.executed == 3 - done
    assert [one.score for one in outcome.grades] == [5, 5, 5]


def test_marks_are_merged_and_survive_a_regrade(homework, solutions, tmp_path):
    work = {name: room.attempt(homework, name, why="Outliers.") for name in ("007", "=b")}
    folder, out = room.hand_in(tmp_path / "in", work), tmp_path / "out"
    assert [one.to_mark for one in run(folder, out, solutions).grades] == [1, 1]

    # As a spreadsheet in a German locale saves it, with one automatic score overridden.
    first, second = room.read_rows(out / "marks.csv")
    first |= {"student": "7", "mark": "2,5", "comment": "-1: say why", "marker": "TA"}
    second |= {"mark": "4"}
    room.write_rows(out / "marks.csv", [first, second, override("=b", "mean", "1")], ";")
    outcome = run(folder, out, solutions)
    assert (outcome.executed, [one.score for one in outcome.grades]) == (0, [7.5, 8])
    assert "-1: say why" in (out / "feedback" / "007.html").read_text(encoding="utf-8")

    # One student resubmits, the other's file is mislaid, and the stored results are deleted.
    shutil.rmtree(out / "records")
    shutil.move(folder / "=b.ipynb", tmp_path)
    room.hand_in(folder, {"007": room.attempt(homework, "007", why="Heavy tails.")})
    (again,) = run(folder, out, solutions).grades
    assert (again.score, again.status) == (7.5, "recheck marks")
    kept = {(row["student"], row["question"]): row for row in room.read_rows(out / "marks.csv")}
    assert (kept["'=b", "why"]["mark"], kept["007", "why"]["marker"]) == ("4", "TA")
    assert kept["007", "why"]["comment"] == "'-1: say why"


def override(student, question, mark):
    return {"student": student, "question": question, "mark": mark}


def test_a_copied_row_never_marks_the_student_it_was_copied_from(homework, tmp_path):
    path = tmp_path / "marks.csv"
    found = [Submission(name, f"key{name}", "", None) for name in ("007", "7", "b")]
    room.write_rows(path, [override("b", "mean", "1") | {"key": "key007"}])
    with pytest.raises(InputError, match="line 2: the key is not that of b"):
        MarkSheet(path, homework, found)

    # Here it is the spreadsheet that has changed the name.
    room.write_rows(path, [override("7", "mean", "1") | {"key": "key007"}])
    sheet = MarkSheet(path, homework, found)
    assert [sheet.mark(one, "mean").score for one in found] == [1, None, None]


def test_a_changed_test_regrades_and_a_failing_solution_stops_the_run(homework, tmp_path):
    folder = room.hand_in(tmp_path / "in", {"a": room.attempt(homework, "a")})
    sources, out, source = tmp_path / "sources", tmp_path / "out", room.source_notebook()
    room.write_source(sources, source)
    run(folder, out, sources)
    source.cells[5].source = room.MEAN_TEST.replace("[1, 2, 3]", "[0, 2, 4]")
    source.cells[5].metadata.nbgrader.points = 6
    room.write_source(sources, source)
    (regraded,) = run(folder, out, sources).grades
    assert (regraded.score, regraded.status) == (9, "ok")

    source.cells[5].source = room.MEAN_TEST.replace("90610", "0")
    room.write_source(sources, source)
    with pytest.raises(InputError, match=r"solution itself fails(.|\n)*mean_of is 90610"):
        run(folder, out, sources)
    assert room.read_rows(out / "grades.csv")[0]["score"] == "9"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("a", "why", "5")], "line 2: the mark '5' is not a number from 0 to 4"),
        ([("a", "why", "-1")], "not a number"),
        ([("a", "why", "nan")], "not a number"),
        ([("a", "why", "3/4")], "not a number"),
        ([("a", "how", "1")], "no question 'how'"),
        ([("z", "why", "1")], "no submission is from 'z'"),
        ([("a", "why", "1"), ("A", "why", "2")], "line 3: A has a second row"),
    ],
)
def test_a_mistake_in_the_marks_is_named(rows, message, homework, tmp_path):
    room.write_rows(tmp_path / "marks.csv", [override(*row) for row in rows])
    with pytest.raises(InputError, match=message):
        MarkSheet(tmp_path / "marks.csv", homework, [Submission("a", "s1", "a.ipynb", None)])


def test_the_first_format_of_marks_stays_readable(homework, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.ipynb").write_text("damaged")
    (tmp_path / "grading").mkdir()
    (tmp_path / "grading" / "grading.json").write_text('{"format": 1, "homework": "00_means"}')
    (tmp_path / "grading" / "marks.csv").write_text(
        '"student","question","mark","out_of","comment","recheck","answer","key","version"\n'
        '"renamed","why",3,4,"Good.","","Outliers.","s87428fc52280","v00000000"\n'
    )
    room.write_source(tmp_path / "sources")
    assert run(tmp_path / "in", tmp_path / "grading", tmp_path / "sources").grades[0].score == 3


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("grades.csv", "my own sheet", "was not written by grading"),
        ("grading.json", '{"format": 1, "homework": "07_other"}', "grades for 07_other"),
        ("grading.json", '{"format": 2, "homework": "00_means"}', "newer steadfit"),
    ],
)
def test_another_folder_is_not_overwritten(name, text, message, homework, solutions, tmp_path):
    folder = room.hand_in(tmp_path / "in", {"a": room.attempt(homework, "a")})
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text(text)
    with pytest.raises(InputError, match=message):
        run(folder, tmp_path / "out", solutions)
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == [text]


def test_an_override_is_flagged_when_the_score_under_it_changes(homework, solutions, tmp_path):
    wrong = room.attempt(homework, "00456", largest_answer="largest = 0")
    folder, out = room.hand_in(tmp_path / "in", {"00456": wrong}), tmp_path / "out"
    run(folder, out, solutions)
    room.write_rows(out / "marks.csv", [override("456", "largest", "1")])
    assert [(one.score, one.status) for one in run(folder, out, solutions).grades] == [(3, "ok")]
    room.hand_in(folder, {"00456": room.attempt(homework, "00456")})
    (again,) = run(folder, out, solutions).grades
    assert (again.score, again.status) == (3, "recheck marks")


@pytest.mark.parametrize(("name", "typed"), [("00456", "456"), ("José García", "Jose Garcia")])
def test_a_copied_key_is_noticed_under_a_roughly_typed_name(homework, tmp_path, name, typed):
    students = [Submission("00123", "s1", "", None), Submission(name, "s2", "", None)]
    room.write_rows(tmp_path / "marks.csv", [override(typed, "mean", "1") | {"key": "s1"}])
    with pytest.raises(InputError, match="the key is not that of"):
        MarkSheet(tmp_path / "marks.csv", homework, students)


def test_honest_work_in_odd_places_keeps_its_marks(homework, solutions, tmp_path):
    weighted = "w = {'all': [1]}\ndef mean_of(x, w=w):\n    return w['all'][0] * sum(x) / len(x)"
    changed = room.attempt(
        homework, "changed", mean_answer=weighted, largest_answer="largest = values.max()[None]"
    )
    room.insert_after(changed, "largest", "w['all'][0] = 2\nw['all'] = None\nlargest += 1")
    moved = room.insert_after(room.attempt(homework, "moved"), "setup", room.RIGHT["mean_answer"])
    imports = room.attempt(homework, "imports", largest_answer="largest = np.max(values)")
    room.cell(imports, "mean").source += "\nimport numpy as np\nvalues = [1, 2, 3]"
    helper = room.attempt(homework, "helper", largest_answer="largest = top(values)")
    room.insert_after(
        helper,
        "mean",
        room.duplicate(helper, "mean", "def top(x):\n\n    return max(x)\nvalues = [1]"),
    )
    work = {"changed": changed, "moved": room.without(moved, "mean_answer")}
    folder = room.hand_in(tmp_path / "in", work | {"imports": imports, "helper": helper})
    assert [one.score for one in run(folder, tmp_path / "out", solutions).grades] == [5] * 4


def test_a_stray_file_does_not_merge_the_class(homework, tmp_path):
    def students(folder):
        return [one.student for one in find_submissions(folder, homework, tmp_path / "out")]

    canvas = {
        f"{name}_{n}_900{n}_work": room.attempt(homework, name) for n, name in enumerate("abc")
    }
    late = {"late": room.attempt(homework, "late")}
    room.hand_in(tmp_path / "canvas" / "submissions", canvas)
    assert students(room.hand_in(tmp_path / "canvas", late)) == ["a", "b", "c", "late"]
    room.hand_in(tmp_path / "canvas" / "later", {"a_LATE_0_9009_work": room.attempt(homework, "a")})
    assert students(tmp_path / "canvas") == ["a", "b", "c", "late"]
    room.hand_in(tmp_path / "flat" / "all", dict(zip("abc", canvas.values(), strict=True)))
    with pytest.raises(InputError, match="'all' holds the work of 3 different IDs"):
        students(room.hand_in(tmp_path / "flat", late))
    room.hand_in(tmp_path / "lone" / "ab123", {room.NAME: late["late"]})
    assert students(tmp_path / "lone") == ["ab123"]


def test_names_that_differ_only_by_an_accent_keep_their_own_keys(homework, tmp_path):
    students = [Submission("José", "s1", "", None), Submission("Jose", "s2", "", None)]
    room.write_rows(tmp_path / "marks.csv", [override("Jose", "mean", "1") | {"key": "s1"}])
    with pytest.raises(InputError, match="the key is not that of"):
        MarkSheet(tmp_path / "marks.csv", homework, students)
