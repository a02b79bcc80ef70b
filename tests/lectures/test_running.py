"""The lectures still give their saved outputs, and would not if a likelihood were wrong."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

LECTURES = Path(__file__).parents[2] / "lectures"
NAMES = sorted(path.stem for path in LECTURES.glob("*.ipynb"))


@pytest.fixture
def folder(tmp_path):
    """A copy of the lectures, away from the project's own pytest settings."""
    return shutil.copytree(LECTURES, tmp_path / "lectures")


def nbval(folder, name, **variables):
    """pytest's report on one notebook, which stops at the first cell that fails."""
    command = [sys.executable, "-m", "pytest", "-xq", "-p", "nbval.plugin", "--nbval"]
    environment = {key: value for key, value in os.environ.items() if key != "MPLBACKEND"}
    environment |= {"TQDM_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables}
    return subprocess.run(
        [*command, "--nbval-current-env", f"{name}.ipynb"],
        cwd=folder,
        env=environment,
        capture_output=True,
        encoding="utf-8",
        timeout=900,
    )


def assert_fails_part_way(run, reason):
    """A failure in the first cell would mean only that the notebook could not start."""
    assert re.search(r"1 failed, \d+ passed", run.stdout), run.stdout + run.stderr
    assert reason in run.stdout, run.stdout


def replace_once(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert text.count(old) == 1
    path.write_text(text.replace(old, new), encoding="utf-8")


@pytest.mark.parametrize("name", NAMES)
def test_lecture_gives_its_saved_outputs(folder, name):
    run = nbval(folder, name)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_lecture_holds_without_vector_instructions(folder, name):
    run = nbval(folder, name, ATEN_CPU_CAPABILITY="default")
    assert run.returncode == 0, run.stdout + run.stderr


def test_a_changed_digit_fails(folder):
    replace_once(folder / "01_least_squares.ipynb", "slope -9.453,", "slope -9.454,")
    assert_fails_part_way(nbval(folder, "01_least_squares"), "Cell outputs differ")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("03_detection_limits", "-2 * torch.special.log_ndtr", "2 * torch.special.log_ndtr"),
        ("04_outliers", "log1p(-outlier_fraction)", "log1p(outlier_fraction)"),
        ("06_errors_on_both_axes", "- 2 * slope * data.rho", "+ 2 * slope * data.rho"),
        ("08_reweighting", "rr - 2 * d * rG", "rr + 2 * d * rG"),
    ],
)
def test_a_wrong_sign_in_a_lecture_fails_it(folder, name, right, wrong):
    replace_once(folder / f"{name}.ipynb", right, wrong)
    assert_fails_part_way(nbval(folder, name), "AssertionError")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "function", "wrong"),
    [
        ("00_tensors_and_pyro", "gaussian", "lambda y, mean, sigma: right(y, -mean, sigma)"),
        ("03_detection_limits", "log_normal_cdf", "lambda z: right(-z)"),
        ("04_outliers", "mixture", "lambda good, bad, fraction: right(good, -bad, fraction)"),
        ("07_anomaly_flagging", "gaussian_residual", "lambda *terms: -right(*terms)"),
    ],
)
def test_a_wrong_sign_in_the_library_fails_its_lecture(folder, name, function, wrong):
    with (folder / "blackboard.py").open("a", encoding="utf-8") as shared:
        shared.write(
            "from steadfit import likelihoods\n"
            f"right = likelihoods.{function}\n"
            f"likelihoods.{function} = {wrong}\n"
        )
    assert_fails_part_way(nbval(folder, name), "AssertionError")
