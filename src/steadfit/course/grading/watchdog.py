"""Watching a kernel from outside, and killing it at a limit. No `except:` can catch that."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from steadfit.course.grading.sandbox import Limits

_TICK = 0.2
_WAITING_SHARE = 0.05  # of the time spent waiting for a core or a disk, so that no wait is endless
_MOST_FILES = 10_000


class Watchdog(threading.Thread):
    """Kills a process and its children when they pass a limit, and says which in `breach`.

    Time is CPU time plus time asleep. Time spent waiting for a busy machine is nearly free, so
    that a grade does not depend on what else is running.
    """

    def __init__(self, pid: int, folder: Path, limits: Limits, cancel: threading.Event) -> None:
        super().__init__(daemon=True)
        self.breach = ""
        self.seconds = 0.0
        self._deadline = float("inf")
        self._root = psutil.Process(pid)
        self._folder, self._limits, self._cancel = folder, limits, cancel
        self._finished = threading.Event()
        self._cpu: dict[int, float] = {}

    def allow(self, seconds: float) -> None:
        """Start the clock for the next cell."""
        self._deadline = self.seconds + seconds

    def finish(self) -> None:
        """Kill whatever is still running, and stop watching."""
        self._finished.set()
        self.join()

    def run(self) -> None:
        try:
            then = time.monotonic()
            while not (self._finished.wait(_TICK) or self._cancel.is_set() or self.breach):
                now = time.monotonic()
                self.breach = self._look(now - then)
                then = now
        finally:
            for process in self._processes():
                with suppress(psutil.Error):
                    process.kill()

    def _processes(self) -> set[psutil.Process]:
        found = set()
        with suppress(psutil.Error):
            found.update([self._root, *self._root.children(recursive=True)])
        # Without bubblewrap an orphan leaves the tree, but stays in the kernel's process group.
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                if os.getpgid(pid) == self._root.pid:
                    found.add(psutil.Process(pid))
        return found

    def _look(self, elapsed: float) -> str:
        processes = self._processes()
        memory, cpu, busy = 0, 0.0, False
        for process in processes:
            with suppress(psutil.Error), process.oneshot():
                memory += process.memory_info().rss
                busy |= process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
                used = sum(process.cpu_times()[:2])
                cpu += max(used - self._cpu.get(process.pid, 0.0), 0.0)
                self._cpu[process.pid] = used
        self.seconds += max(cpu, _WAITING_SHARE * elapsed if busy else elapsed)
        if memory > self._limits.megabytes * 2**20:
            return "out of memory"
        if len(processes) > self._limits.processes:
            return "too many processes"
        if _is_full(self._folder, self._limits.disk_megabytes * 2**20):
            return "disk limit"
        return "timeout" if self.seconds > self._deadline else ""


def _is_full(folder: Path, most_bytes: int) -> bool:
    size = count = 0
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            count += 1
            with suppress(OSError):
                size += Path(parent, name).lstat().st_size
            if size > most_bytes or count > _MOST_FILES:
                return True
    return False
