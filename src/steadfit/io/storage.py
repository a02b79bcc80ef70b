"""Saved results: a zip archive of `result.json` and NumPy arrays, as docs/results.md has it."""

import json
import os
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

import steadfit
from steadfit import models
from steadfit.errors import InputError
from steadfit.io.atomic import replacing
from steadfit.io.encoding import Decoder, Encoder
from steadfit.problem.curves import FunctionCurve
from steadfit.problem.objects import first_finite
from steadfit.runtime import scoped

FORMAT = "steadfit-result"
VERSION = 1
MANIFEST = "result.json"
FINGERPRINT_POINTS = 64
FINGERPRINT_TOLERANCE = 1e-6  # enough for another CPU, or for single precision inside the function


def save(result: Any, path: str | os.PathLike[str]) -> None:
    """Write `result` to `path`. If that fails, an earlier file there is left as it was."""
    encoder = Encoder()
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": f"steadfit {steadfit.__version__}",
        "result": encoder.encode(result),
        "fingerprint": encoder.encode(_fingerprint(result)),
    }
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr(MANIFEST, json.dumps(manifest, indent=1, allow_nan=False))
        for name, array in encoder.arrays.items():
            with archive.open(name, "w", force_zip64=True) as member:
                _write_array(member, array)


def _write_array(member: IO[bytes], array: Any) -> None:
    if isinstance(array, np.ndarray):
        np.lib.format.write_array(member, array, allow_pickle=False)
        return
    # A Dask array may not fit in memory, so it goes a row of chunks at a time.
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(member, header)
    for row in range(array.numblocks[0]):
        member.write(np.asarray(array.blocks[row], dtype=array.dtype).tobytes())


def load(path: str | os.PathLike[str], *, model: Any = None) -> Any:
    """Read what `result.save(path)` wrote, onto the CPU. No code in the file is ever run.

    A built-in model is restored. A function of your own is not saved: pass it as `model` to
    predict, plot or profile. It is refused unless it gives the curve that was fitted.

    >>> import steadfit as sf, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sf.least_squares(sf.models.line, sf.datasets.hogg2010()).save(f"{folder}/line.fit")
    ...     print(f"{load(f'{folder}/line.fit').values['slope']:.4f}")
    1.0767
    """
    try:
        with zipfile.ZipFile(Path(path).expanduser()) as archive, scoped(torch.device("cpu"), 0):
            manifest = _manifest(archive, path)
            decoder = Decoder(lambda name: _read_array(archive, name), model)
            result = decoder.decode(manifest["result"])
            fingerprint = decoder.decode(manifest["fingerprint"])
    except InputError:
        raise
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception as error:  # damage can surface as almost any error, in zipfile or NumPy
        raise InputError(
            f"{path} is damaged, or is not a saved steadfit result ({error})."
        ) from error
    if model is not None:
        _require_same_model(result, model, fingerprint, decoder.wants_function)
    return result


def _manifest(archive: zipfile.ZipFile, path: Any) -> dict[str, Any]:
    # Without compression, the contents cannot be larger than the file.
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
        raise ValueError("it is compressed")
    manifest = json.loads(archive.read(MANIFEST))
    if manifest["format"] != FORMAT:
        raise ValueError(f"its format is {manifest['format']!r:.60}")
    if manifest["version"] > VERSION:
        raise InputError(
            f"{path} has format version {manifest['version']}, and this steadfit reads up to "
            f"{VERSION}. Upgrade steadfit."
        )
    return manifest


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # reaching the end also makes zipfile verify the checksum
            raise ValueError(f"{name} is longer than its array")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _fingerprint(result: Any) -> torch.Tensor | None:
    """A user's function at the best fit, by which to know that function again."""
    predictor = getattr(result, "predictor", None)
    if predictor is None or result.data is None or not isinstance(predictor.curve, FunctionCurve):
        return None
    if result.model is None:
        return None
    data = result.data
    with scoped(data.device, 0):
        first = first_finite(predictor.theta)
        chosen = predictor.select(first)
        x = data.x[first] if data.x_per_object else data.x.unsqueeze(0)
        if predictor.curve.function.pointwise:
            x = x[:, torch.atleast_2d(data.valid)[first[0]]]
        curve = chosen.curve.evaluate(x, chosen.theta).flatten()
    return curve[:: -(-len(curve) // FINGERPRINT_POINTS)]


def _require_same_model(result: Any, model: Any, fingerprint: Any, wants_function: bool) -> None:
    name = getattr(result, "model_name", None)
    if not wants_function:
        if name is None or models.built_in_name(model) != name:
            raise InputError("This result does not use a function of yours, so leave out model.")
        return
    if fingerprint is None:
        return
    try:
        curve = _fingerprint(result)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"model is not the function {name!r} that was fitted: {error}") from error
    tolerance = FINGERPRINT_TOLERANCE * float(fingerprint.nan_to_num(0, 0, 0).abs().max())
    if (
        curve is None
        or curve.shape != fingerprint.shape
        or not torch.allclose(curve, fingerprint, 0, tolerance, equal_nan=True)
    ):
        raise InputError(
            f"model is not the function {name!r} that was fitted: with the fitted parameters it "
            "gives another curve."
        )
