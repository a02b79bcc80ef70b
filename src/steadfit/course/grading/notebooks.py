"""Reading a submitted notebook, of which nothing but the typed text and pictures is believed."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from steadfit.errors import InputError

MOST_CELLS = 2000
PICTURES = ("image/png", "image/jpeg", "image/gif", "image/svg+xml")
_DECLARATION = re.compile(
    r"""^STUDENT_ID *(?:: *\w+ *)?= *(?:"([^"\n]*)"|'([^'\n]*)'|(\d+))""", re.MULTILINE
)


@dataclass
class Cell:
    """A cell, reduced to what grading and feedback need."""

    kind: str  # "code", "markdown" or "raw"
    source: str
    name: str = ""  # of the homework's cell that this is, or a copy of; empty for a student's own
    digest: str = ""  # of its source when it was handed out
    attachments: dict[str, str] = field(default_factory=dict)  # file name to data URL
    outputs: list[tuple[str, str]] = field(default_factory=list)  # "text", "error" or "picture"


@dataclass(frozen=True)
class Notebook:
    """A submitted notebook."""

    homework: str  # which one it says it is; empty if it does not say
    cells: list[Cell]


def read_notebook(contents: bytes) -> Notebook:
    """Parse a notebook. Metadata that another editor has mangled or dropped does no harm."""
    try:
        document = json.loads(contents)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not a readable notebook ({error})") from None
    cells = _get(document, "cells")
    if not isinstance(cells, list):
        raise InputError("it is not a notebook, for it has no list of cells")
    if len(cells) > MOST_CELLS:
        raise InputError(f"it has {len(cells)} cells, and the limit is {MOST_CELLS}")
    homework = _text(_get(document, "metadata", "steadfit", "homework"))
    return Notebook(homework, [read_cell(cell) for cell in cells])


def read_cell(cell: Any) -> Cell:
    """A cell from its JSON form, without its outputs."""
    attachments = _get(cell, "attachments")
    bundles = attachments.items() if isinstance(attachments, dict) else ()
    return Cell(
        kind=_text(_get(cell, "cell_type")),
        source=_text(_get(cell, "source")).replace("\r\n", "\n"),
        name=_text(_get(cell, "metadata", "nbgrader", "grade_id") or _get(cell, "id")),
        digest=_text(_get(cell, "metadata", "steadfit", "digest")),
        attachments={_text(name): url for name, bundle in bundles if (url := picture_url(bundle))},
    )


def picture_url(bundle: Any) -> str:
    """The picture in a bundle of MIME types as a data URL, or nothing."""
    for kind in PICTURES:
        encoded = "".join(_text(_get(bundle, kind)).split())
        if re.fullmatch(r"[A-Za-z0-9+/=]+", encoded):
            return f"data:{kind};base64,{encoded}"
    return ""


def well_formed(text: str) -> str:
    """Text that can be written. JSON and file names may hold half a surrogate pair."""
    return text.encode(errors="replace").decode()


def _get(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _text(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    return well_formed("".join(line for line in lines if isinstance(line, str)))


def declared_id(notebook: Notebook) -> str:
    """The last ID typed in a notebook. It is read, never run."""
    found = [
        "".join(match).strip()
        for cell in notebook.cells
        if cell.kind == "code"
        for match in _DECLARATION.findall(cell.source)
    ]
    return next((typed for typed in reversed(found) if typed), "")
