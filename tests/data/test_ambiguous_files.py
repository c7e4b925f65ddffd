"""A file that can be read in two ways raises an error that names the line and the setting."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from seqlab import SeqlabError
from seqlab.harness.config.compose import compose
from seqlab.harness.run.experiment import Experiment

from helpers import (
    get_image_overrides,
    get_labelled_overrides,
    get_parallel_overrides,
    get_text_overrides,
    load_experiment,
)


def read_training_split(overrides):
    return Experiment(compose(overrides)).data.read("train")


def load_labelled(*overrides):
    return load_experiment(get_labelled_overrides(*overrides)).data


def write_labels(path, labels):
    records = [{"text": f"{path} text {index}", "label": label} for index, label in enumerate(labels)]
    if path.endswith(".parquet"):
        pd.DataFrame(records).to_parquet(path)
    else:
        Path(path).write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize(
    ("get_overrides", "files", "first_line"),
    [
        (get_parallel_overrides, "[a.sgm,b.sgm]", '<srcset setid="news">'),
        (get_parallel_overrides, "a.sgm", '<?xml version="1.0"?>'),
        (get_text_overrides, "a.sgm", "<url>http://a</url>"),
        (get_text_overrides, "a.sgm", ""),
    ],
)
def test_markup_is_not_read_as_sentences(get_overrides, files, first_line):
    for name in ("a.sgm", "b.sgm"):
        Path(name).write_text(f'{first_line}\n<seg id="1">The dog sleeps.</seg>\n')
    line_number = 1 if first_line else 2
    with pytest.raises(SeqlabError, match=rf"a\.sgm, line {line_number}, is SGML or XML markup"):
        list(read_training_split(get_overrides(f"data.train={files}")))


@pytest.mark.parametrize(
    "content", ["Article text\nA b.\nC d.\n", "A b.\nC d.\nComment\nE f.\n", "body,comment\na,b\n"]
)
def test_an_ambiguous_column_of_documents_is_an_error(content):
    Path("a.csv").write_text(content)
    with pytest.raises(SeqlabError, match=r"data\.(columns|header)"):
        list(read_training_split(get_text_overrides("data.train=a.csv")))


@pytest.mark.parametrize("header", ["text,category,sentiment", "review,comment,label"])
def test_several_candidate_texts_or_labels_are_an_error(header):
    Path("a.csv").write_text(f"{header}\na,b,c\n")
    with pytest.raises(SeqlabError, match=r"data\.columns"):
        read_training_split(get_labelled_overrides())


def write_splits_with_code(code, classes):
    """Write labelled splits in which `code` is the label of training row 301 and of 2 test rows."""
    write_labels("train.parquet", [*classes * 100, code, *classes])
    write_labels("test.parquet", [*classes * 3, code, code])
    return ["data.train=train.parquet", "data.test=test.parquet"]


CODES_AND_CLASSES = [(-1, [0, 1, 2]), (-100, [0, 1, 2]), ("-", ["a", "b", "c"]), ("NA", ["a", "b", "c"])]


@pytest.mark.parametrize(("code", "classes"), CODES_AND_CLASSES)
def test_a_label_that_may_mean_no_label_is_an_error(code, classes):
    with pytest.raises(SeqlabError, match=rf"line 301: the label {code} may mean no label.*data\.missing"):
        load_labelled(*write_splits_with_code(code, classes))


@pytest.mark.parametrize(("code", "classes"), CODES_AND_CLASSES)
def test_rows_with_a_label_in_data_missing_are_dropped(code, classes):
    data = load_labelled(*write_splits_with_code(code, classes), f"data.missing=['{code}']")
    assert data.classes == list(map(str, classes))
    assert data.count("test") == 9
    assert data.get_score_notes("test") == ["2 rows with a label in data.missing are left out."]


@pytest.mark.parametrize(("code", "classes"), CODES_AND_CLASSES[::3])
def test_an_empty_data_missing_makes_the_code_a_class(code, classes):
    assert str(code) in load_labelled(*write_splits_with_code(code, classes), "data.missing=[]").classes


def test_a_code_that_occurs_only_in_the_test_file_is_an_error():
    write_labels("a.jsonl", [0, 1] * 9)
    write_labels("b.jsonl", [0, 1, -1])
    with pytest.raises(SeqlabError, match=r"b\.jsonl, line 3: the label -1.*data\.missing"):
        load_labelled("data.train=a.jsonl", "data.test=b.jsonl")


@pytest.mark.parametrize("classes", [["-1", "1"], ["+1", "-1"], ["+", "-"], ["-1", "-2", "0", "1", "2"]])
def test_signed_labels_are_classes(classes):
    write_labels("a.jsonl", classes * 9)
    assert load_labelled("data.train=a.jsonl").classes == classes


def test_classes_that_are_too_small_to_stratify_are_an_error():
    write_labels("a.jsonl", list("aabbccdd"))
    with pytest.raises(SeqlabError, match=r"No class.*more than 2 distinct.*data\.val"):
        load_labelled("data.train=a.jsonl")


def test_a_test_image_beyond_the_training_range_requires_data_bit_depth():
    for directory, scale in [("images", 10), ("bright", 200)]:
        for index in range(12):
            path = Path(directory, str(index % 2), f"{index}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.full((4, 4), scale * index, np.uint16)).save(path)
    with pytest.raises(SeqlabError, match=r"bright/0/\d+\.png has the pixel value.*data\.bit_depth"):
        load_experiment(get_image_overrides("data.test=bright"))
    data = load_experiment(get_image_overrides("data.test=bright", "data.bit_depth=12")).data
    assert sorted(data.items["test"].inputs[:, 0, 0, 0]) == [200 * index // 16 for index in range(12)]
