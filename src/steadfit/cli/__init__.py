"""The `steadfit` command. Nothing heavy is imported until the arguments have been accepted."""

import argparse
import gc
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from steadfit import __version__
from steadfit.cli import fit_options, flag
from steadfit.errors import ConvergenceError, InputError
from steadfit.results.formatting import printable

# The library's messages advise in Python. These are the same things on the command line.
_AS_OPTIONS = {
    r"\blimit_nsigma=(\w+)": r"--limit-nsigma \1",
    r"\b(limit_nsigma|upper_values|lower_values)\b": lambda match: (
        "--" + match[1].replace("_", "-")
    ),
    r"\bscatter=True\b": "--scatter",
    r"\bsf\.optimize\b": "--method optimize",
    r"\bsf\.fit\b": "--method auto",
    r"\bstart=\{\.\.\.\}": "--start NAME=VALUE",
    r"\bmethod=[\"'](\w+)[\"']": r"--method \1",
    r"\bpriors=\{[\"'](\w+)[\"']: ([^{}]*)\}": r"--prior '\1=\2'",
    r"\b([Ss]et) (decimal|its encoding)\b": lambda match: f"{match[1]} --{match[2].split()[-1]}",
    r"\bwith upper or lower\b": "with --upper or --lower",
    r"(?<!-)\b(upper|signs|ignore) (?=')": r"--\1 ",
    r"\bpass waterfall\.T\b": "add or remove --transpose",
    r"\bname it as missing\b": "name it with --missing",
}


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="steadfit",
        description="Fit models to data with error bars, limits, outliers and interference.",
        epilog="example:  steadfit fit table.csv --x x --y y --yerr sigma_y --outliers",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"steadfit {__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    fit_options.add_parser(commands)
    flag.add_parser(commands)
    return top


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0, 1 for a failed fit, 2 for bad input or 130 for Ctrl-C."""
    words = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    args = parser().parse_args(fit_options.with_default_background(words))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has χ or ±
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            if argv is None:
                _import_torch_for_good()
            status = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as after `| head`; the rest must not be flushed at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        return _say("error", error, 2)
    except ConvergenceError as error:
        return _say("no result", error, 1)
    except MemoryError:
        return _say("no result", "out of memory. Try fewer rows or --draws.", 1)
    except KeyboardInterrupt:
        return _say("stopped", "interrupted.", 130)


def _import_torch_for_good() -> None:
    """Keep the garbage collector off torch's objects, which a command needs to its end.

    Scanning them, as they load and again at exit, takes a third of a short command's time.
    """
    gc.disable()
    import torch  # noqa: F401

    gc.freeze()
    gc.enable()


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    _say("note", message, 0)


def _say(kind: str, message: object, status: int) -> int:
    text = str(message)
    for pattern, option in _AS_OPTIONS.items():
        text = re.sub(pattern, option, text)  # type: ignore[call-overload]
    shown = "\n".join(map(printable, text.split("\n")))
    print(f"steadfit: {kind}: {shown}", file=sys.stderr)
    return status
