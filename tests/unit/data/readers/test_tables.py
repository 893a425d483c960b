"""Parsing of CSV, TSV, JSON Lines and Parquet tables."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnslim import NnslimError
from nnslim.data.input_mapping import ColumnSelection
from nnslim.data.loading import load_samples
from nnslim.data.tabular.tables import Table
from nnslim.formats.inputs import InputSpec
from tests.helpers.builders import make_labelled_samples, save_csv, save_random_mlp

CLEAN = "a,b,kind\n0.5,-2,cat\n1.25,3,dog\n4,1e-2,cat\n"
X, KINDS = np.float32([[0.5, -2], [1.25, 3], [4, 0.01]]), ["cat", "dog", "cat"]


def make_input_spec(name="x", width=2, dtype=np.float32):
    return InputSpec(name, np.dtype(dtype), ("batch", width))


def read_csv(text, target="kind", specs=None, **choice):
    Path("data.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_samples("data.csv", specs or [make_input_spec()], ColumnSelection([target] if target else [], **choice))


def map_lines(change):
    return "".join(f"{change(number, line)}\n" for number, line in enumerate(CLEAN.splitlines()))


EQUIVALENT_TABLES = {
    "clean": CLEAN,
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("dog\n", "dog\n\n,,\n  \n") + "\n\n",
    "title": "Pets of 2024\n\n" + CLEAN,
    "padded title": "Pets,,\n,,\n" + CLEAN,
    "title of two lines": '"Pets\nof 2024",,\n' + CLEAN,
    "quotes": map_lines(lambda _, line: '"' + line.replace(",", '","') + '"'),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "spaces after quotes": map_lines(lambda _, line: '"' + line.replace(",", '" ,"') + '" '),
    "spaces": map_lines(lambda _, line: " " + line.replace(",", " , ") + " "),
    "upper-case header": CLEAN.replace("kind", "KIND"),
    "pandas index": map_lines(lambda n, line: f"{n - 1 if n else ''},{line}"),
    "pandas index saved twice": map_lines(lambda n, line: f"{n},{n},{line}" if n else f",Unnamed: 0,{line}"),
    "R write.csv": map_lines(lambda n, line: f'"{n or ""}",{line}'),
    "R write.table": map_lines(lambda n, line: f'"{n}",{line}' if n else line),
    "named index": map_lines(lambda n, line: f"{n or 'id'},{line}"),
    "trailing delimiter": map_lines(lambda n, line: f"{line}," if n else line),
}


@pytest.mark.parametrize("variant", EQUIVALENT_TABLES)
def test_csv_variants_parse_to_same_values(variant):
    samples = read_csv(EQUIVALENT_TABLES[variant])
    np.testing.assert_array_equal(samples.inputs["x"], X)
    assert samples.target.ravel().tolist() == KINDS
    assert samples.columns == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("dog", " "), 'row 3, column "kind": the cell is empty'),
        (CLEAN.replace("1.25", "few"), 'row 3, column "a": "few" is not a plain number'),
        (CLEAN.replace("1.25", "-inf"), 'row 3, column "a": "-inf" is not a finite'),
        (CLEAN.replace("1.25", "0x10"), 'row 3, column "a": "0x10" is not a plain'),
        ("Title\n" + CLEAN.replace("dog\n4", "dog\n\n \nfour"), 'row 7, column "a": "four"'),
        ('a,b,kind\n900,0.5,cat\n"1,250",2,dog\n', 'row 3, column "a": "1,250" can be read in two ways'),
        (CLEAN.replace("1.25", '"1,25"'), 'row 3, column "a": "1,25" has another decimal mark'),
        (CLEAN.replace("cat\n1", '"cat\n1').replace("dog", '"a, b" dog'), "line 2: a quote opens a cell"),
        ("a;b;kind\n0,5;900;cat\n1,5;1.200;dog\n", 'row 3, column "b": "1.200" can be read in two ways'),
        (CLEAN.replace("3,dog", "3,dog,9"), "row 3: 4 cells, where the table has 3"),
        (CLEAN.replace("3,dog", "3"), "row 3: 2 cells, where the table has 3"),
        (map_lines(lambda n, line: f"{line},{n or 'c'}"), r"takes 2 columns, but data.csv has 3 \(a, b, c\)"),
        (map_lines(lambda n, line: f"{7 if n else 'row'},{line}"), "takes 2 columns, but data.csv has 3"),
        ("a,kind\n1,cat\n", r"takes 2 columns, but data.csv has 1 \(a\)"),
        (CLEAN.replace("a,b", "a,a"), 'two columns called "a"'),
        (CLEAN.replace("kind", "sort"), 'no column "kind". Its columns: a, b, sort'),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("a,b,kind\n", "has no rows"),
        ("", "has no rows"),
    ],
)
def test_invalid_table_raises_with_location(text, message):
    with pytest.raises(NnslimError, match=message):
        read_csv(text)


@given(
    cells=st.lists(st.tuples(*[st.floats(-1e6, 1e6, width=32)] * 2), min_size=1, max_size=8),
    marks=st.sampled_from([",.", "\t.", "|.", ";.", ";,"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    quote=st.sampled_from(["", '"']),
)
def test_numbers_round_trip(cells, marks, newline, quote):
    delimiter, decimal = marks
    lines = [delimiter.join(quote + str(c).replace(".", decimal) + quote for c in row) for row in ["ab", *cells]]
    np.testing.assert_array_equal(read_csv(newline.join(lines), None).inputs["x"], np.float32(cells))


@pytest.mark.parametrize("marks", [",.", ";,"])
@pytest.mark.parametrize(
    ("cell", "problem"), [("", "the cell is empty"), ("nan", '"nan" is not a finite'), ("NA", '"NA" is not a finite')]
)
def test_missing_number_becomes_nan_and_is_located(cell, problem, marks):
    samples = read_csv(CLEAN.replace("1.25", cell).replace(",", marks[0]).replace(".", marks[1]))
    np.testing.assert_array_equal(samples.inputs["x"], np.where(X == 1.25, np.nan, X))
    reordered = samples.select_indices(np.array([2, 0, 1]))
    assert reordered.find_incomplete_samples().tolist() == [2]
    assert reordered.describe_missing_value(2).startswith(f'data.csv, row 3, column "a": {problem}')
    assert reordered.describe_missing_value(1) is None


def test_missing_values_are_allowed_except_in_integer_inputs():
    text = "home,flag,age\n,true,1\nNA,,2\nrent,false,\n"
    samples = read_csv(text, None, [make_input_spec("home", 1, object), make_input_spec("flag", 1)])
    assert samples.inputs["home"].ravel().tolist() == ["", "NA", "rent"]
    np.testing.assert_array_equal(samples.inputs["flag"].ravel(), [1, np.nan, 0])
    assert samples.find_incomplete_samples().tolist() == [0, 1]
    with pytest.raises(NnslimError, match='row 4, column "age": the cell is empty'):
        read_csv(text, None, [make_input_spec("age", 1, np.int64)])


@given(
    cells=st.lists(st.tuples(*[st.integers(-(10**8), 10**8)] * 2), min_size=1, max_size=6),
    marks=st.sampled_from([",.", ".,", " ,", "\u00a0,", "\u202f.", "'."]),
    minus=st.sampled_from("-\u2212"),
    delimiter=st.sampled_from(",;\t"),
)
def test_thousands_separators_are_parsed(cells, marks, minus, delimiter):
    spelling = str.maketrans(",.-", marks + minus)
    lines = [delimiter.join(f'"{cell / 100:,.2f}"'.translate(spelling) for cell in row) for row in cells]
    samples = read_csv("\n".join([f"a{delimiter}b", *lines]), None)
    np.testing.assert_array_equal(samples.inputs["x"], np.float32(np.array(cells) / 100))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a;b\n1.284,5;1.200\n3;900\n", [[1284.5, 1200], [3, 900]]),
        ('a,b\n"1,284.5","1,200"\n3,900\n', [[1284.5, 1200], [3, 900]]),
        ('a,b\n"12,34,567.5",1.200\n3,900\n', [[1234567.5, 1.2], [3, 900]]),
        ("a;b\n1,284;7\n3;900\n", [[1.284, 7], [3, 900]]),
    ],
)
def test_ambiguous_number_format_is_resolved_by_other_columns(text, expected):
    np.testing.assert_array_equal(read_csv(text, None).inputs["x"], np.float32(expected))


def read_text_cells(content, name):
    Path(name).write_text(content, newline="")
    return Table(Path(name)).read_cells("text")


@given(texts=st.lists(st.text('ab", ', min_size=1).map(lambda text: f"{text.strip()}."), min_size=1, max_size=8))
def test_unquoted_tsv_keeps_every_row_and_quote(texts):
    assert read_text_cells("text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts), "data.tsv") == texts


def test_stray_quotes_in_tsv_are_not_paired():
    texts = ['"one', "two", 'three 6"', "four"]
    assert read_text_cells("text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts), "data.tsv") == texts


@given(texts=st.lists(st.text('ab",\n ').map(lambda text: f"a{text}."), min_size=1, max_size=8), tabs=st.booleans())
def test_quoted_cells_keep_quotes_and_newlines(texts, tabs):
    csv.writer(out := io.StringIO(), delimiter="\t" if tabs else ",").writerows(
        [("text", "label"), *((t, 1) for t in texts)]
    )
    assert read_text_cells(out.getvalue(), "data.tsv" if tabs else "data.csv") == texts


def test_single_column_tsv_is_not_split_at_commas():
    texts = ["yes, well", "no, not", '"maybe, so']
    assert read_text_cells("\n".join(["text", *texts]), "data.tsv") == texts


def test_long_cells_are_read():
    texts, limit = ["word " * 600_000 + "end", "short"], csv.field_size_limit()
    assert read_text_cells(f'text,label\n"{texts[0]}",0\n{texts[1]},1\n', "data.csv") == texts
    assert csv.field_size_limit() == limit


def read_json_lines(*records):
    Path("data.jsonl").write_text("\n".join(r if isinstance(r, str) else json.dumps(r) for r in records))
    return load_samples("data.jsonl", [make_input_spec()], ColumnSelection(["kind"]))


@pytest.mark.parametrize("listed", [False, True])
def test_json_lines_parse_to_same_values(listed):
    cells = [{"x": [a, b]} if listed else {"a": a, "b": b} for a, b in [(0.5, -2), (1.25, 3), (4, 0.01)]]
    samples = read_json_lines("", *({"kind": kind} | row for kind, row in zip(KINDS, cells, strict=True)), " ")
    np.testing.assert_array_equal(samples.build_feed([make_input_spec()])["x"], X)
    assert samples.target.ravel().tolist() == KINDS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"x": [1, 2], "kind":', "line 2 is not a JSON object"),
        ({"x": [1, 2]}, 'row 2, column "kind": the cell is empty'),
        ({"x": [1], "kind": "a"}, r'row 2, column "x": "\[1\]" is not a list of numbers like'),
    ],
)
def test_invalid_json_lines_raise_with_location(line, message):
    with pytest.raises(NnslimError, match=message):
        read_json_lines({"x": [1, 2], "kind": "a"}, line)


def test_headerless_file_keeps_first_row():
    np.testing.assert_array_equal(read_csv(CLEAN.partition("\n")[2], "3").inputs["x"], X)


def test_columns_map_to_inputs_by_name_and_keep_dtype():
    specs = [make_input_spec("zip", 1, object), make_input_spec("key", 1, np.int64), make_input_spec("flag", 1)]
    samples = read_csv(f"flag,key,zip\nTrue,{2**60 + 1},007\nFalse,2,010\n", None, specs)
    assert {name: array.ravel().tolist() for name, array in samples.inputs.items()} == {
        "zip": ["007", "010"],
        "key": [2**60 + 1, 2],
        "flag": [1, 0],
    }


def test_features_set_column_order_and_drop_excludes():
    np.testing.assert_array_equal(read_csv(CLEAN, features=["b", "a"]).inputs["x"], X[:, ::-1])
    np.testing.assert_array_equal(read_csv(CLEAN, None, drop=["kind"]).inputs["x"], X)


def read_parquet(**columns):
    pyarrow.parquet.write_table(pa.table(columns), "data.parquet")
    return load_samples("data.parquet", [make_input_spec()], ColumnSelection(["kind"]))


def test_parquet_parses_to_same_values():
    samples = read_parquet(a=X[:, 0], b=X[:, 1], kind=pa.array(KINDS).dictionary_encode(), __index_level_0__=[7, 8, 9])
    np.testing.assert_array_equal(samples.inputs["x"], X)
    assert samples.target.ravel().tolist() == KINDS


def test_empty_parquet_row_raises():
    with pytest.raises(NnslimError, match='row 2, column "kind": the cell is empty'):
        read_parquet(a=[1, None], b=[2, None], kind=["cat", None])


def test_validation_columns_are_matched_by_name(cli):
    x, labels = make_labelled_samples(save_random_mlp(seed=7))
    lines = save_csv("data.csv", x, labels).read_text().splitlines()
    Path("val.csv").write_text("\n".join(",".join(line.split(",")[::-1]) for line in lines))
    assert cli("eval --data data.csv --val val.csv --target LABEL --json").json["results"][0]["score"] == 1


@pytest.mark.parametrize("names", [["0", "1", "2"], ["0.0", "1.0", "2.0"], ["ant", "bee", "cat"]])
def test_numeric_and_text_labels_are_accepted(cli, names):
    x, labels = make_labelled_samples(save_random_mlp(seed=7))
    save_csv("data.csv", x, np.array(names)[labels])
    assert cli("eval --data data.csv --target label --json").json["results"][0]["score"] == 1


def test_unknown_label_is_named(cli):
    x, labels = make_labelled_samples(save_random_mlp(seed=7))
    save_csv("data.csv", x, ["emu", *np.array(["ant", "bee", "cat"])[labels[1:]]])
    error = cli("eval --data data.csv --target label --classes ant,bee,cat").error
    assert 'data.csv, row 2, column "label": the label "emu"' in error


def create_zip(content, names=("data.csv",)):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, content)
    return buffer.getvalue()


def read_file(name, content):
    Path(name).write_bytes(content)
    return load_samples(name, [make_input_spec()], ColumnSelection(["kind"]))


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "zip": create_zip,
}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_tables_parse_to_same_values(suffix):
    json_lines = "\n".join(json.dumps({"x": row, "kind": kind}) for row, kind in zip(X.tolist(), KINDS, strict=True))
    for name, text in ((f"data.csv.{suffix}", CLEAN), (f"data.jsonl.{suffix}", json_lines)):
        content = COMPRESSORS[suffix](text.encode())
        np.testing.assert_array_equal(read_file(name, content).inputs["x"], X)
        with pytest.raises(NnslimError, match=f"Cannot decompress {name}"):
            read_file(name, content[:-12])


def test_decompressed_size_is_limited(monkeypatch):
    monkeypatch.setattr("nnslim.utils.limits.MAX_UNPACKED_BYTES", 100)
    with pytest.raises(NnslimError, match="unpacks to over"):
        read_file("data.csv.gz", gzip.compress(CLEAN.encode() * 100))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.xlsx", create_zip("", ["xl/workbook.xml"]), "is an Excel workbook. Save the sheet as CSV"),
        ("data.pkl", pickle.dumps(X), "is a Python pickle"),
        ("data.csv", gzip.compress(CLEAN.encode(), mtime=0), "is gzip-compressed. Add .gz"),
        ("data.zip", create_zip("", ["a.png", "b.png"]), "zip archive of 2 files"),
        ("data.bin", X.tobytes(), "is a binary file"),
    ],
    ids=["xlsx", "pickle", "gzip", "zip", "unknown"],
)
def test_binary_file_error_names_the_format(name, content, message):
    with pytest.raises(NnslimError, match=message):
        read_file(name, content)


def test_arrow_file_and_stream_parse_to_same_values():
    table = pa.table({"a": X[:, 0], "b": X[:, 1], "kind": KINDS})
    for create_writer in (pa.ipc.new_file, pa.ipc.new_stream):
        with create_writer(buffer := io.BytesIO(), table.schema) as writer:
            writer.write(table)
        np.testing.assert_array_equal(read_file("data.arrow", buffer.getvalue()).inputs["x"], X)


def test_numeric_header_is_recognized_by_target_name():
    samples = read_csv(CLEAN.replace("a,b", "400,402"))
    assert samples.columns == ["400", "402"]
    np.testing.assert_array_equal(samples.inputs["x"], X)


@given(seed=st.integers(0, 99), width=st.integers(3, 12), has_header=st.booleans(), is_sorted=st.booleans())
def test_numeric_header_is_distinguished_from_first_row(seed, width, has_header, is_sorted):
    rows = np.random.default_rng(seed).normal(size=(20, width)).astype(np.float32)
    if is_sorted and not has_header:
        rows.sort(axis=1)
    records = [400 + 2 * np.arange(width), *rows] if has_header else rows
    text = "\n".join(",".join(map(str, record)) for record in records)
    np.testing.assert_array_equal(read_csv(text, None, [make_input_spec(width=width)]).inputs["x"], rows)
