"""Student versions, releases and updates."""

import nbformat
import pytest
from course import classroom as room

from steadfit.course.__main__ import main
from steadfit.course.delivery import deliver, update
from steadfit.course.release import regenerate, release, stale
from steadfit.course.source import load_homework
from steadfit.errors import InputError


def changed_source(folder):
    source = room.source_notebook()
    source.cells[0].source = "# Means, revised"
    room.write_source(folder, source)


def test_the_student_version_holds_no_secret(tmp_path):
    source = room.source_notebook()
    source.cells[7].outputs = [nbformat.v4.new_output("stream", text="secret_output")]
    source.cells[7].metadata.note = source.metadata.note = "secret_metadata"
    source.cells[10].attachments = {"a.png": {"image/png": "secret_picture"}}
    text = nbformat.writes(room.write_source(tmp_path, source).student_version)
    assert not [secret for secret in (*room.SECRETS, "example") if secret in text]
    assert "check.between" in text


@pytest.mark.parametrize(
    ("index", "source", "message"),
    [
        (5, room.MEAN_TEST.replace("HIDDEN TESTS", "HIDDEN TEST"), "misspelt"),
        (5, room.MEAN_TEST.replace("HIDDEN TESTS", "hidden tests"), "misspelt"),
        (5, room.MEAN_TEST.replace("### END HIDDEN TESTS", ""), "No end hidden tests"),
        (2, room.LARGEST, "non-solution cell"),
        (6, "Try `largest = sorted(values, reverse=True)[0]`.", "gives away.*largest_answer"),
        (9, room.MODEL_ANSWER, "gives away.*why"),
        (1, "name = 'example'", "STUDENT_ID"),
    ],
)
def test_a_source_that_would_leak_or_not_grade_is_refused(index, source, message, tmp_path):
    notebook = room.source_notebook()
    notebook.cells[index].source = source
    with pytest.raises(InputError, match=message):
        room.write_source(tmp_path, notebook)


def test_a_misspelt_homework(homework, solutions):
    with pytest.raises(InputError, match="Did you mean '00_means'"):
        load_homework(solutions, "00_mean")


def test_regenerating_replaces_a_blank_notebook_and_keeps_work(tmp_path):
    sources, path = tmp_path / "solutions", tmp_path / f"{room.NAME}.ipynb"
    homework = room.write_source(sources)
    assert stale(sources, tmp_path) == [path]
    regenerate(sources, tmp_path)
    assert stale(sources, tmp_path) == []
    changed_source(sources)
    assert stale(sources, tmp_path) == [path]
    assert regenerate(sources, tmp_path) == []
    assert "revised" in path.read_text()

    for work in (nbformat.writes(room.attempt(homework, "a")), "<<<<<<< a merge conflict"):
        path.write_text(work)
        assert "Kept" in regenerate(sources, tmp_path)[0]
        assert path.read_text() == work
        assert "revised" in (tmp_path / f"{room.NAME}.new.ipynb").read_text()


def test_an_update_never_overwrites_work(tmp_path):
    student, newer = tmp_path / "student", tmp_path / "newer"
    deliver(dict.fromkeys(["blank", "worked", "steady", "gone", "gone_worked"], b"1"), student)
    for name in ("worked", "steady", "gone_worked", "worked.new", "clash"):
        (student / name).write_bytes(b"mine")
    deliver({"blank": b"2", "worked": b"2", "steady": b"1", "clash": b"2", "a/b": b"2"}, newer)
    assert len(update(student, newer)) == 2
    assert update(student, newer) == []
    files = {path.name: path.read_bytes() for path in student.rglob("*") if path.is_file()}
    del files["release.json"]
    assert files == {
        **dict.fromkeys(["worked", "steady", "gone_worked", "worked.new", "clash"], b"mine"),
        **dict.fromkeys(["blank", "worked.new2", "clash.new", "b"], b"2"),
    }


def test_an_update_stays_inside_the_course(tmp_path):
    (tmp_path / "release.json").write_text('{"format": 1, "files": {"../outside": ""}}')
    with pytest.raises(InputError, match="outside the course"):
        update(tmp_path / "student", tmp_path)


def test_a_release_refuses_a_stray_solution_and_a_folder_in_use(tmp_path):
    root = tmp_path / "course"
    room.write_source(root / "solutions")
    with pytest.raises(InputError, match="holds other files"):
        release(root, root / "solutions", root)
    room.write_source(root / "lectures")
    with pytest.raises(InputError, match=r"lectures/00_means\.ipynb holds solutions"):
        release(root, root / "solutions", tmp_path / "release")
    assert not (tmp_path / "release").exists()


def test_the_command_line_reports_an_error_in_a_line(tmp_path, capsys):
    assert main(["generate", "--solutions", str(tmp_path)]) == 1
    assert "holds no source notebooks" in capsys.readouterr().err


def test_a_release_holds_no_private_notes_or_grades(tmp_path):
    root, folder = tmp_path / "course", tmp_path / "release"
    room.write_source(root / "solutions")
    for name in ("constraints.txt", "roster.txt"):
        (root / name).write_text(name)
    release(root, root / "solutions", folder)
    assert [path.name for path in folder.glob("*.txt")] == ["constraints.txt"]
    (root / "docs/marked").mkdir(parents=True)
    (root / "docs/marked/grading.json").write_text("{}")
    with pytest.raises(InputError, match="docs/marked holds grades"):
        release(root, root / "solutions", folder)
