"""The part of grading that runs inside the sandbox: it starts the kernel and runs the tests."""

import builtins
import importlib
import re
import resource
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

LARGEST_KEPT = 200_000
"""The contents of longer arrays and lists are not remembered."""
_HISTORY = re.compile(r"In|Out|_[iod]h|_\d*|__.*")  # IPython's own variables

_namespaces: dict[str, dict[str, Any]] = {}
_contents: dict[str, list[tuple[Any, Any]]] = {}


def remember(question: str, namespace: dict[str, Any]) -> None:
    """Keep the variables as they are at a question's checks, for later cells may change them."""
    _namespaces[question] = dict(namespace)
    own = [v for name, v in namespace.items() if not _HISTORY.fullmatch(name)]
    _contents[question] = list(_with_copies(own, {id(namespace)}))


def _with_copies(values: Iterable[Any], seen: set[int]) -> Iterator[tuple[Any, Any]]:
    """Each dict, list and array among or inside the values, with a shallow copy of it."""
    pending = list(values)
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        kind = type(value)
        if kind in (dict, defaultdict, OrderedDict, list, tuple) and len(value) <= LARGEST_KEPT:
            pending += value.values() if isinstance(value, dict) else value
            if kind is not tuple:
                yield value, value.copy()
        elif kind.__name__ in ("ndarray", "Tensor"):
            with suppress(RuntimeError, TypeError):  # Not every tensor has an array's layout.
                array = value if kind.__name__ == "ndarray" else value.detach().numpy()
                if array.size <= LARGEST_KEPT and array.flags.writeable:
                    yield array, array.copy()


def run_test(question: str, source: str, namespace: dict[str, Any]) -> None:
    """Run a question's tests on the remembered variables, with the checks freshly loaded."""
    namespace.update(_namespaces.get(question, {}))  # the student's functions look here
    # In place, since a function may hold the very object as a default argument.
    for value, copy in _contents.get(question, ()):
        if isinstance(value, dict):
            value.clear()
            value.update(copy)
        elif isinstance(value, list):
            value[:] = copy
        elif value.shape == copy.shape and value.flags.writeable:
            value[...] = copy
    importlib.reload(importlib.import_module("steadfit.course.check"))
    # A variable called `range` is no reason to fail a test that calls the built-in.
    variables = {name: value for name, value in namespace.items() if not hasattr(builtins, name)}
    exec(compile(source, question, "exec"), variables)


def _start_kernel() -> None:
    from ipykernel.kernelapp import launch_new_instance

    memory, disk, *arguments = sys.argv[1:]
    # The watchdog enforces the limits. These hold between its looks. Reserved memory counts
    # here whether it is used or not, hence the margin.
    backstops = {
        resource.RLIMIT_DATA: (2 * int(memory) + 1024) * 2**20,
        resource.RLIMIT_FSIZE: 2 * int(disk) * 2**20,
        resource.RLIMIT_CORE: 0,
    }
    for kind, size in backstops.items():
        ceiling = resource.getrlimit(kind)[1]
        size = size if ceiling == resource.RLIM_INFINITY else min(size, ceiling)
        resource.setrlimit(kind, (size, size))
    launch_new_instance(arguments)


if __name__ == "__main__":
    _start_kernel()
