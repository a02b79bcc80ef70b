"""Running many notebooks side by side, and keeping each result as soon as it is known."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from pathlib import Path

from tqdm import tqdm

from steadfit.course.grading.assembly import assemble
from steadfit.course.grading.execution import Run
from steadfit.course.grading.notebooks import Notebook, declared_id, read_cell
from steadfit.course.grading.records import Record, fingerprint, load_record
from steadfit.course.grading.sandbox import Sandbox
from steadfit.course.source import Homework
from steadfit.errors import InputError


class Runner:
    """Turns notebooks into records, stored in `folder`. `executed` lists those not found there."""

    def __init__(self, homework: Homework, sandbox: Sandbox, folder: Path) -> None:
        self.executed: list[str] = []
        self._homework, self._sandbox, self._folder = homework, sandbox, folder
        self._cancel = threading.Event()

    def run_all(self, work: Mapping[str, tuple[Notebook, str]], workers: int) -> dict[str, Record]:
        """The record of each notebook, which comes with the ID to run it under."""
        pool = ThreadPoolExecutor(workers)
        try:
            trial = pool.submit(self._try_solution)
            futures = {key: pool.submit(self._record, key, *work[key], trial) for key in work}
            with tqdm(total=len(work), desc=self._homework.name, unit="notebook") as bar:
                trial.result()
                for future in as_completed(futures.values()):
                    future.result()
                    bar.update()
            return {key: future.result() for key, future in futures.items()}
        finally:
            self._cancel.set()
            pool.shutdown(cancel_futures=True)

    def _record(self, key: str, notebook: Notebook, student_id: str, trial: Future[None]) -> Record:
        path = self._folder / f"{key}.json"
        record, is_new = self._load_or_run(path, notebook, student_id)
        if is_new:
            trial.result()  # what ran beside a failing solution must not be kept
            record.save(path)
            self.executed.append(key)
        return record

    def _try_solution(self) -> None:
        """A broken installation or a tight limit must stop the run, not fail the whole class."""
        path = self._folder / "solution.json"
        solution = Notebook("", [read_cell(part.secret) for part in self._homework.parts])
        record, _ = self._load_or_run(path, solution, declared_id(solution))
        faults = [text for cell in record.cells for kind, text in cell.outputs if kind == "error"]
        faults += [f"{name}: {one.private}" for name, one in record.verdicts.items() if one.private]
        if faults or record.problems:
            raise InputError(
                "The solution itself fails here, so no grade could be trusted. Mend the homework "
                "or the installation, or raise the limits.\n"
                + [*record.problems.values(), *faults][0]
            )
        Record(record.fingerprint).save(path)

    def _load_or_run(self, path: Path, notebook: Notebook, student_id: str) -> tuple[Record, bool]:
        expected = fingerprint(self._homework, notebook, student_id, self._sandbox)
        if stored := load_record(path, expected):
            return stored, False
        assembly = assemble(self._homework, notebook)
        run = Run(self._homework, assembly.cells, student_id, self._sandbox, self._cancel)
        run.complete()
        problems = run.problems | assembly.problems
        return Record(expected, run.cells, assembly.written, run.verdicts, problems), True
