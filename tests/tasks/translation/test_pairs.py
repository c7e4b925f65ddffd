"""`PairReader` finds the source and the references, or raises an error that names the line and the setting."""

import csv
import gzip
import json
from pathlib import Path

import pandas as pd
import pytest

from seqlab import SeqlabError
from seqlab.data.table import TableSettings
from seqlab.tasks.translation.pairs import PairReader

from helpers import generate_toy_pairs, write_tsv

PAIRS = list(dict(generate_toy_pairs(400)).items())


def build_reader(languages=(None, None), **settings):
    return PairReader(TableSettings(**settings), languages, defines_direction=True)


def read_pairs(*paths, keep_blank_rows=False, **settings):
    return list(build_reader(**settings).read(list(map(Path, paths)), keep_blank_rows))


def write_records(path, records):
    if path.endswith(".parquet"):
        pd.DataFrame(records).to_parquet(path)
    else:
        Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_rows(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter="\t" if path.endswith(".tsv") else ",").writerows(rows)
    return path


# Aligned files


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
@pytest.mark.parametrize("byte_order_mark", ["", "\ufeff"])
@pytest.mark.parametrize("has_final_line_ending", [True, False])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_only_a_line_feed_ends_a_line(line_ending, byte_order_mark, has_final_line_ending, suffix):
    pairs = [("a\rb", "A"), ("c\x85d\u2028e\ff", "C"), ("g", "G\rH")]
    paths = [f"source{suffix}", f"target{suffix}"]
    for path, lines in zip(paths, zip(*pairs, strict=True), strict=True):
        text = byte_order_mark + line_ending.join(lines)
        if has_final_line_ending:
            text += line_ending
        Path(path).write_bytes(gzip.compress(text.encode()) if suffix else text.encode())
    assert read_pairs(*paths) == pairs


def test_blank_lines_after_the_end_of_one_file_are_ignored():
    Path("source").write_text("a\nb\n\n\n")
    Path("target").write_text("A\nB\n")
    assert read_pairs("source", "target") == [("a", "A"), ("b", "B")]


def test_a_table_is_not_read_as_one_of_two_aligned_files():
    write_rows("en.csv", [["English"], ["Yes, he said"]])
    write_rows("de.csv", [["German"], ["Ja, sagte er"]])
    with pytest.raises(SeqlabError, match="lists a table"):
        read_pairs("en.csv", "de.csv")


# Records


@pytest.mark.parametrize("path", ["a.jsonl", "a.parquet"])
def test_a_reference_that_first_occurs_late_is_read(path):
    records = [{"source": "a", "references": ["b"]}] * 1050 + [{"source": "c", "references": ["d", "e"]}] * 50
    assert read_pairs(write_records(path, records)) == [("a", "b", "")] * 1050 + [("c", "d", "e")] * 50


def test_a_field_may_be_a_text_in_one_record_and_a_list_in_another():
    records = [{"source": "a", "target": "b"}, {"source": "c", "target": ["d", "e"]}]
    assert read_pairs(write_records("a.jsonl", records)) == [("a", "b", ""), ("c", "d", "e")]


def test_a_late_record_with_other_field_names_requires_data_columns():
    write_records("a.jsonl", [{"source": "a", "target": "b"}] * 1100 + [{"english": "c", "german": "d"}])
    with pytest.raises(SeqlabError, match=r"line 1101, has none of the fields.*data\.columns"):
        read_pairs("a.jsonl")
    assert read_pairs("a.jsonl", columns=["source", "target"])[-1] == ("", "")


@pytest.mark.parametrize("path", ["a.jsonl", "a.parquet"])
def test_language_codes_as_keys_require_a_language(path):
    translations = [{"de": "der Hund"}, *({"en": english, "de": german} for english, german in PAIRS[:30])]
    write_records(path, [{"translation": translation} for translation in translations])
    with pytest.raises(SeqlabError, match=r"'translation\.de', 'translation\.en'.*data\.src_lang"):
        read_pairs(path)
    for languages in (["en", None], [None, "de"], ["en", "de"]):
        assert read_pairs(path, languages=languages) == [("", "der Hund"), *PAIRS[:30]]


def test_column_numbers_for_json_keys_are_an_error():
    write_records("a.jsonl", [{"de": "Hund", "en": "dog"}])
    with pytest.raises(SeqlabError, match="by the order of the JSON keys"):
        read_pairs("a.jsonl", columns=[1, 2])


# Columns


def test_column_numbers_must_agree_with_the_languages():
    write_rows("a.csv", [("de", "en"), ("Hund", "dog")])
    with pytest.raises(SeqlabError, match=r"selects 'de', 'en', but data\.src_lang=en"):
        read_pairs("a.csv", languages=["en", "de"], columns=[1, 2])
    assert read_pairs("a.csv", languages=["en", "de"], columns=[2, 1]) == [("dog", "Hund")]


@pytest.mark.parametrize(
    ("header", "expected"),
    [("id,source,target,mt", ["source", "target"]), ("lp,src,mt,ref", ["src", "ref"]), ("id,en", ["id", "en"])],
)
def test_role_names_take_precedence_over_language_codes(header, expected):
    names = header.split(",")
    write_rows("a.tsv", [names, *[["some words"] * len(names)] * 9])
    table, indices = build_reader().open(Path("a.tsv"))
    assert table.get_column_use(indices)["used"] == expected


@pytest.mark.parametrize(
    ("path", "header", "languages"),
    [
        ("a.csv", "en,de,source", ["fr", "de"]),
        ("a.csv", "en,de,source", ["fr", None]),
        ("a.csv", "source,input,output", [None, None]),
        ("a.csv", "source,target,reference", [None, None]),
        ("a.csv", "en,de,fr", [None, None]),
        ("a.tsv", "id,en,target", [None, None]),
        ("a.tsv", "source,source_text,target_text", [None, None]),
    ],
)
def test_several_candidate_columns_are_listed_in_an_error(path, header, languages):
    names = header.split(",")
    write_rows(path, [names, *[["a b", "c d", "e f"]] * 5])
    with pytest.raises(SeqlabError, match=", ".join(map(repr, names)) + r".*data\.columns"):
        read_pairs(path, languages=languages)


def test_a_column_of_scores_is_not_read_as_the_source():
    write_rows("a.tsv", [(f"0.{index}", *pair) for index, pair in enumerate(PAIRS[:9])])
    with pytest.raises(SeqlabError, match=r"data\.columns"):
        read_pairs("a.tsv")
    assert read_pairs("a.tsv", columns=[2, 3]) == PAIRS[:9]


# Headers, titles and blank rows


@pytest.mark.parametrize(
    ("path", "header", "columns"),
    [
        ("a.csv", ("English sentences", "German sentences"), None),
        ("a.csv", ("Englische Sätze", "Deutsche Sätze"), None),
        ("a.tsv", ("English sentences", "German sentences"), None),
        ("a.tsv", ("English", "German"), None),
        ("a.tsv", ("English", "German"), [1, 2]),
    ],
)
def test_an_unrecognised_header_requires_a_setting(path, header, columns):
    write_rows(path, [header, *PAIRS[:9]])
    with pytest.raises(SeqlabError, match=rf"line 1.*'{header[0]}', '{header[1]}'.*data\.columns.*data\.header=false"):
        read_pairs(path, columns=columns)
    assert read_pairs(path, columns=header) == PAIRS[:9]
    assert read_pairs(path, columns=[1, 2], header=True) == PAIRS[:9]
    assert read_pairs(path, header=False) == [header, *PAIRS[:9]]


def test_pairs_above_a_row_of_column_names_require_data_header():
    pairs = [*PAIRS[:5], ("input", "output"), *PAIRS[5:9]]
    write_tsv("a.tsv", pairs)
    with pytest.raises(SeqlabError, match=r"line 6, may be the header, or data like line 1.*data\.header"):
        read_pairs("a.tsv")
    assert read_pairs("a.tsv", header=False) == pairs
    assert read_pairs("a.tsv", header=True) == PAIRS[5:9]


def test_a_first_row_with_one_filled_cell_requires_data_header():
    pairs = [("My corpus", ""), *PAIRS[:9]]
    write_tsv("a.tsv", pairs)
    with pytest.raises(SeqlabError, match=r"line 1, may be a title.*data\.header=false"):
        read_pairs("a.tsv")
    assert read_pairs("a.tsv", header=False) == pairs


def test_a_repeated_header_is_an_error():
    write_rows("a.csv", [("en", "de"), *PAIRS[:300], ("en", "de"), *PAIRS[300:]])
    with pytest.raises(SeqlabError, match="line 302, repeats the header"):
        read_pairs("a.csv")


def test_two_short_words_among_the_pairs_are_not_a_header():
    pairs = [*PAIRS[:5], ("No", "Ne"), *PAIRS[5:10]]
    assert read_pairs(write_tsv("a.tsv", pairs)) == pairs


@pytest.mark.parametrize(
    "content",
    [
        "A title\nsource\ttarget\na b\tc\n",
        "A title\t\n\nTarget text\tSource text\nc\ta b\n",
        '"de"\t"id"\t"en"\n"c"\t"1"\t"a b"\n',
        '"id"\t"en"\t"de"\n1\t"a b"\t"c"\n',
        "A title\n a b \tc \n",
    ],
)
def test_titles_headers_and_quoting_change_no_pair(content):
    Path("a.tsv").write_text(content)
    assert read_pairs("a.tsv", languages=["en", "de"]) == [("a b", "c")]


def test_only_the_quotation_marks_that_a_spreadsheet_added_are_removed():
    Path("a.tsv").write_text('id\tEN\tde\t\n\n1\t"Say ""hi"""\t"Hallo"\t\n\t\t\t\n')
    assert read_pairs("a.tsv", languages=["en", "de"], columns=(2, 3)) == [('Say "hi"', '"Hallo"')]


@pytest.mark.parametrize("preamble", ["", "A title\nsource\ttarget\n"])
def test_blank_rows_are_kept_on_request(preamble):
    Path("a.tsv").write_text(f"{preamble}\na b\tc\n\t\nd e\tf\n")
    assert read_pairs("a.tsv", keep_blank_rows=True) == [("", ""), ("a b", "c"), ("", ""), ("d e", "f")]
