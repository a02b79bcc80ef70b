"""Writing a file so that it is either complete or untouched."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from steadfit.errors import InputError


def check_destination(path: str | os.PathLike[str]) -> Path:
    """The file that `path` stands for, after links. Refuses a place that cannot hold a file."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it is a folder or a device, not a file.")
    # A rename would replace a file that its owner has made read-only to keep it.
    for place in (target.parent, target):
        if place.exists() and not os.access(place, os.W_OK):
            raise InputError(f"Cannot write {path}: {place} is read-only.")
    return target


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path of the same name, which replaces `path` if the block succeeds."""
    target = check_destination(path)
    # A folder beside the target keeps the rename on one file system, and the usual permissions.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".steadfit-") as folder:
        draft = Path(folder) / Path(path).name
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
