"""`steadfit flag`: read a waterfall, flag it, and write the mask, the events and the figure."""

import argparse
import re
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from steadfit.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from steadfit.io.waterfalls import Located
    from steadfit.results.flagged import Flagged

_EXAMPLES = """\
examples:
  flag with a flexible baseline, and write night_mask.npy, night_events.csv and night_flags.png:
    steadfit flag night.npz
  choose the array, keep the flags that the file already has, and follow runs along time:
    steadfit flag scan.h5 --array data/power --mask data/flags --correlated time
  fit your own spectrum times a known gain:
    steadfit flag toy.npz --model my.py:sky --gain gain --prior 'theta=Uniform(0, 5)'
"""

_OUTPUTS = {"mask_out": "mask.npy", "events": "events.csv", "plot": "flags.png"}
_INPUTS = ("x", "time", "mask", "gain", "yerr")
_SHOWN = {"time": ".12g", "frequency": ".10g", "snr": ".1f", "probability": ".3f", "cells": "d"}
_PER_CELL = ("outlier_probability", "flags", "maps", "x", "time", "counts")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "flag",
        help="flag interference and transients in a waterfall",
        usage="steadfit flag FILE [options]",
        description="Flag a (time, frequency) array or a spectrum in a .npy, .npz, FITS or HDF5\n"
        "file. NAME is an array in that file, or another file that holds one array.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("file", metavar="FILE", help="the waterfall")
    parser.set_defaults(run=run)
    _add_reading(parser.add_argument_group("reading").add_argument)
    _add_fitting(parser.add_argument_group("fitting").add_argument)
    title = "output (by default in this folder, named after FILE)"
    _add_output(parser.add_argument_group(title).add_argument)


def _add_reading(add: Any) -> None:
    add("--array", metavar="NAME", help="the waterfall, if the file has several")
    add("--x", metavar="NAME", help="the channels' frequencies (default: found by name)")
    add("--time", metavar="NAME", help="the rows' times (default: found by name)")
    add("--transpose", action="store_true", help="the file's first axis is frequency")
    add("--mask", metavar="NAME", help="cells to leave out, marked True or 1")
    add("--yerr", metavar="NAME", help="the noise, or one number; without it, it is fitted")
    add("--gain", metavar="NAME", help="the known factor on the model")


def _add_fitting(add: Any) -> None:
    add("--model", help="a built-in model or FILE.py:FUNCTION (default: a flexible baseline)")
    add("--prior", action="append", metavar="NAME=PRIOR", help="a distribution, or a number")
    add(
        "--correlated",
        choices=("frequency", "time", "none"),
        help="the axis along which flags are linked (default: frequency, or with a model none)",
    )
    add("--form", choices=("mixture", "threshold"), default="mixture", help="of the likelihood")
    add("--anomaly-range", type=float, metavar="WIDTH", help="default: the range of the data")
    add("--method", choices=("auto", "averaged", "full"), default="auto", help="with a model")
    add("--seed", type=int, metavar="N", help="makes the result repeatable")
    add("--device", help="where to compute, such as cuda")


def _add_output(add: Any) -> None:
    add("--mask-out", metavar="FILE", help=".npy: True where flagged, or marked by --mask")
    add("--events", metavar="FILE", help="CSV with a row for each group of flagged cells")
    add("--plot", metavar="FILE", help="the figure: .png, .pdf or .svg")
    add("--output", metavar="FILE", help="also save the whole result, for steadfit.load")
    add("--overwrite", action="store_true", help="replace files that have the default names")
    add("--json", action="store_true", help="print JSON in place of the summary")


def run(args: argparse.Namespace) -> int:
    from steadfit.cli import output
    from steadfit.io.arrays import open_arrays
    from steadfit.io.waterfalls import locate

    paths = _destinations(args)
    model_file = (args.model or "").rpartition(":")[0] or args.model
    output.check_destinations(
        inputs=[args.file, model_file, *(getattr(args, name) for name in _INPUTS)],
        figures=[paths["plot"]],
        others=[paths["mask_out"], paths["events"], args.output],
    )
    with ExitStack() as stack:
        arrays = stack.enter_context(open_arrays(args.file))
        given = {name: _input(getattr(args, name), name, arrays, stack) for name in _INPUTS}
        located = locate(arrays, args.array, given.pop("x"), given.pop("time"), args.transpose)
        given = {k: located.companion(v) if hasattr(v, "swapped") else v for k, v in given.items()}
        result = _flag(args, located, given)
        _write(result, located, given["mask"], paths, args.output)
        print(_report(result, located, paths, args.json))
    return 0


def _destinations(args: argparse.Namespace) -> dict[str, str]:
    stem = re.sub(r"\.\w+(\.gz|\.fz)?$", "", Path(args.file).name)
    paths = {name: getattr(args, name) or f"{stem}_{end}" for name, end in _OUTPUTS.items()}
    for name, path in paths.items():
        # It may be the user's own: night_mask.npy is a likely neighbour of night.npy.
        if not (getattr(args, name) or args.overwrite) and Path(path).exists():
            raise InputError(
                f"{path} exists. Pass --overwrite, or another name with --{name.replace('_', '-')}."
            )
    if not paths["mask_out"].lower().endswith(".npy"):
        raise InputError(f"--mask-out must end in .npy: {paths['mask_out']}")
    return paths


def _input(word: str | None, name: str, arrays: dict[str, Any], stack: ExitStack) -> Any:
    """What an option names: an array in the file, the array in another file, or a number."""
    from steadfit.io.arrays import open_arrays
    from steadfit.io.waterfalls import named

    if word is None:
        return None
    if word not in arrays and Path(word).expanduser().is_file():
        found = stack.enter_context(open_arrays(word))
        if len(found) != 1:
            raise InputError(f"--{name} {word} must hold one array, not {len(found)}.")
        return next(iter(found.values()))
    if name == "yerr" and word not in arrays:
        try:
            return float(word)
        except ValueError:
            pass
    return named(arrays, word, f"--{name}")


def _flag(args: argparse.Namespace, located: "Located", given: dict[str, Any]) -> "Flagged":
    import steadfit as sf
    from steadfit.cli.model_options import chosen_model, parse_priors

    model, priors = chosen_model(args.model) if args.model else (None, {})
    if model is not None and located.x is None:
        raise InputError("--model needs the channels' frequencies. Name them with --x.")
    return sf.flag(
        model,
        located.x,
        located.waterfall,
        time=located.time,
        **given,
        priors=priors | parse_priors(args.prior),
        anomaly_range=args.anomaly_range,
        form=args.form,
        correlated=False if args.correlated == "none" else args.correlated,
        method=args.method,
        seed=args.seed,
        device=args.device,
    )


def _write(
    result: "Flagged", located: "Located", mask: Any, paths: dict[str, str], whole: str | None
) -> None:
    import numpy as np

    from steadfit.cli.output import save_figure
    from steadfit.io.atomic import replacing
    from steadfit.io.exports import write_csv

    flags = cast("Tensor", result.flags).cpu().numpy()
    if mask is not None:
        flags |= mask[...] != 0
    with replacing(paths["mask_out"]) as draft, draft.open("wb") as file:
        np.save(file, located.as_stored(flags))
    write_csv(dict(result.events), paths["events"])
    if whole:
        result.save(whole)
    save_figure(result.plot, paths["plot"])


def _report(result: "Flagged", located: "Located", paths: dict[str, str], as_json: bool) -> str:
    from steadfit.io.exports import to_json
    from steadfit.results.formatting import printable

    if as_json:
        return to_json(result, leave_out=_PER_CELL)
    layout = "with frequency as its first axis" if located.waterfall.swapped else "as it is stored"
    events = result.events
    axes = "".join(f", {kind} from {source}" for kind, source in located.sources.items())
    lines = [
        printable(f"Read {located.name}, {layout}{axes}."),
        repr(result),
        f"Events: {len(events):,}",
    ]
    if len(events):
        formats = {column: f"{{:{spec}}}".format for column, spec in _SHOWN.items()}
        lines.append(events[list(_SHOWN)].head(10).to_string(index=False, formatters=formats))
    return "\n".join([*lines, f"Wrote {printable(', '.join(paths.values()))}"])
