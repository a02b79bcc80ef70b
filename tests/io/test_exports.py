"""ArviZ, LaTeX, JSON and CSV."""

import csv
import json
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from torch.distributions import Normal

import steadfit as sf
from steadfit.io import exports, latex


def test_loo_agrees_with_exact_leave_one_out():
    arviz = pytest.importorskip("arviz")
    rng = np.random.default_rng(0)
    x, sigma = np.linspace(0, 1, 30), rng.uniform(0.5, 1, 30)
    y = 1 + 2 * x + sigma * rng.normal(size=30)
    data = sf.Data(x, np.where(np.arange(30) == 3, np.nan, y), sigma)
    wide = dict.fromkeys(("intercept", "slope"), Normal(0.0, 1000.0))
    exported = sf.fit(sf.models.line, data, priors=wide, draws=8000, seed=0).to_arviz()
    rows, exact = np.delete(np.arange(30), 3), []
    for row in rows:
        rest = rows[rows != row]
        line, cov = np.polyfit(x[rest], y[rest], 1, w=1 / sigma[rest], cov="unscaled")
        design = np.array([x[row], 1])
        spread = np.sqrt(design @ cov @ design + sigma[row] ** 2)
        exact.append(stats.norm.logpdf(y[row], design @ line, spread))
    loo = arviz.loo(exported, pointwise=True)
    found = loo.elpd_i if hasattr(loo, "elpd_i") else loo.loo_i
    # A term varies by up to 0.8 over the draws: a Monte Carlo error of 0.01.
    assert_allclose(found.values, exact, atol=0.04)
    assert exported.log_likelihood["y"].coords["point"].values.tolist() == (rows + 1).tolist()
    assert list(arviz.summary(exported, kind="stats").index) == ["intercept", "slope"]


def test_latex_has_the_published_digits():
    table = sf.least_squares(sf.models.line, sf.datasets.hogg2010()[4:]).to_latex()
    assert r"slope & $2.24 \pm 0.11$ \\" in table and r"intercept & $34 \pm 18$ \\" in table
    assert table.startswith(r"\begin{tabular}{lr}") and table.endswith(r"\end{tabular}")


@pytest.mark.parametrize(
    ("numbers", "text"),
    [
        ((0.1694, 0.0702, 0.1119), "$0.169^{+0.112}_{-0.070}$"),
        ((3.2e-15, 4.1e-17, 4.1e-17), r"$(3.200 \pm 0.041) \times 10^{-15}$"),
        ((5e7, 3e6, 1e6), r"$5.00^{+0.10}_{-0.30} \times 10^{7}$"),
        ((0.0, np.nan, np.nan), "$0$"),
        ((np.nan, np.inf, np.inf), "---"),
    ],
)
def test_latex_numbers(numbers, text):
    assert latex._with_errors(*numbers) == text


def test_latex_spells_out_what_pdflatex_lacks():
    assert latex.escaped("α Cen, Ω, Χ, −1, a--b") == r"$\alpha$ Cen, $\Omega$, X, $-$1, a-{}-b"


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    path = tmp_path / "kept.csv"
    path.write_text("kept")
    path.chmod(0o444)
    # Root may write anything, so ask the file's mode.
    monkeypatch.setattr(os, "access", lambda place, mode: bool(place.stat().st_mode & 0o200))
    with pytest.raises(sf.InputError, match=r"kept\.csv is read-only"):
        exports.write_csv({"a": [1]}, path)
    assert path.read_text() == "kept"


def test_text_from_a_file_stays_text(tmp_path):
    names = [r"\input{x}$_%", "=1+1"]
    data = sf.Data([1, 2, 3], [[1, 2, 4], [2, None, 7]], 1.0, object_labels=names)
    result = sf.least_squares(sf.models.line, data)
    assert r"\textbackslash{}input\{x\}\$\_\% &" in result.to_latex()
    for write in (exports.write_points, exports.write_parameters):
        write(result, tmp_path / "out.csv")
        rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
        assert (rows[0]["object"], rows[-1]["object"]) == (names[0], "'=1+1")
    strict = json.loads(exports.to_json(result), parse_constant=pytest.fail)
    assert strict["p_value"][1] is None and strict["data"]["object_labels"] == names


def test_a_dask_catalogue_is_exported_without_its_data():
    arrays = pytest.importorskip("dask.array")
    x, y = np.arange(6.0), np.random.default_rng(0).normal(size=(4, 6))
    names = {"object_labels": list("abcd")}
    chunked = sf.optimize(sf.models.line, sf.Data(x, arrays.from_array(y, (2, 6)), 1.0, **names))
    assert chunked.to_latex() == sf.optimize(sf.models.line, sf.Data(x, y, 1.0, **names)).to_latex()
    with pytest.raises(sf.InputError, match="stay on the cluster"):
        chunked[1].plot()
