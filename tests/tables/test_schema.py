"""A schema is inferred from all training files, and other files are read through it."""

import io
import json
import lzma
import re
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet
import pytest
from reading import load
from support import call

from hpctrain import InputError
from hpctrain.tables.formats import streams
from hpctrain.tables.values import PLAIN, gather_evidence, kind_of

LABELS = [0, 1] * 20


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(content)
    return name


def csv(name, delimiter=",", **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return text(name, "".join(delimiter.join(map(str, row)) + "\n" for row in rows))


def parquet(name, **columns):
    Path(name).parent.mkdir(exist_ok=True)
    pa.parquet.write_table(pa.table(columns), name)
    return name


def test_equal_values_are_one_category_in_any_spelling_and_format():
    train = csv("t.csv", c=["7", "True", "7.0", "e\u0301"], label=[False, True] * 2)
    others = [
        csv("a.csv", c=["7.00", "TRUE"], label=["FALSE", "true"]),
        parquet("b.parquet", c=[7], label=[False]),
        parquet("c.parquet", c=[7.0], label=[0]),
        parquet("d.parquet", c=[True], label=[True]),
        parquet("e.parquet", c=[" é"], label=[True]),
    ]
    read = load(train, valid=others, categorical=["c"])
    assert read.encoding.categories == [["7", "true", "é"]]
    assert (read.val.x[:, 0].tolist(), read.val.y.tolist()) == (
        [0, 1, 0, 0, 1, 2],
        [0, 1, 0, 0, 1, 1],
    )


def test_an_exact_name_beats_a_loose_one_and_a_lacking_feature_is_named(capsys):
    train = text("t.csv", "price,price%,w,w,label\n1,2,3,4,0\n1,2,3,4,1\n")
    read = load(train, valid=[text("v.csv", "LABEL,w,Price,w,more\n0,3,1,4,9\n")])
    np.testing.assert_array_equal(read.val.x, [[1, np.nan, 3, 4]])
    assert "v.csv: the feature 'price%' is absent" in capsys.readouterr().err
    assert "column 'more' is unused" in read.summary
    with pytest.raises(InputError, match="has 1 column named 'w', but the training data has 2"):
        load(train, valid=[text("v.csv", "price,price%,w,label\n1,2,3,0\n")])


@pytest.mark.parametrize("cells", [[0, 1, 2, 1], [0.5, 17, 3, 2.25], ["2024-01-05"] * 4])
def test_a_typo_is_refused_with_its_place_even_among_few_distinct_values(cells):
    with pytest.raises(InputError, match=r"t\.csv, line 32: 'l' in column 'x' is not a"):
        load(csv("t.csv", x=[*(cells * 10)[:30], "l", *(cells * 10)[31:]], label=LABELS))


def test_several_words_among_numbers_give_categories_and_a_warning(capsys):
    read = load(csv("t.csv", rooms=[*[1, 2] * 17, *["many"] * 6], label=LABELS))
    assert read.encoding.categories == [["1", "2", "many"]]
    assert "'rooms' has words among its numbers" in capsys.readouterr().err


@pytest.mark.parametrize("start", ["", "17"])
def test_a_column_whose_words_come_late_is_inferred_from_all_rows(monkeypatch, start):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 50)
    read = load(csv("t.csv", c=[start] * 20 + ["a", "b"] * 10, label=LABELS))
    assert read.encoding.categories == [[*filter(None, [start]), "a", "b"]]


@pytest.mark.parametrize("workload", ["trees", "sparse"])
def test_mostly_unknown_categories_are_warned_of_in_validation_and_prediction(capsys, workload):
    csv("t.csv", same=["a", "b"] * 20, city=["Rome", "Oslo"] * 20, label=LABELS)
    csv("v.csv", same=["a", "b", "c", "a"], city=["ROME", "OSLO", "Oslo", "OSLO"], label=LABELS[:4])
    call("train", workload, "t.csv", "--valid=v.csv", "--max-steps=1", "--out=run")
    call("predict", "run", "v.csv", "--out=p.csv")
    out, err = capsys.readouterr()
    assert re.findall(r"v\.csv: most categories of '(\w+)'", err) == ["city", "city"]
    assert out.count("v.csv: 4 rows read, 4 used, 0 set aside") == 2
    assert "categories: same, city" in out
    assert json.loads(Path("run/table-schema.json").read_text())["categorical"] == [0, 1]


def test_na_is_a_value_in_parquet_and_then_in_a_csv_that_is_read_through_its_schema():
    train = parquet("t.parquet", c=["NA", "EU", None], label=["NA", "EU", "EU"])
    read = load(train, valid=[csv("v.csv", c=["NA", "", "?"], label=["NA", "EU", "NA"])])
    for rows, labels in ((read.train, [1, 0, 0]), (read.val, [1, 0, 1])):
        assert rows.y.tolist() == labels and rows.x[0, 0] == 1 and np.isnan(rows.x[2, 0])


@pytest.mark.parametrize(
    "classes", [[5, 2**53, 2**53 + 1], ["1", "1.0", "1.1", "1.10"], ["01", "1", "10", "2"]]
)
def test_typed_labels_stay_exact(classes):
    read = load(parquet("t.parquet", x=[1.0] * len(classes), label=classes))
    assert (read.encoding.targets.names, read.train.y.tolist()) == (classes, [*range(len(classes))])


def test_large_ids_beside_a_null_come_back_exactly():
    ids = [2**53 + 1, None, 2**53 + 3, 4]
    parquet("t.parquet", id=ids, x=[1, 2, 3, 4], label=LABELS[:4])
    call("train", "trees", "t.parquet", "--rounds=1", "--out=run")
    for out in ("p.parquet", "p.csv"):
        call("predict", "run", "t.parquet", "--out", out)
    assert pa.parquet.read_table("p.parquet")["id"].to_pylist() == ids
    assert Path("p.csv").read_text().split("\n")[1].startswith(f"{2**53 + 1},")


@pytest.mark.parametrize("save", ["to_parquet", "to_feather"])
def test_a_pandas_index_is_named_as_unused(save):
    frame = pd.DataFrame({"customer": [9, 7, 8], "x": [0.5, 1.5, 2], "label": [0, 1, 0]})
    getattr(frame.set_index("customer"), save)("t")
    read = load("t")
    assert read.train.x.tolist() == [[0.5], [1.5], [2]] and "unused: customer" in read.summary


TIMES = [datetime(2024, 1, 1) + timedelta(days=9 * n, minutes=37 * n) for n in range(40)]
SECONDS = [(time - TIMES[0]).total_seconds() for time in TIMES]


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.000Z",
        "%Y-%m-%d %H:%M:%S+00:00",
        "%Y/%m/%d %H:%M",
        "%d.%m.%Y %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d-%b-%Y %H:%M",
        "%A, %B %d, %Y %H:%M",
        "%a %b %d %H:%M:%S %Y",
        "%Y%m%dT%H%M%SZ",
        "%d/%b/%Y:%H:%M:%S +0000",
        "%d%b%Y %H:%M",
        "%d. %m. %Y %H:%M",
        "%Y. %m. %d. %H:%M",
        "%Y年%m月%d日 %H:%M",
    ],
)
def test_times_are_the_same_numbers_in_any_spelling(form):
    spelled = csv("t.csv", ";", when=[time.strftime(form) for time in TIMES], label=LABELS)
    read = load(spelled, valid=[parquet("v.parquet", when=TIMES, label=LABELS)])
    assert read.train.x[:, 0].tolist() == read.val.x[:, 0].tolist() == SECONDS


@pytest.mark.parametrize(
    ("cells", "hours"),
    [
        (["2024-02", "2024-01"], [744, 0]),
        (["02/2024", "01/2024"], [744, 0]),
        (["Feb 2024", "Jan 2024"], [744, 0]),
        (["2024-01-01 10:00 CET", "Mon Jan 01 10:00:00 PST 2024"], [9, 18]),
    ],
)
def test_months_and_named_zones_are_times(cells, hours):
    assert (load(csv("t.csv", when=cells, label=[0, 1])).train.x[:, 0] / 3600).tolist() == hours


def test_months_with_a_point_are_times_only_if_all_cells_are():
    months = [f"{month:02}.{year}" for year in (2023, 2024) for month in range(1, 13)]
    prices = ["3.5", *months[1:]]
    read = load(csv("t.csv", when=months, price=prices, label=[0, 1] * 12))
    assert (np.diff(read.train.x[:, 0]) >= 28 * 86400).all()
    np.testing.assert_allclose(read.train.x[:, 1], list(map(float, prices)))
    assert kind_of(gather_evidence(pa.array(months), PLAIN), version=1) == "number"


def test_months_may_name_columns():
    read = load(
        csv("t.csv", **{"Jan 2024": range(40), "2024-02": range(40), "k": LABELS}), label="2"
    )
    assert read.encoding.layout.names == ["Jan 2024", "2024-02", "k"]


def test_durations_periods_uuids_and_tensors_keep_their_values():
    frame = pd.DataFrame({"wait": pd.to_timedelta(["1h", "2s"]), "label": [0, 1]})
    table = pa.table(frame.assign(month=pd.period_range("1970-03", periods=2, freq="M")))
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[5.0, 6], [7, 8]]))
    table = table.append_column("v", tensors)
    table = table.append_column("key", pa.array([bytes(16), None], pa.uuid()))
    pa.parquet.write_table(table, "t.parquet")
    read = load("t.parquet")
    np.testing.assert_array_equal(read.train.x, [[3600, 2, 5, 6, 0], [2, 3, 7, 8, np.nan]])
    assert read.encoding.categories == [["00000000-0000-0000-0000-000000000000"]]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("t.parquet", [b"\xff", b"a"]),
        ("t.parquet", [["a"], ["b", "c"]]),
        ("t.jsonl", [{"a": 1}, {"b": [2]}]),
        ("part-00000", [[1], "a"]),
    ],
)
def test_a_column_of_neither_numbers_nor_text_can_be_left_out(name, cells):
    if name == "t.parquet":
        parquet(name, odd=cells, x=[3, 4], label=[0, 1])
    else:
        rows = ({"odd": cell, "x": 3 + row, "label": row} for row, cell in enumerate(cells))
        text(name, "\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match=r"(?s)column 'odd' is neither text nor.*--ignore"):
        load(name)
    assert load(name, ignore=["odd"]).train.x.tolist() == [[3], [4]]


def test_a_delta_table_is_refused_once_its_log_has_removed_a_file():
    parquet("d/0.parquet", x=[1, 2], label=[0, 1])
    text("d/_delta_log/0.json", '{"add":{"path":"0.parquet"}}')
    assert len(load("d").train) == 2
    text("d/_delta_log/1.json", '{"remove":{"path":"0.parquet"}}')
    with pytest.raises(InputError, match="d is a Delta table"):
        load("d")


def test_the_order_of_day_and_month_comes_from_training_or_from_the_flag():
    unclear = csv("v.csv", when=["01/02/2024", "03/01/2024"], label=[0, 1])
    with pytest.raises(InputError, match=r"(?s)line 2: '01/02/2024' .*--date-order"):
        load(unclear)
    assert (load(unclear, date_order=[("", "mdy")]).train.x[:, 0] / 86400).tolist() == [1, 60]
    read = load(csv("t.csv", when=["31/01/2024", "01/01/2024"], label=[0, 1]), valid=[unclear])
    assert (read.val.x[:, 0] / 86400).tolist() == [31, 2]


def test_dates_that_show_both_orders_are_refused():
    with pytest.raises(InputError, match="--date-order"):
        load(csv("t.csv", when=["12/18/2023"] * 39 + ["05.03.2023"], label=LABELS))


def test_a_short_year_that_may_come_first_is_not_taken_for_the_day():
    table = csv("t.csv", when=[f"24-01-{day:02}" for day in range(1, 5)], label=LABELS[:4])
    with pytest.raises(InputError, match="--date-order dmy, mdy or ymd"):
        load(table)
    assert (load(table, date_order=[("", "ymd")]).train.x[:, 0] / 86400).tolist() == [0, 1, 2, 3]


def test_a_validation_file_without_any_feature_is_refused():
    with pytest.raises(InputError, match=r"v\.csv lacks 'x'"):
        load(csv("t.csv", x=[1, 2], label=[0, 1]), valid=[csv("v.csv", z=[1, 2], label=[0, 1])])


def test_a_run_that_has_checkpoints_and_no_saved_schema_keeps_the_first_versions_rules():
    table = parquet("t.parquet", when=["2024-01-01", "NA"], n=["1", "2"], label=["2", "10"])
    Path("run/checkpoints/step-00000001").mkdir(parents=True)
    encoding = load(table, folder="run").encoding
    assert (encoding.categories, encoding.layout.numeric) == ([["2024-01-01"]], [1])
    assert encoding.targets.names == [2, 10] and "version" not in encoding.save()["layout"]
    assert not Path("run/table-schema.json").exists()


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_partition_folders_give_columns(form):
    table = pa.table({"x": [1, 2, 3], "place": ["a/b", "c", None], "label": [0, 1, 1]})
    options = {"partitioning": ["label", "place"], "partitioning_flavor": "hive"}
    pa.dataset.write_dataset(table, "d", format=form, **options)
    pa.parquet.write_table(table, "v.parquet")
    read = load("d", valid=["v.parquet"])
    assert read.encoding.categories == [["a/b", "c"]]
    for rows in (read.train, read.val):
        assert sorted(np.c_[np.nan_to_num(rows.x, nan=-1), rows.y].tolist()) == [
            [1, 0, 0],
            [2, 1, 1],
            [3, -1, 1],
        ]


def test_a_column_that_only_later_files_have_is_a_feature(capsys):
    parquet("d/0.parquet", x=[1], label=[0]), text("d/README.txt", "Sales by month")
    parquet("d/1.parquet", coupon=[5], label=[1], x=[2])
    np.testing.assert_array_equal(load("d").train.x, [[1, np.nan], [2, 5]])
    assert "0.parquet: the feature 'coupon' is absent" in capsys.readouterr().err


def _as_stream(table, file):
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)


def _as_lines(compress):
    def write(table, file):
        file.write(compress("\n".join(map(json.dumps, table.to_pylist())).encode()))

    return write


WRITERS = {
    "t.parquet": pa.parquet.write_table,
    "t.feather": pa.feather.write_feather,
    "t.arrow": _as_stream,
    "t.orc": pa.orc.write_table,
    "part-0.json": _as_lines(bytes),
    "t.jsonl.xz": _as_lines(lzma.compress),
    "t.jsonl.zst": _as_lines(lambda data: pa.compress(data, "zstd")),
    "t.jsonl.gz": _as_lines(bytes),  # A browser may decompress a file and keep its name.
}


@pytest.mark.parametrize("name", WRITERS)
def test_sparks_dense_and_sparse_vectors_are_read_from_each_typed_format(name):
    vectors = [
        {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0]},
        {"type": 0, "size": 3, "indices": [2], "values": [4.0]},
        {"type": 0, "size": 3, "indices": [], "values": []},
    ]
    WRITERS[name](pa.table({"features": vectors, "label": [0, 1, 0]}), file := io.BytesIO())
    Path(name).write_bytes(file.getvalue())
    assert load(name).train.x.tolist() == [[1, 2, 3], [0, 0, 4], [0, 0, 0]]


def test_every_row_is_used_or_counted_with_its_reason():
    content = "Colours\nc,x,label\n#ff0000,1,0\n\n# a remark\nc,x,label\nblue,,1\n#00ff00,3,1\n"
    read = load(text("t.csv", content))
    assert read.encoding.categories == [["#00ff00", "#ff0000", "blue"]]
    reasons = "1 comment line, 1 empty row, 1 repeated header, 1 top line"
    assert f"7 rows read, 3 used, 4 set aside ({reasons})" in read.summary


def test_a_row_with_a_hash_before_its_number_is_a_comment_only_with_the_flag():
    table = csv("t.csv", x=[*range(39), "#39"], z=range(40), label=LABELS)
    with pytest.raises(InputError, match=r"(?s)line 41: '#39' .*--comments yes"):
        load(table)
    assert "39 used, 1 set aside (1 comment line)" in load(table, comments=[("", "yes")]).summary


def test_a_row_of_dashes_below_the_header_is_no_class():
    read = load(csv("t.csv", PAR1=["-", *range(40)], label=["-", *"ab" * 20]))
    assert read.encoding.targets.names == ["a", "b"] and "1 set aside" in read.summary


@pytest.mark.parametrize("word", ["Total", "SUM", "Grand total:"])
def test_a_last_row_of_totals_is_refused(word):
    with pytest.raises(InputError, match="line 41 looks like a row of totals"):
        load(csv("t.csv", id=[*range(39), word], x=range(40), label=[*LABELS[:39], 19]))


@pytest.mark.parametrize(("name", "total"), [("all", 741), ("", 741), ("", 9000)])
def test_a_last_row_of_sums_is_refused_without_a_word_for_it(name, total):
    with pytest.raises(InputError, match="line 41 looks like a row of totals"):
        load(csv("t.csv", c=[*"abc" * 13, name], x=[*range(39), total], label=LABELS))
    assert len(load(csv("t.csv", c=[*"abc" * 13, "a"], x=[*range(39), 9000], label=LABELS)).train)


def test_a_subtotal_among_numbered_rows_is_refused():
    with pytest.raises(InputError, match="line 11 looks like a row of totals"):
        load(csv("t.csv", id=[*range(9), "Subtotal", *range(9, 39)], x=range(40), label=LABELS))


@pytest.mark.parametrize(
    "form", ["18-Dec-23 12.{:02}.00 AM", "'2023-12-{}'", "{} kg", "Dec-{}", "{}. Okt 2023", "={}"]
)
def test_figures_in_an_unknown_spelling_are_warned_of_unless_they_are_meant(capsys, form):
    table = csv("t.csv", c=map(form.format, range(40)), x=range(40), label=LABELS)
    for flags, count in (({}, 1), ({"categorical": ["c"]}, 0)):
        load(table, **flags)
        assert capsys.readouterr().err.count("'c' has text that looks like numbers") == count


def test_amounts_that_are_stored_as_text_labels_are_warned_of(capsys):
    load(parquet("t.parquet", x=LABELS, label=[f"{row}.5" for row in range(40)]))
    assert "--task regression" in capsys.readouterr().err


def test_an_index_that_pandas_keeps_in_the_metadata_gives_the_ids():
    frame = pd.DataFrame({"x": range(40), "k": LABELS}, pd.RangeIndex(-7, 73, 2, name="id"))
    frame.to_parquet("t.parquet", row_group_size=9)
    call("train", "trees", "t.parquet", "--label=-1", "--rounds=1", "--out=run")
    call("predict", "run", "t.parquet", csv("t.csv", id=[-5], x=[1]), "--out=p.csv")
    assert pd.read_csv("p.csv")["id"].tolist() == [*frame.index, -5]


def test_predict_names_empty_rows_empty_features_and_unseen_categories(capsys):
    csv("t.csv", x=range(40), c=[*"ab" * 20], label=LABELS)
    call("train", "trees", "t.csv", "--rounds=1", "--out=run")
    call("predict", "run", text("a.csv", "x,c\n1,a\n2,b\n\n"), "--out=a.parquet")
    assert "warning" not in capsys.readouterr().err
    call("predict", "run", csv("b.csv", x=[""] * 41, c=["", *"abaA" * 10]), "--out=b.parquet")
    out, err = capsys.readouterr()
    assert "empty rows get no prediction" in err and "the feature 'x' is empty" in err
    assert "training has not seen: 'c' (25%)" in out


def test_a_no_break_space_or_an_apostrophe_groups_digits():
    assert load(csv("t.csv", x=["1\u2019234.5", "2'000"], label=[0, 1])).train.x[0, 0] == 1234.5
    table = csv("t.csv", ";", x=["1\xa0234\xa0567,5", "2\u202f000,25"], label=[0, 1])
    assert load(table).train.x[:, 0].tolist() == [1234567.5, 2000.25]


def test_a_first_row_that_looks_like_a_title_is_not_dropped():
    rows = "".join(f"n{row},{row},{'ab'[row % 2]}\n" for row in range(40))
    with pytest.raises(InputError, match="line 2: 'unknown' in column 'x' is not a number"):
        load(text("t.csv", "who,x,kind\nann,unknown,a\n" + rows), label="2")
    with pytest.raises(InputError, match=r"line 1 \('ann', '', ''\) could be a title or data"):
        load(text("t.csv", "ann,,\n" + rows), label="2")


@pytest.mark.parametrize("delimiter", ["\t", ","])
def test_stray_quotes_do_not_merge_rows(delimiter):
    table = csv("t.csv", delimiter, label=LABELS[:6], note=["a", '"b', "c", 'd"', "e", "f"])
    with pytest.raises(InputError, match=r"(?s)lines 3 to 5 look like rows.*--quotes no"):
        load(table)
    assert [len(load(table, quotes=[("", value)]).train) for value in ("no", "yes")] == [6, 4]


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_a_point_that_could_group_thousands_is_not_guessed(delimiter):
    table = csv("t.csv", delimiter, x=["2.413", "782"] * 20, label=LABELS)
    with pytest.raises(InputError, match=r"(?s)line 2: '2\.413' in column 'x' .*--decimal"):
        load(table)
    firsts = [load(table, decimal=[("", mark)]).train.x[0, 0] for mark in ("comma", "point")]
    assert firsts == pytest.approx([2413, 2.413])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 1:1 200000000:1\n0 2:1\n", "a table of 200,000,001 features needs"),
        ("".join(f"{row} 1:1\n" for row in range(20_000)), "scoring 20,000 classes"),
    ],
    ids=["features", "classes"],
)
def test_too_many_features_or_classes_for_the_memory_are_refused(monkeypatch, content, message):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "8000")
    with pytest.raises(InputError, match=message):
        load(text("t.svm", content), task="classes")
