"""Reading tables of labelled texts, and classifying texts."""

import csv
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import seqlab
from seqlab import SeqlabError
from seqlab.harness.config.compose import compose
from seqlab.tasks.classification.labelled import Labelled

from helpers import generate_labelled_rows, get_labelled_overrides, load_experiment, write_labelled

DEFAULTS = {name: value for name, value in compose(["data=labelled"])["data"].items() if name != "_target_"}
ROWS = [('She said "no"; twice, | loudly', "bad"), ("Größe", "good"), ("1,5", "good")]
NUMBERED_ROWS = [("Good; really", "pos"), *[("Plain", "-1"), ("Odd", "#N/A"), ("Fine", "pos")] * 8]
NUMBERED_BODY = "".join(f'{label},"{text}"\n' for text, label in NUMBERED_ROWS)
LONG_TEXT = "long " * 40_000


def build_data(**settings):
    return Labelled(**DEFAULTS | {"train": "a.csv"} | settings)


def load_data(**settings):
    data = build_data(**settings)
    data.setup()
    return data


def read_rows(**settings):
    return [(row.text, row.label) for row in build_data(**settings).read_labelled_rows("train")]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    ("encoding", "title"), [("utf-8", []), ("utf-8-sig", [["Reviews, 2024"], []]), ("cp1252", []), ("utf-16", [])]
)
def test_the_separator_and_the_encoding_do_not_change_the_rows(separator, encoding, title):
    with Path("a.csv").open("w", encoding=encoding, newline="") as file:
        body = [[7, f" {label}", text] for text, label in ROWS]
        csv.writer(file, delimiter=separator).writerows([*title, ["id", "Label ", "TEXT"], *body, ["", "", ""]])
    assert read_rows(encoding=encoding) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\nx,y\n", r"a.csv has the text and the label.*'a', 'b'"),
        ("text,label\nfine,good\nwell, yes,bad\n", r"line 3, has 3 cell"),
        ('text,label\n"open,good\nb,bad\n', r"quotation mark"),
        ("text,label\na,good\nb,Good\n", r"1 distinct label"),
        ("text,label\na,good\nb,NA\n", r"line 3: the label NA"),
        ("text,label\n", r"no row with a text"),
        ("text,label\na,sport\nb,sport;politics\nc,art\n", r"'sport;politics'. Several labels"),
        ("text,label\na,\"['x', 'y']\"\nb,['x']\n", r"Several labels"),
        ("text,label_1,label_2\na,x,y\n", r"several columns or a list of labels"),
        ("text,text_2,text_3,label\na,b,c,y\n", r"data\.columns"),
    ],
)
def test_the_error_for_an_invalid_file_names_its_cause(content, message):
    Path("a.csv").write_text(content)
    with pytest.raises(SeqlabError, match=message):
        load_data()


@pytest.mark.parametrize(
    ("header", "expected_row"), [("text,label_text,label", ("a", "c")), ("sentence,label,question", ("c\ta", "b"))]
)
def test_columns_are_selected_by_name(header, expected_row):
    Path("a.csv").write_text(f"{header}\na,b,c\n")
    assert read_rows() == [expected_row]


@pytest.mark.parametrize("first_line", ["", "My reviews\n", "Label,Text\n"])
def test_numbered_columns_skip_a_title_or_a_header(first_line):
    Path("a.csv").write_text(first_line + NUMBERED_BODY)
    assert read_rows(columns=[2, 1]) == [(text, label.replace("#N/A", "")) for text, label in NUMBERED_ROWS]


def test_a_possible_header_above_numbered_columns_is_an_error():
    Path("a.csv").write_text("stars,words\n" + NUMBERED_BODY)
    with pytest.raises(SeqlabError, match="line 1, looks like a header"):
        load_data(columns=[2, 1])


def test_labels_that_differ_in_letter_case_are_one_class_in_the_commonest_spelling():
    rows = generate_labelled_rows()
    lines = [f"{label.upper() if index % 3 else label}\t{text}\n" for index, (text, label) in enumerate(rows)]
    Path("a.csv").write_text("".join(lines))
    data = load_data(columns=[2, 1])
    assert data.classes == sorted({label.upper() for _, label in rows})
    assert sum(map(len, data.labels.values())) == len(rows)


def test_a_test_label_that_training_lacks_is_an_error():
    write_labelled()
    Path("b.csv").write_text("some text\tother\n")
    with pytest.raises(SeqlabError, match="label 'other', and training has not"):
        load_data(columns=[1, 2], test="b.csv")


def test_no_held_out_text_is_trained_on():
    write_labelled()
    items = load_data().items
    assert set(items["test"].inputs).isdisjoint(items["train"].inputs)


def write_rare_classes():
    labels = ["fraud"] * 5 + ["odd"] + ["fine"] * 300 + ["good"] * 100
    pd.DataFrame({"text": [f"case {index}" for index in range(406)], "label": labels}).to_csv("a.csv")


def test_held_out_splits_are_stratified():
    write_rare_classes()
    counts = {split: labels.bincount(minlength=4).tolist() for split, labels in load_data().labels.items()}
    assert counts == {"train": [240, 3, 80, 1], "val": [30, 1, 10, 0], "test": [30, 1, 10, 0]}


def test_a_note_names_a_class_that_a_split_lacks():
    write_rare_classes()
    assert "test: It has no example of 1 class(es): odd." in seqlab.train(get_labelled_overrides()).result["notes"]


@pytest.mark.parametrize(("first_length", "expected_lengths"), [(1, (1, 9)), (21, (5, 5)), (39, (9, 1))])
def test_the_longer_text_of_a_pair_is_truncated_first(first_length, expected_lengths):
    rows = [("a " * length, "b " * (40 - length), length % 2) for length in range(1, 40)]
    pd.DataFrame(rows, columns=["text", "text_2", "label"]).to_csv("a.csv", index=False)
    data = load_data(max_length=12)
    first, second, _ = rows[first_length - 1]
    tokens, _ = data.encode_inputs(data.parse_inputs([f"{first}\t{second}"]))
    text = data.tokenizer.decode(tokens.tolist())
    assert (text.count("a"), text.count("b")) == expected_lengths


def test_the_audit_counts_a_very_long_text_as_truncated():
    write_labelled()
    Path("a.csv").write_text(Path("a.csv").read_text() + f"{LONG_TEXT},My\n")
    audit = load_experiment(get_labelled_overrides()).data.audit()
    assert sum(audit[split]["at_max_length"] for split in ("train", "val", "test")) == 1


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run that is trained so briefly that it classifies only some test examples correctly."""
    directory = tmp_path_factory.mktemp("labelled")
    with chdir(directory):
        write_labelled()
        return seqlab.train(get_labelled_overrides("trainer.max_steps=12", "optim.lr=1e-2", out=directory / "run"))


@pytest.fixture(scope="module")
def predictions(run):
    rows = pd.read_csv(run.path / "predictions" / "test.labels.csv")
    assert set(rows.label == rows.predicted) == {False, True}
    return rows


def test_the_accuracy_is_that_of_the_predictions(run, predictions):
    assert run.result["metrics"]["test/accuracy"] == pytest.approx((predictions.label == predictions.predicted).mean())


def test_f1_is_the_macro_average_over_the_predictions(run, predictions):
    class_scores = []
    for name in {*predictions.label, *predictions.predicted}:
        is_actual, is_predicted = predictions.label == name, predictions.predicted == name
        class_scores.append(2 * (is_actual & is_predicted).sum() / (is_actual.sum() + is_predicted.sum()))
    assert run.result["metrics"]["test/f1"] == pytest.approx(np.mean(class_scores))


def test_the_confusion_matrix_counts_the_predictions(run, predictions):
    counts = pd.read_csv(run.path / "predictions" / "test.confusion.csv", index_col=0).stack()
    assert counts[counts > 0].to_dict() == predictions.groupby(["label", "predicted"]).size().to_dict()


def test_the_command_repeats_the_predictions_and_keeps_blank_lines(run, predictions, command):
    Path("new.txt").write_text("\n".join([predictions.text[0], "", *predictions.text[1:]]))
    _, stdout, _ = command("classify", run.path, "--input", "new.txt")
    assert stdout.splitlines() == [predictions.predicted[0], "", *predictions.predicted[1:]]


def test_the_command_classifies_a_very_long_text(run, command):
    Path("new.txt").write_text(LONG_TEXT)
    _, stdout, _ = command("classify", run.path, "--input", "new.txt")
    assert stdout.removesuffix("\n") in run.task.classes


def test_evaluation_on_a_file_scores_all_of_its_rows(run):
    write_labelled()
    assert run.evaluate(["data.test=a.csv"])["counts"] == {"test": len(generate_labelled_rows())}


@pytest.fixture(scope="module")
def pair_run(tmp_path_factory):
    """The label depends on both texts."""
    directory = tmp_path_factory.mktemp("pairs")
    rows = []
    for index, (first, second) in enumerate(np.random.default_rng(0).choice(["red", "blue"], (600, 2))):
        rows.append((f"{index} is {first}", f"it is {second}", f"{first} {second}"))
    overrides = ["trainer.max_steps=150", "optim.lr=1e-2", "model.width=32", "model.layers=2"]
    with chdir(directory):
        pd.DataFrame(rows, columns=["premise", "hypothesis", "label"]).to_csv("a.csv")
        return seqlab.train(get_labelled_overrides(*overrides, out=directory / "run"))


@pytest.mark.slow
class TestPairs:
    def test_both_texts_are_learnt(self, pair_run):
        assert pair_run.result["metrics"]["test/accuracy"] > 0.9

    def test_the_audit_lists_the_columns(self, pair_run):
        expected = {"used": ["premise", "hypothesis", "label"], "left_out": ["column 1"]}
        assert pair_run.result["audit"]["columns"]["train"] == expected

    def test_a_pair_is_a_tuple_or_a_line_with_a_tab(self, pair_run):
        assert pair_run.classify([("7 is red", "it is blue"), "7 is blue\tit is blue"]) == ["red blue", "blue blue"]

    def test_a_single_text_is_an_error(self, pair_run):
        with pytest.raises(SeqlabError, match="two texts with a TAB"):
            pair_run.classify(["7 is red"])
