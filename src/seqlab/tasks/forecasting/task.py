"""Forecasting: any architecture between a projection of the values and a head over the horizon."""

__lazy_modules__ = ["seqlab.tasks.forecasting.inference", "seqlab.tasks.forecasting.visualization"]

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from seqlab.bounds import Count
from seqlab.data.base import Data, Split
from seqlab.models.base import Architecture, Forecaster, Model, WindowShape
from seqlab.tasks.base import Loss, Metrics, Scores, Task
from seqlab.tasks.forecasting.data import ForecastingData
from seqlab.tasks.forecasting.heads import (
    AutoregressiveForecaster,
    DirectForecaster,
    TargetOnlyForecaster,
    WindowEncoder,
)
from seqlab.tasks.forecasting.inference import forecast_table
from seqlab.tasks.forecasting.metadata import SeriesMetadata
from seqlab.tasks.forecasting.visualization import create_inspection_example
from seqlab.tasks.forecasting.windows import WindowBatch
from seqlab.tasks.metrics import Mean, Rows
from seqlab.utils.files import compute_digest
from seqlab.utils.hardware import get_float64_device, to_float64

# Standardised, in the data's units, and relative to the naive forecast.
_ERROR_NAMES = ("mse", "mae", "mse_units", "mae_units", "mase")
_VARIANCE_EPSILON = 1e-5  # A window may be constant.


class Forecasting(Task):
    metrics: ClassVar[Metrics] = dict.fromkeys([*_ERROR_NAMES, "loss"], "lower")
    metric_ranges: ClassVar[Mapping[str, tuple[float, float]]] = dict.fromkeys(metrics, (0, math.inf))
    models = (Architecture, Forecaster)
    baselines = ("last_value", "seasonal", "linear")
    run_methods = ("forecast",)
    benefits_from_cpu_bf16 = False  # Its networks are narrow, and casting costs more than it saves.

    def __init__(
        self,
        model: Architecture | Forecaster,
        series: dict[str, Any],
        head: Literal["last", "all", "rollout"] | None,
        convolution: Count,
        normalize_windows: bool,
        objective: Literal["mse", "mae"] = "mse",
    ) -> None:
        super().__init__()
        self.series = metadata = SeriesMetadata(**series)
        self.objective = objective
        self.normalize_windows = normalize_windows and model.is_trainable and not _takes_raw_windows(model)
        self.effects: nn.Parameter | None = None
        if metadata.future:
            self.effects = nn.Parameter(torch.tensor(metadata.effects), requires_grad=model.is_trainable)

        shape = WindowShape(metadata.lookback, metadata.horizon, len(metadata.targets), metadata.season)
        self.network: DirectForecaster | AutoregressiveForecaster | TargetOnlyForecaster
        if isinstance(model, Forecaster):
            self.network = TargetOnlyForecaster(model.network(shape), shape.targets)
            if not (model.is_trainable or hasattr(self.network.network, "solve")):
                self.effects = None  # A naive baseline ignores the future columns.
            return
        assert head is not None, "`get_resolved_settings` gives the default"
        reader = WindowEncoder(model, len(metadata.targets + metadata.inputs) + metadata.calendar_width, convolution)
        if head == "rollout":
            self.network = AutoregressiveForecaster(reader, model, shape, metadata.calendar_width)
        else:
            self.network = DirectForecaster(
                reader, model.width, shape, len(metadata.future), uses_all_steps=head == "all"
            )

    @classmethod
    def get_resolved_settings(cls, model: Model, settings: dict[str, Any]) -> dict[str, Any]:
        if isinstance(model, Architecture) and settings["head"] is None:
            return {"head": "rollout" if model.prefers_autoregressive_head else "last"}
        return {}

    @classmethod
    def unused_settings(cls, model: Model, settings: dict[str, Any]) -> list[str]:
        unused = ["data.season"]
        if not isinstance(model, Architecture):
            unused += ["data.inputs", "data.calendar", "data.holidays", "task.head", "task.convolution"]
        if _takes_raw_windows(model):
            unused.append("task.normalize_windows")
        return unused

    @property
    def reads_last_step(self) -> bool:
        return isinstance(self.network, DirectForecaster) and not self.network.uses_all_steps

    def hidden_modules(self) -> list[nn.Module]:
        return self.network.get_hidden_modules()

    def forward(self, history: Tensor, calendar: Tensor, future: Tensor | None = None) -> Tensor:
        """Return the standardised forecast (B, horizon, targets). `future` is for teacher forcing.

        The linear effect of the `data.future` columns is subtracted from the inputs, and added to the forecast.
        """
        if self.effects is None:
            return self._run_network(history, calendar, future)
        history, horizon_effects = self._subtract_effects(history, calendar)
        if future is not None:
            future = future - horizon_effects
        return self._run_network(history, calendar, future) + horizon_effects

    def _subtract_effects(self, history: Tensor, calendar: Tensor) -> tuple[Tensor, Tensor]:
        """Return `history` without the effects of the future columns in `calendar`, and their effects on the horizon."""
        assert self.effects is not None
        _, lookback, column_count = history.shape
        future_column_count, target_count = self.effects.shape
        effects = calendar[:, :, -future_column_count:] @ self.effects
        history_effects, horizon_effects = effects.tensor_split([lookback], dim=1)
        return history - F.pad(history_effects, (0, column_count - target_count)), horizon_effects

    def _run_network(self, history: Tensor, calendar: Tensor, future: Tensor | None) -> Tensor:
        if not self.normalize_windows:
            return self.network(history, calendar, future).to(history.dtype)
        # Reversible instance normalisation (Kim et al. 2022): a trend never takes the inputs out of the training range.
        variance, mean = torch.var_mean(history, dim=1, keepdim=True, correction=0)
        deviation = (variance + _VARIANCE_EPSILON).sqrt()
        target_mean = mean[:, :, : len(self.series.targets)]
        target_deviation = deviation[:, :, : len(self.series.targets)]
        if future is not None:
            future = (future - target_mean) / target_deviation
        return self.network((history - mean) / deviation, calendar, future) * target_deviation + target_mean

    # Training

    def loss(self, batch: WindowBatch) -> Loss:
        errors = (self(batch.history, batch.calendar, batch.future) - batch.future) * batch.observed
        squared_error = _sum_window_means(errors.square(), batch.observed)
        if self.objective == "mae":
            return Loss(_sum_window_means(errors.abs(), batch.observed), squared_error)
        return Loss(squared_error, squared_error)

    def start_from_data(self, data: Data) -> None:
        if self.is_trainable and isinstance(self.network, TargetOnlyForecaster):
            self.fit_closed_form(data)

    def fit_closed_form(self, data: Data) -> None:
        assert isinstance(data, ForecastingData)
        assert isinstance(self.network, TargetOnlyForecaster)
        solve = getattr(self.network.network, "solve", None)
        if solve is not None:
            solve(self._iterate_regression_batches(data))

    def _iterate_regression_batches(self, data: ForecastingData) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the targets' history, future and mask for all training windows, without the future columns' effects."""
        for indices in data.plan_scoring("train"):
            batch = data.gather("train", indices)
            history, future = batch.history, batch.future
            if self.effects is not None:
                history, horizon_effects = self._subtract_effects(history, batch.calendar)
                future = future - horizon_effects
            yield history[:, :, : len(self.series.targets)], future, batch.observed

    # Validation and testing

    def start_scoring(self, data: Data, split: Split) -> None:
        assert isinstance(data, ForecastingData)
        self.scored_data = data
        self.scored_split = split
        windows = data.windows
        target_count = len(self.series.targets)
        device = get_float64_device(self.device)
        # Each is (series, targets).
        self.output_deviations = torch.tensor(windows.metadata.deviation_array[:, :target_count], device=device)
        self.error_deviations = torch.tensor(windows.scoring_metadata.divisors[:, :target_count], device=device)
        self.naive_errors = torch.full_like(self.output_deviations, math.nan)
        if windows.scoring_metadata.naive_errors:  # A run of format 1 has none.
            self.naive_errors = self.naive_errors.new_tensor(windows.scoring_metadata.naive_errors).view(
                -1, target_count
            )

        self.step_errors = Mean((self.series.horizon, len(_ERROR_NAMES))).to(self.device)
        self.step_errors.update(0.0, 0)  # A rank with no batch still takes part in the synchronisation.
        self.window_totals = Rows(len(_ERROR_NAMES) + 1, self.device)  # The sum of each error, and the value count.
        self.forecasts = Rows(self.series.horizon * target_count, self.device)

    def score(self, batch: WindowBatch) -> None:
        forecast = to_float64(self(batch.history, batch.calendar))
        if forecast.device != batch.future.device:
            batch = batch.to(forecast.device)
        output_deviations = self.output_deviations[batch.series_indices, None]
        output_error = (forecast - batch.future).abs().where(batch.observed, 0)
        unit_error = output_error * output_deviations
        standardised_error = output_error * (output_deviations / self.error_deviations[batch.series_indices, None])
        scaled_error = standardised_error / self.naive_errors[batch.series_indices, None]
        errors = torch.stack(  # (B, horizon, targets, errors)
            [standardised_error**2, standardised_error, unit_error**2, unit_error, scaled_error], dim=-1
        )
        self.step_errors.update(errors.sum(dim=(0, 2)), batch.observed.sum(dim=(0, 2))[:, None])
        totals = torch.column_stack([errors.sum(dim=(1, 2)), batch.observed.sum(dim=(1, 2))])
        self.window_totals.update(batch.indices, totals)
        is_saved = batch.indices % self.scored_data.windows.get_saving_stride(self.scored_split) == 0
        self.forecasts.update(batch.indices[is_saved], forecast[is_saved].flatten(1))

    def finish_scoring(self) -> Scores:
        metadata = self.scored_data.windows.scoring_metadata
        error_names = _ERROR_NAMES if metadata.naive_errors else _ERROR_NAMES[:-1]
        totals = self.window_totals.compute()["rows"].numpy()
        means = totals.sum(axis=0) / totals[:, -1].sum()
        metrics = dict(zip(error_names, means.tolist(), strict=False))
        metrics["loss"] = metrics["mse"]

        # Scaled errors are comparable only between runs with the same scale.
        signatures = dict.fromkeys(metrics, f"standardised:{_compute_scale_digest(self.error_deviations)}")
        signatures["mse_units"] = signatures["mae_units"] = "data units"
        if "mase" in metrics:
            signatures["mase"] = f"season:{metadata.season}|{_compute_scale_digest(self.naive_errors)}"
        forecasts = self.forecasts.compute()["rows"].view(-1, self.series.horizon, len(self.series.targets))
        scores = Scores(metrics, len(totals), forecasts, signatures)
        if self.trainer.testing and self.evaluates_all_batches:
            self._add_breakdowns(scores, error_names, totals)
        return scores

    def _add_breakdowns(self, scores: Scores, error_names: Sequence[str], totals: NDArray[np.float64]) -> None:
        """Add each error by step, by series and by window to `scores`. `totals` has the rows of `window_totals`."""
        windows = self.scored_data.windows
        step_errors = self.step_errors.compute().view(-1, len(_ERROR_NAMES)).T.tolist()
        time_order = windows.series.timeline.steps[windows.origins[self.scored_split]].argsort(kind="stable")
        series_totals = pd.DataFrame(totals).groupby(windows.get_series_indices(self.scored_split)).sum()
        series_names = windows.scoring_metadata.names
        by_step = {}
        by_series = {}
        for index, name in enumerate(error_names):
            scores.item_statistics[name] = totals[time_order][:, [index, -1]]
            by_step[name] = [None if math.isnan(error) else error for error in step_errors[index]]
            if series_names:
                series_errors = series_totals[index] / series_totals.iloc[:, -1]
                by_series[name] = series_errors.rename(series_names.__getitem__).to_dict()
        scores.breakdowns = {"by_step": by_step, "by_series": by_series}

    # Prediction

    def predict_step(self, batch: WindowBatch | None) -> Tensor | None:
        """Return the forecast (B, horizon, targets) in the data's units."""
        if batch is None:
            return None
        forecast = self(batch.history, batch.calendar).float().cpu().numpy()
        return torch.from_numpy(self.series.inverse_transform(forecast, batch.series_indices.cpu().numpy()))

    def forecast(
        self, history: pd.DataFrame | Path | str, plot: Path | str | None = None, overrides: Sequence[str] = ()
    ) -> pd.DataFrame:
        """Forecast the steps after the last targets of `history`, a frame or a file, in the data's units.

        The result is indexed by the series, if there are several, and by time. `plot` is a path to draw it to.
        `overrides` are settings for reading a file that is formatted differently from the training file.
        """
        return forecast_table(self, history, plot, overrides)

    def inspection_subject(self, data: Any, user_input: str | Path | None, index: int) -> Any:
        return create_inspection_example(self, data, user_input, index)


def _takes_raw_windows(model: Model) -> bool:
    return isinstance(model, Forecaster) and model.takes_raw_windows


def _sum_window_means(errors: Tensor, observed: Tensor) -> Tensor:
    """Return the sum over the windows of the mean of `errors` (B, horizon, targets), which are 0 unless `observed`."""
    return (errors.sum(dim=(1, 2)) / observed.sum(dim=(1, 2))).sum()


def _compute_scale_digest(scales: Tensor) -> str:
    return compute_digest([f"{scale:.9g}" for scale in scales.flatten().tolist()])[:12]
