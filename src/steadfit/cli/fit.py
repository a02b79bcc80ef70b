"""`steadfit fit`: read, fit, print and save."""

import inspect
from argparse import Namespace
from typing import Any

from torch.distributions import Distribution

import steadfit as sf
from steadfit.api.assembly import FAILED, STATUSES
from steadfit.cli import output
from steadfit.cli.fit_options import POSTERIOR_METHODS
from steadfit.cli.model_options import assignments, chosen_model, number, parse_priors
from steadfit.data import Data
from steadfit.errors import InputError
from steadfit.io import exports
from steadfit.runtime import resolve_device

_PER_BAND = ("upper_values", "lower_values", "signs")


def run(args: Namespace) -> int:
    if args.corner and args.method not in POSTERIOR_METHODS:
        raise InputError(f"--corner needs a posterior, which --method {args.method} does not give.")
    if len(args.y) > 1 and (args.plot or args.corner):
        raise InputError("A figure shows one object. Save the catalogue's fits with --table.")
    model_file = (args.model or "").rpartition(":")[0] or args.model
    output.check_destinations(
        inputs=[args.file, args.readme, args.cov, args.systematics, model_file],
        figures=[args.plot, args.corner],
        others=[args.points, args.table, args.output],
    )
    data = _read(args)
    model, priors = chosen_model(args.model or ("linear" if data.x_has_columns else "line"))
    result = _fit(args, model, data, priors)
    try:
        print(exports.to_json(result) if args.json else result, flush=True)
    finally:  # a closed pipe must not cost the files
        _save(args, result)
    if data.is_catalogue and set(result.status.tolist()) <= set(STATUSES[FAILED:]):
        raise sf.ConvergenceError("no object could be fitted.")
    return 0


def _save(args: Namespace, result: Any) -> None:
    if args.output:
        result.save(args.output)
    if args.points:
        exports.write_points(result, args.points)
    if args.table:
        exports.write_parameters(result, args.table)
    if args.plot:
        output.save_figure(result.plot, args.plot)
    if args.corner:
        output.save_figure(result.corner, args.corner)


def _read(args: Namespace) -> Data:
    return sf.read(
        args.file,
        **_measured_columns(args),
        xerr=_column_or_number(args.xerr),
        rho=_column_or_number(args.rho),
        cov=args.cov,
        systematics=args.systematics,
        limit_nsigma=args.limit_nsigma,
        where=args.where,
        missing=_missing(args),
        ignore=args.ignore,
        id=args.id,
        log="".join(sorted(set("".join(args.log)))) if args.log else None,
        units=assignments(args.unit, "--unit"),
        decimal=args.decimal,
        encoding=args.encoding,
        hdu=int(args.hdu) if args.hdu and args.hdu.isdecimal() else args.hdu,
        readme=args.readme,
    )


def _measured_columns(args: Namespace) -> dict[str, Any]:
    """The options that come once for each --y. An empty one stands for none."""
    columns = {"y": args.y, "yerr": _errors(args)} | {
        name: getattr(args, name) for name in _PER_BAND
    }
    flags = {"upper": args.upper, "lower": args.lower}
    if len(args.y) > 1:
        lists = {name: v and [item or None for item in v] for name, v in (columns | flags).items()}
        return lists | {"x": [_column_or_number(word) for word in args.x]}
    for name, values in columns.items():
        if values and len(values) > 1:
            raise InputError(f"--{name.replace('_', '-')} is given more often than --y.")
    single = {name: values and values[0] for name, values in columns.items()}
    return single | flags | {"x": args.x[0] if len(args.x) == 1 else args.x}


def _errors(args: Namespace) -> list[Any] | None:
    if not (args.yerr_minus or args.yerr_plus):
        return args.yerr and [_column_or_number(word) for word in args.yerr]
    if args.yerr or len(args.yerr_minus or ()) != len(args.yerr_plus or ()):
        raise InputError("Give either --yerr, or both --yerr-minus and --yerr-plus.")
    pairs = zip(args.yerr_minus, args.yerr_plus, strict=True)
    return [tuple(map(_column_or_number, pair)) for pair in pairs]


def _column_or_number(word: str | None) -> Any:
    try:
        return None if word is None else float(word)
    except ValueError:
        return word


def _missing(args: Namespace) -> dict[str | None, list[str]]:
    """The values that mean no data: under None, those for every column."""
    missing: dict[str | None, list[str]] = {}
    for word in args.missing or ():
        column, _, value = word.rpartition("=")
        missing.setdefault(column or None, []).append(value)
    return missing


def _fit(args: Namespace, model: Any, data: Data, file_priors: dict[str, Any]) -> Any:
    is_posterior = args.method in POSTERIOR_METHODS
    call = sf.fit if is_posterior else getattr(sf, args.method.replace("-", "_"))
    accepted = inspect.signature(call).parameters
    if "priors" not in accepted:
        _require_nothing_fixed(file_priors, args.method)
        file_priors = {}
    starts = assignments(args.start, "--start")
    options = {
        "priors": file_priors | parse_priors(args.prior) or None,
        "start": {name: number(text, f"--start {name}") for name, text in starts.items()} or None,
        "scatter": args.scatter or None,
        "outliers": args.outliers,
        "x_population": args.x_population,
        "draws": args.draws,
        "resamples": args.resamples,
        # A method without randomness is repeatable already.
        "seed": args.seed if "seed" in accepted else None,
        "method": args.method if is_posterior else None,
    }
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - accepted.keys():
        option = name.removesuffix("s") if name == "priors" else name.replace("_", "-")
        raise InputError(f"--method {args.method} does not take --{option}.")
    return call(model, data.to(resolve_device(args.device)) if args.device else data, **given)


def _require_nothing_fixed(priors: dict[str, Any], method: str) -> None:
    """A method may do without a file's priors, but to free a fixed value would change the model."""
    for name, prior in priors.items():
        if not isinstance(prior, Distribution):
            raise InputError(
                f"The model's file fixes {name!r}, which --method {method} cannot do. Use "
                "--method optimize."
            )
