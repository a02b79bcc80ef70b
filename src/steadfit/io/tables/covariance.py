"""A covariance matrix that is kept beside a table, with a row and a column for each of its rows."""

import os
from typing import Any

import numpy as np

from steadfit.data.units import error_in_unit
from steadfit.errors import InputError
from steadfit.io.arrays import is_array_file, open_arrays
from steadfit.io.tables.names import parse_unit
from steadfit.io.tables.selection import Selection
from steadfit.io.tables.source import Source


def covariance_options(
    selection: Selection, y_options: dict[str, Any], cov: Any, systematics: Any
) -> dict[str, Any]:
    """The arguments of `Data` that `cov` or `systematics` replaces."""
    if cov is None and systematics is None:
        return {}
    yerr = y_options.get("yerr")
    if y_options["y"].ndim > 1:
        raise InputError("A covariance matrix is read only with a single column of y.")
    if cov is not None and not (systematics is None and yerr is None):
        raise InputError(
            "cov is the whole covariance, so it takes the place of yerr. A matrix that adds to "
            "the error bars is given as systematics."
        )
    unit = parse_unit(y_options["y_unit"] or "")
    if cov is not None:
        return {"cov": _matrix(selection, cov, "cov", unit)}
    if yerr is None or isinstance(yerr, tuple):
        raise InputError("systematics adds to one column of yerr. A whole covariance is a cov.")
    missing = ~np.isfinite(yerr)
    variances = np.diag(np.where(missing, 0, yerr) ** 2)
    return {
        "y": np.where(missing, np.nan, y_options["y"]),
        "yerr": None,
        "cov": _matrix(selection, systematics, "systematics", unit) + variances,
    }


def _matrix(selection: Selection, given: Any, name: str, unit: Any) -> np.ndarray:
    stored = _load(given) if isinstance(given, str | os.PathLike) else given
    values = error_in_unit(stored, name, unit, "y", None, power=2).cpu().numpy()
    rows = selection.table.rows
    if values.shape == (rows**2 + 1,) and values[0] == rows:  # as supernova surveys publish it
        values = values[1:]
    if values.shape not in ((rows, rows), (rows**2,)):
        raise InputError(
            f"{name} has shape {values.shape}, but {selection.table.title} has {rows} rows. It "
            "needs a row and a column for each, also for those that are not selected."
        )
    return selection.chosen(selection.chosen(values.reshape(rows, rows)).T).T


def _load(path: str | os.PathLike[str]) -> np.ndarray:
    if is_array_file(path):
        with open_arrays(path) as arrays:
            if len(arrays) != 1:
                raise InputError(f"{path} must hold one array, not {len(arrays)}.")
            return np.array(next(iter(arrays.values()))[...])
    with Source(path, None).open_text() as file:
        text = file.read()
    if not text.strip():
        raise InputError(f"{path} is empty.")
    # Between semicolons or tabs, a comma is a decimal point. A lost cell shows in the shape.
    comma = "." if ";" in text or "\t" in text else " "
    lines = text.translate(str.maketrans({",": comma, ";": " ", '"': " "})).splitlines()
    try:
        return np.loadtxt(lines)
    except ValueError as error:
        reason = str(error).partition(";")[0]  # the rest is advice on NumPy's arguments
        raise InputError(f"Cannot read {path} as a matrix of numbers: {reason}") from error
