"""Rebuilding a submission from the official cells and the student's own.

The result has every cell of the homework once, in the official order, with the student's extra
cells where they put them. So no edit, copy, move or deletion changes what is tested.
"""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from itertools import pairwise

from steadfit.course.grading.notebooks import Cell, Notebook, read_cell
from steadfit.course.source import Homework, Part, Role, text_digest

_LOCKED = (Role.TEXT, Role.GIVEN, Role.TEST)
_DEFINITION = re.compile(r"(?m)^(?:import |from |def |class |@).*(?:\n+[ \t)].*)*")
_REPAIRS = {
    "edited cells": "Changes to cells that were not yours to change were undone",
    "deleted cells": "Missing cells were put back",
    "duplicated cells": "Some cells were there more than once",
    "retyped cells": "Cells were turned back into their original type",
}


@dataclass
class Assembly:
    """The notebook to run. Only the official cells have names."""

    cells: list[Cell] = field(default_factory=list)
    written: dict[str, list[int]] = field(default_factory=dict)  # the cells of each written answer
    problems: dict[str, str] = field(default_factory=dict)


def is_copy_of(homework: Homework, notebook: Notebook) -> bool:
    """Whether a notebook is this homework: by its own word, or else by its text."""
    if notebook.homework:
        return notebook.homework == homework.name
    sources = {cell.source.strip() for cell in notebook.cells}
    given = [part for part in homework.parts if part.role in _LOCKED]
    return 3 * sum(_is_official(part, sources) for part in given) > len(given)


def assemble(homework: Homework, notebook: Notebook) -> Assembly:
    """Merge a submission with the homework, and note what had to be repaired."""
    parts = {part.name: part for part in homework.parts}
    repairs: dict[str, list[str]] = defaultdict(list)
    cells = _recognise(notebook.cells, parts)
    copies = Counter(cell.name for cell in cells)
    for part in homework.parts:
        if part.role is not Role.TEXT and copies[part.name] != 1:
            repairs["duplicated cells" if copies[part.name] else "deleted cells"].append(part.name)
    cells = _without_spare_copies(_with_own_types(cells, parts, repairs), parts)
    anchors, extras = _align(cells, parts)

    assembly = Assembly(cells=extras[""])
    for part in homework.parts:
        assembly.cells += _restore(part, anchors.get(part.name), repairs)
        assembly.cells += extras[part.name]
    for before, cell in pairwise(assembly.cells):
        is_blank = cell.name and parts[cell.name].role is Role.ANSWER and not _is_work(cell, parts)
        if is_blank and not before.name:
            cell.source = ""  # its stub would redefine a function written in the cell above
    assembly.written = _written_answers(assembly.cells, parts)
    if not any(_is_work(cell, parts) for cell in assembly.cells):
        assembly.problems["blank"] = "No question has been answered."
    for status, names in repairs.items():
        assembly.problems[status] = f"{_REPAIRS[status]}: {', '.join(dict.fromkeys(names))}."
    return assembly


def _is_official(part: Part, sources: set[str]) -> bool:
    return part.public.source.strip() in sources or part.secret.source.strip() in sources


def _is_work(cell: Cell, parts: dict[str, Part]) -> bool:
    if not cell.name:
        return True
    part = parts[cell.name]
    is_answer = part.role in (Role.ANSWER, Role.WRITTEN)
    return is_answer and cell.source.strip() not in ("", part.public.source.strip())


def _recognise(cells: list[Cell], parts: dict[str, Part]) -> list[Cell]:
    """Name each cell by its metadata or, where that is lost, by its text."""
    sources = Counter(part.public.source.strip() for part in parts.values())
    by_source = {
        source.strip(): part.name
        for part in parts.values()
        for source in (part.public.source, part.secret.source)
        if sources[source.strip()] <= 1 and (part.role in _LOCKED or source == part.public.source)
    }
    stubs = {source for source, count in sources.items() if count > 1}
    named = [
        replace(cell, name=cell.name if cell.name in parts else by_source.get(text, ""))
        for cell in cells
        for text in [cell.source.strip()]
    ]
    return [cell for cell in named if cell.name or cell.source.strip() not in {"", *stubs}]


def _with_own_types(
    cells: list[Cell], parts: dict[str, Part], repairs: dict[str, list[str]]
) -> list[Cell]:
    intact = {
        cell.name
        for cell in cells
        if cell.name and cell.kind == parts[cell.name].public.cell_type and _is_work(cell, parts)
    }
    restored = []
    for cell in cells:
        part = parts.get(cell.name)
        if part and cell.kind != part.public.cell_type:
            if part.role is Role.ANSWER and cell.name in intact:
                cell = replace(cell, name="")  # an earlier attempt, put aside as text
            else:
                repairs["retyped cells"].append(cell.name)
                cell = replace(cell, kind=part.public.cell_type)
        restored.append(cell)
    return restored


def _without_spare_copies(cells: list[Cell], parts: dict[str, Part]) -> list[Cell]:
    """Drop the copies that hold nothing of the student's."""
    answered = {cell.name for cell in cells if _is_work(cell, parts)}
    last = {cell.name: cell for cell in cells}
    seen = set()
    kept = []
    for cell in cells:
        if not cell.name:
            spare = False
        elif parts[cell.name].role is Role.TEST:
            # The last run of a check is the one they believed.
            spare = cell is not last[cell.name] and not _was_edited(parts[cell.name], cell)
        elif cell.name in answered:
            spare = not _is_work(cell, parts)
        else:
            spare = cell.name in seen and not _was_edited(parts[cell.name], cell)
        if not spare:
            kept.append(cell)
        seen.add(cell.name)
    return kept


def _align(
    cells: list[Cell], parts: dict[str, Part]
) -> tuple[dict[str, Cell], dict[str, list[Cell]]]:
    """The student's copy of each official cell, and the extra cells that follow each."""
    named = [index for index, cell in enumerate(cells) if cell.name]
    matcher = SequenceMatcher(None, [cells[i].name for i in named], list(parts), autojunk=False)
    in_order = {
        named[block.a + step]
        for block in matcher.get_matching_blocks()
        for step in range(block.size)
    }
    anchors = {cells[index].name: cells[index] for index in in_order}
    extras: dict[str, list[Cell]] = defaultdict(list)
    previous = ""
    for index, cell in enumerate(cells):
        if index in in_order:
            previous = cell.name
        elif cell.name and cell.name not in anchors:
            anchors[cell.name] = cell  # moved
        elif cell.name and parts[cell.name].role is Role.WRITTEN:
            if cell.source != anchors[cell.name].source:
                extras[cell.name].append(replace(cell, name=""))
        elif not cell.name or _is_work(cell, parts) or _was_edited(parts[cell.name], cell):
            extras[previous] += _own_part(parts.get(cell.name), cell)
    return anchors, extras


def _restore(part: Part, submitted: Cell | None, repairs: dict[str, list[str]]) -> list[Cell]:
    official = read_cell(part.public)
    if submitted is None:
        # A stub would redefine a function that the student has written elsewhere.
        return [replace(official, source="") if part.role is Role.ANSWER else official]
    if part.role not in _LOCKED:
        return [submitted]
    if not _was_edited(part, submitted):
        return [official]
    repairs["edited cells"].append(part.name)
    # The edit may be an import that later answers need, or an answer typed into the question.
    own = _own_part(part, submitted)
    return [official, *own] if part.role is Role.TEXT else [*own, official]


def _own_part(part: Part | None, cell: Cell) -> list[Cell]:
    """A cell as the student's own. Of a check, only imports and definitions are no scratch work."""
    source = cell.source
    if part is not None and part.role is Role.TEST:
        source = "\n".join(_DEFINITION.findall(source))
    return [replace(cell, name="", source=source)] if source else []


def _was_edited(part: Part, cell: Cell) -> bool:
    """Whether the student changed a cell, rather than the instructor since handing it out."""
    return not _is_official(part, {cell.source.strip()}) and text_digest(cell.source) != cell.digest


def _written_answers(cells: list[Cell], parts: dict[str, Part]) -> dict[str, list[int]]:
    """A written answer is its cell, with the student's own cells on either side."""
    official = [-1, *(index for index, cell in enumerate(cells) if cell.name), len(cells)]
    return {
        cells[index].name: [i for i in range(before + 1, after) if _is_work(cells[i], parts)]
        for before, index, after in zip(official, official[1:], official[2:], strict=False)
        if parts[cells[index].name].role is Role.WRITTEN
    }
