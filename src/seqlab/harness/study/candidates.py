"""Resolve a list of overrides to a candidate: a validated experiment with loaded data and a parameter count."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from seqlab.data.base import Data
from seqlab.errors import SeqlabError
from seqlab.harness.config.compose import compose, find_config_files
from seqlab.harness.run import provenance
from seqlab.harness.run.experiment import Experiment
from seqlab.harness.run.plugins import build_plugins
from seqlab.harness.run.preflight import find_unused_settings
from seqlab.harness.run.records import Record
from seqlab.harness.run.resolution import ResolvedExperiment, resolve_experiment
from seqlab.harness.run.results import count_parameters
from seqlab.harness.study.spec import GridPoint
from seqlab.utils.config import Config, flatten_config
from seqlab.utils.files import compute_digest

# Tuning has a separate seed, because the best candidate's score is biased upwards on the seed that selected it.
TUNING_SEED = 1_000_000
METADATA_PREFIXES = ("chosen.", "wandb.", "loggers")  # Settings with these prefixes do not affect a result.
# Resolution converts these to trainer.max_steps and optim.warmup, which are compared instead.
_SUPERSEDED_KEYS = {"trainer.max_epochs", "data.default_steps", "optim.warmup_share"}
_SEED_INTERPOLATION = re.compile(r"\$\{[^}]*seed")


@dataclass(frozen=True, eq=False)
class Candidate:
    """A variant at one point of the tuning grid. Without tuning, a variant has one candidate."""

    tuning_point: GridPoint
    overrides: list[str]
    composed_config: Config  # As Hydra composed it from `overrides`.
    resolved_experiment: ResolvedExperiment
    run_inputs: Record
    parameter_count: int
    unused_keys: set[str]

    @property
    def is_trainable(self) -> bool:
        return self.resolved_experiment.requested.model.is_trainable

    @cached_property
    def seed_dependent_settings(self) -> dict[str, Any]:
        """The settings that interpolate the seed, such as `data.seed=${seed}`, with their values for `TUNING_SEED`."""
        texts = list(self.overrides)
        for path in find_config_files(
            self.composed_config["chosen"], self.resolved_experiment.requested.code_directory
        ):
            texts.append(path.read_text("utf-8"))
        if not any(map(_SEED_INTERPOLATION.search, texts)):
            return {}  # This avoids a second composition, which is the slow part of planning.
        settings = flatten_config(self.composed_config)
        reseeded_settings = flatten_config(compose([*self.overrides, f"seed={TUNING_SEED}"]))
        return {key: value for key, value in reseeded_settings.items() if value != settings.get(key) and key != "seed"}

    @cached_property
    def effective_settings(self) -> dict[str, Any]:
        """The settings that affect the result. Candidates for which they are equal would train the same model."""
        if self.is_trainable:
            ignored_keys = self.unused_keys | _SUPERSEDED_KEYS
            settings = {}
            for key, value in flatten_config(self.resolved_experiment.config).items():
                if key not in ignored_keys and not key.startswith(METADATA_PREFIXES):
                    settings[key] = value
        else:
            settings = self.resolved_experiment.get_identity() | self.run_inputs["data"]
        return {key: self.seed_dependent_settings.get(key, value) for key, value in settings.items()}

    @cached_property
    def search_settings(self) -> dict[str, Any]:
        """The search's settings without its class. They can be changed after training."""
        settings = flatten_config(self.resolved_experiment.config)
        return {key: value for key, value in settings.items() if key.startswith("search.") and key != "search._target_"}


class CandidateResolver:
    """Resolves the candidates of one study. Those with the same data settings share one loaded DataModule."""

    def __init__(self, study_directory: Path) -> None:
        self._study_directory = study_directory
        self._data_by_key: dict[str, Data] = {}
        self._reseeded_candidates: dict[tuple[str, ...], Candidate] = {}

    def resolve_overrides(self, overrides: list[str], point: GridPoint) -> Candidate:
        """Return the candidate for `overrides`, which include those of `point`. Raise if a setting is invalid."""
        config = compose(overrides)
        requested = Experiment(config)
        debugging_names = requested.trainer_settings.debugging_settings
        if debugging_names:
            raise SeqlabError(
                f"trainer.{debugging_names[0]} makes a debugging run, which has no result. Use it with `seqlab train`."
            )
        # Only to validate their settings.
        build_plugins("callbacks", config, requested.code_directory, self._study_directory)
        requested = self._share_data(requested)
        experiment = resolve_experiment(requested)
        run_inputs = provenance.collect_run_inputs(requested)
        # Not on the meta device: a constructor may read the values of its tensors, or load pretrained weights.
        parameter_count = count_parameters(experiment.build_task())
        unused_keys = find_unused_settings(experiment) if requested.model.is_trainable else set()
        return Candidate(point, overrides, config, experiment, run_inputs, parameter_count, unused_keys)

    def resolve_for_seed(self, candidate: Candidate, seed: int) -> Candidate:
        """Return `candidate`, resolved again with `seed` if any other setting depends on the seed."""
        if not candidate.seed_dependent_settings:
            return candidate
        overrides = (*candidate.overrides, f"seed={seed}")
        if overrides not in self._reseeded_candidates:
            self._reseeded_candidates[overrides] = self.resolve_overrides(list(overrides), candidate.tuning_point)
        return self._reseeded_candidates[overrides]

    def _share_data(self, experiment: Experiment) -> Experiment:
        config = experiment.config
        pretrained_path = config["init"] if experiment.pretrained else None
        data_key = compute_digest([config["data"], pretrained_path, config["code"]])
        return experiment.with_data(self._data_by_key.setdefault(data_key, experiment.data))
