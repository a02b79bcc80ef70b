"""The options of `steadfit fit`."""

import argparse
from typing import Any

BACKGROUNDS = ("hogg", "uniform", "offset")
POSTERIOR_METHODS = ("auto", "reweight", "hmc", "nuts")
METHODS = (*POSTERIOR_METHODS, "least-squares", "optimize", "bootstrap", "jackknife")

_EXAMPLES = """\
examples:
  a line that ignores outliers, with a figure and each point's probability:
    steadfit fit table.csv --x x --y y --yerr sigma_y --outliers --plot fit.pdf --points points.csv
  errors on both axes, intrinsic scatter, and limits marked by FLAG = 2:
    steadfit fit gas.fits --x MSTAR --y MH2 --xerr E_MSTAR --yerr E_MH2 --upper FLAG=2 --scatter
  cells like <0.5 that are 3 sigma limits, for some of the rows:
    steadfit fit flux.csv --x t --y F --yerr dF --limit-nsigma 3 --where 't>200' --model power_law
  your own function, with one parameter fixed:
    steadfit fit lc.ecsv --x t --y F --yerr dF --model my.py:decay \\
        --prior 'rate=LogUniform(0.01, 10)' --prior amplitude=5
  weighted least squares, for a script:
    steadfit fit table.csv --x x --y y --yerr sigma_y --method least-squares --json
"""


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "fit",
        help="fit a model to a table",
        usage="steadfit fit FILE --x COL --y COL [--yerr COL] [options]",
        description="Fit a model to a table: CSV, TSV, whitespace, VizieR, ECSV, FITS, VOTable,\n"
        "IPAC, AAS machine-readable or CDS. COL is a column's name, or col1, col2, ...\n"
        "TEST is a condition on a column, such as FLAG=2, 'Type!=FO,DM' or 'Per>2.5'.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("file", metavar="FILE", help="the table")
    parser.set_defaults(run=_run)
    _columns(parser.add_argument_group("columns").add_argument)
    _limits(parser.add_argument_group("limits (cells like <0.5 need no option)").add_argument)
    _reading(parser.add_argument_group("reading").add_argument)
    _fitting(parser.add_argument_group("fitting").add_argument)
    _output(parser.add_argument_group("output").add_argument)


def with_default_background(words: list[str]) -> list[str]:
    """Keeps a bare --outliers from taking the file's name that follows it as its value."""
    return [
        "--outliers=hogg" if word == "--outliers" and ("." in after or "/" in after) else word
        for word, after in zip(words, [*words[1:], ""], strict=True)
    ]


def _run(args: argparse.Namespace) -> int:
    from steadfit.cli.fit import run

    return run(args)


_REPEATED: dict[str, Any] = {"action": "append", "metavar": "COL"}


def _columns(add: Any) -> None:
    add("--x", required=True, **_REPEATED, help="repeat it for several predictors")
    add(
        "--y",
        required=True,
        **_REPEATED,
        help="repeat it to fit each row as an object; then give --x (a number), --yerr and any "
        "limit option once for each --y",
    )
    add("--yerr", **_REPEATED, help="errors, or one number; without it, a scatter is fitted")
    add("--yerr-minus", **_REPEATED, help="with --yerr-plus, asymmetric errors")
    add("--yerr-plus", **_REPEATED)
    add("--xerr", metavar="COL", help="errors on x, or one number")
    add("--rho", metavar="COL", help="the correlation of the x and y errors")
    add("--cov", metavar="FILE", help="the covariance of y, in place of --yerr: text, .npy or FITS")
    add("--systematics", metavar="FILE", help="a covariance to add to the squares of --yerr")
    add("--id", metavar="COL", help="names the points (default: column id, or the row number)")
    add(
        "--log",
        action="append",
        choices=("x", "y", "xy"),
        help="take log10, carrying errors and limits along",
    )


def _limits(add: Any) -> None:
    add("--upper", action="append", metavar="TEST", help="the rows that are upper limits")
    add("--lower", action="append", metavar="TEST", help="the rows that are lower limits")
    add("--upper-values", **_REPEATED, help="upper limits kept in a column of their own")
    add("--lower-values", **_REPEATED, help="the same for lower limits")
    add("--signs", **_REPEATED, help="a column of < and > that is not called l_NAME")
    add(
        "--limit-nsigma",
        type=float,
        metavar="N",
        help="for limits without an error: 3 for 3 sigma upper limits, inf for sharp thresholds",
    )
    add("--ignore", **_REPEATED, default=[], help="a column that only seems to mark limits")


def _reading(add: Any) -> None:
    add("--where", action="append", metavar="TEST", help="use only these rows; may be repeated")
    add("--missing", action="append", metavar="[COL=]VALUE", help="means no data, such as -99")
    add("--unit", action="append", metavar="COL=UNIT", help="replaces the unit in the file")
    add("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ',', if 1,234 is ambiguous")
    add("--encoding", help="if the file is neither UTF-8 nor UTF-16")
    add("--hdu", help="which table of a FITS file or VOTable")
    add("--readme", metavar="FILE", help="a CDS table's ReadMe, if it is in another folder")


def _fitting(add: Any) -> None:
    add(
        "--model",
        help="line (the default), 'polynomial(N)', linear (the default for several --x), "
        "power_law, modified_blackbody, or FILE.py:FUNCTION",
    )
    add(
        "--prior",
        action="append",
        metavar="NAME=PRIOR",
        help="a distribution, such as 'slope=Normal(0, 5)', or a number that fixes the parameter",
    )
    add("--scatter", action="store_true", help="fit noise beyond the error bars")
    add(
        "--outliers",
        nargs="?",
        const="hogg",
        choices=BACKGROUNDS,
        help="fit outliers, drawn from a Gaussian (the default), uniform or offset background",
    )
    add("--x-population", choices=("gaussian", "flat"), help="of the true x (default: gaussian)")
    add(
        "--method",
        type=lambda word: word.replace("_", "-"),
        choices=METHODS,
        default="auto",
        metavar="METHOD",
        help="for a posterior: auto (the default), reweight, hmc or nuts; for a best fit: "
        "least-squares, optimize, bootstrap or jackknife",
    )
    add("--start", action="append", metavar="NAME=VALUE", help="a first guess, for a best fit")
    add("--draws", type=int, metavar="N", help="how many posterior samples")
    add("--resamples", type=int, metavar="N", help="how many bootstrap resamples")
    add("--seed", type=int, metavar="N", help="makes the result repeatable")
    add("--device", help="where to compute, such as cuda")


def _output(add: Any) -> None:
    add("--json", action="store_true", help="print JSON in place of the summary")
    add("--plot", metavar="FILE", help="save the figure: .pdf, .png or .svg")
    add("--corner", metavar="FILE", help="save a corner plot of the posterior")
    add("--points", metavar="FILE", help="save each point's fit and outlier probability as CSV")
    add("--table", metavar="FILE", help="save the parameters as CSV or, if FILE is .tex, as LaTeX")
    add("--output", metavar="FILE", help="save the whole result, for steadfit.load")
