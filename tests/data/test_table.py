"""One table, in every format, gives every task the same examples."""

import csv
import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqlab
from seqlab import SeqlabError
from seqlab.data import rows
from seqlab.data.table import TableSettings, open_table
from seqlab.harness.config.compose import compose
from seqlab.harness.run.experiment import Experiment

from helpers import (
    generate_english,
    generate_labelled_rows,
    generate_toy_pairs,
    generate_waves,
    get_csv_overrides,
    get_labelled_overrides,
    get_parallel_overrides,
    get_text_overrides,
)

SUFFIXES = ["csv", "tsv", "jsonl", "jsonl.gz", "parquet", "xlsx", "CSV"]


def write_frame(frame, suffix):
    path = f"a.{suffix}"
    if suffix.startswith("jsonl"):
        frame.to_json(path, orient="records", lines=True, date_format="iso", double_precision=15)
    elif suffix == "parquet":
        frame.to_parquet(path, index=False)
    elif suffix == "xlsx":
        frame.to_excel(path, index=False)
    else:
        frame.to_csv(path, index=False, sep="\t" if suffix == "tsv" else ",")
    return path


def build_data(overrides):
    return Experiment(compose(overrides)).data


def read_texts(*overrides):
    return [text for (text,) in build_data(get_text_overrides(*overrides)).read("train")]


def read_cells(path):
    numbered_rows, _ = rows.read_rows(Path(path), None, None)
    return [cells for _, cells in numbered_rows]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_pairs_are_read_from_every_format(suffix):
    pairs = [
        ('He said "no"; then, | left', "Größe"),
        ("two\nlines", "zwei\nZeilen"),
        ("007", "1.50"),
        ("a\tTAB", "b"),
        *generate_toy_pairs(9),
    ]
    frame = pd.DataFrame(pairs, columns=["en", "de"]).rename_axis("id").reset_index()
    data = build_data(get_parallel_overrides(f"data.train={write_frame(frame, suffix)}", "data.src_lang=en"))
    pairs[1] = ("two lines", "zwei Zeilen")
    assert list(data.read("train")) == pairs
    assert data.get_column_use("train") == {"used": ["en", "de"], "left_out": ["id"]}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_labelled_texts_are_read_from_every_format(suffix):
    texts = [text for text, _ in generate_labelled_rows()[:60]]
    labels = [len(text) % 3 for text in texts]
    path = write_frame(pd.DataFrame({"label": labels, "text": texts}), suffix)
    items = build_data(get_labelled_overrides(f"data.train={path}")).read("train")
    assert items.inputs.tolist() == texts
    assert items.labels == list(map(str, labels))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_documents_are_read_from_every_format(suffix):
    lines = generate_english(12)
    documents = ["\n\n  ".join(lines[:3]), f"  {lines[3]}", *lines[4:]]
    path = write_frame(pd.DataFrame({"id": range(10), "text": documents}), suffix)
    assert read_texts(f"data.train={path}") == documents


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_series_are_read_from_every_format(suffix):
    frame = pd.DataFrame(generate_waves(50)).round(3)
    frame.insert(0, "time", pd.date_range("2024", periods=50, freq="h"))
    frame.loc[7, "a"] = np.nan
    series = build_data(get_csv_overrides(f"data.path={write_frame(frame, suffix)}")).read()
    assert list(series.timeline.steps) == list(frame.time)
    np.testing.assert_array_equal(series.values, frame[["a", "b"]])


@pytest.mark.filterwarnings("ignore:.*epoch")
@pytest.mark.parametrize("path", ["a.jsonl", "a.parquet", "a.xlsx"])
def test_series_are_read_as_pandas_saves_them_by_default(path):
    days = pd.date_range("1969-12-01", periods=400)
    frame = pd.DataFrame({"created_at": days, "v": generate_waves(400)["a"], "promo": np.arange(400) % 3 == 0})
    frame = frame.sample(frac=1, random_state=0)
    if path == "a.jsonl":
        frame.to_json(path, orient="records", lines=True, date_format="epoch")
    elif path == "a.parquet":
        frame.to_parquet(path)
    else:
        frame.to_excel(path)
    series = build_data(get_csv_overrides(f"data.path={path}", "data.future=[promo]")).read()
    assert series.columns == ["v", "promo"]
    assert list(series.timeline.steps) == list(days)
    assert series.values[:4, 1].tolist() == [1, 0, 0, 1]


def test_pandas_periods_in_parquet_are_an_error():
    pd.DataFrame({"day": pd.period_range("2024", periods=50, freq="D"), "v": 1.5}).to_parquet("a.parquet")
    with pytest.raises(SeqlabError, match="to_timestamp"):
        build_data(get_csv_overrides("data.path=a.parquet")).read()


ANY_TEXT = (
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1).map(str.strip).filter(bool)
)


@pytest.mark.slow
@given(st.lists(st.tuples(ANY_TEXT, ANY_TEXT), min_size=1, max_size=8), st.sampled_from(",;|"))
def test_any_cells_round_trip_through_a_csv_file(tmp_path_factory, expected, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("one", "two"), *expected])
    settings = TableSettings(["one", "two"], validate=False)
    table = open_table(path, settings, lambda cells, offset: False)
    assert [tuple(cells) for _, cells in table.read_cells([0, 1], settings)] == expected


TSV_CELL = st.text("ab  \n", min_size=1).map(lambda text: f"x{text}y") | st.sampled_from(['say "a"', '"a" b', '"a"'])


@given(
    st.lists(st.lists(TSV_CELL, min_size=2, max_size=2), max_size=6),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_tsv_file_of_the_csv_module_round_trips(tmp_path_factory, last_rows, quoting):
    expected = [["a", "b"]] * 20 + last_rows
    path = tmp_path_factory.getbasetemp() / "quoted.tsv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter="\t", quoting=quoting, lineterminator="\n").writerows(expected)
    assert read_cells(path) == expected


def test_quotation_marks_around_every_text_cell_of_a_tsv_file_are_removed():
    Path("a.tsv").write_text('"id"\t"en"\t"de"\n1\t"a b"\t"c d"\n2\t"e"\t"f"\n')
    assert read_cells("a.tsv") == [["id", "en", "de"], ["1", "a b", "c d"], ["2", "e", "f"]]


def test_an_unclosed_quotation_mark_does_not_join_tsv_rows():
    Path("a.tsv").write_text('text\n"He left\nShe stayed\nIt rained\n')
    assert read_cells("a.tsv") == [["text"], ['"He left'], ["She stayed"], ["It rained"]]


def test_the_separator_is_inferred_from_rows_that_start_with_a_hash_sign():
    expected = [[f"# {number}", "2020-01-01", "1.5"] for number in range(300)]
    Path("a.csv").write_text("\n".join(map(";".join, expected)))
    assert read_cells("a.csv") == expected


def test_the_cached_field_names_follow_the_content_of_the_file(monkeypatch):
    monkeypatch.setattr(rows, "_MIN_CACHED_BYTES", 0)
    for late_name in ("b", "c", "b"):
        Path("a.jsonl").write_text('{"a": 1}\n' * 1100 + json.dumps({"a": 2, late_name: 3}))
        assert read_cells("a.jsonl") == [["a", late_name], *[["1", ""]] * 1100, ["2", "3"]]


def test_a_workbook_with_several_sheets_requires_data_sheet():
    with pd.ExcelWriter("a.xlsx") as workbook:
        for name in ("old", "new"):
            pd.DataFrame({"text": [name] * 2}).to_excel(workbook, sheet_name=name, startrow=2, startcol=1)
    with pytest.raises(SeqlabError, match=r"old, new.*data\.sheet"):
        read_texts("data.train=a.xlsx")
    assert read_texts("data.train=a.xlsx", "data.sheet=new") == ["new", "new"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2, is not one JSON object"),
        ("a.json", b'[{"text": "a"}]', "Save one object on each line"),
        ("a.json", b'{"text": {"0": "a", "1": "b"}}', "Save one object on each line"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1, is not one JSON object"),
        ("a.jsonl", b'{"a": ' * 5000 + b"1" + b"}" * 5000, "line 1, is not one JSON object"),
        ("a.jsonl", b'{"title": "a", "story": "b"}', r"'title', 'story'.*data\.columns"),
        ("a.parquet", b"text", "as Parquet"),
        ("a.xlsx", b"text", "as a workbook"),
        ("a.csv.gz", gzip.compress("text\nřeka\n".encode("cp1250"), mtime=0), r"line 2, is not UTF-8.*data\.encoding"),
    ],
    ids=range(9),
)
def test_the_error_for_a_malformed_file_names_the_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(SeqlabError, match=message):
        read_texts(f"data.train={name}")


def test_a_file_is_decoded_with_data_encoding():
    Path("a.txt").write_bytes("řeka\n".encode("cp1250"))
    assert read_texts("data.encoding=cp1250") == ["řeka"]


def test_an_unknown_encoding_is_an_error():
    Path("a.txt").write_text("river\n")
    with pytest.raises(SeqlabError, match="unknown encoding"):
        read_texts("data.encoding=czech")


@pytest.mark.slow
def test_paths_with_a_comma_or_only_digits_are_literal():
    Path("a,b.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in generate_english(200)))
    run = seqlab.train(get_text_overrides("data.train=a,b.jsonl", "trainer.max_steps=1", out=2024))
    assert run.path == Path("2024")


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_a_single_column_is_not_split_at_punctuation(suffix):
    texts = ["a; b, c", "plain", "plain too", "d, e", "more"]
    assert read_texts(f"data.train={write_frame(pd.DataFrame({'text': texts}), suffix)}") == texts


def test_a_top_level_text_field_is_preferred_to_a_nested_one():
    Path("a.jsonl").write_text(json.dumps({"meta": {"text": "no"}, "text": "a; b, c"}))
    assert read_texts("data.train=a.jsonl") == ["a; b, c"]


@pytest.mark.parametrize(("header", "expected"), [("id,text", " a b"), ("id, text", "a b")])
def test_the_header_determines_whether_a_space_belongs_to_the_separator(header, expected):
    Path("a.csv").write_text(f"{header}\n1, a b\n")
    assert read_texts("data.train=a.csv") == [expected]
