"""One kernel in the sandbox, driven from outside it by nbgrader's executor.

The notebook, the tests and the results stay in this process. The kernel is reached through Unix
sockets in its own folder, which work without a network.
"""

import logging
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbformat import NotebookNode
from nbgrader.preprocessors import Execute

from steadfit.course.grading.sandbox import Sandbox, environment, private_folder
from steadfit.course.grading.watchdog import Watchdog

_CELL_OUTPUT = 2_000_000  # characters that are kept
_NOTEBOOK_OUTPUT = 20_000_000
_START_SECONDS = 300
_OUTPUT_SECONDS = 60  # to wait for the rest of a finished cell's output
# The libraries log each death of a kernel, which here is a student's result and not a fault.
_QUIET = logging.Logger(__name__, logging.CRITICAL)


class Stopped(Exception):
    """A cell took the kernel down. The message is the status that says how."""


class _Executor(Execute):
    """nbgrader's executor, with a bound on the output that it keeps."""

    kept = 0
    room = 0
    asked_to_exit = False

    def output(self, outs: Any, msg: Any, display_id: Any, cell_index: int) -> Any:
        size = len(str(msg["content"]))
        if size > self.room:
            if self.room >= 0:
                outs.append(nbformat.v4.new_output("stream", text="[More output was left out.]\n"))
            self.room = -1
            return None
        self.room -= size
        self.kept += size
        return super().output(outs, msg, display_id, cell_index)

    def handle_comm_msg(self, outs: Any, msg: Any, cell_index: int) -> None:
        """Keep no widget state: feedback is static."""

    def on_cell_executed(self, **event: Any) -> None:
        super().on_cell_executed(**event)
        payload = event["execute_reply"]["content"].get("payload", [])
        self.asked_to_exit = any(item.get("source") == "ask_exit" for item in payload)


class Kernel:
    """Runs cells one at a time."""

    def __init__(self, executor: _Executor, watchdog: Watchdog, cancel: threading.Event) -> None:
        self._executor, self._watchdog, self._cancel = executor, watchdog, cancel

    @property
    def seconds(self) -> float:
        """The time used so far, as the watchdog counts it."""
        return self._watchdog.seconds

    def run(self, source: str, seconds: float) -> NotebookNode:
        """Run one cell and return it with its outputs, or raise `Stopped`."""
        executor, cell = self._executor, nbformat.v4.new_code_cell(source)
        executor.nb.cells.append(cell)
        executor.room = max(min(_CELL_OUTPUT, _NOTEBOOK_OUTPUT - executor.kept), 0)
        self._watchdog.allow(seconds)
        try:
            executor.execute_cell(cell, len(executor.nb.cells) - 1)
            nbformat.validate(cell, ref="code_cell", version=4)
            died = executor.asked_to_exit
        except Exception:
            died = True  # it is gone, or it sends messages that break the protocol in any way
        if self._cancel.is_set():
            raise CancelledError
        if died or self._watchdog.breach:
            raise Stopped(self._watchdog.breach or "kernel died")
        if any(map(_is_memory_error, cell.outputs)):
            raise Stopped("out of memory")  # what it still holds would starve the later cells
        return cell


@contextmanager
def start_kernel(sandbox: Sandbox, cancel: threading.Event) -> Iterator[Kernel]:
    """A new kernel in a new folder. Both are gone afterwards."""
    with private_folder() as folder:
        manager = _manager(sandbox, folder)
        executor = _Executor(
            timeout=None,  # the watchdog keeps the time
            startup_timeout=_START_SECONDS,
            iopub_timeout=_OUTPUT_SECONDS,
            raise_on_iopub_timeout=False,
            shutdown_kernel="immediate",
            log=_QUIET,
        )
        executor.nb, executor.km = nbformat.v4.new_notebook(), manager
        executor.reset_execution_trackers()
        streams = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        with executor.setup_kernel(
            cleanup_kc=True, cwd=str(folder / "work"), env=environment(folder), **streams
        ):
            pid = getattr(manager.provisioner, "pid")  # noqa: B009 (only local provisioners have it)
            watchdog = Watchdog(pid, folder, sandbox.limits, cancel)
            watchdog.start()
            try:
                yield Kernel(executor, watchdog, cancel)
            finally:
                watchdog.finish()


def _manager(sandbox: Sandbox, folder: Path) -> AsyncKernelManager:
    command = [*sandbox.kernel_command(folder), "-f", "{connection_file}"]
    spec = KernelSpec(argv=[*command, "--HistoryManager.enabled=False"], language="python")

    class Manager(AsyncKernelManager):
        kernel_spec = spec  # never one that the instructor happens to have installed

    return Manager(
        transport="ipc",
        ip=str(folder / "socket"),
        connection_file=str(folder / "kernel.json"),
        log=_QUIET,
    )


def _is_memory_error(output: NotebookNode) -> bool:
    if output.output_type != "error":
        return False
    # The second is torch's wording, in a RuntimeError.
    return output.ename.endswith("MemoryError") or "can't allocate memory" in output.evalue
