"""`steadfit flag`, and the readers behind it."""

import json

import h5py
import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from waterfall.flag_cases import clean_waterfall

import steadfit as sf
from steadfit.cli import main
from steadfit.io.arrays import open_arrays
from steadfit.io.waterfalls import locate

DATA, SIGMA = clean_waterfall(1, 40, 64)
DATA[11, 23] += 50 * SIGMA[11, 23]
FREQUENCY, TIME = 100 + 0.5 * np.arange(64), 10.0 * np.arange(40)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def image(data, **axes):
    """`axes` maps a CTYPE to its values, in the order of FITS: the fastest axis first."""
    hdu = fits.PrimaryHDU(data)
    for n, (kind, values) in enumerate(axes.items(), 1):
        cards = {"CTYPE": kind, "CRPIX": 3.0, "CRVAL": values[2], "CDELT": values[1] - values[0]}
        hdu.header.update({f"{key}{n}": value for key, value in cards.items()})
    return hdu


def scaled_integers(path):
    hdu = image(DATA.copy(), FREQ=FREQUENCY, TIME=TIME)
    hdu.scale("int16", "minmax")
    hdu.writeto(path)


def like_callisto(path):
    columns = [
        fits.Column(n, f"{len(v)}D", array=[v])
        for n, v in (("TIME", TIME), ("FREQUENCY", FREQUENCY))
    ]
    primary = image(DATA.T, **{"Time [UT]": TIME + 5, "Frequency [MHz]": -np.arange(64.0)})
    fits.HDUList([primary, fits.BinTableHDU.from_columns(columns)]).writeto(path)


def table_of_spectra(path):
    columns = [fits.Column("DATA", "64D", array=DATA), fits.Column("TIME", "D", array=TIME)]
    hdus = [fits.BinTableHDU.from_columns(columns), fits.ImageHDU(FREQUENCY, name="FREQ")]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(path)


def nested_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("scan/power", data=DATA.T[:, None], compression="gzip")
        file.update({"scan/flags": np.zeros((64, 40), bool), "freqs": FREQUENCY[None], "t": TIME})
        file["observer"] = "nobody"


WRITERS = {
    "plain.npz": lambda p: np.savez(
        p, data=DATA, freq_mhz=FREQUENCY, time=TIME, weight=SIGMA, meta={}
    ),
    "turned.NPZ": lambda p: np.savez_compressed(open(p, "wb"), d=DATA.T, x=FREQUENCY, mjd=TIME),  # noqa: PTH123, SIM115
    "cube.fits": lambda p: image(DATA[None, None], FREQ=FREQUENCY, TIME=TIME).writeto(p),
    "scaled.fits": scaled_integers,
    "callisto.fit.gz": like_callisto,
    "table.fits": table_of_spectra,
    "nested.h5": nested_hdf5,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_layout_gives_the_same_waterfall(name):
    WRITERS[name](name)
    with open_arrays(name) as arrays:
        found = locate(arrays)
        np.testing.assert_allclose(found.waterfall[...], DATA, atol=np.ptp(DATA) / 6e4)
        np.testing.assert_array_equal(found.as_stored(found.waterfall[...]), found.waterfall.source)
        events = sf.flag(None, found.x, found.waterfall, time=found.time).events
    assert events[["time", "frequency"]].to_numpy().tolist() == [[110.0, 111.5]]


@pytest.mark.parametrize("name", ["t_rx", "f_sky", "int_time", "freq_width", "restfreq"])
def test_housekeeping_is_no_axis(name):
    values = np.full(40, 1420.0) if name == "restfreq" else np.random.default_rng(0).random(40)
    np.savez("night.npz", data=DATA, **{name: values})
    with open_arrays("night.npz") as arrays:
        found = locate(arrays)
    assert (found.x, found.time, found.waterfall.shape) == (None, None, DATA.shape)


def test_the_dimensions_of_a_square_netcdf_file_tell_its_axes(capsys):
    with h5py.File("night.nc", "w") as file:
        file.update({"power": DATA[:, :40].T, "frequency": FREQUENCY[:40], "time": TIME})
        for axis, name in enumerate(["frequency", "time"]):
            file[name].make_scale(name)
            file["power"].dims[axis].attach_scale(file[name])
    assert main(["flag", "night.nc"]) == 0
    assert "first axis, frequency from frequency, time from time" in capsys.readouterr().out
    events = pd.read_csv("night_events.csv")
    assert events[["time", "frequency"]].to_numpy().tolist() == [[110.0, 111.5]]


def test_the_command_writes_the_mask_the_events_and_the_figure(tmp_path, capsys):
    np.save("night.npy", DATA.T)
    old = np.zeros((64, 40), bool)
    old[3] = True
    np.save("old.npy", old)
    assert main(["flag", "night.npy", "--transpose", "--mask", "old.npy"]) == 0
    assert "1 of 2,520 cells" in capsys.readouterr().out
    old[23, 11] = True
    assert np.array_equal(np.load("night_mask.npy"), old)
    assert pd.read_csv("night_events.csv")[["row", "channel"]].to_numpy().tolist() == [[11, 23]]
    assert (tmp_path / "night_flags.png").read_bytes().startswith(b"\x89PNG")


def test_a_model_from_a_file(tmp_path, capsys):
    toy = sf.datasets.toy_waterfall(20, 5)
    np.savez("toy.npz", x=toy.x, waterfall=toy.waterfall, gain=toy.gain)
    (tmp_path / "my.py").write_text("def sky(x, theta):\n    return (x / 100) ** -theta\n")
    words = [
        "--model",
        "my.py",
        "--gain",
        "gain",
        "--prior",
        "theta=Uniform(0, 5)",
        "--yerr",
        "0.25",
    ]
    assert main(["flag", "toy.npz", *words, "--json", "--seed", "0", "--output", "toy.fit"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert abs(printed["values"]["theta"] - 2.55) < 4.5 * printed["errors"]["theta"]
    assert np.array_equal(np.load("toy_mask.npy"), toy.anomalies)
    assert len(sf.load("toy.fit").events) == 5


@pytest.mark.parametrize(
    ("arrays", "words", "message"),
    [
        ({"a": DATA, "b": DATA}, [], "Any of a (40, 64), b (40, 64)"),
        ({"power": DATA}, ["--array", "powr"], "Did you mean 'power'"),
        ({"a": np.stack([DATA, DATA])}, [], "one polarisation"),
        ({"a": DATA * 1j}, [], "complex"),
        ({"a": DATA * np.nan}, [], "no valid cell"),
        ({"a": np.array(["text"])}, [], "no waterfall"),
        ({"a": DATA, "freq_lo": FREQUENCY, "freq_hi": FREQUENCY}, [], "Choose with --x"),
        ({"a": DATA}, ["--model", "line"], "needs the channels' frequencies"),
        ({"a": DATA}, ["--events", "in.npz"], "would replace an input"),
    ],
)
def test_bad_files_name_their_cause(arrays, words, message, tmp_path, capsys):
    np.savez("in.npz", **arrays)
    assert main(["flag", "in.npz", *words]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in.npz"]


@pytest.mark.parametrize("name", ["plain.npz", "cube.fits", "nested.h5", "plain.npy"])
def test_a_truncated_file_is_refused(name, tmp_path, capsys):
    WRITERS.get(name, lambda path: np.save(path, DATA))(name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:10_000])
    assert main(["flag", name]) == 2
    assert f"Cannot read {name}" in capsys.readouterr().err


def test_a_users_own_mask_is_not_replaced(capsys):
    np.save("night.npy", DATA)
    np.save("night_mask.npy", [1, 2, 3])
    assert main(["flag", "night.npy"]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert np.load("night_mask.npy").tolist() == [1, 2, 3]


@pytest.mark.parametrize("channels", [40, 64])
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("shape", ["times", "channels"])
def test_a_mask_of_whole_rows_or_channels_keeps_its_axis(channels, swapped, shape, monkeypatch):
    monkeypatch.setattr("steadfit.cli.output.save_figure", lambda *_: None)
    data = DATA[:, :channels]
    mask = (np.arange(40) < 3)[:, None] if shape == "times" else (np.arange(channels) < 3)[None]
    expected = np.broadcast_to(mask, data.shape).copy()
    expected[11, 23] = True
    turn = np.transpose if swapped else np.asarray
    np.savez("night.npz", data=turn(data), bad=turn(mask))
    assert main(["flag", "night.npz", "--mask", "bad", *["--transpose"] * swapped]) == 0
    assert (np.load("night_mask.npy") == turn(expected)).all()


@pytest.mark.parametrize("channels", [40, 64])
def test_a_stack_of_gains_is_turned_with_its_waterfall(channels):
    gains = np.stack([DATA, SIGMA])[..., :channels]
    np.savez("night.npz", data=gains[0].T, gain=gains.swapaxes(1, 2))
    with open_arrays("night.npz") as arrays:
        located = locate(arrays, "data", transpose=True)
        assert (located.companion(arrays["gain"]) == gains).all()


GONE = np.random.default_rng(0).random(DATA.shape) < 0.1
PACKED = np.where(GONE, -32768, np.round((DATA - 30) / 0.002)).astype(np.int16)
MARKED = {
    "fill": (np.where(GONE, -9999.9, DATA).astype("f4"), {"_FillValue": -9999.9}, None),
    "missing": (np.where(GONE, 1e20, DATA), {"missing_value": [-1.0, 1e20]}, None),
    "never written": (np.where(GONE, 9.97e36, DATA), {}, 9.97e36),
    "packed": (PACKED, {"_FillValue": -32768, "scale_factor": 0.002, "add_offset": 30.0}, None),
}


@pytest.mark.parametrize("kind", MARKED)
def test_hdf5_cells_that_are_marked_as_missing_are_left_out(kind):
    values, attributes, fill = MARKED[kind]
    with h5py.File("night.h5", "w") as file:
        file.create_dataset("power", data=values, fillvalue=fill).attrs.update(attributes)
    with h5py.File("night.h5") as file, open_arrays("night.h5") as arrays:
        for waterfall in (file["power"], locate(arrays).waterfall):
            post = sf.flag(None, None, waterfall)
            np.testing.assert_allclose(post.waterfall, np.where(GONE, np.nan, DATA), atol=0.001)
            assert post.flags.nonzero().tolist() == [[11, 23]]


def test_null_cells_of_a_fits_table_are_left_out():
    column = fits.Column("DATA", "64I", array=PACKED, null=-32768)
    fits.BinTableHDU.from_columns([column]).writeto("night.fits")
    with open_arrays("night.fits") as arrays:
        np.testing.assert_array_equal(locate(arrays).waterfall, np.where(GONE, np.nan, PACKED))
