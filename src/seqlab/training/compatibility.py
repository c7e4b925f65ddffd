"""What a checkpoint records about its task, and the checks that a checkpoint or a data module matches a task."""

from collections.abc import Mapping
from typing import Any

import torch

from seqlab.errors import SeqlabError

# These change the training objective, but not the function that the weights compute.
_TRAINING_ONLY_SETTINGS = (
    "model.dropout",
    "model.attention_dropout",
    "model.ff_dropout",
    "task.label_smoothing",
    "task.token_dropout",
    "task.objective",
    "task.mask_share",
)


def get_checkpoint_settings(task: Any) -> dict[str, Any]:
    """Return the entries that a checkpoint needs, besides the weights, for `task` to be built again."""
    return {"hyper_parameters": dict(task.hparams), "metadata": task.metadata}


def check_checkpoint_settings(task_config: Mapping[str, Any], checkpoint_config: Mapping[str, Any]) -> None:
    """Raise if a `model` or `task` setting differs between the two configs.

    Weights of equal shapes load under other settings, such as another `model.heads`, and then compute something else.
    The task's class may differ, so that a subclass with a further metric can test a checkpoint.
    """
    differences = []
    for section in ("model", "task"):
        task_settings = task_config.get(section, {})
        checkpoint_settings = checkpoint_config.get(section, {})
        for name in sorted(task_settings.keys() & checkpoint_settings.keys()):
            key = f"{section}.{name}"
            if key == "task._target_" or key in _TRAINING_ONLY_SETTINGS:
                continue
            if task_settings[name] != checkpoint_settings[name]:
                differences.append(f"{key}={checkpoint_settings[name]} (the task has {task_settings[name]})")
    if differences:
        raise SeqlabError(
            f"The checkpoint was trained with {', '.join(differences)}. Build the task with the checkpoint's settings, "
            "or with `load_from_checkpoint`. To use its weights under other settings, call "
            '`task.load_state_dict(torch.load(PATH)["state_dict"])`.'
        )


def check_metadata_matches(task_metadata: dict[str, Any], source_metadata: dict[str, Any], source_name: str) -> None:
    """Raise if a key of both dictionaries has different values. `source_name` is "data" or "checkpoint"."""
    key = _find_differing_key(task_metadata, source_metadata)
    if key is not None:
        raise SeqlabError(
            f"The task and this {source_name} have a different {key}, because they come from different training data. "
            "To score a run on other data, use `seqlab evaluate`. To continue training on other data, set init=RUN."
        )


def _find_differing_key(first: dict[str, Any], second: dict[str, Any]) -> str | None:
    """Compare only the common keys, because an older checkpoint lacks those that were added since."""
    for key in first:
        if key in second and not _are_equal(first[key], second[key]):
            return key
    return None


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return _find_differing_key(first, second) is None
    if isinstance(first, torch.Tensor):
        return torch.equal(first, second)
    return bool(first == second) or repr(first) == repr(second)  # NaN differs from itself.
