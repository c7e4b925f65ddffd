"""Write a study's report in every format, from its local files alone."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import jinja2

from seqlab.errors import SeqlabError
from seqlab.harness.report import findings, rendering, tables
from seqlab.harness.report.analysis import Analysis, VariantSummary, get_signature
from seqlab.harness.report.figures import SavedFigure, write_figures
from seqlab.harness.report.frames import build_results_frame, build_summary_frame
from seqlab.harness.report.paper_table import COUNT_FIELD_HEADINGS, build_paper_table
from seqlab.harness.report.plugins import OutputExample, load_report_plugins
from seqlab.harness.report.statistics import CorpusMetric
from seqlab.harness.report.tables import ReportTable
from seqlab.harness.study.records import StudyRecord
from seqlab.utils.console import make_stdout_console
from seqlab.utils.files import format_csv, write_text
from seqlab.utils.plotting import encode_png_data_url

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("seqlab.harness.report"),
    autoescape=jinja2.select_autoescape(["html.jinja"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters |= {
    "render_markdown": rendering.render_markdown,
    "escape_markdown": rendering.escape_markdown,
    "encode_png_data_url": encode_png_data_url,
}


class Report:
    """The content of the report of `study`. The templates read its attributes."""

    def __init__(self, study: StudyRecord) -> None:
        corpus_metrics: dict[str, CorpusMetric] = {}
        metric_labels: dict[str, str] = {}
        for plugin in load_report_plugins():
            corpus_metrics |= plugin.get_corpus_metrics()
            metric_labels |= plugin.metric_labels

        self.study = study
        self.analysis = Analysis(study, corpus_metrics)
        self.analyses_by_column: dict[str, Analysis] = {}  # For the metrics in the paper table.
        for column in study.table:
            if column in COUNT_FIELD_HEADINGS:
                continue
            if column == study.metric:
                self.analyses_by_column[column] = self.analysis
            else:
                self.analyses_by_column[column] = Analysis(study, corpus_metrics, column)

        self.finding = findings.describe_conclusion(self.analysis)
        self.method = findings.describe_method(self.analysis)
        self.signatures = self._collect_signatures()
        self.main_table = tables.build_main_table(self.analysis)
        self.paper_table: ReportTable | None = None
        if study.table:
            self.paper_table = build_paper_table(self.analysis, self.analyses_by_column, metric_labels)
        self.tables = self._build_additional_tables()
        self.examples: list[OutputExample] = []
        for plugin in load_report_plugins():
            self.examples += plugin.select_examples(self.analysis)
        self.summary_frame = build_summary_frame(self.analysis)
        self.latex_source = self._render_latex()
        self.notes = self._collect_notes()
        self.figures: list[SavedFigure] = []  # `write` draws them.

    def _collect_signatures(self) -> list[str]:
        signatures = set()
        for summary in self.analysis.scored_summaries:
            signature = get_signature(summary.included_runs[0], self.study.metric)
            if signature:
                signatures.add(signature)
        return sorted(signatures)

    def _build_additional_tables(self) -> list[ReportTable]:
        analyses_by_metric = {self.study.metric: self.analysis} | self.analyses_by_column
        further_tables = [
            tables.build_resampling_table(list(analyses_by_metric.values())),
            tables.build_tuning_table(self.analysis),
            tables.build_other_metrics_table(self.analysis),
        ]
        for plugin in load_report_plugins():
            further_tables += plugin.build_tables(self.analysis)
        further_tables.append(tables.build_cost_table(self.analysis))
        return [table for table in further_tables if table.rows]

    def _explain_marks(self, summaries: list[VariantSummary]) -> list[str]:
        explanations = findings.explain_marks(summaries)
        if self.analysis.is_synthetic:
            explanations.insert(0, "Synthetic data.")
        return explanations

    def _render_latex(self) -> str:
        if self.paper_table:
            summaries = []
            for analysis in self.analyses_by_column.values():
                summaries += analysis.summaries
            return rendering.render_latex(self.paper_table, self._explain_marks(summaries))
        table = tables.build_compact_main_table(self.main_table)
        comments = [self.study.question, self.method, *self.signatures]
        return rendering.render_latex(table, self._explain_marks(self.analysis.summaries), comments)

    def _collect_notes(self) -> list[str]:
        notes = findings.collect_report_notes(self.analysis)
        characters = rendering.find_unsupported_characters(self.latex_source)
        if characters:
            notes.append(
                "pdflatex will stop at table.tex unless the preamble defines these characters: "
                f"{' '.join(characters)}. Load a package for their script, or give the table other names with the "
                "study's `table` and `names`."
            )
        return notes

    def write(self) -> None:
        """Write the figures, the pages, the LaTeX table and the CSV files into the study's directory."""
        directory = self.study.directory
        self.figures = write_figures(self.analysis, directory / "figures")
        for name in ("report.html", "report.md"):
            write_text(directory / name, _TEMPLATES.get_template(f"{name}.jinja").render(vars(self)))
        write_text(directory / "table.tex", self.latex_source)
        write_text(directory / "results.csv", format_csv(build_results_frame(self.study)))
        write_text(directory / "summary.csv", format_csv(self.summary_frame))

    def export(self, destination: Path) -> None:
        """Copy the written files to `destination`, where they may replace only an earlier export.

        The HTML page is omitted, because it quotes the data.
        """
        names = _list_exported_files(self.study.directory)
        previous_names = _list_exported_files(destination)
        for name in ("study.json", *names):
            if name not in previous_names and (destination / name).exists():
                raise SeqlabError(
                    f"{destination / name} exists, and is not from an earlier export. Choose another directory."
                )
        for name in previous_names:  # Otherwise an old figure could remain beside a new table.
            (destination / name).unlink(missing_ok=True)
        (destination / "figures").mkdir(parents=True, exist_ok=True)
        for name in names:
            shutil.copyfile(self.study.directory / name, destination / name)

    def get_summary_rows(self) -> list[dict[str, Any]]:
        """Return the rows of summary.csv as JSON values, with None for a missing one."""
        return json.loads(self.summary_frame.to_json(orient="records"))

    def get_paper_rows(self) -> list[dict[str, str]]:
        """Return the rows of the paper table, each with a column that explains its marks."""
        if not self.paper_table:
            return []
        rows = []
        for index, cells in enumerate(self.paper_table.rows):
            summaries = [analysis.summaries[index] for analysis in self.analyses_by_column.values()]
            row = dict(zip(self.paper_table.header, cells, strict=True))
            row["Notes"] = " ".join(self._explain_marks(summaries))
            rows.append(row)
        return rows

    def show(self) -> None:
        """Print the table, the finding and the notes to standard output."""
        title = self.study.question if self.study.question else self.study.name
        table = self.paper_table if self.paper_table else self.main_table
        console = make_stdout_console()
        console.print(title, style="bold")
        console.print(rendering.render_terminal(table))
        console.print("", self.finding, *self.notes, sep="\n")
        console.print(f"Report: {self.study.directory / 'report.html'}", soft_wrap=True)


def _list_exported_files(directory: Path) -> list[str]:
    """Return the relative paths of report.md and the files that belong to it. Empty unless a study wrote that file."""
    page_path = directory / "report.md"
    if not page_path.is_file():
        return []
    text = page_path.read_text("utf-8", "replace")
    if not re.search(r"\n## To reproduce\n\n    \w+ study ", text):
        return []
    names = ["report.md", "table.tex", "results.csv", "summary.csv"]
    for stem in re.findall(r'(?m)^<img src="(figures/\w+)\.png"', text):
        names += [f"{stem}.png", f"{stem}.pdf"]
    return names


def write_report(study_directory: Path) -> Report:
    report = Report(StudyRecord.read(study_directory))
    report.write()
    return report
