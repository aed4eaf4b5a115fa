"""A file that could be meant in two ways gives the clean file's rows, or a message that says so."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reading import load
from support import call

ROWS = [f"{row},{row / 4},{10 * (row % 3)},{row % 2}" for row in range(1, 21)]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(name, *rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("\n".join(rows))
    return name


def labelled(name, header, cells, mark=","):
    return lines(name, f"{header}{mark}y", *(f"{x}{mark}{n % 2}" for n, x in enumerate(cells)))


@pytest.mark.parametrize("mark", ",;\t|")
@pytest.mark.parametrize("header", ["id,x,c,y", '"id","x","c","y"'])
def test_a_delimiter_at_the_end_of_each_row_shifts_no_column(capsys, mark, header):
    rows = [row.replace(",", mark) for row in (header, *(f"{row}," for row in ROWS))]
    read = load(lines("t.csv", "id,x,c,y", *ROWS), valid=[lines("v.csv", *rows)])
    for other in (read.val, load("v.csv").train):
        np.testing.assert_array_equal(other.x, read.train.x)
        np.testing.assert_array_equal(other.y, read.train.y)
    assert capsys.readouterr().err == ""


def test_a_column_without_a_name_gets_a_warning_if_it_could_hold_row_names(capsys):
    read = load(lines("t.csv", "x,c,y", *ROWS))
    assert read.train.x[:2].tolist() == [[0.25, 10], [0.5, 20]]
    assert "3 names for 4 columns, so the first column is taken" in capsys.readouterr().err
    load(lines("t.csv", "w,x,c,y", *(f"{row}," for row in ROWS)))
    assert "4 names for 5 columns, so the empty last column is left out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (["5.25", "5.75"], ["5,25", "5,75"]),
        (["2024-01-06 10:00:00", "2024-01-06 15:30:00"],) * 2,
        (["New York", "New Delhi"],) * 2,
    ],
)
def test_the_cells_of_a_models_only_feature_are_not_split(trained, given):
    call("train", "trees", labelled("t.csv", "v", trained * 20), "--rounds=3", "--out=run")
    call("predict", "run", lines("p.csv", "v", *given * 3), "--out=out.csv")
    assert pd.read_csv("out.csv")["prediction"].tolist() == [0, 1] * 3


DATES, CLOCKS = ["1990-01-15 10:00", "1945-01-16 11:00"], ["10:50:00", "11:20:00"]
DOUBTS = {
    "column 'x' has years of two digits": ("x", DATES, "x", ["01/15/90", "01/16/45"]),
    "column 'x' lacks training's dates": ("x", DATES, "x", CLOCKS),
    "column 'x' has dates, unlike training": ("x", CLOCKS, "x", ["1899-12-30 10:50:00"]),
    "column 'x (¥)' is read as 'x ($)'": ("x ($)", "12", "x (¥)", "12"),
    "column 'x' has numbers other than 0 and 1": ("x", ["True", "False"], "x", ["-1", "0"]),
    "column 'X' is unused": ("x", "12", "x,X", ["1,", ",2"]),
    "line 43 is used, but looks like a footer": (
        *("id,x", ["1,2"] * 2, "id,x"),
        [*(f"{row},2" for row in range(41)), "Average,2"],
    ),
}


@pytest.mark.parametrize("warning", DOUBTS)
def test_a_doubtful_file_gets_a_warning_and_a_clean_one_does_not(capsys, warning):
    header, cells, other_header, other_cells = DOUBTS[warning]
    load(labelled("t.csv", header, [*cells] * 10), valid=["t.csv"])
    assert capsys.readouterr().err == ""
    load("t.csv", valid=[labelled("v.csv", other_header, other_cells)])
    assert f"warning: v.csv: {warning}" in capsys.readouterr().err


def test_points_that_could_group_digits_get_a_warning(capsys):
    load(labelled("t.tsv", "x", ["1.125", "2.250"] * 10, "\t"))
    assert "points, as in 1.234, are taken for decimal marks" in capsys.readouterr().err
    load(labelled("t.tsv", "x", ["1.125", "0.250"] * 10, "\t"))
    assert capsys.readouterr().err == ""


def test_a_file_without_a_header_is_told_which_column_it_is_taken_to_lack(capsys):
    call("train", "trees", lines("t.csv", "id,x,c,y", *ROWS), "--rounds=1", "--out=run")
    call("predict", "run", lines("p.csv", "0.25,10,1", "0.5,20,0"), "--out=out.csv")
    assert "the columns are taken for id, x, c." in capsys.readouterr().err


def test_a_first_row_that_is_taken_for_units_is_named(capsys):
    call("train", "trees", lines("t.csv", "id,x,c,y", *ROWS), "--rounds=1", "--out=run")
    call("predict", "run", lines("p.csv", "id,x,c", "A1,TBD,", "A2,1,2", "A3,2,3"), "--out=out.csv")
    assert "p.csv: line 2 has words for numbers, so it is set aside" in capsys.readouterr().err


def test_a_table_that_a_folder_hides_is_named(capsys):
    for name in ("a.csv", "_b.csv", "_SUCCESS"):
        lines(f"t/{name}", "id,x,c,y", *ROWS)
    assert len(load("t").train) == 20
    assert capsys.readouterr().err.endswith(
        '_b.csv: it is not read, as its name starts with "_".\n'
    )


def test_a_graphs_table_of_nodes_gets_the_warnings_too(capsys):
    nodes = lines("n.csv", "id,born,label", "-,date,class", "a,01/15/45,0", "b,01/16/90,1")
    edges = lines("e.csv", "src,dst", "a,b", "b,a")
    call("partition", f"--nodes={nodes}", f"--edges={edges}", "--out=store")
    warnings = capsys.readouterr().err
    assert "n.csv: line 2 has words" in warnings and "'born' has years of two digits" in warnings
