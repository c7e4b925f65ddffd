"""table.tex shows the user's characters."""

import shutil
import subprocess
import unicodedata
from pathlib import Path

import pytest

from seqlab.harness.report.rendering import escape_latex, find_unsupported_characters
from seqlab.harness.report.report import Report

from study_records import build_report, make_variant, store_study

needs_pdflatex = pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="pdflatex or pdftotext is not installed"
)


def compile_document(body, preamble="", packages="booktabs,graphicx"):
    """Compile `body` to paper.pdf, and return the exit status and the log of pdflatex."""
    header = rf"\documentclass{{article}}\usepackage{{{packages}}}{preamble}"
    Path("paper.tex").write_text(f"{header}\\begin{{document}}\n{body}\n\\end{{document}}", "utf-8")
    process = subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper"], capture_output=True)
    return process.returncode, Path("paper.log").read_text("utf-8", "replace")


def read_pdf_text():
    return subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"]).decode()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("en→de", r"en$\rightarrow$de"),
        ("Δ ≤ 5 µs", r"$\Delta$ $\leq$ 5 $\mu$s"),
        ("Łódź\u2019s", r"\L{}\'{o}d\'{z}\textquoteright{}s"),
        ("e\u0301 ī m²", r"\'{e} \={\i} m\textsuperscript{2}"),
        ("f''", "f'{}'"),
    ],
)
def test_a_character_becomes_its_latex_command(text, expected):
    assert escape_latex(text) == expected


@needs_pdflatex
@pytest.mark.parametrize("table", [{}, {"test/bleu": False}])
def test_the_compiled_table_shows_the_names_and_the_notes(table):
    name = "en→de Δ\u2019s ≤ 5µ Ł"
    note = "test: 20 of 20 outputs were ended by the length limit, so " + "they may be too short and " * 9 + "wrong."
    report = Report(store_study([make_variant("a", [1, 2]), make_variant(name, [3, 4], notes=[note])], table=table))
    status, log = compile_document(report.latex_source, r"\usepackage[a4paper,margin=1cm]{geometry}")
    assert status == 0, log
    assert "Overfull" not in log
    # pdftotext gives the increment sign for TeX's Delta, and an L for its barred L.
    text = "".join(unicodedata.normalize("NFKC", read_pdf_text()).replace("∆", "Δ").split())
    assert "en→deΔ\u2019s≤5μ" in text
    assert "".join(note.split()) in text


@needs_pdflatex
def test_every_supported_character_compiles():
    characters = [character for character in map(chr, range(0x20, 0x2800)) if escape_latex(character).isascii()]
    assert len(characters) > 600
    status, log = compile_document(" ".join(map(escape_latex, characters)))
    assert status == 0, log
    assert "Missing character" not in log


@needs_pdflatex
def test_names_with_markup_compile_with_booktabs_alone():
    names = ["=1+1", "<b>x</b>", "50%_a&b", "../x", r"[a] | $\frac$ ^~#{ é α"]
    report = build_report(dict.fromkeys(names, (1, 2)), question="<i>Q</i>?")
    status, log = compile_document(report.latex_source, packages="booktabs")
    assert status == 0, log


def test_a_character_with_no_glyph_is_kept_and_reported():
    report = build_report({"a": [1], "zh 中": [2]})
    assert "zh 中 &" in report.latex_source
    assert "unless the preamble defines these characters: 中." in report.notes[-1]


def test_a_character_in_a_comment_is_not_reported():
    assert find_unsupported_characters("% 中\n" + escape_latex("50% 文")) == ["文"]


@needs_pdflatex
def test_pdflatex_stops_at_a_character_with_no_glyph():
    status, log = compile_document(escape_latex("中"))
    assert status == 1
    assert "U+4E2D" in log


@needs_pdflatex
def test_a_character_with_no_glyph_compiles_if_the_preamble_defines_it():
    status, log = compile_document(escape_latex("中"), r"\DeclareUnicodeCharacter{4E2D}{zhong}")
    assert status == 0, log
