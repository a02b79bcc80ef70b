"""Writing files so that an interruption leaves either the old contents or the new."""

from pathlib import Path

from steadfit.io.atomic import replacing


def replace_file(path: Path, contents: bytes) -> None:
    """Write a file in one step, and leave alone one that already holds these contents."""
    if path.is_file() and path.read_bytes() == contents:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(contents)


def write_beside(path: Path, contents: bytes) -> str:
    """Write a new version next to an edited file, under a name that holds no work, and say so."""
    beside, number = path.with_name(f"{path.stem}.new{path.suffix}"), 1
    while beside.exists() and beside.read_bytes() != contents:
        number += 1
        beside = path.with_name(f"{path.stem}.new{number}{path.suffix}")
    replace_file(beside, contents)
    return f"Kept {path}, which has been edited. The new version is {beside.name}."
