"""Student versions in the checkout, and the folder that is handed out."""

from collections.abc import Sequence
from pathlib import Path

import nbformat

from steadfit.course.delivery import MANIFEST, deliver
from steadfit.course.files import replace_file, write_beside
from steadfit.course.grading import STAMP
from steadfit.course.source import Homework, content_digest, homework_names, load_homework
from steadfit.errors import InputError

# Only what is named here is handed out. The tests are not: they quote the solutions.
HANDED_OUT = (
    "CHANGELOG.md",
    "LICENSE",
    "Makefile",
    "README.md",
    "constraints.txt",
    "environment.yml",
    "pyproject.toml",
    "docs/**/*",
    "homework/README.md",
    "homework/targets.mk",
    "lectures/**/*",
    "src/**/*",
)


def regenerate(solutions: Path, folder: Path) -> list[str]:
    """Write the student versions, and say which were kept because someone has worked in them."""
    notes = []
    for name in homework_names(solutions):
        homework = load_homework(solutions, name)
        path = folder / f"{name}.ipynb"
        stamp, content = _digests(path)
        if stamp == content:
            replace_file(path, _serialised(homework))
        elif stamp == homework.student_version.metadata.steadfit.digest:
            notes.append(f"Kept {path}, which has been edited. Its source has not changed.")
        else:
            notes.append(write_beside(path, _serialised(homework)))
    return notes


def stale(solutions: Path, folder: Path) -> list[Path]:
    """The notebooks in `folder` that are not exactly what the sources give, or are missing."""
    expected = {
        folder / f"{name}.ipynb": load_homework(solutions, name).student_version
        for name in homework_names(solutions)
    }
    return [
        path
        for path in sorted({*expected, *folder.glob("*.ipynb")})
        if not path.exists() or nbformat.read(path, as_version=4) != expected.get(path)
    ]


def release(root: Path, solutions: Path, folder: Path, names: Sequence[str] = ()) -> list[str]:
    """Write the course for students: library, lectures and blank homework (all, or `names`)."""
    if folder.exists() and any(folder.iterdir()) and not (folder / MANIFEST).exists():
        raise InputError(f"{folder} holds other files, which would be handed out too.")
    files = {
        path.relative_to(root).as_posix(): path.read_bytes()
        for pattern in HANDED_OUT
        for path in root.glob(pattern)
        if path.is_file() and not any(map(_is_litter, path.relative_to(root).parts))
    }
    for name in names or homework_names(solutions):
        files[f"homework/{name}.ipynb"] = _serialised(load_homework(solutions, name))
    for name, contents in files.items():
        _require_nothing_private(name, contents)
    for path in (*folder.rglob("*.ipynb"), *folder.rglob(STAMP)):
        _require_nothing_private(str(path), path.read_bytes())
    return deliver(files, folder)


def _require_nothing_private(name: str, contents: bytes) -> None:
    if name.endswith(".ipynb") and (b"BEGIN SOLUTION" in contents or b"BEGIN HIDDEN" in contents):
        raise InputError(f"{name} holds solutions or hidden tests. Move it before a release.")
    if Path(name).name == STAMP:
        raise InputError(f"{Path(name).parent} holds grades. Move it before a release.")


def _is_litter(name: str) -> bool:
    return name.startswith((".", "_build", "__pycache__")) or name.endswith(".egg-info")


def _serialised(homework: Homework) -> bytes:
    return (nbformat.writes(homework.student_version) + "\n").encode()


def _digests(path: Path) -> tuple[str | None, str | None]:
    """A student version's digest when it was generated, and now. Equal if no work is in it."""
    if not path.exists():
        return None, None
    try:
        notebook = nbformat.read(path, as_version=4)
    except (ValueError, nbformat.ValidationError):
        return None, "unreadable"
    return notebook.metadata.get("steadfit", {}).get("digest"), content_digest(notebook)
