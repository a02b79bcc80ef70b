"""Time `steadfit.read` against pandas, which is told the file's form and the columns in use.

`read` finds the form itself and returns checked tensors, so pandas is timed both alone and with
`steadfit.Data` after it.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import steadfit as sf

USED = ["x", "y", "error", "id"]
OTHER_COLUMNS = 17
ROWS_BETWEEN_COMMENTS = 1000


def tables(rows):
    """Each case's name, its text, and what pandas must be told."""
    rng = np.random.default_rng(0)
    x, y, error = rng.uniform(0, 100, rows), rng.normal(50, 10, rows), rng.uniform(1, 2, rows)
    full = pd.DataFrame({"x": x, "y": y, "error": error})
    short, some = full.round(4), rng.random(rows) < 0.1
    numbers = pd.Series(np.arange(1, rows + 1))
    frames = {
        "17 digits": full,
        "4 decimals": short,
        "with a column id": short.assign(id=numbers),
        "with a column of names": pd.concat([("NGC " + numbers.astype(str)), short], axis=1),
        "3 of 20 columns": short.assign(**{f"c{at}": short.x for at in range(OTHER_COLUMNS)}),
        "10% empty cells": short.assign(error=short.error.mask(some)),
        "10% cells like <0.5": short.assign(y=np.where(some, "<", "") + short.y.astype(str)),
    }
    for name, frame in frames.items():
        yield name, frame.to_csv(index=False), {"usecols": [at for at in USED if at in frame]}
    lines = short.to_csv(index=False).splitlines()
    yield "blanks", "\n".join(lines).replace(",", "  "), {"sep": r"\s+"}
    lines[::ROWS_BETWEEN_COMMENTS] = [f"{at}\n# checked" for at in lines[::ROWS_BETWEEN_COMMENTS]]
    yield "comments among the rows", "\n".join(lines), {"comment": "#"}


def through_pandas(path, options):
    frame = pd.read_csv(path, **options)
    y, upper = frame["y"], None
    if y.dtype != float:
        y, upper = y.str.lstrip("<").astype("double[pyarrow]"), y.str.startswith("<")
    return sf.Data(frame["x"], y, frame["error"], upper=upper)


def best_times(calls, repeats):
    """Alternating the calls gives each the same share of any disturbance."""
    times = np.empty((repeats, len(calls)))
    for repeat, at in np.ndindex(times.shape):
        start = time.perf_counter()
        calls[at]()
        times[repeat, at] = time.perf_counter() - start
    return times.min(0)


def compare(path, options, repeats):
    """The seconds of `read`, of pandas alone, and of pandas then `Data`, with its best engine."""
    engines = ["c", "pyarrow"] if "usecols" in options else ["c"]
    settings = [options | {"engine": engine} for engine in engines]
    ours, *theirs = best_times(
        [
            lambda: sf.read(path, x="x", y="y", yerr="error"),
            *(partial(pd.read_csv, path, **setting) for setting in settings),
            *(partial(through_pandas, path, setting) for setting in settings),
        ],
        repeats,
    )
    return ours, *np.reshape(theirs, (2, -1)).min(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    print(f"Reading a text table of {args.rows:,} rows, in ms")
    print(f"  {'':24} {'read':>6} {'pandas alone':>17} {'pandas, then Data':>19}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        for name, text, options in tables(args.rows):
            path.write_text(text)
            ours, *theirs = compare(path, options, args.repeats)
            peers = (f"{1000 * peer:9.0f} ({ours / peer:.2f} x)" for peer in theirs)
            print(f"  {name:24} {1000 * ours:6.0f}", *peers, flush=True)


if __name__ == "__main__":
    main()
