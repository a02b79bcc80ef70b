"""The settings that hold during a call and are put back after it, and the progress bar."""

import operator
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from steadfit.errors import InputError

QUIET_SECONDS = 2.0

# Torch's default dtype and random state belong to the process, so calls take turns with them.
_turn = threading.RLock()


class _Progress:
    """A bar on stderr that appears only once a call has run for a while."""

    def __init__(self) -> None:
        self.started: float | None = None
        self.bar: Any = None

    def show(self, stage: str, fraction: float) -> None:
        if self.started is None or time.monotonic() - self.started < QUIET_SECONDS:
            return
        if self.bar is None:
            from tqdm import tqdm

            self.bar = tqdm(total=1.0, leave=False, miniters=0, bar_format="{l_bar}{bar}|{elapsed}")
        self.bar.set_description(stage, refresh=False)
        self.bar.update(min(max(fraction, 0.0), 1.0) - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        self.started = self.bar = None


_progress = _Progress()

# glibc hands freed memory back to the system, and then faults it in again page by page, which can
# triple the time of a likelihood. Once a large block has been freed, it keeps twice that much
# (M_MMAP_THRESHOLD in mallopt(3)). This block is never touched, so it takes no memory itself.
torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def progress(stage: str, fraction: float) -> None:
    """Report how much of a stage is done. `TQDM_DISABLE=1` in the environment hides the bar."""
    _progress.show(stage, fraction)


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    """An integer option, checked against its range."""
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else value
        number = operator.index(number)
    except TypeError:
        raise InputError(f"{name} must be a whole number, not {value!r}.") from None
    if not least <= number <= most:
        raise InputError(f"{name} must be from {least:,} to {most:,}, not {number:,}.")
    return number


def resolve_seed(seed: int | None) -> int:
    """The given seed, or a fresh one that a result can record."""
    return secrets.randbits(32) if seed is None else whole_number("seed", seed, 0, 2**63 - 1)


def resolve_device(device: str | torch.device) -> torch.device:
    """The named device, if this machine has it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device {str(device)!r} cannot be used: {error}") from error


@contextmanager
def scoped(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Run with float64 and `device` as defaults, one thread, no autograd and a private RNG.

    One thread, because torch's threads wait on each other at every small operation, and run many
    times slower as soon as another process takes a core.
    """
    with _turn, ExitStack() as restore:
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        if torch.get_default_device() != device:
            restore.enter_context(device)
        restore.enter_context(torch.inference_mode(False))
        restore.enter_context(torch.no_grad())
        generators = [torch.default_generator]
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index or 0])
        for generator in generators:
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(resolve_seed(seed))
        if _progress.started is None:
            _progress.started = time.monotonic()
            restore.callback(_progress.close)
        yield
