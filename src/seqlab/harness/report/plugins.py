"""The base class of the report plugins. A task defines one as the class `Plugin` in its integration.py.

A report is made from the study's directory alone, so it cannot use the runs' classes, which may be in a user's code.
`seqlab --help` imports this module, so at run time it imports only the standard library.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from seqlab.harness.report.analysis import Analysis
    from seqlab.harness.report.statistics import Array, CorpusMetric
    from seqlab.harness.report.tables import ReportTable


@dataclass
class Curve:
    label: str
    x: "Array"  # (points,)
    y: "Array"  # (runs, points), NaN where a run has no value


@dataclass
class LineFigure:
    """A figure with one curve for each variant. The report draws it if it has a curve."""

    name: str  # The file name, without a suffix.
    curves: list[Curve]
    x_label: str
    y_label: str
    caption: str


@dataclass
class CustomFigure:
    name: str  # The file name, without a suffix.
    figure: "Figure"
    caption: str


@dataclass
class OutputExample:
    """A test example, with each variant's output for it."""

    inputs: dict[str, str]  # By field name, such as "source" and "reference".
    outputs: dict[str, str]  # By variant name.


class ReportPlugin:
    """A task's additions to a report. It is called for every study, and adds nothing if the runs lack its files."""

    metric_labels: ClassVar[Mapping[str, str]] = {}  # How a paper writes a metric's name.

    def get_corpus_metrics(self) -> dict[str, "CorpusMetric"]:
        """Return the task's metrics that are not means over the items, by their names without a split."""
        return {}

    def build_tables(self, analysis: "Analysis") -> list["ReportTable"]:
        return []

    def build_line_figures(self, analysis: "Analysis") -> list[LineFigure]:
        return []

    def draw_figures(self, analysis: "Analysis") -> list[CustomFigure]:
        return []

    def select_examples(self, analysis: "Analysis") -> list[OutputExample]:
        return []


@cache
def load_report_plugins() -> list[ReportPlugin]:
    """Return an instance of the class `Plugin` of each tasks/NAME/integration.py that defines one."""
    plugins = []
    package_directory = Path(__file__).parents[2]
    for path in sorted(package_directory.glob("tasks/*/integration.py")):
        module = import_module(f"seqlab.tasks.{path.parent.name}.integration")
        if hasattr(module, "Plugin"):
            plugins.append(module.Plugin())
    return plugins
