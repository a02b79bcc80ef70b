"""Reading tables: formats, the ways in which people save them, limits and units."""

import gzip
import math
import os

import numpy as np
import pandas as pd
import pytest
from astropy import units as u
from astropy.io import fits
from astropy.table import MaskedColumn, Table
from astropy.time import Time
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import steadfit as sf
from steadfit import InputError
from steadfit.io.tables import delimited, source

CLEAN = "name,x,y,e\nNGC 1,1,-2.5,0.25\nNGC 2,2,3.125,0.5\nNGC 3,3,<4,1\nNGC 4,4,,\n"
BLANKS = 'name x y e\n"NGC 1" 1 -2.5 0.25\nb  2\t3.125 0.5\n  c 3 <4 1\nd 4 nan nan\n'


@pytest.fixture(params=["small", "large"])
def read(request, tmp_path, monkeypatch):
    """Reads text or bytes, once as a small file and once as a large one would be read."""
    if request.param == "large":
        monkeypatch.setattr(delimited, "BULK_BYTES", 0)

    def read(content, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return sf.read(path, **{"x": "x", "y": "y", "yerr": "e", **options})

    return read


def assert_is_clean(data):
    assert data.x.tolist() == [1, 2, 3, 4]
    assert_array_equal(data.y, [-2.5, 3.125, 4, math.nan])
    assert_array_equal(data.yerr, [0.25, 0.5, 1, math.nan])
    assert data.upper.tolist() == [False, False, True, False]
    assert list(data.labels) == [1, 2, 3, 4]


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "blanks": BLANKS,
    "blanks with notes": BLANKS.replace("0.5\n", "0.5 # checked twice\n"),
    "blank after a sign": BLANKS.replace("<4", "< 4"),
    "commented header": "# x and y are from a paper\n# " + BLANKS,
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("-2.5", '"-2,5"')
    .replace("3.125", '"3,125"')
    .replace("0.25", '"0,25"')
    .replace("0.5", '"0,5"'),
    "bom": "\ufeff" + CLEAN,
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "cp1252": CLEAN.replace("NGC", "Sérsic").encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": 'Table 2: y against x, from the 12" telescope\n\nRows,4\n' + CLEAN,
    "title like a header": "y against x e\n" + BLANKS,
    "comments": "# made today\n" + CLEAN.replace("NGC 2", "#old,9,9,9\nNGC 2"),
    "empty rows": CLEAN.replace("NGC 2", "\n  \n,,,\nNGC 2") + ",,,\n\n",
    "spaces": CLEAN.replace(",", " , "),
    "case": CLEAN.replace("x,y,e", "X,Y,E"),
    "minus": CLEAN.replace("-", "−").replace("<4", "≤ 4"),
    "fortran": CLEAN.replace("3.125", "0.3125D+01"),
    "spreadsheet gaps": CLEAN.replace("4,,", "4,#N/A,n/a").replace("NGC 2", "#N/A"),
    "spare delimiter on rows": CLEAN.replace("\n", ",\n").replace("e,\n", "e\n"),
    "spare delimiter on header": CLEAN.replace("e\n", "e,\n"),
    "note over two lines": CLEAN.replace("NGC 2", '"NGC\n2"'),
    "markdown": "```\n|"
    + CLEAN.replace(",", "|").replace("\n", "|\n|").replace("e|\n", "e|\n|-|-|-|-|\n")[:-1]
    + "```\n",
}
IRREGULAR = {"blank after a sign", "note over two lines"}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, form):
    assert_is_clean(read(SAVED[form]))


def test_a_first_row_without_values_is_not_taken_for_units(read):
    data = read("name,x,y,e\nfirst,n/a,n/a,\nsecond,1,2,3\n")
    assert data.valid.tolist() == [False, True] and data.y_unit is None


def test_numbers_are_names_only_in_a_header(read):
    assert read("100,250\n1,2\n3,4\n", x="100", y="250", yerr=None).y.tolist() == [2, 4]
    with pytest.raises(InputError, match="Its columns are 'col1', 'col2'"):
        read("5,6\n1,2\n3,4\n", x="1", y="2", yerr=None)


def test_gzip_and_pipes(read):
    assert_is_clean(read(gzip.compress(CLEAN.encode()), name="table.csv.gz"))
    if os.name == "posix":
        out, into = os.pipe()
        os.write(into, CLEAN.encode())
        os.close(into)
        assert_is_clean(sf.read(f"/dev/fd/{out}", x="x", y="y", yerr="e"))
        os.close(out)


@pytest.mark.parametrize("top", ["", "# a remark\n", "a b c d\n", "A title\n\n"])
def test_columns_by_position(read, top):
    assert_is_clean(read(top + BLANKS.split("\n", 1)[1], x="col2", y="col3", yerr="col4"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("3.125", "3.1o5"), r"line 3, column 'y': '3.1o5' is not a number"),
        ("# c\n\n" + CLEAN.replace("NGC 2,2", "\nNGC 2,1_0"), "line 6, column 'x'"),
        (CLEAN.replace("3.125", "#DIV/0!"), "line 3, column 'y'"),
        (CLEAN.replace("3.125", "<"), "line 3, column 'y'"),
        (CLEAN.replace("3.125,", ""), r"line 3 has 3 cells, but the header \(line 1\) has 4"),
        (CLEAN.replace("3.125", "3,125"), "line 3 has 5 cells"),
        (CLEAN.replace("4,,", "4,1,5,"), "line 5 has 5 cells"),
        (BLANKS.replace("3.125", ""), "line 3 has 3 cells"),
        (BLANKS.replace("b  2\t3.125", 'b 2"  '), "line 3 has 3 cells"),
        (BLANKS.replace("name", "galaxy name"), "by position"),
        (CLEAN.replace("NGC 2", '"NGC 2').replace("NGC 4", 'NGC 4"'), "line 3 opens a quot"),
        (CLEAN + "Total,10,5,2\n", "line 6 starts with 'Total'"),
        (CLEAN + "x,y,e\n" + "1,2,3\n" * 9, "line 6 has 3 cells"),
        (CLEAN + CLEAN, "line 6, column 'y'"),
        (CLEAN.replace("x,y", "x,flux"), "no column 'y'. Its columns are 'name', 'x', 'flux', 'e'"),
        (CLEAN.replace("x,y,e", "a,b,c"), "Its columns are 'name', 'a', 'b', 'c'"),
        (CLEAN.replace("name", "y"), r"could be 'y' \(col1\) and 'y' \(col3\)"),
        ("x;y;e\n1;1,234;2\n", "could mark decimals or thousands"),
        ("x;y;e\n1;1.234;0,5\n", "other numbers have decimal commas"),
        (CLEAN.replace("2,2", "2,>2"), "line 3, column 'x'.*limit on x"),
        (CLEAN.replace("0.5", "<0.5"), "line 3, column 'e'.*limit, not an error"),
        (CLEAN.replace("0.5", "-99"), "line 3, column 'e'.*name it as missing"),
        (CLEAN.replace("0.5", "0"), "line 3, column 'e'.*detection"),
        (CLEAN.replace("<4,1", "<4,"), "limit_nsigma"),
        ("x,y,e\n", "no rows"),
        ("", "is empty"),
        (b"PK\x03\x04", "spreadsheet"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not text"),
        (b"SIMPLE  =    T", "Cannot read table.csv as FITS"),
        ("x,y,e" + ",a" * 10_000, "10,000 columns"),
        ("1" * 2**20, "longer than 1 MiB"),
    ],
    ids=lambda value: repr(value)[-30:],
)
@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")
def test_a_refusal_names_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_size_limit_counts_unpacked_bytes(read, monkeypatch):
    monkeypatch.setattr(source, "MAX_BYTES", 1000)
    for content, name in (CLEAN * 50, "t.csv"), (gzip.compress(CLEAN.encode() * 50), "t.gz"):
        with pytest.raises(InputError, match="the limit"):
            read(content, name=name)


def test_a_stated_decimal_mark_settles_thousands(read):
    assert read("x;y;e\n1;1,234;2\n", decimal=",").y.item() == 1.234
    assert read("x;y;e\n1;1,234;2\n", decimal=".").y.item() == 1234
    assert read("x;y;e\n1;1.234;2\n", decimal=",").y.item() == 1234
    assert read("x;y;e\n1;1.234,5;2\n").y.item() == 1234.5


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1),
    st.sampled_from(",; \t"),
    st.booleans(),
)
def test_numbers_are_read_to_the_last_bit(tmp_path_factory, values, delimiter, large):
    path = tmp_path_factory.mktemp("bits") / "table.txt"
    text = "".join(f"{value!r}{delimiter}{-value!r}\n" for value in values)
    path.write_text(f"x{delimiter}y\n{text}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "BULK_BYTES", 0 if large else 2**30)
        assert sf.read(path, x="x", y="y").x.tolist() == values


@pytest.mark.parametrize("form", sorted(SAVED.keys() - IRREGULAR))
def test_ordinary_large_files_are_left_to_arrow(read, form, monkeypatch):
    monkeypatch.setattr(delimited, "BULK_BYTES", 0)
    monkeypatch.setattr(delimited, "_rows", None)
    assert_is_clean(read(SAVED[form]))


def astropy_table():
    gap = [False, False, False, True]
    return Table(
        {
            "x": [1, 2, 3, 4] * u.s,
            "l_y": MaskedColumn(["", "", "<", ""], mask=[True, True, False, True]),
            "y": MaskedColumn([-2.5, 3.125, 4, 0], mask=gap, unit="Jy"),
            "e": MaskedColumn([250.0, 500, 1000, 0], mask=gap, unit="mJy"),
        }
    )


@pytest.mark.parametrize("kind", ["fits", "votable", "ascii.ecsv", "ascii.ipac", "ascii.mrt"])
def test_astronomy_formats_are_told_by_content(tmp_path, kind):
    astropy_table().write(tmp_path / "table.dat", format=kind)
    data = sf.read(tmp_path / "table.dat", x="X", y="y", yerr="e")
    assert_is_clean(data)
    assert (data.x_label, data.x_unit, data.y_unit) == ("x", "s", "Jy")


def test_a_cds_table_is_read_through_its_readme(tmp_path):
    astropy_table().write(tmp_path / "both", format="ascii.mrt")
    lines = (tmp_path / "both").read_text().splitlines()
    (tmp_path / "ReadMe").write_text("\n".join(lines[:-4]) + "\n")
    (tmp_path / "table.dat").write_text("\n".join(lines[-4:]) + "\n")
    assert_is_clean(sf.read(tmp_path / "table.dat", x="x", y="y", yerr="e"))


def test_a_bad_cell_in_ecsv_gets_its_line(tmp_path):
    path = tmp_path / "table.ecsv"
    astropy_table().write(path)
    path.write_text(path.read_text().replace("3.125", "oops"))
    line = len(path.read_text().splitlines()) - 2
    with pytest.raises(InputError, match=f"line {line},.*'y'"):
        sf.read(path, x="x", y="y")


def test_tables_in_memory():
    assert_is_clean(sf.read(astropy_table(), x="x", y="y", yerr="e"))
    frame = astropy_table().to_pandas().convert_dtypes()
    assert_is_clean(sf.read(frame, x="x", y="y", yerr="e", units={"y": "Jy", "e": u.mJy}))


@pytest.mark.parametrize(
    "top",
    [
        "x [s],y (Jy),e(mJy)\n",
        "x,y,e\n[s],[Jy],[mJy]\n",
        "x (s) y (Jy) e (mJy)\n",
        "# VizieR\nx,y,e\ns,Jy,10-3Jy\n--,--,--\n",
    ],
)
def test_units_in_text_headers(read, top):
    data = read(top + ("1,2,100\n" if "," in top else "1 2 100\n"))
    assert_allclose(data.yerr, [0.1])
    assert (data.x_unit, data.y_label, data.y_unit) == ("s", "y", "Jy")


@pytest.mark.parametrize(
    "top", ["# x y e\n# s Jy mJy\n", "# x y e\n# [s] [Jy] [mJy]\n", "x y e\n# - Jy mJy\n"]
)
def test_units_in_a_comment_below_the_header(read, top):
    data = read(top + "1 2 100\n")
    assert_allclose(data.yerr, [0.1])
    assert data.y_unit == "Jy"


def test_a_remark_below_the_header_gives_no_units(read):
    assert read("x y e\n# taken last night\n1 2 100\n").y_unit is None


def test_janskys_at_the_end_of_a_name(read):
    assert_allclose(read("x,y_Jy,e_mJy\n1,2,100\n", y="y_Jy", yerr="e_mJy").yerr, [0.1])
    assert_allclose(read("x,Y_MJY,E_MJY\n1,2,3\n", y="y_mJy", yerr="e_mJy").yerr, [3])
    with pytest.raises(InputError, match="cannot be scaled"):
        read("x,Y_JY,E_MJY\n1,2,100\n", y="y_Jy", yerr="e_mJy")
    assert read("x,mag_K,e\n1,2,3\n", y="mag_K").y_unit is None


def test_relative_remarked_and_incompatible_errors(read):
    assert_allclose(read("x,y,e (%)\n1,-20,10\n").yerr, [2])
    assert_allclose(read("x,y (Jy),e (1 sigma)\n1,20,10\n").yerr, [10])
    for header in ("x,y (Jy),e (km)", "X,Y (JY),E (MJY)", "x,y (Jy),e (milliJanskys)"):
        with pytest.raises(InputError, match="cannot be scaled to J"):
            read(f"{header}\n1,2,3\n")


LIMITS = "x,y,e,flag,own\n1,5,1,1,0\n2,0,1,2,7\n3,6,1,3,0\n"


@pytest.mark.parametrize(
    "options",
    [
        {"upper": "flag=2"},
        {"upper": "FLAG == 2.0"},
        {"upper": {"flag": [2, 9]}},
        {"upper": ("flag", 2)},
        {"upper": "flag!=1,3"},
        {"upper": "own>0"},
        {"missing": 0},
    ],
)
def test_limits_in_a_column_of_their_own(read, options):
    data = read(LIMITS, upper_values="own", **options)
    assert data.y.tolist() == [5, 7, 6] and data.upper.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (LIMITS, {"upper": "flag"}, "holds 1, 2, 3, not true and false"),
        (LIMITS, {"upper_values": "own"}, "line 2.*stands beside a limit"),
        (LIMITS, {"upper": "flag=2", "lower": "flag>1"}, "line 3.*upper and as a lower"),
        (LIMITS.replace("own", "y_ul"), {}, "'y_ul' seems to mark limits"),
        (LIMITS.replace("own", "LIM_y"), {"upper": "flag=2"}, "'LIM_y' seems to mark limits"),
        (LIMITS.replace("own", "UpperLimit"), {}, "seems to mark limits"),
        (LIMITS.replace("own", "xlim"), {}, "line 3.*limit on x"),
        ("x,s,y,e\n1,<,2,1\n2,,2,1\n", {}, "'s' seems to mark limits"),
        ("x,l_y,y,e\n1,u,2,1\n", {}, "line 2.*neither < nor >"),
        ("l_x,x,y,e\n<,1,2,1\n", {}, "limit on x"),
        ("x,y,e,ylim\n1,2,1,0\n1,2,1,-1\n1,2,1,1\n", {"upper": "ylim=-1"}, "line 4.*another kind"),
    ],
)
def test_a_limit_is_never_guessed_or_read_as_a_detection(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


def test_other_ways_to_mark_limits(read):
    assert read("x,s,y,e\n1,>,2,1\n2,,2,1\n", signs="s").lower.tolist() == [True, False]
    assert read("x,y,e,ul\n1,2,1,True\n2,2,1,False\n", upper="ul").upper.tolist() == [True, False]
    assert read("x,l_y,y,e\n1,u,2,1\n2,>,2,1\n", upper="l_y=u").counts()["lower_limits"] == 1
    assert not read(LIMITS.replace("own", "y_ul"), ignore="y_ul").has_limits
    assert not read("x,L_X,y,e\n1,4e40,2,1\n").has_limits


def test_a_limit_that_cannot_be_used_is_reported(read):
    with pytest.warns(UserWarning, match="1 of the limits cannot be used.*line 4"):
        read(CLEAN.replace("3,3", "3,"))


def test_missing_values_selection_and_labels(read):
    text = "name,x,y,e\na,1,-99,1\nb,-99,2,1\nc,3,3,-99.0\nd,4,none yet,1\ne,5,5,1\n"
    assert read(text, missing=[-99, "none yet"]).describe() == "1 of 5 points used, 4 left out"
    chosen = read(text, where=["name!=d,c", "e>0"], missing={"y": -99})
    assert chosen.labels == (1, 2, 5) and chosen.valid.tolist() == [False, True, True]
    assert read(CLEAN, id="name")[1:3].labels == ("NGC 2", "NGC 3")
    assert read("id,x,y,e\n7,1,1,1\n4,2,2,1\n").labels == (7, 4)
    assert list(read("id,x,y,e\n7,1,1,1\n7,2,2,1\n").labels) == [1, 2]
    single = pd.DataFrame({"x": [1, 2], "y": np.float32([-99.9, 1])})
    assert sf.read(single, x="x", y="y", missing=-99.9).valid.tolist() == [False, True]


def test_split_errors_logarithms_and_predictors(read):
    text = "x,y,lo,hi\n10,100,-1,2\n100,1000,-3,4\n"
    data = read(text, yerr=("lo", "hi"), xerr=1.0, log="xy")
    assert_allclose(data.yerr_minus * math.log(10), [0.01, 0.003])
    assert_allclose(data.xerr * math.log(10), [0.1, 0.01])
    assert read(text, x=["x", "hi"], yerr=2).x.tolist() == [[10, 2], [100, 4]]


def test_a_catalogue_has_an_object_in_each_row(read):
    text = "id,a (Jy),ea,b (mJy),eb,fb\nM1,1,0.1,2000,200,1\nM2,,,900,0,0\n"
    bands = {"x": [100, 250] * u.um, "y": ["a", "b"], "yerr": ["ea", "eb"]}
    data = read(text, **bands, upper=[None, "fb=0"], limit_nsigma=3)
    assert_allclose(data.y, [[1, 2], [math.nan, 0.9]])
    assert_allclose(data.yerr, [[0.1, 0.2], [math.nan, 0.3]])
    assert (data.object_labels, data.x_unit, data.y_unit) == (("M1", "M2"), "um", "Jy")


def test_a_bare_error_is_in_the_unit_of_its_own_band(read):
    bands = {"x": [100, 250], "y": ["a", "b"]}
    data = read("a (Jy),b (mJy),e\n1,2000,30\n", **bands, yerr=[0.1, (20, "e")])
    assert_allclose(data.yerr_minus, [[0.1, 0.02]])
    assert_allclose(data.yerr_plus, [[0.1, 0.03]])
    with pytest.raises(InputError, match="every column of y"):
        read("a,b\n1,2\n", **bands, yerr=[0.1, None])


def test_a_missing_value_meets_no_bound(read):
    text = "x,y,e,z,flag\n1,1,1,0.2,0\n2,2,1,-99,0\n3,3,1,?,1\n4,4,1,0,2\n"
    assert read(text, where="z<0.5", missing=[-99, "?"]).labels == (1, 4)
    assert list(read(text, where="z<0.5", missing={"z": [-99, "?", 0]}).labels) == [1]
    assert list(read(text, where="flag<2", missing=0).labels) == [1, 2, 3]


def test_a_long_list_of_wanted_rows():
    ids = np.arange(100_000)
    for names in (ids, ids.astype(str), ids + 0.5):
        chosen = sf.read({"n": names, "x": ids, "y": ids}, x="x", y="y", where={"n": names[::3]})
        assert_array_equal(chosen.x, ids[::3])


@pytest.mark.parametrize(
    "bands", [("1.4GHz", "10GHz"), ("100um", "250 um"), ("0.5-2keV", "2-10keV")]
)
def test_a_band_in_a_name_is_no_unit(read, bands):
    low, high = (f"S({band})" for band in bands)
    options = {"x": [1, 2], "y": [low, high], "yerr": [1, 1]}
    assert read(f"id,{low},{high}\nA,100,41\n", **options).y.tolist() == [[100, 41]]
    assert read(f"id,{low} (mJy),{high} (Jy)\nA,100,41\n", **options).y.tolist() == [[100, 41000]]


def test_a_scaled_unit_is_no_band_and_a_logarithm_is_not_scaled(read):
    assert read("x,y (0.1nm),e (nm)\n1,5000,2\n").yerr.tolist() == pytest.approx([20])
    with pytest.raises(InputError, match="logB seems to be a logarithm"):
        read("logA (Jy),logB (mJy)\n0,3\n", x=[1, 2], y=["logA", "logB"], yerr=[1, 1])


@pytest.mark.parametrize(
    "header",
    [
        "x y e\n(1) (2) (3)",
        "# x y e\n# (1) (2) (3)",
        "x y e\n(1) (2) (3)\nd Jy Jy",
        "x y e\nd Jy Jy\n(1) (2) (3)",
        "# Columns: x y e",
        " x, y, e",
    ],
)
def test_headers_of_journals_and_archives(read, header):
    data = read(f"{header}\n1 10 1\n2 12 1\n3 14 1\n")
    assert (data.x.tolist(), data.y.tolist()) == ([1, 2, 3], [10, 12, 14])
    assert data.yerr.tolist() == [1, 1, 1]
    assert data.y_unit == ("Jy" if "Jy" in header else None)


def test_joined_files_must_keep_their_columns_in_order(read):
    assert read("# x y e\n1 5 .1\n# x y e\n2 6 .1\n").y.tolist() == [5, 6]
    with pytest.raises(InputError, match="line 3 names the columns again"):
        read("# x y e\n1 5 .1\n# x e y\n2 .1 6\n3 .1 7\n")


@pytest.mark.parametrize(
    ("header", "error"),
    [
        ("x,y (mJy),e (uJy rms)", 0.005),
        ('x,y (mJy),"e (1 sigma, uJy)"', 0.005),
        ("x,y (mJy),e (1-sigma; 1e-2 mJy)", 0.05),
        ("x,y (mJy),e (uJy)\nday,,", 0.005),
        ("x,y (mJy),e (rel. %)", 0.6),
        ("x,y (mJy),e (68% CL)", 5),
        ("x,y (mJy),e (+1sigma)", 5),
        ("x,y (mJy),e (uJy) (1 sigma)", 0.005),
        ('x,y (mJy),"e (1 sigma, in uJy)"', 0.005),
        ('x,"y (mJy, peak)","e (uJy, formal)"', 0.005),
        ('x,y (km/s),"e (m/s, rms)"', 0.005),
        ("x,y (arcsec),e (0.001 arcsec)", 0.005),
        ("x,y (100 keV),e (keV)", 0.05),
        ("x,y (mJy),e (stat + sys)", 5),
    ],
)
def test_a_unit_beside_a_remark(read, header, error):
    assert read(f"{header}\n1,12,5\n").yerr.tolist() == pytest.approx([error])


@pytest.mark.parametrize("unit", ["mmag", "ppm", "relative"])
def test_a_value_does_not_take_a_unit_that_suits_only_errors(read, unit):
    with pytest.raises(InputError, match="'y' has no unit"):
        read(f"x,y,e ({unit})\n1,12.1,5\n")


@pytest.mark.parametrize("cells", [("False", "True"), ("0", "1"), ("F", "T"), ("no", "yes")])
@pytest.mark.parametrize("flag", ["mark=1", "mark=True", "mark!=0", "mark!=false"])
def test_true_and_one_are_the_same_flag(read, cells, flag):
    text = "x,y,e,mark\n1,5,1,{}\n2,3,1,{}\n".format(*cells)
    assert read(text, upper=flag).upper.tolist() == [False, True]


def test_a_short_name_for_x_is_not_part_of_a_limit_column(read):
    data = read("t,y,e,upper_limit\n1,5,1,False\n2,3,1,True\n", x="t", upper="upper_limit")
    assert data.upper.tolist() == [False, True]


@pytest.mark.parametrize(
    ("cell", "advice"),
    [("10³", "1e3"), ("3.5²", "footnote"), ("2.0±0.1", "separate"), ("2020-01-31", "MJD")],
)
def test_cells_that_only_resemble_numbers(read, cell, advice):
    with pytest.raises(InputError, match=f"line 3, column 'y'.*{advice}"):
        read(f"x,y,e\n1,2,1\n2,{cell},1\n")


def test_faint_limits_in_magnitudes(read):
    names = {"x": "JD", "y": "Magnitude", "yerr": "Uncertainty"}
    for sign in "<>":
        data = read(f"JD,Magnitude,Uncertainty\n1,12,0.1\n2,{sign}14.0,0.1\n", **names)
        assert data.lower.tolist() == [False, True]
    with pytest.raises(InputError, match="it is in mag"):
        read("x,y (mag),e\n1,18,0.1\n2,<19,\n", limit_nsigma=3)
    assert read("x,y (mag),e\n1,1,0.1\n2,<0.75,\n", limit_nsigma=3).yerr.tolist() == [0.1, 0.25]


def test_nulls_of_scaled_fits_columns(tmp_path):
    columns = [
        fits.Column("x", "D", array=[1, 2, 3]),
        fits.Column("y", "I", array=np.array([100, -32768, 300]), null=-32768),
        fits.Column("n", "I", bzero=32768, null=-32768, array=np.array([0, 2, 3], "u2")),
    ]
    table = fits.BinTableHDU.from_columns(columns)
    table.header["TSCAL2"] = 0.01
    table.writeto(path := tmp_path / "scaled.fits")
    assert_array_equal(sf.read(path, x="x", y="y").y, [1, math.nan, 3])
    assert_array_equal(sf.read(path, x="x", y="n").y, [math.nan, 2, 3])
    counts = MaskedColumn([1, 2, 3], mask=[False, True, False], dtype="u4")
    Table({"x": [1, 2, 3], "y": counts}).write(path, overwrite=True)
    assert_array_equal(sf.read(path, x="x", y="y").y, [1, math.nan, 3])


@pytest.mark.parametrize("mark", ["?=-99", "*?=-99", "[-99/20]+?=-99", "? =-99"])
def test_a_readme_s_null_is_a_number(tmp_path, mark):
    rule = "-" * 80
    (tmp_path / "ReadMe").write_text(
        f"Byte-by-byte Description of file: t.dat\n{rule}\n"
        f"   Bytes Format Units   Label     Explanations\n{rule}\n"
        "   1-  3  F3.1  d       x         Time\n"
        f"   5-  9  F5.1  mJy     y         {mark} Flux\n{rule}\n"
    )
    (tmp_path / "t.dat").write_text("1.0  10.0\n2.0 -99.0\n3.0      \n4.0  12.0\n")
    assert_array_equal(sf.read(tmp_path / "t.dat", x="x", y="y").y, [10, math.nan, math.nan, 12])


def test_times_durations_and_quantities_in_memory():
    table = {"x": Time([59000.5, 59001.5], format="mjd"), "y": [1 * u.Jy, 2 * u.mJy]}
    data = sf.read(table | {"night": list(pd.date_range("2020", periods=2))}, x="x", y="y")
    assert (data.x.tolist(), data.y.tolist(), data.y_unit) == ([59000.5, 59001.5], [1, 0.002], "Jy")
    frame = pd.DataFrame({"x": pd.to_timedelta([1, 2], "D"), "y": [1, 2]})
    with pytest.raises(InputError, match="durations"):
        sf.read(frame, x="x", y="y")


def test_a_logarithmic_axis_takes_no_quantity():
    x = np.array([1.0, 2, 4, 8])
    best = sf.least_squares(sf.models.line, sf.Data(x * u.GHz, x**2, 0.1).log10("xy"))
    with pytest.raises(InputError, match=r"log10\(x / GHz\)"):
        best.predict(2 * u.GHz)
