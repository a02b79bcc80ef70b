"""`steadfit fit`, as a user runs it."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import steadfit as sf
from steadfit.cli import main

HOGG = "table.csv --x x --y y --yerr sigma_y"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(sf.datasets.path("hogg2010"), "table.csv")

    def run(words):
        status = main(["fit", *words.split()])
        return status, *capsys.readouterr()

    return run


def run_json(run, words):
    status, out, err = run(f"{words} --json")
    assert status == 0, err
    return json.loads(out)


def imported_by(*words):
    """A new process's output, and the packages that it had imported by the end."""
    code = (
        "import atexit, runpy, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr));"
        "runpy.run_module('steadfit', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, check=True)
    return done.stdout.decode(), {name.partition(".")[0] for name in done.stderr.decode().split()}


def test_the_main_job_in_a_new_process_imports_nothing_slow():
    options = HOGG.split()[1:]
    out, packages = imported_by("fit", str(sf.datasets.path("hogg2010")), *options, "--outliers")
    assert re.search(r"slope +2\.2\d ± 0\.1\d", out) and "ln evidence" in out
    assert "points 2, 3, 4" in out and "20 of 20 points used" in out
    assert not packages & {"pandas", "astropy", "matplotlib", "arviz", "h5py"}


def test_help_waits_for_no_library():
    out, packages = imported_by("fit", "--help")
    assert "examples:" in out and not packages & {"torch", "numpy"}


def test_every_output_file(run):
    files = "--plot a.png --corner b.svg --points c.csv --table d.tex --output e.fit"
    found = run_json(run, f"--outliers {HOGG} --where id>1 --draws 500 --seed 1 {files}")
    assert Path("a.png").read_bytes().startswith(b"\x89PNG") and "<svg" in Path("b.svg").read_text()
    rows = list(csv.DictReader(Path("c.csv").read_text().splitlines()))
    assert [row["point"] for row in rows if row["flag"] == "True"] == ["2", "3", "4"]
    assert [float(row["outlier_probability"]) for row in rows] == found["outlier_probability"]
    assert "outlier\\_fraction" in Path("d.tex").read_text()
    loaded = sf.load("e.fit")
    assert all(hasattr(loaded, key) for key in found)
    assert found["log_evidence"] == loaded.log_evidence.item()
    assert found["values"]["slope"] == loaded.values["slope"].item()


@pytest.mark.parametrize(
    ("options", "name", "value", "error"),
    [
        ("--where id>4 --method least-squares", "slope", 2.2399208, 0.1077805),
        ("--where id>4 --method least_squares --model polynomial(2)", "c1", 1.5960505, 0.5797479),
        ("--method jackknife", "slope", 1.0767475, 0.874),
        ("--method optimize --outliers", "slope", 2.25882, None),
        (
            "--where id>4 --method optimize --xerr sigma_x --rho rho_xy --x-population flat",
            "slope",
            2.17647,
            None,
        ),
    ],
)
def test_reference_fits(run, options, name, value, error):
    found = run_json(run, f"{HOGG} {options}")
    assert_allclose(found["values"][name], value, rtol=1e-5)
    if error:
        assert_allclose(found["errors"][name], error, rtol=1e-3)


def test_priors_give_the_reference_evidence(run):
    priors = (
        "intercept=Normal(0,500) slope=normal(0,scale=5) outlier_fraction=Uniform(0,1) "
        "outlier_mean=Normal(400,300) outlier_scale=LogNormal(4.5,1)"
    )
    words = " ".join(f"--prior {prior}" for prior in priors.split())
    found = run_json(run, f"{HOGG} --outliers --seed 0 {words}")
    assert found["log_evidence"] == pytest.approx(-117.495, abs=0.05)


def test_a_model_and_priors_from_a_file(run):
    Path("mine.py").write_text(
        "from torch.distributions import Normal\n"
        "def straight(x, b, m):\n    return b + m * x\n"
        "priors = {'m': Normal(0.0, 1e6), 'b': 0.0}\n"
    )
    for spec in ("mine.py", "mine.py:straight"):
        found = run_json(run, f"{HOGG} --model {spec} --prior b=213.273492 --method optimize")
        assert found["values"] == {"m": pytest.approx(1.0767475)}
    status, _, err = run(f"{HOGG} --model mine.py --method least-squares")
    assert status == 2 and "fixes 'b'" in err


def test_limits_missing_values_and_notes(run):
    Path("t.csv").write_text("x;y;e\n1;<1,5;\n2;2,1;0,2\n3;2,9;0,2\n4;-99;0,2\n;<3;\n5;>4;0,3\n")
    words = "t.csv --x x --y y --yerr e --missing -99 --method optimize"
    status, out, err = run(words)
    assert (status, out) == (2, "") and "--limit-nsigma 3" in err
    status, out, err = run(f"{words} --limit-nsigma 3")
    assert "4 of 6 points used, 1 upper limit, 1 lower limit, 2 left out" in out
    assert re.fullmatch(r"steadfit: note: .*limits cannot be used.*line 6\.\n", err)


def test_a_catalogue(run):
    Path("t.csv").write_text("id,a,b,c\nfirst,1,2,3\nsecond,2,4,6\n")
    bands = " ".join(f"--x {x} --y {y} --yerr 0.1" for x, y in zip("123", "abc", strict=True))
    assert run(f"t.csv {bands} --method least-squares --table out.csv")[0] == 0
    rows = csv.DictReader(Path("out.csv").read_text().splitlines())
    slopes = {row["object"]: float(row["slope"]) for row in rows}
    assert slopes == pytest.approx({"first": 1, "second": 2})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("absent.csv --x x --y y", "No such file"),
        (". --x x --y y", "Cannot read"),
        ("table.csv --x x --y flux", "Its columns are 'id', 'x'"),
        (f"{HOGG} --model cubic", "no built-in model"),
        (f"{HOGG} --model absent.py:f", "no file absent.py"),
        (f"{HOGG} --model broken.py:f", "broken.py, line 2: ZeroDivisionError"),
        (f"{HOGG} --prior slope", "NAME=VALUE"),
        (f"{HOGG} --prior slop=1", "slope"),
        (f"{HOGG} --prior slope=Norml(0,1)", "Did you mean 'Normal'"),
        (f"{HOGG} --prior slope=Normal(0,-1)", "not a valid Normal(loc, scale)"),
        (f"{HOGG} --prior slope=Normal(print(1),1)", "must be a number"),
        (f"{HOGG} --method least-squares --outliers", "does not take --outliers"),
        (f"{HOGG} --start slope=1", "does not take --start"),
        (f"{HOGG} --method optimize --corner c.png", "needs a posterior"),
        (f"{HOGG} --yerr-plus sigma_x", "both --yerr-minus and --yerr-plus"),
        (f"{HOGG} --points table.csv", "would replace an input"),
        (f"{HOGG} --points a.csv --table a.csv", "Two outputs"),
        (f"{HOGG} --plot absent/a.png", "does not exist"),
        (f"{HOGG} --plot a.doc", "must end in"),
        (f"{HOGG} --draws 0", "draws"),
        (f"{HOGG} --device abacus", "abacus"),
    ],
)
def test_a_mistake_gets_a_message_and_loses_nothing(run, words, message):
    Path("broken.py").write_text("import math\n1 / 0\n")
    status, out, err = run(words)
    assert (status, out) == (2, "") and message in err and "Traceback" not in err
    assert Path("table.csv").read_text() == sf.datasets.path("hogg2010").read_text()


@pytest.mark.parametrize(
    ("failure", "status"), [(sf.ConvergenceError("\x1b[2J"), 1), (KeyboardInterrupt(), 130)]
)
def test_a_failed_fit_has_its_own_status(run, monkeypatch, failure, status):
    def fit(model, data, method):
        raise failure

    monkeypatch.setitem(vars(sf), "fit", fit)
    found, out, err = run(HOGG)
    assert (found, out) == (status, "") and err.startswith("steadfit:") and "\x1b" not in err


def test_a_repeated_log_takes_both_axes(run):
    twice, once = (
        run_json(run, f"{HOGG} --method least-squares {words}")["values"]
        for words in ("--log y --log x", "--log xy")
    )
    assert twice == once
