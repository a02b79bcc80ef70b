"""Running one assembled notebook, and scoring it.

The notebook runs first as the student had it, with the visible checks. Only then do the hidden
tests enter the kernel, and nothing printed from then on reaches the student. A cell that takes
the kernel down is left out, and the notebook is run again, so it costs only what depends on it.
"""

import re
import threading
from dataclasses import dataclass, field

import nbformat
from nbformat import NotebookNode
from nbgrader.preprocessors import IgnorePattern, LimitOutput
from nbgrader.utils import determine_grade

from steadfit.course.grading.kernel import Kernel, Stopped, start_kernel
from steadfit.course.grading.notebooks import Cell, picture_url, well_formed
from steadfit.course.grading.sandbox import Sandbox
from steadfit.course.source import Homework, Part, Role

NOTEBOOK_TIME = 5  # in units of a cell's limit
MOST_STOPS = 4  # after so many, the rest of the notebook is not run
MOST_RUNS = 10
_ERROR_CHARACTERS = 500
_OUTPUT_LINES = 200
_HELPER = "__import__('importlib').import_module('steadfit.course.grading.in_kernel')"
_CONTROL = "from steadfit.course import check; check.close('control', 0.0, 1.0)"
_IMPORT = re.compile(r"^(?:import|from) [\w., ]+$", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_HOW_STOPPED = {
    "timeout": "ran out of time",
    "out of memory": "ran out of memory",
    "kernel died": "killed the kernel",
    "too many processes": "started too many processes",
    "disk limit": "wrote too much to disk",
}


@dataclass
class Verdict:
    """The result of one automatic question. `private` is for the instructor alone."""

    score: float
    reason: str
    private: str = ""


@dataclass
class Run:
    """Fills in the cells' outputs, the verdicts and the problems."""

    homework: Homework
    cells: list[Cell]
    student_id: str
    sandbox: Sandbox
    cancel: threading.Event = field(default_factory=threading.Event)
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._tests = {part.name: part for part in self.homework.parts if part.role is Role.TEST}
        self._stopped: set[int] = set()
        self._end = len(self.cells)

    def complete(self) -> "Run":
        """Run the notebook as many times as it takes to reach a verdict on every question."""
        for _ in range(MOST_RUNS):
            with start_kernel(self.sandbox, self.cancel) as kernel:
                try:
                    self._run_notebook(kernel)
                    self._run_hidden_tests(kernel)
                    break
                except Stopped:
                    continue
        for name in self._tests:
            self.verdicts.setdefault(name, Verdict(0, "Not reached: the notebook was stopped."))
        return self

    def _run_notebook(self, kernel: Kernel) -> None:
        limit = self.sandbox.limits.seconds
        roles = {part.name: part.role for part in self.homework.parts}
        for index, cell in enumerate(self.cells[: self._end]):
            if cell.kind != "code" or index in self._stopped:
                continue
            try:
                if roles.get(cell.name) in (Role.GIVEN, Role.TEST):
                    kernel.run(f"STUDENT_ID = {self.student_id!r}", limit)
                executed = kernel.run(cell.source, limit)
                if cell.name in self._tests:
                    kernel.run(f"{_HELPER}.remember({cell.name!r}, globals())", limit)
                if kernel.seconds > NOTEBOOK_TIME * limit:
                    raise Stopped("timeout")
            except Stopped as stop:
                self._leave_out(index, str(stop), kernel.seconds > NOTEBOOK_TIME * limit)
                raise
            cell.outputs = _shown_outputs(executed)
            if cell.name in self._tests and (error := _error(executed)):
                self.verdicts.setdefault(cell.name, Verdict(0, f"A visible check failed. {error}"))

    def _leave_out(self, index: int, status: str, out_of_time: bool) -> None:
        self._stopped.add(index)
        cell, how = self.cells[index], _HOW_STOPPED[status]
        last = out_of_time or len(self._stopped) >= MOST_STOPS
        consequence = "Nothing after it was run." if last else "The notebook was run without it."
        if last:
            self._end = index
        cell.outputs = [("error", f"This cell {how}. {consequence}")]
        if cell.name in self._tests:
            self.verdicts.setdefault(cell.name, Verdict(0, f"Your code {how} in the checks."))
        label = f"The cell {cell.name}" if cell.name else "An added cell"
        self._note(status, f"{label} {how}. {consequence}")

    def _run_hidden_tests(self, kernel: Kernel) -> None:
        for cell in self.cells[: self._end]:
            if cell.name in self._tests and cell.name not in self.verdicts:
                test = self._tests[cell.name]
                try:
                    self.verdicts[cell.name] = self._judge(kernel, test)
                except Stopped as stop:
                    how = _HOW_STOPPED[str(stop)]
                    self.verdicts[cell.name] = Verdict(0, f"Your code {how} in the hidden tests.")
                    self._note(str(stop), f"The answer to {cell.name} {how} in the hidden tests.")
                    raise

    def _judge(self, kernel: Kernel, test: Part) -> Verdict:
        def attempt(source: str) -> NotebookNode:
            call = f"{_HELPER}.run_test({test.name!r}, {source!r}, globals())"
            return kernel.run(call, self.sandbox.limits.seconds)

        if not _error(attempt(_CONTROL)):
            self.problems["checks disabled"] = "A check that must fail passed in this notebook."
            return Verdict(0, "The notebook has disabled the checks.")
        # The homework's imports are repeated, in case the student has reused one's name.
        given = "\n".join(p.secret.source for p in self.homework.parts if p.role is Role.GIVEN)
        executed = attempt("\n".join([*_IMPORT.findall(given), test.secret.source]))
        executed.metadata = test.secret.metadata
        # nbgrader takes any text on stderr, even a progress bar, for a failure.
        executed, _ = IgnorePattern(pattern="^").preprocess_cell(executed, {}, 0)
        score, points = determine_grade(executed)
        if score == points:
            return Verdict(points, "Right.")
        reason = "The visible checks passed, but not the hidden tests, which go further."
        return Verdict(0, reason, _error(executed))

    def _note(self, status: str, sentence: str) -> None:
        self.problems[status] = f"{self.problems.get(status, '')} {sentence}".strip()


def _error(cell: NotebookNode) -> str:
    errors = [output for output in cell.outputs if output.output_type == "error"]
    if not errors:
        return ""
    kind = "" if errors[0].ename == "CheckFailed" else f"{errors[0].ename}: "
    return well_formed(f"{kind}{errors[0].evalue}"[:_ERROR_CHARACTERS]) or errors[0].ename


def _shown_outputs(cell: NotebookNode) -> list[tuple[str, str]]:
    """Outputs as plain text and pictures. A submission's HTML and scripts are never passed on."""
    cell, _ = LimitOutput(max_lines=_OUTPUT_LINES).preprocess_cell(nbformat.from_dict(cell), {}, 0)
    shown = []
    for output in cell.outputs:
        if output.output_type == "error":
            kind, text = "error", "\n".join(map(str, output.traceback))
        elif picture := picture_url(output.get("data")):
            kind, text = "picture", picture
        else:
            kind, text = "text", output.get("text") or output.get("data", {}).get("text/plain", "")
        shown.append((kind, well_formed(_COLOUR.sub("", str(text)))))
    return shown
