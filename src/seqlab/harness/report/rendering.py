"""Render a `ReportTable`, with its text escaped, as Markdown, for the terminal, or as LaTeX for standard fonts."""

import re
import unicodedata
from collections.abc import Iterable

import rich.box
import rich.table
from rich.text import Text

from seqlab.harness.report.tables import ReportTable
from seqlab.utils.console import escape_control_characters

_MAX_SINGLE_COLUMN_TABLE_CHARACTERS = 55  # A wider table spans both columns of a page.
_MIN_FOOTNOTE_CHARACTERS = 45
_EM_PER_CHARACTER = 0.42  # A little under the mean, so that a footnote does not widen the table.
_FOOTNOTE_LABELS_PATTERN = r"\((?P<labels>[a-z]+(?:,[a-z]+)*)\)"
_SCORE_CELL_PATTERN = re.compile(
    rf"(?P<mean>-?[\d.]+)(?: ± (?P<std>[\d.]+))?(?P<star>\*)?(?P<marks>[†‡]*)(?: {_FOOTNOTE_LABELS_PATTERN})?"
)

# An underscore inside a word, a bracket with no link after it and a "<" before a digit are not Markdown syntax.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*|~&$#@]|<(?!\d)|(?<!\w)_|_(?![^\W_])|\](?=[(\[:])")


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", escape_control_characters(text))


def render_markdown(table: ReportTable) -> str:
    alignments = ["---"] * table.text_column_count + ["---:"] * table.number_column_count
    rows = [list(map(escape_markdown, row)) for row in table.rows]
    for row_index, column_index in table.bold_cells:
        rows[row_index][column_index] = f"**{rows[row_index][column_index]}**"
    header = list(map(escape_markdown, table.header))
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, alignments, *rows))


def render_terminal(table: ReportTable) -> rich.table.Table:
    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column_index, name in enumerate(table.header):
        is_text = column_index < table.text_column_count
        rich_table.add_column(Text(name), justify="left" if is_text else "right", overflow="fold")
    for row_index, row in enumerate(table.rows):
        cells = []
        for column_index, text in enumerate(row):
            style = "bold" if (row_index, column_index) in table.bold_cells else ""
            cells.append(Text(escape_control_characters(text), style))
        rich_table.add_row(*cells)
    return rich_table


def _map_commands(characters: str, names: str, template: str) -> dict[str, str]:
    """Map each of `characters` to `template`, with the matching one of the space-separated `names` for its "%s"."""
    return {character: template % name for character, name in zip(characters, names.split(), strict=True)}


_MATH = r"$\%s$"
_TEXT = r"\%s{}"
_T1_FONT = r"{\fontencoding{T1}\selectfont%s}"  # For glyphs that the default font encoding, OT1, lacks.
_LATEX_BY_CHARACTER = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},
    **{"<": "$<$", ">": "$>$", '"': r"\texttt{\symbol{34}}", "-": "-{}", "–": "--", "—": "---", "−": "$-$"},
    **{"†": r"$^\dagger$", "‡": r"$^\ddagger$", "°": r"$^\circ$", "\u2032": "$'$", "″": "$''$"},
    **{"\u2010": "-{}", "\u2011": r"\mbox{-}", "√": r"$\surd$"},
    **_map_commands("\\~^`|", "textbackslash textasciitilde textasciicircum textasciigrave textbar", _TEXT),
    **_map_commands("\u2018\u2019“”…", "textquoteleft textquoteright textquotedblleft textquotedblright dots", _TEXT),
    **_map_commands("ßæÆœŒøØłŁ\u0131", "ss ae AE oe OE o O l L i", _TEXT),
    **_map_commands("¡¿§¶£€¥¢", "textexclamdown textquestiondown S P pounds texteuro textyen textcent", _TEXT),
    **_map_commands("©®™‰", "textcopyright textregistered texttrademark textperthousand", _TEXT),
    **_map_commands("½¼¾", "textonehalf textonequarter textthreequarters", _TEXT),
    **_map_commands("ðÐþÞđĐŋŊ", "dh DH th TH dj DJ ng NG", _T1_FONT % r"\%s"),
    **_map_commands("«»„\u201a", "guillemotleft guillemotright quotedblbase quotesinglbase", _T1_FONT % r"\%s"),
    **_map_commands("\u03b1β\u03b3δεζηθ\u03b9", "alpha beta gamma delta varepsilon zeta eta theta iota", _MATH),
    **_map_commands("κλμµ\u03bdξπ\u03c1\u03c3ς", "kappa lambda mu mu nu xi pi rho sigma varsigma", _MATH),
    **_map_commands("τ\u03c5φχψωϵϑϕ", "tau upsilon varphi chi psi omega epsilon vartheta phi", _MATH),
    **_map_commands("ΓΔ∆ΘΛΞΠΣ\u03a5ΦΨΩ", "Gamma Delta Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega", _MATH),
    # TeX sets these Greek letters with the glyphs of Latin ones.
    **_map_commands("\u0391\u0392\u0395\u0396\u0397\u0399\u039a", "A B E Z H I K", "%s"),
    **_map_commands("\u039c\u039d\u039f\u03a1\u03a4\u03a7\u03bf", "M N O P T X $o$", "%s"),
    **_map_commands("→←↔↑↓↦", "rightarrow leftarrow leftrightarrow uparrow downarrow mapsto", _MATH),
    **_map_commands("⇒⇐⇔↗↘", "Rightarrow Leftarrow Leftrightarrow nearrow searrow", _MATH),
    **_map_commands("≤≥≠≈≡\u223c≃∝≪≫", "leq geq neq approx equiv sim simeq propto ll gg", _MATH),
    **_map_commands("±∓×÷·⋅•∘\u2217⋆", "pm mp times div cdot cdot bullet circ ast star", _MATH),
    **_map_commands("⊕⊗⊙∞∂∇∑∏\u2113∅", "oplus otimes odot infty partial nabla sum prod ell emptyset", _MATH),
    **_map_commands("∈∉⊂⊆\u222a∩∧\u2228¬∀∃", "in notin subset subseteq cup cap wedge vee neg forall exists", _MATH),
    **_map_commands("⟨⟩‖⊥\u22a4", "langle rangle Vert bot top", _MATH),
}
_ACCENTS_ABOVE = _map_commands(
    "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c", "` ' ^ ~ = u . \" r H v", r"\%s{%%s}"
)
_ACCENTS_BELOW = {
    **_map_commands("\u0323\u0326\u0327\u0331", "d textcommabelow c b", r"\%s{%%s}"),
    "\u0328": _T1_FONT % r"\k{%s}",
}
_SCRIPTS = {"<super>": r"\textsuperscript{%s}", "<sub>": r"\textsubscript{%s}"}


def _find_latex_command(character: str) -> str | None:
    """Return the LaTeX source that sets `character`, or None if the standard fonts have no glyph for it."""
    if character in _LATEX_BY_CHARACTER or character.isascii():
        return _LATEX_BY_CHARACTER.get(character, character)
    base, *accents = list(unicodedata.normalize("NFD", character))
    if base.isascii() and base.isalpha() and len(accents) == 1:
        if accents[0] in _ACCENTS_ABOVE:
            return _ACCENTS_ABOVE[accents[0]] % {"i": r"\i", "j": r"\j"}.get(base, base)
        if accents[0] in _ACCENTS_BELOW:
            return _ACCENTS_BELOW[accents[0]] % base
    script = unicodedata.decomposition(character).partition(" ")[0]
    if script in _SCRIPTS:
        commands = [_find_latex_command(part) for part in unicodedata.normalize("NFKC", character)]
        if all(commands):
            return _SCRIPTS[script] % "".join(filter(None, commands))
    return None


def escape_latex(text: str) -> str:
    """Return LaTeX source for `text`.

    A character with no standard glyph is kept, so that pdflatex stops at it unless the preamble defines it.
    """
    characters = unicodedata.normalize("NFC", escape_control_characters(text))
    source = "".join(_find_latex_command(character) or character for character in characters)
    return re.sub(r"(?<![\\$])([',])(?=\1)", r"\1{}", source)  # TeX would join '' or ,, into a quotation mark.


def find_unsupported_characters(source: str) -> list[str]:
    """Return the characters outside the comments of the rendered `source` that pdflatex cannot set by default."""
    code = re.sub(r"(?m)^%.*", "", source)
    return list(dict.fromkeys(character for character in code if not character.isascii()))


def _render_latex_cell(table: ReportTable, row_index: int, column_index: int, std_template: str) -> str:
    text = table.rows[row_index][column_index]
    if column_index < table.text_column_count:
        return escape_latex(text)
    score = _SCORE_CELL_PATTERN.fullmatch(text)
    if not score:
        return escape_latex(re.sub(r"-(?=\d)", "−", text))
    source = escape_latex(score["mean"].replace("-", "−"))
    if (row_index, column_index) in table.bold_cells:
        source = rf"\textbf{{{source}}}"
    if score["std"]:
        source += std_template % score["std"]
    if score["star"]:
        source += "$^*$"
    if score["labels"]:
        source += rf"\textsuperscript{{{score['labels']}}}"
    return source + escape_latex(score["marks"])


def _render_tabular(table: ReportTable, column_spec: str, std_template: str, footer: Iterable[str] = ()) -> list[str]:
    """Return the lines of a `tabular`. `std_template` formats a standard deviation, and `footer` follows the rows."""
    lines = [rf"\begin{{tabular}}{{{column_spec}}}", r"\toprule"]
    lines += [" & ".join(map(escape_latex, table.header)) + r" \\", r"\midrule"]
    for row_index, row in enumerate(table.rows):
        if row_index == table.second_group_start:
            lines.append(r"\midrule")
        cells = [_render_latex_cell(table, row_index, column_index, std_template) for column_index in range(len(row))]
        lines.append(" & ".join(cells) + r" \\")
    return [*lines, r"\bottomrule", *footer, r"\end{tabular}"]


def _render_footnote(footnote: str) -> str:
    source = re.sub(rf"^{_FOOTNOTE_LABELS_PATTERN}", r"\\textsuperscript{\g<labels>}", escape_latex(footnote))
    return rf"\footnotesize\raggedright {source}"


def _count_row_characters(table: ReportTable) -> int:
    return sum(max(map(len, column)) + 2 for column in zip(table.header, *table.rows, strict=True))


def render_latex(table: ReportTable, footnotes: Iterable[str], comments: Iterable[str] = ()) -> str:
    """Return `table` with `footnotes` below it and `comments` above it.

    A table with a caption becomes a float, which graphicx scales to the line if it is too wide. One without a caption
    becomes a bare `tabular`, with the footnotes wrapped to about its width.
    """
    column_count = len(table.header)
    character_count = _count_row_characters(table)
    packages = "booktabs,graphicx" if table.caption else "booktabs"
    lines = [rf"% Needs \usepackage{{{packages}}}."]
    lines += [f"% {escape_control_characters(comment)}" for comment in comments if comment]
    if table.caption:
        environment = "table*" if character_count > _MAX_SINGLE_COLUMN_TABLE_CHARACTERS else "table"
        lines += [
            rf"\begin{{{environment}}}[t]",
            r"\centering\small\providecommand{\resizebox}[3]{#3}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            *_render_tabular(table, "l" * column_count, r"{\scriptsize$\,\pm\,$%s}"),
        ]
        lines[-1] += "}"  # The end of \resizebox.
        for footnote in footnotes:
            lines.append(rf"\par\smallskip{{{_render_footnote(footnote)}\par}}")
        caption = escape_latex(table.caption).replace(r"\textbar{}", r"\textbar\allowbreak{}")
        lines += [rf"\caption{{{caption}}}", r"\label{tab:results}", rf"\end{{{environment}}}"]
    else:
        width_em = max(character_count, _MIN_FOOTNOTE_CHARACTERS) * _EM_PER_CHARACTER
        footer = []
        for footnote in footnotes:
            footer.append(
                rf"\multicolumn{{{column_count}}}{{p{{{width_em:.0f}em}}}}{{{_render_footnote(footnote)}}} \\"
            )
        column_spec = "l" * table.text_column_count + "r" * table.number_column_count
        lines += _render_tabular(table, column_spec, r" $\pm$ %s", footer)
    return "\n".join(lines) + "\n"
