"""Finding each student's notebook in a folder, or in a zip from Canvas or Moodle.

Files are only ever read, and nothing is unpacked to disk.
"""

import hashlib
import re
import unicodedata
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from steadfit.course.grading.assembly import is_copy_of
from steadfit.course.grading.notebooks import Notebook, declared_id, read_notebook, well_formed
from steadfit.course.source import Homework
from steadfit.errors import InputError

LARGEST_FILE = 100_000_000
_MOODLE = re.compile(r"(?P<name>.+?)_(?P<number>\d+)_assignsubmission_")
# After the student, Canvas writes an upload's number and name, or the kind of a typed entry.
_CANVAS_ENTRY = r"_(?:(?P<upload>\d{3,})_.+|(?:text|link)\.html)"
_CANVAS = re.compile(r"(?P<name>[^A-Z ]*?)_(?:(?i:late)_)?(?P<number>\d+)" + _CANVAS_ENTRY)
_CANVAS_ANONYMOUS = re.compile(r"(?:LATE_)?(?P<name>anon_(?P<number>[^\W_]+))" + _CANVAS_ENTRY)
_LITTER = re.compile(r"\..*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini")


@dataclass
class Submission:
    """What one student handed in. `problems` maps a short status to the sentence behind it."""

    student: str
    key: str  # names the student's record and marks; the same in every run
    file: str
    notebook: Notebook | None  # None if there is nothing to run
    problems: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _File:
    path: PurePosixPath
    age: tuple[float, ...]
    open: Callable[[], IO[bytes]]


def find_submissions(place: Path, homework: Homework, out: Path) -> list[Submission]:
    """One submission for each student, in the order of their names."""
    with _files(place, out) as files:
        files = [file for file in files if not any(map(_LITTER.fullmatch, file.path.parts))]
        if not files:
            raise InputError(f"{place} holds no submissions.")
        by_student = _group(files, homework.name)
        namesakes = Counter(name for name, _ in by_student)
        submissions = []
        for (name, number), own in sorted(by_student.items()):
            student = f"{name} ({number})" if namesakes[name] > 1 and number else name
            key = hashlib.sha256(f"{name}\n{number}".encode()).hexdigest()[:12]
            submissions.append(_choose(student, f"s{key}", own, homework, bool(number)))
    return sorted(submissions, key=lambda submission: submission.student.casefold())


@contextmanager
def _files(place: Path, out: Path) -> Iterator[list[_File]]:
    if place.is_dir():
        yield [
            _File(
                PurePosixPath(path.relative_to(place)),
                (path.lstat().st_mtime,),
                partial(_open_plain_file, path),
            )
            for path in sorted(place.rglob("*"))
            if not path.is_dir() and not path.parent.resolve().is_relative_to(out.resolve())
        ]
        return
    if not place.exists():
        raise InputError(f"{place} does not exist.")
    try:
        archive = zipfile.ZipFile(place, metadata_encoding="utf-8")
    except zipfile.BadZipFile:
        raise InputError(f"{place} is neither a folder nor an intact zip file.") from None
    except UnicodeDecodeError:
        raise InputError(f"The names in {place} are not UTF-8. Unzip it first.") from None
    with archive:
        yield [
            _File(PurePosixPath(member.filename), member.date_time, partial(archive.open, member))
            for member in archive.infolist()
            if not member.is_dir()
        ]


def _open_plain_file(path: Path) -> IO[bytes]:
    # A link, unpacked from a student's archive, could point at the solutions.
    if path.is_symlink() or not path.is_file():
        raise InputError("it is a link or a device, not a file")
    return path.open("rb")


def _group(files: list[_File], homework: str) -> dict[tuple[str, str], list[_File]]:
    """Each student's files, oldest first, by their name and their number in Canvas or Moodle."""
    depth = 0
    while _is_wrapper(files, depth):
        depth += 1
    if depth and [file.path.stem for file in files if file.path.suffix == ".ipynb"] == [homework]:
        depth -= 1  # The first student's own folder is no wrapper.
    inside: dict[str, set[str]] = defaultdict(set)
    for file in files:
        if len(parts := file.path.parts[depth:]) > 1 and not _owner(parts)[1]:
            inside[parts[0]] |= {_owner(parts[1:])[1]} - {""}
    # A folder is no student's if it holds the uploads of several, or of one who is known.
    known = {_owner(file.path.parts[depth:])[1] for file in files} - {""}
    known.update(*(numbers for numbers in inside.values() if len(numbers) > 1))
    downloads = {folder for folder, numbers in inside.items() if numbers & known}
    groups = defaultdict(list)
    for file in files:
        parts = file.path.parts[depth:]
        name, number, upload = _owner(parts[parts[0] in downloads :])
        groups[name, number].append((upload, file))
    return {
        student: [file for _, file in sorted(own, key=lambda pair: (pair[0], pair[1].age))]
        for student, own in groups.items()
    }


def _owner(parts: tuple[str, ...]) -> tuple[str, str, int]:
    """From the first part of a path: the student's name and number, and that of the upload."""
    first = well_formed(unicodedata.normalize("NFC", parts[0]))
    match = _MOODLE.match(first) or _CANVAS_ANONYMOUS.fullmatch(first) or _CANVAS.fullmatch(first)
    if match is None:
        return (first if parts[1:] else PurePosixPath(first).stem).strip() or first, "", 0
    name, upload = match["name"] or match["number"], match.groupdict().get("upload")
    return name.strip() or first, match["number"], int(upload or 0)


def _is_wrapper(files: list[_File], depth: int) -> bool:
    """Whether one folder holds everything at this depth, as when a folder has been zipped."""
    folders = {file.path.parent.parts[depth : depth + 1] for file in files}
    return len(folders) == 1 and any(folder and not _MOODLE.match(folder[0]) for folder in folders)


def _choose(
    student: str, key: str, files: list[_File], homework: Homework, numbered: bool
) -> Submission:
    """The newest of a student's files that is this homework, or else the nearest miss."""
    notebooks = [file for file in files if file.path.suffix.lower() == ".ipynb"]
    tried = [_read(student, key, file, homework) for file in notebooks or files]
    ids = {declared_id(one.notebook).casefold() for one in tried if one.notebook} - {""}
    if len(ids) > 2 and not numbered:
        raise InputError(
            f"The folder {student!r} holds the work of {len(ids)} different IDs, but would be "
            "graded as one student. Put all the submissions side by side in one folder."
        )
    chosen = ([one for one in tried if one.notebook] or tried)[-1]
    if len(notebooks) > 1 and chosen.notebook:
        chosen.problems["several files"] = (
            f"Of {len(notebooks)} notebooks, {chosen.file} was graded: "
            "the newest readable copy of this homework."
        )
    return chosen


def _read(student: str, key: str, file: _File, homework: Homework) -> Submission:
    name = well_formed(file.path.name)
    try:
        with file.open() as stream:
            contents = stream.read(LARGEST_FILE + 1)
        if len(contents) > LARGEST_FILE:
            raise InputError(f"it is larger than {LARGEST_FILE // 10**6} MB")
        notebook = read_notebook(contents)
    except (InputError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        if file.path.suffix.lower() == ".ipynb":
            problem = {"damaged file": f"{name} was not graded: {error}."}
        else:
            problem = {"not a notebook": f"{name} was not graded. Hand in the .ipynb file."}
        return Submission(student, key, name, None, problem)
    if not is_copy_of(homework, notebook):
        other = f"{notebook.homework}, not" if notebook.homework else "not a copy of"
        problem = {"wrong homework": f"{name} is {other} {homework.name}."}
        return Submission(student, key, name, None, problem)
    return Submission(student, key, name, notebook)
