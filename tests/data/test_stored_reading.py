"""`convert_stored_run` gives a run of format 1 or 2 the columns and the splits that it was trained with."""

import csv
import hashlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from seqlab.data.record import StoredRun
from seqlab.harness.config.compose import compose
from seqlab.harness.run.experiment import Experiment

from helpers import (
    get_csv_overrides,
    get_image_overrides,
    get_labelled_overrides,
    get_parallel_overrides,
    get_text_overrides,
    load_experiment,
    write_tsv,
)

PAIRS = [(f"source number {number}", f"Ziel Nummer {number}") for number in range(100)]


def build_stored_data(overrides, format_number, audit=None, metadata=None):
    experiment = Experiment(compose(overrides))
    settings = experiment.data.convert_stored_run(StoredRun(format_number, audit or {}, metadata or {}, Path("export")))
    return experiment.with_reader_settings(json.loads(json.dumps(settings))).data


def write_lines(path, lines):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def sort_by_hash(texts):
    """Return `texts` in the order in which both formats held them out."""
    return sorted(texts, key=lambda text: hashlib.blake2b(text.replace(" ", "").encode(), digest_size=8).digest())


@pytest.mark.parametrize(
    ("format_number", "header", "expected"),
    [
        (1, "en\tde\tid", [("en", "de"), ("a", "b")]),
        (1, "target\tsource\ttarget_2", [("b", "a")]),
        (2, "en\tde\tid", [("a", "b")]),
        (2, "source\tinput\toutput", [("a", "c")]),
        (2, "English sentences\tGerman sentences\tid", [("English sentences", "German sentences"), ("a", "b")]),
    ],
)
def test_a_run_with_no_audit_keeps_its_pair_columns(format_number, header, expected):
    write_lines("a.tsv", [header, "a\tb\tc"])
    assert list(build_stored_data(get_parallel_overrides("data.train=a.tsv"), format_number).read("train")) == expected


@pytest.mark.parametrize("audit", [{}, {"columns": {"train": {"used": ["de", "en"], "left_out": []}}}])
def test_a_run_keeps_the_direction_that_the_order_of_keys_gave_it(audit):
    write_lines("a.jsonl", ['{"de": "Hund"}', '{"en": "cat", "de": "Katze"}'])
    data = build_stored_data(get_parallel_overrides("data.train=a.jsonl"), 2, audit)
    assert list(data.read("train")) == [("Hund", ""), ("Katze", "cat")]
    assert data.languages == ["de", "en"]


def test_a_run_gets_no_late_reference_but_a_new_test_file_does():
    records = [{"source": "a", "references": ["b"]}] * 1000 + [{"source": "c", "references": ["d", "e"]}]
    write_lines("t.jsonl", map(json.dumps, records))
    write_lines("export/test.source.txt", ["a"] * 1000 + ["c"])
    write_lines("export/test.reference.txt", ["b"] * 1000 + ["d"])
    data = build_stored_data(get_parallel_overrides(f"data.train={write_tsv('a.tsv', PAIRS)}", "data.test=t.jsonl"), 2)
    data.setup()
    assert data.examples["test"][-1] == ("c", "d")
    data.load_split("test", data.metadata(), None)
    assert data.examples["test"][-1] == ("c", "d", "e")


def test_a_run_still_holds_out_from_more_train():
    write_tsv("a.tsv", PAIRS[:20])
    write_tsv("b.tsv", PAIRS[20:])
    data = build_stored_data(get_parallel_overrides("data.train=a.tsv", "+data.more_train.b=b.tsv"), 2)
    data.setup()
    assert {source for source, _ in data.examples["test"]} == set(sort_by_hash(dict(PAIRS))[:5])


@pytest.mark.parametrize(("format_number", "expected"), [(1, ['{"text": "a\\n  b"}']), (2, ["a", "b"])])
def test_a_run_keeps_its_lines_of_documents(format_number, expected):
    write_lines("a.jsonl", [json.dumps({"text": "a\n  b"})])
    data = build_stored_data(get_text_overrides("data.train=a.jsonl"), format_number)
    assert [line for (line,) in data.read("train")] == expected


@pytest.mark.parametrize(
    ("format_number", "header", "expected"),
    [
        (1, "sentence,label,question", ("ä", "b")),
        (1, "text_2,text,label", ("b", "c")),
        (2, "text_2,text,label", ("ä\tb", "c")),
        (2, "text,sentiment,category", ("ä", "c")),
    ],
)
def test_a_run_keeps_its_text_and_label_columns_and_encoding(format_number, header, expected):
    Path("a.csv").write_bytes(f"{header}\nä,b,c\n".encode("cp1252" if format_number == 1 else "utf-8"))
    items = build_stored_data(get_labelled_overrides(), format_number).read("train")
    assert (*items.inputs, *items.labels) == expected


@pytest.mark.parametrize("format_number", [1, 2])
def test_a_run_keeps_its_label_codes_and_its_split(format_number):
    labels = {f"text {number}": "-1" if number < 5 else str(number % 2) for number in range(105)}
    write_lines("a.csv", ["text,label", *map(",".join, labels.items())])
    data = build_stored_data(get_labelled_overrides(), format_number)
    data.setup()
    expected = sort_by_hash(labels)[:10]
    if format_number == 2:
        expected = []
        for label, count in [("-1", 1), ("0", 5), ("1", 5)]:
            expected += sort_by_hash(text for text in labels if labels[text] == label)[:count]
    assert data.classes == ["-1", "0", "1"]
    assert set(data.items["test"].inputs) == set(expected)


def test_a_run_of_format_1_merges_directory_names_and_scales_by_16_bits():
    for number in range(30):
        Path("images", "Aab"[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((4, 4), 256 * number, np.uint16)).save(f"images/{'Aab'[number % 3]}/{number}.png")
    data = build_stored_data(get_image_overrides(), 1)
    data.setup()
    assert len(data.classes) == 2
    assert sorted(int(image.max()) for items in data.items.values() for image in items.inputs) == list(range(30))


# R quotes the text cells of a TSV file, but not the numbers. Formats 1 and 2 kept those quotation marks.
R_TSV_LINES = ['"id"\t"source"\t"target"', '1\t"a b"\t"c"']
R_TSV_AUDIT = {"columns": {"train": {"used": ['"source"', '"target"'], "left_out": ['"id"']}}}


@pytest.mark.parametrize(("format_number", "audit"), [(1, {}), (2, {}), (2, R_TSV_AUDIT)])
def test_a_run_keeps_the_quotation_marks_of_its_pairs(format_number, audit):
    write_lines("a.tsv", R_TSV_LINES)
    data = build_stored_data(get_parallel_overrides("data.train=a.tsv"), format_number, audit)
    assert list(data.read("train")) == [('"a b"', '"c"')]


def test_a_run_keeps_the_quotation_marks_of_its_labelled_texts():
    write_lines("a.tsv", R_TSV_LINES)
    items = build_stored_data(get_labelled_overrides("data.train=a.tsv"), 2, R_TSV_AUDIT).read("train")
    assert items.inputs.tolist() == ['"a b"']
    assert items.labels == ['"c"']


def test_a_run_still_removes_the_quotation_marks_of_a_fully_quoted_file():
    write_lines("a.tsv", ['"source"\t"target"', '"a b"\t"1"'])
    assert list(build_stored_data(get_parallel_overrides("data.train=a.tsv"), 2).read("train")) == [("a b", "1")]


def test_a_run_keeps_the_quotation_marks_of_its_series_names():
    days = pd.date_range("2020", periods=100)
    frame = pd.DataFrame(
        {'"date"': [*days, *days], '"store"': np.repeat(['"a"', '"b"'], 100), '"units"': np.sin(range(200))}
    )
    frame.to_csv("a.csv", index=False)  # The quotation marks are escaped here, so a new run reads them as text too.
    frame.to_csv("a.tsv", index=False, sep="\t", quoting=csv.QUOTE_NONE)
    original = load_experiment(get_csv_overrides()).data
    Path("export").mkdir()
    original.export(Path("export"))
    data = build_stored_data(get_csv_overrides("data.path=a.tsv"), 2, metadata=original.metadata())
    data.setup()
    assert data.windows.series.names == ['"a"', '"b"']
