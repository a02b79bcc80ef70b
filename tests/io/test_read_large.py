"""Large text tables go through Arrow, and must mean what small ones do."""

import subprocess
import sys
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import steadfit as sf
from steadfit.io.tables import blocks, delimited, layout

GAIA = 4295806720123456789
ODD_CELLS = [
    *("1", "2.5", "-3e2", "+4", "007", "1,5", "0x1", "1_0", "inf", "1D2", "−2"),
    *("<4", "> 5", "<=6", "<", "<-", "", " ", "\t", "nan", "NA", "<NA>", "-", "...", "?"),
    *("a", "7 ", "True", '"6"', ' "6"', '"a,b"', '"a  b"', '""', '"', '5"'),
    *("#c", " #c", "#N/A", '"#c"', "a #c", "a#c", "```"),
]
CELLS = st.sampled_from(ODD_CELLS)
ROWS = st.lists(st.sampled_from(["8", "9.5"]) | CELLS, min_size=3, max_size=3)


def outcome(path, large, block=blocks.BLOCK_CHARACTERS, **options):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(delimited, "BULK_BYTES", 0 if large else 2**30)
        patch.setattr(blocks, "BLOCK_CHARACTERS", block)
        patch.setattr(blocks, "CHARACTERS_PER_COLUMN", 0)
        patch.setattr(layout, "SAMPLE_LINES", 5)  # so that odd cells come as a surprise
        try:
            data = sf.read(path, x="x", y="y", **options)
        except sf.InputError as error:
            return str(error)
    columns = (data.x, data.y, data.upper, data.lower)
    return repr([list(data.labels), *(values.tolist() for values in columns)])


@settings(max_examples=400)
@given(
    header=st.permutations(["x", "y", "note"]),
    rows=st.lists(ROWS | st.lists(CELLS, max_size=4), min_size=1, max_size=4),
    delimiter=st.sampled_from([",", ";", "\t", " ", "   ", ", "]),
    block=st.sampled_from([7, 2**20]),
    options=st.sampled_from(
        [{}, {"id": "note"}, {"missing": "?"}, {"decimal": ","}, {"where": "note>0"}]
    ),
)
def test_a_file_means_the_same_whatever_its_size(
    tmp_path_factory, header, rows, delimiter, block, options
):
    path = tmp_path_factory.getbasetemp() / "either.txt"
    lines = [header, *[["1", "2.5", "3.0"]] * 6, *rows]
    path.write_text("".join(delimiter.join(row) + "\n" for row in lines), encoding="utf-8")
    assert outcome(path, True, block, **options) == outcome(path, False, **options)


@pytest.mark.parametrize(
    ("ids", "labels"),
    [
        (["007", "12", "013"], ["007", "12", "013"]),
        (["1.10", "1.1", "2"], ["1.10", "1.1", "2"]),
        ([str(GAIA), "", str(GAIA + 1)], [str(GAIA), "", str(GAIA + 1)]),
        (["NA", "nan", "B"], ["NA", "nan", "B"]),
        (["5", "0", "7"], [5, 0, 7]),
    ],
)
def test_identifiers_are_kept_as_written(tmp_path, monkeypatch, ids, labels):
    monkeypatch.setattr(delimited, "BULK_BYTES", 0)
    path = tmp_path / "table.csv"
    path.write_text("name,x,y\n" + "".join(f"{name},1,2\n" for name in ids))
    assert list(sf.read(path, x="x", y="y", id="name").labels) == labels
    assert len(sf.read(path, x="x", y="y", where={"name": ids[0]})) == 1 + (ids[0] == "1.10")


def test_a_column_that_was_not_asked_for_is_still_checked(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("name,x,y,y_ul,note\na,1,2,,\n,,,,\n,,,,unseen\nb,2,,3,\n")
    assert "'y_ul' seems to mark limits" in outcome(path, True)
    assert outcome(path, True, ignore="y_ul").startswith("[[1, 2, 3], [1.0, nan, 2.0]")


def test_a_long_table_of_numbers_is_read_without_importing_pandas(tmp_path):
    path = tmp_path / "long.csv"
    path.write_text("x,y\n" + "".join(f"{k},{k / 7}\n" for k in range(30_000)))
    script = "import sys, steadfit as sf; sf.read(sys.argv[1], x='x', y='y'); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, check=True)
    modules = done.stdout.split()
    assert b"pyarrow" in modules and b"pandas" not in modules
