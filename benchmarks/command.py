"""The command line beside short scripts that do the same with pandas and the best peer.

Ours is given less the time to import torch. The scripts keep all of their imports' time.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import report, timed

READ = """
import sys, numpy as np, pandas as pd
table = pd.read_csv(sys.argv[1], engine="pyarrow")
x, y, e = (table[name].to_numpy() for name in "xye")
"""
STATSMODELS = """
from statsmodels.regression.linear_model import WLS
fit = WLS(y, np.column_stack([np.ones_like(x), x]), e**-2).fit()
print(fit.params, fit.bse)
"""
POINTS = """
table.assign(fitted=fit.fittedvalues, residual=fit.resid).to_csv(sys.argv[2])
"""
CURVE_FIT = """
from scipy.optimize import curve_fit
print(curve_fit(lambda x, a, b: a * x**b, x, y, [5, 0.5], e, absolute_sigma=True))
"""
BOOTSTRAP = """
from scipy.stats import bootstrap
def slope(x, y, w, axis):
    x = x - (w * x).sum(axis, keepdims=True) / w.sum(axis, keepdims=True)
    return (w * x * y).sum(axis) / (w * x * x).sum(axis)
options = {"n_resamples": 100, "batch": max(2**17 // len(x), 1), "method": "percentile"}
print(bootstrap((x, y, e**-2), slope, paired=True, **options).standard_error)
"""
# The line's likelihood is reduced to its sums, as a careful user would for a long table.
EMCEE = """
import emcee
design = np.column_stack([1 / e, x / e])
gram = design.T @ design
best = np.linalg.solve(gram, design.T @ (y / e))
def density(walkers):
    return -0.5 * (((walkers - best) @ gram) * (walkers - best)).sum(1)
sampler = emcee.EnsembleSampler(256, 2, density, vectorize=True, moves=emcee.moves.DEMove())
sampler.run_mcmc(np.random.multivariate_normal(best, np.linalg.inv(gram), 256), 300)
print(np.percentile(sampler.get_chain(flat=True), [16, 50, 84], 0))
"""
CASES = (
    ("", "emcee", EMCEE),
    ("--method least-squares", "statsmodels", STATSMODELS),
    ("--method least-squares --json", "statsmodels", STATSMODELS),
    ("--method least-squares --points OUT", "statsmodels", STATSMODELS + POINTS),
    ("--method optimize --model power_law", "curve_fit", CURVE_FIT),
    ("--method bootstrap --resamples 100", "scipy.stats.bootstrap", BOOTSTRAP),
)
# Just as the command does it, so that no more is taken off than the command spends.
IMPORT_TORCH = "import gc; gc.disable(); import torch; gc.freeze()"


def seconds(*arguments, repeats=3):
    def run():
        subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)

    return timed(run, repeats)[0]


def write_table(path, rows):
    rng = np.random.default_rng(0)
    x, errors = rng.uniform(1, 10, rows), rng.uniform(0.5, 2, rows)
    table = pd.DataFrame({"x": x, "y": 5 * x**0.8 + errors * rng.normal(size=rows), "e": errors})
    table.to_csv(path, index=False, float_format="%.6g")


def main(sizes=(20, 1_000_000)):
    report("steadfit --help", f"{seconds('-m', 'steadfit', '--help'):.2f} s")
    torch_time = seconds("-c", IMPORT_TORCH, repeats=5)
    report("import torch", f"{torch_time:.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        table, out = Path(folder, "table.csv"), Path(folder, "points.csv")
        command = ("-m", "steadfit", "fit", table, "--x", "x", "--y", "y", "--yerr", "e")
        for rows in sizes:
            write_table(table, rows)
            repeats = 3 if rows < 1000 else 1
            for options, name, script in CASES:
                words = [out if word == "OUT" else word for word in options.split()]
                ours = seconds(*command, *words, repeats=repeats) - torch_time
                theirs = seconds("-c", READ + script, table, out, repeats=repeats)
                ratio = f"{theirs / max(ours, 0.01):.1f} x {name}, which takes {theirs:.2f} s"
                report(f"{rows:,} rows {options}", f"{ours:.2f} s", ratio)


if __name__ == "__main__":
    main()
