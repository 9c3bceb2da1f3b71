import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pda_fast.data import mapped_array, validation
from pda_fast.data.pairing import select_columns
from pda_fast.data.readers.dispatch import read_dataset
from pda_fast.data.readers.options import ExpectedFeatures, ReadOptions
from pda_fast.exceptions import InputError

CLEAN = "id,temp,load,label\nr0,-1.5,1200,café\nr1,0.25,34000.5,\nr2,7,5,fan blade\n"
VALUES = [[-1.5, 1200], [0.25, 34000.5], [7, 5]]


def read_text(tmp_path, text, name="table.csv", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_dataset(tmp_path / name, ReadOptions(**options))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("\n", ",,\n") + ",,,\n",
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\nPump survey, 2024;;;\n\n" + CLEAN.replace(",", ";"),
        "Survey,,,\nExported,2024-05-01,,\n" + CLEAN.replace("id,temp,load,label", "ID,Temp, LOAD ,Label"),
        'id;temp;load;label\nr0;−1,5;1.200;café\nr1;0,25;"34.000,5";\nr2;7;5;fan blade\n',
        'id,temp,load,label\nr0,-1.5,"1,200",café\nr1,0.25,"34,000.5",\nr2,7,5,fan blade\n',
        "label,load,note,temp,id\ncafé,1 200,ok,-1.5,r0\n,34000.5,,.25,r1\nfan blade,5e0,odd,+7,r2\n",
        ",id,temp,load,label\n0,r0,-1.5,1200,café\n1,r1,0.25,34000.5,\n2,r2,7,5,fan blade\n",
    ],
)
def test_csv_dialects_give_same_dataset(tmp_path, text):
    dataset = select_columns(read_text(tmp_path, text), ["temp", "load"], "the source")
    assert dataset.inputs.features.tolist() == VALUES
    assert (dataset.inputs.items, dataset.labels) == (["r0", "r1", "r2"], ["café", None, "fan blade"])


def test_options_select_columns_in_numeric_header(tmp_path):
    dataset = read_text(
        tmp_path, "400,410,Fault,serial\n1,2,3.0,77\n3,4,,78\n", label_column="fault", id_column="Serial"
    )
    assert (dataset.inputs.columns, dataset.inputs.items, dataset.labels) == (
        ["400", "410"],
        ["77", "78"],
        ["3", None],
    )
    unlabeled = read_text(
        tmp_path, "400,410\n1,2\n3,4\n", label_column="fault", expected=ExpectedFeatures(["400", "410"], [2])
    )
    assert (unlabeled.inputs.features.tolist(), unlabeled.inputs.items) == ([[1, 2], [3, 4]], ["0", "1"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("0.25", "-Inf"), "line 3, column 'temp': '-Inf'"),
        (CLEAN.replace("0.25", "#DIV/0!"), "line 3, column 'temp': '#DIV/0!'"),
        (CLEAN + "r3,1", "last row, on line 5, has 2 cells"),
        (CLEAN + "Source: pump survey,,,", "or a footer"),
        (CLEAN.replace("0.25", "1e99"), "line 3, column 'temp'"),
        (CLEAN.replace("0.25", '"0,25"'), "'.' as the decimal mark"),
        (CLEAN.replace("fan blade", "fan, blade"), "line 4 has 5 cells"),
        (CLEAN.replace("café", '"café'), "quote on line 2 is not closed"),
        (CLEAN.replace("load", "TEMP"), "'temp' more than once"),
        (CLEAN + "Total,5.75,35205.5,\n", "spreadsheet's sum"),
        ("a;b\n1,200;3\n4;5\n", "could have decimals or thousands"),
        ("a,,b\n1,0.5,2\n3,1.5,4\n", "column 1 has no title"),
        ("a,b\n", "no rows"),
        ("", "no rows"),
        ("name,label\nx,y\n", "neither"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_table_error_names_file_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message) as caught:
        read_text(tmp_path, text)
    assert "table.csv" in str(caught.value)


def test_columns_match_normalized_names_of_older_models(tmp_path):
    expected = ExpectedFeatures(["fan speed", "temp"], [2])
    dataset = read_text(tmp_path, "Temp,Site,Fan_Speed\n1.5,north,900\n", expected=expected)
    assert select_columns(dataset, expected.columns, "the model").inputs.features.tolist() == [[900, 1.5]]


def test_missing_column_error_keeps_spelling(tmp_path):
    with pytest.raises(InputError, match=r"(?s)lacks 1 columns that the model has.*Fan_Speed"):
        select_columns(read_text(tmp_path, CLEAN), ["TEMP", "Fan_Speed"], "the model")


@pytest.mark.parametrize("header", [[], [["Photos", ""], ["File Name", "CLASS"]]])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_image_paths_may_contain_spaces_accents_and_commas(tmp_path, header, delimiter):
    names = ["a b.jpg", "cafe\u0301, 2.PNG"]
    for name in names:
        (tmp_path / name).touch()
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(
        [*header, ["a b.jpg", "x"], ["café, 2.PNG", ""]]
    )
    dataset = read_text(tmp_path, text.getvalue())
    assert ([Path(file).name for file in dataset.inputs.files], dataset.labels) == (names, ["x", None])


def test_missing_files_are_listed_with_line_numbers(tmp_path):
    with pytest.raises(InputError, match=r"(?s)line 2: 'a.jpg'.*line 3: 'b.jpg'"):
        read_text(tmp_path, "path\na.jpg\nb.jpg\n")


@pytest.mark.parametrize("order", "CF")
def test_large_npz_is_memory_mapped(tmp_path, monkeypatch, order):
    monkeypatch.setattr(mapped_array, "MIN_MAPPED_BYTES", 0)
    features = np.arange(12, dtype=np.float16).reshape(4, 3).copy(order)
    np.savez(tmp_path / "a.npz", labels=[0, 1, 0, 1], features=features)
    mapped = read_dataset(tmp_path / "a.npz").inputs.features
    assert isinstance(mapped, np.memmap)
    assert mapped_array.take_rows(mapped, np.array([3, 0])).tolist() == features[[3, 0]].tolist()


def test_npz_over_unpacked_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "MAX_UNPACKED_BYTES", 1000)
    np.savez_compressed(tmp_path / "a.npz", features=np.zeros((100, 100)))
    with pytest.raises(InputError, match="not savez_compressed"):
        read_dataset(tmp_path / "a.npz")


def test_point_is_thousands_separator_with_decimal_commas(tmp_path):
    assert read_text(tmp_path, "x;y\n1,5;1.234\n2;3\n").inputs.features.tolist() == [[1.5, 1234], [2, 3]]


MEASUREMENTS = np.random.default_rng(0).normal(size=(12, 3)).round(4).astype(np.float32)
LABELS = ["a", "b"] * 6


def make_csv(name, cells, label="label"):
    rows = zip(MEASUREMENTS.astype(str).tolist(), cells, LABELS, strict=True)
    lines = [
        ["x", "y", "z", name, label],
        *([*values, cell, class_name] for values, cell, class_name in rows),
    ]
    csv.writer(text := io.StringIO()).writerows(lines)
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "savetxt_options"),
    [
        ("t.csv", {"delimiter": ","}),
        ("t.csv", {}),
        ("t.txt", {"fmt": "%.4f"}),
        ("t.data", {"delimiter": "\t"}),
    ],
)
@pytest.mark.parametrize("label_index", [0, 3, -1])
def test_headerless_table_keeps_first_row(tmp_path, name, savetxt_options, label_index):
    np.savetxt(tmp_path / name, np.insert(MEASUREMENTS, label_index % 4, [1, 20] * 6, 1), **savetxt_options)
    dataset = read_dataset(tmp_path / name, ReadOptions(label_column=str(label_index)))
    assert (dataset.inputs.features.tolist(), dataset.labels) == (MEASUREMENTS.tolist(), ["1", "20"] * 6)
    np.savetxt(tmp_path / name, MEASUREMENTS, **savetxt_options)
    target = read_dataset(
        tmp_path / name, ReadOptions(label_column=str(label_index), expected=ExpectedFeatures(shape=[3]))
    )
    assert (target.inputs.features.tolist(), any(target.labels)) == (MEASUREMENTS.tolist(), False)


@pytest.mark.parametrize(
    ("text", "columns", "rows"),
    [
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", [], 2),
        ("r0,5.1,cat,big\nr1,4.9,dog,small\n", [], 2),
        ("Survey,,\n5.1,,\n4.9,3.0,1\n4.8,3.1,2\n", [], 3),
        ("u,v,w,z\nred,,big,old\ntan,1.5,wee,new\ntan,2.5,wee,new\ntan,3,wee,new\n", ["u", "v", "w", "z"], 4),
        ("5.1,3.5,\n4.9,3.0,a\n4.8,3.1,b\n", [], 3),
        ("0,1,2\n0.5,0.2,0.7\n0.1,0.9,0.3\n", ["0", "1", "2"], 2),
        (",0,1\n0,0.5,0.2\n1,0.1,0.9\n", ["0", "1"], 2),
        ("400,410,420,430,variety\n1.5,1,3,2,x\n2.5,0,1,0,x\n", ["400", "410", "420", "430", "variety"], 2),
    ],
)
def test_numeric_first_row_is_classified_as_header_or_data(tmp_path, text, columns, rows):
    inputs = read_text(tmp_path, text).inputs
    assert (inputs.columns, len(inputs.features)) == (columns, rows)


@pytest.mark.parametrize("age", ["35", "old"])
def test_category_named_like_column_is_not_header(tmp_path, age):
    rows = [f"{row}.1,NSW,M,{'id' if row == 5 else 'hs'},{age}\n" for row in range(8)]
    inputs = read_text(tmp_path, ",state,sex,route,age\n" + "".join(rows)).inputs
    assert (inputs.columns, inputs.items[0]) == (["state", "sex", "route", "age"], "0.1")


def test_ambiguous_first_row_requires_header_option(tmp_path):
    text = "400,410,420,430\n1.5,1,3,2\n2.5,0,1,0\n"
    with pytest.raises(InputError, match="`header=True` or `header=False`"):
        read_text(tmp_path, text)
    assert [len(read_text(tmp_path, text, header=header).labels) for header in (True, False)] == [2, 3]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        *((name, [0, 1, 1] * 4) for name in ("class", "Target", "labelEncoded", "category_code", "label2")),
        ("code", [7, 3] * 6),
        *((name, [5, 9, 2] * 4) for name in ("imageId", "PatientID", "sample-id", "idx", "Unnamed: 0.1")),
        ("imageid", range(900, 0, -75)),
        ("n", range(12)),
        ("original", [(5 * row) % 12 for row in range(12)]),
        ("Patient", range(1001, 1013)),
        ("custid", [row * row for row in range(12)]),
        ("serial_no", [row * row for row in range(12)]),
    ],
)
def test_second_labels_and_ids_are_excluded_unless_forced(tmp_path, name, cells):
    dataset = read_text(tmp_path, make_csv(name, cells))
    assert (dataset.inputs.columns, dataset.inputs.features.tolist()) == (
        ["x", "y", "z"],
        MEASUREMENTS.tolist(),
    )
    assert read_text(tmp_path, make_csv(name, cells), feature_columns=[name]).inputs.features.shape == (12, 4)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("lipid", MEASUREMENTS[:, 0]),
        ("drain id", MEASUREMENTS[:, 0]),
        ("target", MEASUREMENTS[:, 0]),
        ("year", range(1990, 2002)),
        ("uric_acid", [row * row for row in range(12)]),
        ("heat index", [row * row for row in range(12)]),
        ("atomic number", [row * row for row in range(12)]),
        ("target_speed", [30, 50, 70] * 4),
        ("steps to target", [1, 2, 3] * 4),
        ("wet", [True, False, False] * 4),
    ],
)
def test_measurements_are_features_despite_name_or_order(tmp_path, name, cells):
    assert read_text(tmp_path, make_csv(name, cells)).inputs.features[:, 3].tolist() == list(cells)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["5'11", "6'2"] * 6, "numbers with units"),
        (["5'11", "70"] * 6, 'not finite numbers.*\n.*"5\'11"'),
        (["12.5 kg", "3 kg"] * 6, "numbers with units"),
        (["$3.50", "$12"] * 6, "numbers with units"),
        (["[1, 2]", "[1, 2, 3]"] * 6, "differ in length"),
        (["[0.1 0.2 ... 0.9]"] * 12, "truncated"),
        ([f"{number}.wav" for number in range(12)], "files that are not images"),
        ([f"{number}" + "QUJD" * 60 + "==" for number in range(12)], "encoded data"),
    ],
)
def test_unreadable_data_column_is_rejected_unless_ignored(tmp_path, cells, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, make_csv("main", cells))
    assert read_text(tmp_path, make_csv("main", cells), ignored_columns=["main"]).inputs.columns == [
        "x",
        "y",
        "z",
    ]


@pytest.mark.parametrize(
    "format_vector", [str, lambda row: str(np.array(row)), lambda row: " ".join(map(str, row))]
)
def test_vector_column_provides_features(tmp_path, format_vector):
    vectors = np.arange(60).reshape(12, 5) / 4
    dataset = read_text(tmp_path, make_csv("embedding", map(format_vector, vectors.tolist())))
    assert (dataset.inputs.features.tolist(), dataset.labels) == (vectors.tolist(), LABELS)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN, {"ignored_columns": ["lode"]}, "no column 'lode'"),
        ("0.5,0.25,1\n", {"label_column": "3"}, "count from 0 to 2"),
        (
            "7,0.5,0.25\n",
            {"label_column": "0", "id_column": "1", "expected": ExpectedFeatures(shape=[2])},
            "do not apply",
        ),
        ("imageId,label\n0001,a\n0002,b\n", {}, "'imageId' names no images"),
        ("plate,label\n" + "".join(f"{n * n},a\n" for n in range(9)), {}, "as an id does"),
        ("".join(f"{n},0.{n},a\n" for n in range(9)), {"label_column": "2"}, "`id_column` 0"),
        ("0.5,0.25,1\n0.1,0.75,0\n", {"label_column": "1"}, "counts from 0"),
        (
            "".join(f"0.{n},{n % 2},{'ab'[n % 2]}\n" for n in range(9)),
            {"label_column": "2"},
            "repeats the label",
        ),
        ("file," + ",".join("abcdefghi") + "\na.jpg" + ",1" * 9, {}, "all binary"),
    ],
)
def test_ambiguous_table_is_rejected(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, text, **options)


def test_extra_target_columns_are_not_validated(tmp_path):
    text = "photo,x,extra\na.jpg,1.5,\nb.jpg,2,NaN\n"
    inputs = read_text(tmp_path, text, expected=ExpectedFeatures(["x"], [1])).inputs
    assert (inputs.items, inputs.features.tolist()) == (["a.jpg", "b.jpg"], [[1.5], [2]])


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("tags,x,label\nred;big,1.5,a\nred;big,2.5,b\nblue;small,3,a\nred;big,4,b\n", ["tags", "x"]),
        ("Survey; 2024\ntags,x,label\na|b;c,1.5,a\na|b;c,2.5,b\na|b;c,3,a\na|b;c,4,b\n", ["tags", "x"]),
        ("tags (a;b),x,label\nu;v,1.5,a\nu;v,2.5,b\nu;v,3,a\nu;v,4,b\n", ["tags (a;b)", "x"]),
        ("Weight, kg;label\n1,5;a\n2,5;b\n3,0;a\n4,0;b\n", ["Weight, kg"]),
        ("Pumps, 2024\nx;label\n1,5;a\n2,5;b\n3,0;a\n4,0;b\n", ["x"]),
        ("tags|x|label\nu,v|1.5|a\nu,v|2.5|b\nu,v|3|a\nu,v|4|b\n", ["tags", "x"]),
    ],
)
def test_delimiter_is_not_confused_with_punctuation_in_cells(tmp_path, text, columns):
    dataset = read_text(tmp_path, text)
    assert (dataset.inputs.columns, dataset.labels) == (columns, list("abab"))
    assert dataset.inputs.features[:, -1].tolist() == [1.5, 2.5, 3, 4]


R_TABLE = (
    '"x"|"note"|"label"\n"s1"|1.5|"say \\"hi\\""|"a b"\n'
    '"s2"|NA|"say \\"hi\\""|NA\n"s3"|1e+05|"say \\"hi\\""|"NA"\n'
)


@pytest.mark.parametrize("name", ["r.txt", "r.csv"])
@pytest.mark.parametrize(("delimiter", "decimal_mark"), [" .", "\t.", ",.", ";,", " ,"])
def test_r_write_table_has_row_names_escaped_quotes_and_unquoted_na(tmp_path, name, delimiter, decimal_mark):
    dataset = read_text(tmp_path, R_TABLE.replace("|", delimiter).replace(".", decimal_mark), name)
    assert (dataset.inputs.items, dataset.labels) == (["s1", "s2", "s3"], ["a b", None, "NA"])
    np.testing.assert_equal(dataset.inputs.features[:, 0], [1.5, np.nan, 1e5])
    assert dataset.inputs.categories == [None, ['say "hi"']]


def test_r_write_table_without_quotes_or_labels(tmp_path):
    inputs = read_text(tmp_path, "u v\n7 0.5 1\n3 1.5 NA\n9 2.5 3\n", "r.txt").inputs
    assert (inputs.items, inputs.columns) == (["7", "3", "9"], ["u", "v"])


@pytest.mark.parametrize("padding", ["", ",,"])  # Extra fields select the fallback parser.
def test_only_unquoted_na_is_missing_label_and_ids_keep_their_text(tmp_path, padding):
    rows = ["NA,1,NA", '007,2,"NA"', "1.10,3,null", "1e5,4,None", "7.0,5,1.10", "x,6,3.0", "y,7,#N/A"]
    dataset = read_text(tmp_path, "id,x,label\n" + "".join(f"{row}{padding}\n" for row in rows))
    assert dataset.labels == [None, "NA", "null", "None", "1.10", "3", None]
    assert dataset.inputs.items == ["NA", "007", "1.10", "1e5", "7.0", "x", "y"]


def test_nan_label_is_missing_only_among_numbers(tmp_path):
    assert read_text(tmp_path, "x,label\n0.5,1\n1.5,NaN\n").labels == ["1", None]
    assert read_text(tmp_path, "x,label\n0.5,yue\n1.5,nan\n").labels == ["yue", "nan"]


def compress_zip(content):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("table.csv", content)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [(".gz", gzip.compress), (".bz2", bz2.compress), (".xz", lzma.compress), (".zip", compress_zip)],
)
def test_compressed_table_is_read_unless_truncated_or_too_large(tmp_path, monkeypatch, suffix, compress):
    content = compress(CLEAN.encode())
    assert read_text(tmp_path, content, f"a.csv{suffix}").inputs.features.tolist() == VALUES
    with pytest.raises(InputError, match="cannot be decompressed"):
        read_text(tmp_path, content[:-20], f"a.csv{suffix}")
    monkeypatch.setattr(validation, "MAX_UNPACKED_BYTES", 10)
    with pytest.raises(InputError, match="over the limit"):
        read_text(tmp_path, content, f"a.csv{suffix}")


def test_cell_may_exceed_field_size_limit_of_csv_module(tmp_path):
    vector = [0.5] * csv.field_size_limit()
    assert read_text(tmp_path, f'v,label\n"{vector}",a\n').inputs.features.tolist() == [vector]
    assert csv.field_size_limit() == 2**17


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_pandas_index_provides_ids_and_is_not_feature(tmp_path, suffix):
    frame = pd.DataFrame(MEASUREMENTS, columns=list("uvw")).assign(label=LABELS).iloc[[7, 2, 9, 4]]
    getattr(frame, f"to_{suffix[1:]}")(path := tmp_path / f"a{suffix}")
    inputs = read_dataset(path).inputs
    assert (inputs.items, inputs.columns) == (["7", "2", "9", "4"], ["u", "v", "w"])


def test_long_table_has_counter_excluded_whatever_its_name_and_start(tmp_path):
    text = "ref,x,label\n" + "".join(f"{10**9 + row},{row % 7}.5,{row % 2}\n" for row in range(300))
    inputs = read_text(tmp_path, text).inputs
    assert (inputs.excluded_columns, inputs.items[1]) == ({"ref": "id"}, "1000000001")


def test_vector_of_other_length_after_sample_is_reported_with_line(tmp_path):
    with pytest.raises(InputError, match="line 32, column 'v': expected a vector of 2 numbers"):
        read_text(tmp_path, "v,label\n" + "[1 2],a\n" * 30 + "[1 2 3],b\n")


def test_parquet_columns_are_read_by_type(tmp_path):
    frame = pd.DataFrame(
        {"well": range(5, 17), "depth": MEASUREMENTS[:, 0], "label": ["NA", "null", None] * 4}
    )
    frame["count"] = pd.array([1, None, 3] * 4, "Int64")
    frame["zip"] = ["02139", "10001"] * 6
    frame["grade"] = pd.Categorical([1, 2, 2, 1] * 3)
    frame["Seen At"] = pd.date_range("2024-01-01", periods=12)
    frame.set_index(["well", "depth"]).to_parquet(tmp_path / "a.parquet")
    dataset = read_dataset(tmp_path / "a.parquet")
    assert dataset.labels[:3] == ["NA", "null", None]
    assert dataset.inputs.categories == [None, ["10001", "2139"], ["1", "2"]]
    np.testing.assert_equal(dataset.inputs.features[:3], [[1, 1, 0], [np.nan, 0, 1], [3, 1, 1]])
    assert dataset.inputs.excluded_columns == {"Seen At": "dates", "well": "id", "depth": "id"}


@pytest.mark.parametrize(
    "ids", [["2024-01-01", "2024-01-02"], [2**64 + 1, 2**64 + 2], [7, "07"], ["1.0", "1.10"]]
)
def test_json_lines_ids_keep_their_text(tmp_path, ids):
    records = [{"id": ids[0], "x": 1.5, "label": "NA"}, {"id": ids[1], "x": None}]
    dataset = read_text(tmp_path, "\n".join(map(json.dumps, records)), "a.jsonl")
    assert (dataset.inputs.items, dataset.labels) == (list(map(str, ids)), ["NA", None])
    np.testing.assert_equal(dataset.inputs.features, [[1.5], [np.nan]])


@pytest.mark.parametrize("marker", ["", "NA", "NaN", "N/A", "#N/A", "null", "None", "?", ".", " "])
def test_missing_value_markers_become_nan(tmp_path, marker):
    features = read_text(tmp_path, make_csv("dose", [marker, 2.5, 3] * 4)).inputs.features
    np.testing.assert_equal(features[:, 3], [np.nan, 2.5, 3] * 4)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("fever", ["Yes", "No", "No"]),
        ("children", ["0", "1", "3+"]),
        ("term", ["36 months", "60 months", "60 months"]),
        ("ticket class", ["1st", "2nd", "3rd"]),
        ("age", ["10-19", "20-29", "None"]),
    ],
)
def test_text_column_with_repeated_values_is_categorical(tmp_path, name, cells):
    inputs = read_text(tmp_path, make_csv(name, cells * 4)).inputs
    assert [inputs.categories[3][int(code)] for code in inputs.features[:, 3]] == cells * 4


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("Doctor_Notes", [f"visit {row}: " + "very " * 9 for row in range(12)], "free text"),
        ("Name", [f"Smith {letter}" for letter in "abcdefghijkl"], "most values are unique"),
        ("Visit Date", ["2024-05-01", "2024-05-02", "2024-05-03"] * 4, "dates"),
        ("Diagnosis", ["flu", "cold"] * 6, "copy of the label"),
        ("Code", [7, 3, "", 3] * 3, "copy of the label"),
        ("SubClass", ["a1", "b1", "a2", "b2"] * 3, "copy of the label"),
        ("Old_Label", ["u", "v", "v"] * 4, "named like a label"),
        ("Unused", [""] * 12, "empty"),
    ],
)
def test_excluded_column_is_recorded_as_spelled_with_reason(tmp_path, caplog, name, cells, reason):
    inputs = read_text(tmp_path, make_csv(name, cells)).inputs
    assert (inputs.columns, list(inputs.excluded_columns)) == (["x", "y", "z"], [name])
    assert reason in inputs.excluded_columns[name]
    assert name in caplog.text


@pytest.mark.parametrize("header", ["", "cap,odor,edible\n"])
def test_table_of_only_categories_keeps_every_row(tmp_path, header):
    text = header + "flat,none,yes\nbell,foul,no\nflat,?,no\nbell,none,no\n" * 2
    dataset = read_text(tmp_path, text, "a.data", label_column="-1")
    assert (dataset.inputs.categories, len(dataset.labels)) == ([["bell", "flat"], ["foul", "none"]], 8)


def test_target_preview_has_text_first_and_no_label_or_ignored_column(tmp_path):
    text = "id,x,secret,note,label\nr0,1.50,s,first visit,a\nr1,,t,second visit,b\n"
    dataset = read_text(tmp_path, text, is_source=False, ignored_columns=["secret"])
    assert list(dataset.select([1, 0]).inputs.preview.to_pydict().items()) == [
        ("note", ["second visit", "first visit"]),
        ("x", ["", "1.50"]),
    ]
