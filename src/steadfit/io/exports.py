"""A result as JSON, and its points and parameters as CSV."""

import csv
import dataclasses
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from steadfit.io.atomic import replacing
from steadfit.io.fitted import fitted_values
from steadfit.io.formulas import guarded

# These are large or are not numbers. `save` keeps them.
_NOT_IN_JSON = {"samples", "data", "noise", "predictor", "model", "priors", "solution"}


def to_json(result: Any, leave_out: Iterable[str] = ()) -> str:
    """The result's attributes under their own names, with null for NaN and infinity."""
    names = [field.name for field in dataclasses.fields(result)] + ["flags", "p_value"]
    skipped = _NOT_IN_JSON | set(leave_out)
    content = {n: getattr(result, n) for n in names if n not in skipped and hasattr(result, n)}
    if (data := result.data) is not None:
        about = ("labels", "object_labels", "x_label", "y_label", "x_unit", "y_unit")
        content["data"] = data.counts() | {name: getattr(data, name) for name in about}
    lines = (f"  {json.dumps(name)}: {json.dumps(_plain(at))}" for name, at in content.items())
    return "{\n" + ",\n".join(lines) + "\n}"


def _plain(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        value = value.to_dict("records")
    elif torch.is_tensor(value):  # in one step, since a catalogue has millions of numbers
        numbers = value.detach().cpu().numpy()
        return np.ma.masked_array(numbers, ~np.isfinite(numbers)).tolist()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        if set(map(type, value)) <= {int, str}:  # the labels of a long table
            return list(value)
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_points(result: Any, path: str | os.PathLike[str]) -> None:
    """A row for each point of the input, in its order."""
    data = result.data
    shape, valid = tuple(data.y.shape), data.valid.cpu().numpy()
    columns: dict[str, Any] = {}
    if data.is_catalogue:
        columns["object"] = np.array(data.object_labels, dtype=object)[:, None]
    columns["point"] = np.array(data.labels, dtype=object)
    if data.x_has_columns:
        columns |= {f"x{at + 1}": x for at, x in enumerate(data.x.unbind(-1))}
    else:
        columns["x"] = data.x
    errors = ("yerr",) if data.yerr_minus is None else ("yerr_minus", "yerr_plus")
    columns |= {name: getattr(data, name) for name in ("y", *errors, "xerr")}
    sides = [~valid, data.upper.cpu().numpy(), data.lower.cpu().numpy()]
    columns["kind"] = np.select(sides, ["left out", "upper limit", "lower limit"], "detection")
    columns["fitted"] = fitted_values(result)
    columns["residual"] = data.y - columns["fitted"]
    columns |= {"outlier_probability": result.outlier_probability, "flag": result.flags}
    arrays = {
        name: column.cpu().numpy() if torch.is_tensor(column) else column
        for name, column in columns.items()
        if column is not None
    }
    write_csv({name: np.broadcast_to(at, shape).ravel() for name, at in arrays.items()}, path)


def write_parameters(result: Any, path: str | os.PathLike[str]) -> None:
    """LaTeX if the name ends in .tex, and otherwise CSV with a row for each object."""
    if Path(path).suffix.lower() != ".tex":
        write_csv(dict(result.to_table().columns), path)
        return
    with replacing(path) as draft:
        draft.write_text(result.to_latex() + "\n", encoding="utf-8")


def write_csv(columns: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Columns of equal length, with an empty cell for NaN."""
    cells = (map(_cell, np.asarray(column).tolist()) for column in columns.values())
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, columns))
        writer.writerows(zip(*cells, strict=True))


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return guarded(value)
    return "" if value != value else value
