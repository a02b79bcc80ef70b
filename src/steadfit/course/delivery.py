"""Putting a release into a folder without overwriting what anyone has done there.

Students run this, so it needs nothing from the `instructor` extra.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from steadfit.course.files import replace_file, write_beside
from steadfit.errors import InputError

MANIFEST = "release.json"


def deliver(files: Mapping[str, bytes], folder: Path) -> list[str]:
    """Bring a folder up to date with `files`, and say which were kept because they were edited.

    The manifest holds each file's digest as delivered. Only a file that still has that digest is
    replaced or, if the release no longer has it, removed.
    """
    before = _manifest(folder) if (folder / MANIFEST).exists() else {}
    after = {name: _digest(contents) for name, contents in files.items()}
    notes = []
    for name in sorted(before.keys() | after.keys()):
        path = folder / name
        current = _digest(path.read_bytes()) if path.exists() else None
        untouched = current in (None, before.get(name), after.get(name))
        if untouched and name in files:
            replace_file(path, files[name])
        elif untouched:
            path.unlink(missing_ok=True)
        elif name in files and before.get(name) != after[name]:
            notes.append(write_beside(path, files[name]))
    manifest = json.dumps({"format": 1, "files": after}, indent=1, sort_keys=True)
    replace_file(folder / MANIFEST, manifest.encode())
    return notes


def update(folder: Path, release: Path) -> list[str]:
    """Bring a student's copy of the course up to date with a newer release."""
    if not (release / MANIFEST).is_file():
        raise InputError(f"{release} is not a release of the course: it has no {MANIFEST}.")
    return deliver({name: (release / name).read_bytes() for name in _manifest(release)}, folder)


def _manifest(folder: Path) -> dict[str, str]:
    path = folder / MANIFEST
    try:
        files = dict(json.loads(path.read_bytes())["files"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if outside := [name for name in files if Path(name).anchor or ".." in Path(name).parts]:
        raise InputError(f"{path} names a file outside the course: {outside[0]}")
    return files


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()
