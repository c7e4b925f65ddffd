"""Convert a stored run, checkpoint or study to the current format as it is read. The files are not modified.

A new setting needs no migration: its default in Python is the value for earlier runs (`schema.get_defaults`).
"""

import re
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pydantic
import yaml
from torch import nn
from torch.optim import Optimizer

from seqlab.errors import SeqlabError
from seqlab.harness.config.compose import get_config_directories
from seqlab.utils.config import Config, flatten_config
from seqlab.utils.files import FORMAT

Record = dict[str, Any]
RENAMED_SETTING_HINT = "If it was renamed or removed, say so under `settings` in configs/migrations.yaml."


# Renamed classes, settings and weights


class Renames(pydantic.BaseModel, extra="forbid"):
    """configs/migrations.yaml. An old name cannot be used again (`check_old_names`), so a run needs no version."""

    targets: dict[str, str] = {}
    settings: dict[str, dict[str, str | None]] = {}
    weights: dict[re.Pattern[str], str] = {}

    @classmethod
    def read(cls, code: Path | None) -> Self:
        """Return the entries of the built-in file, followed by those of the file in the directory `code`."""
        renames = cls()
        for directory in get_config_directories(code):
            path = directory / "migrations.yaml"
            if not path.is_file():
                continue
            try:
                contents = yaml.safe_load(path.read_bytes())
                if not contents:
                    continue
                parts = dict(contents)
                for part, entries in parts.items():
                    if not entries:  # A part with no entries is null in YAML.
                        parts[part] = {}
                file_renames = cls.model_validate(parts)
            except (yaml.YAMLError, ValueError, TypeError) as error:
                raise SeqlabError(f"Cannot read {path}: {error}") from error
            renames.targets.update(file_renames.targets)
            renames.settings.update(file_renames.settings)
            renames.weights.update(file_renames.weights)
        return renames

    def check_old_names(self, config: Config) -> None:
        """Raise an error if `config` uses an entry's old name, because the entry would also rename new runs."""
        for section, settings in config.items():
            if not isinstance(settings, dict):
                continue
            target = settings.get("_target_")
            migrated = self._migrate_section(section, settings)
            if migrated.get("_target_") != target:
                raise _make_reused_name_error("targets", str(target), migrated["_target_"])
            for old_name, new_name in self._get_setting_renames(section, settings).items():
                if old_name in settings and old_name not in migrated:
                    raise _make_reused_name_error("settings", f"{section}.{old_name}", new_name)
            for old_target, new_target in self.targets.items():
                if new_target == target and _get_loaded_class(old_target) not in (None, _get_loaded_class(new_target)):
                    raise _make_reused_name_error("targets", old_target, new_target)

    def migrate_config(self, stored_config: Config) -> Config:
        """Return a copy of `stored_config` with the current names of its classes and settings."""
        config = dict(stored_config)
        for section, settings in stored_config.items():
            if isinstance(settings, dict):
                config[section] = self._migrate_section(section, settings)
        return config

    def migrate_flat_config(self, flat_config: Record) -> Record:
        """Apply `migrate_config` to a config with dotted keys."""
        config: Config = {}
        for key, value in flat_config.items():
            if "." in key:
                section, name = key.split(".", maxsplit=1)
                config.setdefault(section, {})[name] = value
            else:
                config[key] = value
        return flatten_config(self.migrate_config(config))

    def migrate_state_dict(self, state_dict: Record, current_names: Collection[str]) -> Record:
        """Return `state_dict` with its keys renamed. A key is not renamed further once it is in `current_names`."""
        migrated = {}
        for stored_name, weight in state_dict.items():
            name = stored_name
            for pattern, replacement in self.weights.items():
                if name not in current_names:
                    name = pattern.sub(replacement, name)
            if name in migrated:
                raise SeqlabError(f"The `weights` of configs/migrations.yaml give two stored weights the name {name}.")
            migrated[name] = weight
        return migrated

    def migrate_checkpoint(self, checkpoint: Record, task: nn.Module, path: Path) -> Record:
        """Rename the weights of `checkpoint`, which was read from `path`, in place. They must then match `task`."""
        current_names = task.state_dict().keys()
        checkpoint["state_dict"] = self.migrate_state_dict(checkpoint["state_dict"], current_names)
        best = checkpoint.get("callbacks", {}).get("Selection", {}).get("best")
        if best:
            best["state_dict"] = self.migrate_state_dict(best["state_dict"], current_names)
        mismatch = describe_state_dict_mismatch(checkpoint["state_dict"], current_names)
        if mismatch:
            raise SeqlabError(f"{path} does not fit the model as its code now stands. {mismatch}")
        return checkpoint

    def _migrate_section(self, section: str, stored_settings: Record) -> Record:
        settings = dict(stored_settings)
        if isinstance(settings.get("_target_"), str):
            settings["_target_"] = self._migrate_target(settings["_target_"])
        for old_name, new_name in self._get_setting_renames(section, settings).items():
            if old_name in settings:
                value = settings.pop(old_name)
                if new_name:
                    settings[new_name] = value
        return settings

    def _migrate_target(self, target: str) -> str:
        for old_name, new_name in self.targets.items():
            # If a module has become a package, its new name begins with the old one, and must not be renamed again.
            is_migrated = new_name.startswith(f"{old_name}.") and target.startswith(f"{new_name}.")
            if not is_migrated:
                target = re.sub(rf"^{re.escape(old_name)}(?=\.|$)", new_name, target)
        return target

    def _get_setting_renames(self, section: str, settings: Record) -> dict[str, str | None]:
        """Return the entries for the `_target_` of `settings`, or for `section` if it has none."""
        return self.settings.get(str(settings.get("_target_", section)), {})


def _get_loaded_class(target: str) -> object:
    module_name, _, class_name = target.rpartition(".")
    return getattr(sys.modules.get(module_name), class_name, None)


def _make_reused_name_error(part: str, old_name: str, new_name: str | None) -> SeqlabError:
    if not new_name:
        new_name = "null"
    return SeqlabError(
        f"`{part}` in configs/migrations.yaml maps {old_name} to {new_name}, but {old_name} still exists. Runs stored "
        f"before and after that entry cannot be distinguished. Rename the current {old_name}, or remove the entry."
    )


@dataclass
class SettingsMigration:
    """Converts a stored run's flat settings to those that describe the same run now."""

    renames: Renames
    defaults: Record  # The value of each setting for a run that was stored before it existed.

    def __call__(self, stored_settings: Record) -> Record:
        return self.defaults | self.renames.migrate_flat_config(stored_settings)

    def migrate_input_checksums(self, provenance: Record) -> Record:
        """Return the `inputs` of the stored record `provenance`, under the current keys of their settings."""
        targets = {key: value for key, value in provenance["settings"].items() if key.endswith("._target_")}
        migrated = self.renames.migrate_flat_config(provenance["inputs"] | targets)
        for key in targets:
            del migrated[key]
        return migrated


def describe_state_dict_mismatch(stored_names: Collection[str], current_names: Collection[str]) -> str | None:
    """Return the first difference between two collections of weight names and its remedy, or None if there is none."""
    removed_names = [name for name in stored_names if name not in current_names]
    added_names = [name for name in current_names if name not in stored_names]
    if removed_names and added_names:
        old_name, new_name = _find_renamed_part(removed_names[0], added_names[0])
        return (
            f"The weight {removed_names[0]} is gone, and {added_names[0]} is new. If it was renamed, add this line "
            f"under `weights` in configs/migrations.yaml: '\\b{re.escape(old_name)}\\b': {new_name}"
        )
    remedy = "Put that change behind a setting, whose default in Python builds the model as it was."
    if removed_names:
        return f"The weight {removed_names[0]} is gone. {remedy}"
    if added_names:
        return f"The weight {added_names[0]} is new. {remedy}"
    return None


def _find_renamed_part(old_name: str, new_name: str) -> tuple[str, str]:
    """Return the one part in which two dotted names differ, or else the whole names."""
    differences = []
    for old_part, new_part in zip(old_name.split("."), new_name.split("."), strict=False):
        if old_part != new_part:
            differences.append((old_part, new_part))
    if len(differences) == 1:
        return differences[0]
    return old_name, new_name


def reorder_optimizer_state(checkpoint: Record, task: nn.Module, optimizer: Optimizer) -> None:
    """Reorder the optimiser state and the weight averages in `checkpoint` to match the parameters of `task`.

    Both are stored by index, and a parameter's index changes if a constructor creates its modules in another order.
    """
    index_by_name = {name: index for index, name in enumerate(checkpoint["state_dict"])}
    stored_index = {parameter: index_by_name[name] for name, parameter in task.named_parameters()}

    def reorder(entries: list[Any], entry_indices: list[int], parameters: list[nn.Parameter]) -> list[Any]:
        """Return the entry of each of `parameters`. `entry_indices` has the stored index for each of `entries`."""
        entry_by_index = dict(zip(entry_indices, entries, strict=True))
        return [entry_by_index[stored_index[parameter]] for parameter in parameters]

    stored_groups = checkpoint["optimizer_states"][0]["param_groups"]
    for group_index, group in enumerate(optimizer.param_groups):
        if "groups" in checkpoint:
            indices = checkpoint["groups"][group_index]
        else:  # Format 1 does not list the groups. In every built-in task, they follow the order of the weights.
            indices = sorted(stored_index[parameter] for parameter in group["params"])
        stored_group = stored_groups[group_index]
        stored_group["params"] = reorder(stored_group["params"], indices, group["params"])
    average_state = checkpoint["callbacks"].get("WeightAverage")
    if average_state:
        indices = sorted(stored_index.values())
        average_state["averages"] = reorder(average_state["averages"], indices, list(task.parameters()))


# Earlier formats


def migrate_checkpoint(checkpoint: Record) -> Record:
    """Convert a checkpoint of format 1, in place, and return it."""
    if "facts" not in checkpoint:
        return checkpoint
    checkpoint["metadata"] = checkpoint.pop("facts")
    checkpoint["lr_schedulers"] = [{"last_epoch": checkpoint.get("global_step")}]  # The schedule had no state.
    history = checkpoint.get("callbacks", {}).get("History")
    if history:  # It also held the totals.
        checkpoint["callbacks"]["TrainingMetrics"] = {
            "run": _migrate_totals(history["run"]),
            "recent": _migrate_totals(history["since_row"]),
        }
    return checkpoint


def _migrate_totals(totals: Record) -> Record:
    return {"items": totals["items"], "seconds": totals["seconds"], "sums": {"loss": totals["loss"]}}


def migrate_result(result: Record) -> Record:
    """Convert the contents of a result.json."""
    if result["format"] < 2:
        result["overlap"] = {"val": _get_audited_overlap(result, "val"), "test": _get_audited_overlap(result, "test")}
    if result["format"] < 3 and result["audit"].get("split_by") == "series":
        # Each series was split by its own rows, and the scored windows at trained times were not counted.
        for split in ("val", "test"):
            result["overlap"][split].setdefault("train_times", None)
    return result | {"format": FORMAT}


def _get_audited_overlap(result: Record, split: str) -> dict[str, int | None]:
    """Return the overlap of `split` for a `result` of format 1, in which only the audit counted it."""
    audit = result["audit"].get(split, {})
    overlap = {}
    for other_split in ("train", "val"):
        for key in (f"inputs_in_{other_split}", f"sources_in_{other_split}"):
            if audit.get(key):
                overlap[other_split] = audit[key]
    if "init" in result:
        overlap["init"] = None
    return overlap


def migrate_provenance(provenance: Record) -> Record:
    """Convert the contents of a provenance.json, except `settings`, whose hash may be in the directory's name."""
    if provenance["format"] < 2:  # The files that settings name were not recorded.
        provenance["inputs"] = {}
    if provenance["format"] < 3:
        provenance.setdefault("rules", 1)
    return provenance | {"format": FORMAT}
