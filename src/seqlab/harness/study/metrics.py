"""Validate the metrics that a study requests, and determine which of them are computed from stored outputs."""

import math
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from seqlab.errors import SeqlabError, suggest_name
from seqlab.harness.study.spec import RESULT_FIELDS, StudySpec, includes_training_time
from seqlab.harness.study.variants import ResolvedVariant
from seqlab.tasks.base import Task
from seqlab.tasks.metrics import OutputMetric
from seqlab.utils import schema


class OutputMetricDefinition(NamedTuple):
    metric_class: Any  # A subclass of `OutputMetric`.
    settings: dict[str, Any]  # Empty for a built-in metric.


def find_output_metrics_module(task_class: type[Task]) -> Any:
    """Return the output_metrics.py of the package that defines `task_class` or a base class, or None."""
    for base_class in task_class.__mro__:
        if base_class.__module__.startswith("seqlab.tasks."):
            module_name = f"{base_class.__module__.rpartition('.')[0]}.output_metrics"
            if find_spec(module_name):
                return import_module(module_name)
    return None


class StudyMetrics:
    """The metrics of a study. A column, such as "test/bleu", is a split or an evaluation followed by a metric's name."""

    def __init__(self, spec: StudySpec, variants: list[ResolvedVariant]) -> None:
        self._spec = spec
        self._task_classes = [variant.resolved_experiment.requested.task_class for variant in variants]
        task_class = self._task_classes[0]
        self.outputs_module = find_output_metrics_module(task_class)
        if (spec.user_metric_settings or spec.external_output_paths) and not self.outputs_module:
            raise SeqlabError(
                f"`metrics` and `outputs` need a task that stores lines of output, and {task_class.__name__} does not."
            )
        # The metrics that the tasks of all variants compute, each with "higher" or "lower".
        self._task_metrics = {}
        for name, direction in task_class.metrics.items():
            if all(name in other_class.metrics for other_class in self._task_classes):
                self._task_metrics[name] = direction
        self.output_metrics = self._collect_output_metrics(variants[0])
        self.lower_is_better_by_metric = self._collect_directions()  # It has every available column.
        self.value_ranges = self._collect_value_ranges()

        default_name = next(iter(task_class.metrics))
        self.primary_metric = spec.metric if spec.metric else f"test/{default_name}"
        self._check_columns()
        self.includes_training_time = includes_training_time(self.primary_metric, spec.table_columns)
        primary_name = self.primary_metric.partition("/")[2]
        self.validation_metric = f"val/{default_name}"  # Tuning selects a candidate by it.
        if primary_name in self._task_metrics:
            self.validation_metric = f"val/{primary_name}"
        elif primary_name and any(variant.is_tuned for variant in variants):
            raise SeqlabError(
                f"`tune` would choose candidates by val/{primary_name}, because the study has metric: "
                f"{self.primary_metric}, but validation computes only {', '.join(self._task_metrics)}. Set `metric` "
                f"to one of those and list {self.primary_metric} under `table`, or remove `tune`."
            )

    def list_metrics_to_compute(self, split: str, is_external: bool) -> list[str]:
        """Return the names of the metrics to compute from the stored outputs on `split`.

        A run has already computed its task's metrics, and an external system has not.
        """
        requested_columns = [self.primary_metric, *self._spec.table_columns]
        names = []
        for name in self.output_metrics:
            if name in self._task_metrics:
                is_needed = is_external
            else:
                is_needed = name in self._spec.user_metric_settings or f"{split}/{name}" in requested_columns
            if is_needed:
                names.append(name)
        return names

    def _collect_output_metrics(self, variant: ResolvedVariant) -> dict[str, OutputMetricDefinition]:
        """Return the built-in and the user-defined metrics that are computed from stored outputs."""
        definitions = {}
        for name, metric_class in getattr(self.outputs_module, "METRICS", {}).items():
            definitions[name] = OutputMetricDefinition(metric_class, {})
        code_directory = variant.resolved_experiment.requested.code_directory
        for name, settings in self._spec.user_metric_settings.items():
            if name in self._task_metrics or name in definitions:
                raise SeqlabError(f"`metrics` defines {name}, but a metric of that name already exists. Rename yours.")
            section = schema.validate_section(OutputMetric, settings, f"metrics.{name}", code_directory)  # type: ignore[type-abstract]
            definitions[name] = OutputMetricDefinition(*section)
        return definitions

    def _collect_directions(self) -> dict[str, bool]:
        directions = {name: definition.metric_class.better for name, definition in self.output_metrics.items()}
        directions |= self._task_metrics
        lower_is_better = {"train_seconds": True}
        for split in ("test", *self._spec.evaluations):
            for name, direction in directions.items():
                lower_is_better[f"{split}/{name}"] = direction == "lower"
        for name, direction in self._task_metrics.items():
            lower_is_better[f"val/{name}"] = direction == "lower"
        return lower_is_better

    def _collect_value_ranges(self) -> dict[str, tuple[float, float]]:
        ranges = {name: definition.metric_class.value_range for name, definition in self.output_metrics.items()}
        ranges["train_seconds"] = (0.0, math.inf)
        for name, value_range in self._task_classes[0].metric_ranges.items():
            if all(task_class.metric_ranges.get(name) == value_range for task_class in self._task_classes):
                ranges[name] = value_range
        return ranges

    def _check_columns(self) -> None:
        table_columns = [column for column in self._spec.table_columns if column not in RESULT_FIELDS]
        for column in (self.primary_metric, *table_columns):
            if column not in self.lower_is_better_by_metric:
                raise SeqlabError(
                    f"The runs will have no metric {column}. {suggest_name(column, self.lower_is_better_by_metric)}"
                )
