"""`steadfit.read`: from a table to `Data`, by column names."""

import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from steadfit.data import Data
from steadfit.errors import InputError, require_choice
from steadfit.io.tables.cells import LOWER, UPPER
from steadfit.io.tables.conditions import parse_conditions
from steadfit.io.tables.covariance import covariance_options
from steadfit.io.tables.formats import open_table
from steadfit.io.tables.limits import LimitColumns, with_limits, without_limits
from steadfit.io.tables.measurements import in_one_unit, with_errors
from steadfit.io.tables.selection import Numbers, Selection


@dataclass(frozen=True)
class _Band:
    """One column of y, with its errors and limits. A catalogue has several."""

    y: str
    yerr: Any
    limits: LimitColumns

    def read(self, selection: Selection, ignored: Collection[int]) -> Numbers:
        column = with_limits(selection, selection.table.find(self.y), self.limits, ignored)
        return with_errors(selection, column, self.yerr, "yerr")


def read(
    path: str | os.PathLike[str] | Any,
    *,
    x: str | Sequence[Any],
    y: str | Sequence[str],
    yerr: Any = None,
    xerr: str | float | None = None,
    rho: str | float | None = None,
    cov: Any = None,
    systematics: Any = None,
    upper: Any = None,
    lower: Any = None,
    upper_values: str | Sequence[str | None] | None = None,
    lower_values: str | Sequence[str | None] | None = None,
    signs: str | Sequence[str | None] | None = None,
    limit_nsigma: float | None = None,
    where: Any = None,
    missing: Any = None,
    ignore: str | Sequence[str] = (),
    id: str | None = None,
    log: str | None = None,
    units: Mapping[str, Any] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    hdu: int | str | None = None,
    readme: str | os.PathLike[str] | None = None,
) -> Data:
    """Read measurements from a table.

    The format is told from the content: CSV, TSV, whitespace, VizieR TSV, ECSV, FITS, VOTable,
    IPAC, AAS machine-readable or CDS. Cells such as `<0.5`, and a CDS column `l_NAME`, are limits.

    Args:
        path: A file, which may be gzipped, or an astropy table, pandas frame or dict of columns.
        x: A column's name, or `"col1"`, `"col2"`, ... by position. A list gives several predictors.
        y: A column's name. A list makes a catalogue, with an object for each row: `x` is then
            one number or column for each entry, and so are the errors and limits.
        yerr: A column, one number for all rows, or a pair `(minus, plus)`.
        xerr: A column, or one number.
        rho: A column, or one number: the correlation of the x and y errors.
        cov: In place of `yerr`, a matrix or its file, with a row and column for each table row.
        systematics: The same for a covariance that is added to the squares of `yerr`.
        upper: The rows that are upper limits: a condition such as `"FLAG=2"`, `"det!=1"` or
            `{"FLAG": 2}`, or the name of a column of true and false.
        lower: The same for lower limits.
        upper_values: A column that holds the upper limits, where they are not in `y`.
        lower_values: The same for lower limits.
        signs: A column of `<` and `>`, if it is not called `l_NAME`.
        limit_nsigma: The noise of limits that have no error. See `Data`.
        where: Conditions that a row must meet, such as `["Type=FU", "Per>2.5"]`.
        missing: Values that mean no data, such as -99: one, a list, or a dict by column.
        ignore: Columns that look as if they marked limits, but do not.
        id: The column that names the points. By default "id", or else the row number from 1.
        log: `"x"`, `"y"` or `"xy"`, to take log10 and carry the errors and limits along.
        units: Units by column, which replace those in the file.
        decimal: `"."` or `","`, where a number such as 1,234 leaves it open.
        encoding: For a file that is neither UTF-8 nor UTF-16.
        hdu: Which table of a FITS file or VOTable.
        readme: A CDS table's ReadMe, if it is not in the same folder.

    >>> read({"t": [1, 2, 3], "flux": ["4.1", "2.2", "<0.9"], "error": [0.3, 0.3, None]},
    ...      x="t", y="flux", yerr="error", limit_nsigma=3)
    Data(3 of 3 points used, 1 upper limit)
    """
    if decimal is not None:
        require_choice("decimal", decimal, (".", ","))
    bands = _bands(y, yerr, upper, lower, upper_values, lower_values, signs)
    conditions = parse_conditions(where, "where")
    wanted = _column_names([x, y, yerr, xerr, rho, id, [band.limits.names() for band in bands]])
    consulted = ["id", *(f"l_{name}" for name in wanted), *(each.column for each in conditions)]
    table = open_table(
        path, wanted, consulted, decimal=decimal, encoding=encoding, hdu=hdu, readme=readme
    )
    selection = Selection(table, conditions, missing, units, decimal_stated=decimal is not None)
    ignored = {table.find(name) for name in _column_names(ignore)}
    # A column in use is explained, whatever its name.
    ignored |= {table.find(name) for name in _column_names([x, y, yerr, xerr, id])}
    is_catalogue = not isinstance(y, str)
    if is_catalogue and not (xerr is None and rho is None):
        raise InputError("xerr and rho are read only with a single column of y.")
    y_options, sides = _y_options(selection, bands, ignored, is_catalogue)
    y_options |= covariance_options(selection, y_options, cov, systematics)
    about_y = {table.find(name) for band in bands for name in band.limits.names()}
    data = Data(
        **_x_options(selection, x, xerr, ignored | about_y, len(bands) if is_catalogue else None),
        **y_options,
        rho=_correlation(selection, rho),
        limit_nsigma=limit_nsigma,
        labels=list(y) if is_catalogue else selection.labels(id),
        object_labels=selection.labels(id) if is_catalogue else None,
    )
    _report_lost_limits(selection, data, sides)
    return data if log is None else data.log10(log)


def _column_names(spec: Any) -> list[str]:
    if isinstance(spec, list | tuple):
        return [name for part in spec for name in _column_names(part)]
    return [spec] if isinstance(spec, str) else []


def _bands(
    y: Any, yerr: Any, upper: Any, lower: Any, upper_values: Any, lower_values: Any, signs: Any
) -> list[_Band]:
    options = {
        "yerr": yerr,
        "upper": upper,
        "lower": lower,
        "upper_values": upper_values,
        "lower_values": lower_values,
        "signs": signs,
    }
    if isinstance(y, str):
        return [_band(y, *options.values())]
    if not isinstance(y, list | tuple) or not y or len(_column_names(y)) != len(y):
        raise InputError(f"y must be a column's name, such as 'flux' or 'col2', not {y!r:.60}.")
    for name, value in options.items():
        if value is not None and not (isinstance(value, list | tuple) and len(value) == len(y)):
            raise InputError(f"y lists {len(y)} columns, so {name} must be a list of {len(y)}.")
    if yerr is not None and 0 < sum(entry is None for entry in yerr) < len(y):
        raise InputError("yerr must give errors for every column of y, or for none.")
    lists = [value or [None] * len(y) for value in options.values()]
    return [_band(*entries) for entries in zip(y, *lists, strict=True)]


def _band(
    y: str, yerr: Any, upper: Any, lower: Any, upper_values: Any, lower_values: Any, signs: Any
) -> _Band:
    flags = parse_conditions(upper, "upper"), parse_conditions(lower, "lower")
    return _Band(y, yerr, LimitColumns(*flags, upper_values, lower_values, signs))


def _y_options(
    selection: Selection, bands: list[_Band], ignored: Collection[int], is_catalogue: bool
) -> tuple[dict[str, Any], np.ndarray]:
    """The arguments of `Data` that describe y, and the side of each limit."""
    columns = in_one_unit([band.read(selection, ignored) for band in bands])

    def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack(arrays, axis=1) if is_catalogue else arrays[0]

    sides = joined([column.signs for column in columns])
    options: dict[str, Any] = {
        "y": joined([column.values for column in columns]),
        "y_label": "y" if is_catalogue else columns[0].label,
        "y_unit": _text(columns[0].unit),
    }
    if any(column.errors for column in columns):
        minus, plus = (joined([column.errors[side] for column in columns]) for side in (0, -1))
        is_split = any(len(column.errors) == 2 for column in columns)
        options["yerr"] = (minus, plus) if is_split else minus
    if sides.any():
        options |= {"upper": sides == UPPER, "lower": sides == LOWER}
    return options, sides


def _x_options(
    selection: Selection, x: Any, xerr: Any, ignored: Collection[int], bands: int | None
) -> dict[str, Any]:
    names = _column_names(x)
    if bands is not None and not isinstance(x, str) and not names:
        return {"x": x}  # the bands' own wavelengths or times
    if not names or (not isinstance(x, str) and len(names) != len(x)):
        raise InputError(f"x must be a column's name, such as 'time' or 'col1', not {x!r:.60}.")
    if bands not in (None, len(names)):
        raise InputError(f"y lists {bands} columns, so x must list {bands} numbers or columns.")
    columns = [without_limits(selection, selection.table.find(name), ignored) for name in names]
    if bands is not None:
        columns = in_one_unit(columns)
    if len(columns) > 1 or bands is not None:
        if xerr is not None:
            raise InputError("xerr needs a single column of x.")
        return {
            "x": np.stack([column.values for column in columns], axis=1),
            "x_label": "x" if bands else ", ".join(column.label for column in columns),
            "x_unit": _text(columns[0].unit) if bands else None,
        }
    if isinstance(xerr, list | tuple):
        raise InputError("xerr must be one column: x errors are symmetric.")
    column = with_errors(selection, columns[0], xerr, "xerr")
    return {
        "x": column.values,
        "xerr": column.errors[0] if column.errors else None,
        "x_label": column.label,
        "x_unit": _text(column.unit),
    }


def _correlation(selection: Selection, rho: Any) -> Any:
    if not isinstance(rho, str):
        return rho
    return selection.unsigned(selection.table.find(rho), "is a limit, not a correlation.").values


def _text(unit: Any) -> str | None:
    return None if unit is None else str(unit) or None


def _report_lost_limits(selection: Selection, data: Data, sides: np.ndarray) -> None:
    if not sides.any():
        return
    lost = np.argwhere((sides != 0) & ~data.valid.numpy())
    if len(lost):
        warnings.warn(
            f"{selection.table.title}: {len(lost)} of the limits cannot be used, because the "
            f"threshold, x or its error is missing. The first is on "
            f"{selection.place(int(lost[0, 0]))}.",
            stacklevel=3,
        )
