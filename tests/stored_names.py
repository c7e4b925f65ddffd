"""The settings and the weight names that stored runs contain. `make names` runs this file, to record new ones.

A record is never changed: it represents the runs that were made at its time. Delete it once none of those matters.
"""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, get_args, get_origin

import torch

from seqlab import SeqlabError
from seqlab.errors import UnknownSettingError
from seqlab.harness.config.compose import compose
from seqlab.harness.config.migrations import RENAMED_SETTING_HINT, Renames, describe_state_dict_mismatch
from seqlab.harness.run.experiment import Experiment
from seqlab.models.base import Model
from seqlab.utils import schema
from seqlab.utils.config import get_package_resource

RECORDS_PATH = Path(__file__).parent / "stored" / "names.jsonl"
CONFIG_DIRECTORY = get_package_resource("configs")
SECTIONS_BY_GROUP = {
    "trainer": ["trainer", "wandb"],
    "data": ["data", "task", "search"],
    "model": ["model"],
    "optim": ["optim"],
}
# For each task, a small data set from which a network can be built, and its overrides.
SMALL_DATA = {
    "toy": ["data.train_pairs=50", "data.scored_pairs=2", "data.vocab_size=330"],
    "sine": [],
    "first_sign": ["data.train_examples=20", "data.scored_examples=2"],
    "text": [f"data.train={Path(__file__).parents[1] / 'LICENSE'}"],
}
DATA_NAMES = [name for name in SMALL_DATA if (CONFIG_DIRECTORY / f"data/{name}.yaml").exists()]


def list_choices():
    """Return "trainer", and GROUP=NAME for each YAML file that has records."""
    choices = ["trainer"]
    for group in ("data", "model", "optim"):
        choices += [f"{group}={path.stem}" for path in sorted(CONFIG_DIRECTORY.glob(f"{group}/*.yaml"))]
    return choices


def read_records(choice):
    return [record for record in map(json.loads, RECORDS_PATH.read_text().splitlines()) if record["choice"] == choice]


@cache
def _compose_small_config(data_name):
    return compose([f"data={data_name}", *SMALL_DATA[data_name]])


@cache
def _load_metadata(data_name):
    data = Experiment(_compose_small_config(data_name)).data
    data.setup()
    return data.metadata()


def _build_experiments(sections):
    """Return an experiment with the config `sections` by data name: for a model, one for each task that accepts it."""
    experiments = {}
    for data_name in DATA_NAMES if "model" in sections else DATA_NAMES[:1]:
        try:
            experiments[data_name] = Experiment(_compose_small_config(data_name) | sections)
        except SeqlabError as error:
            if "is not made for" not in str(error):
                raise
    return experiments


def _get_weight_names(experiment, data_name):
    metadata = _load_metadata(data_name)
    with torch.device("meta"):
        return list(experiment.build_task(metadata).state_dict())


def _get_defaults(experiments, sections):
    """Return the Python defaults of each of `sections` whose class has any."""
    defaults = {}
    for experiment in experiments.values():
        for section, cls in experiment.classes.items():
            if section in sections and schema.get_defaults(cls):
                defaults[section] = schema.get_defaults(cls)
    return defaults


def _make_record(choice, sections):
    experiments = _build_experiments(sections)
    defaults = _get_defaults(experiments, sections)
    record = {"choice": choice, "settings": dict(sections), "defaults": defaults, "weights": {}}
    for section, section_defaults in defaults.items():
        if sections[section]:
            record["settings"][section] = section_defaults | sections[section]
    if "model" in sections:
        for data_name, experiment in experiments.items():
            record["weights"][data_name] = " ".join(_get_weight_names(experiment, data_name))
    return record


def make_current_records(choice):
    """Yield the record of a new run with `choice`, and for a model one for each value of a bool or Literal setting."""
    config = compose([] if choice == "trainer" else [choice])
    sections = {section: config.get(section) for section in SECTIONS_BY_GROUP[choice.partition("=")[0]]}
    model_settings = sections.get("model", {})
    if isinstance(model_settings.get("layers"), int):
        model_settings["layers"] = 1
    yield _make_record(choice, sections)
    if not model_settings:
        return
    model_class = schema.find_class(model_settings["_target_"], Model, None)
    for name, parameter in schema.get_parameters(model_class).items():
        for value in _get_allowed_values(parameter.type_hint):
            with suppress(SeqlabError):  # Not every value is compatible with the other settings.
                yield _make_record(choice, {"model": model_settings | {name: value}})


def _get_allowed_values(type_hint):
    if type_hint is bool:
        return (False, True)
    if get_origin(type_hint) is Literal:
        return get_args(type_hint)
    return ()


def _get_recorded_names(record):
    names = set()
    for part in ("settings", "defaults"):
        for section, settings in record[part].items():
            if settings:
                names.update(f"{part}.{section}.{name}" for name in settings)
    for weight_names in record["weights"].values():
        names.update(weight_names.split())
    return names


def find_incompatibilities(record):
    """Return each reason why a run with the names in `record` could not be opened, with its remedy."""
    renames = Renames.read(None)
    try:
        experiments = _build_experiments(renames.migrate_config(record["settings"]))
    except UnknownSettingError as error:
        return [f"{error} {RENAMED_SETTING_HINT}"]
    except SeqlabError as error:
        return [str(error)]
    messages = []
    current_defaults = _get_defaults(experiments, record["settings"])
    for section, stored_defaults in record["defaults"].items():
        for name, value in stored_defaults.items():
            if current_defaults.get(section, {}).get(name, value) != value:
                messages.append(
                    f"The default of {section}.{name} in Python was {value!r}, which earlier runs rely on. "
                    "Change it in the YAML file."
                )
    for data_name in experiments.keys() & record["weights"].keys():
        current_names = _get_weight_names(experiments[data_name], data_name)
        stored_names = renames.migrate_state_dict(dict.fromkeys(record["weights"][data_name].split()), current_names)
        mismatch = describe_state_dict_mismatch(stored_names, current_names)
        if mismatch:
            messages.append(mismatch)
    return messages


def record_new_names():
    """Append each current record that has a name which no stored record of its choice has."""
    for choice in list_choices():
        for record in make_current_records(choice):
            if _get_recorded_names(record).difference(*map(_get_recorded_names, read_records(choice))):
                with RECORDS_PATH.open("a") as file:
                    print(json.dumps(record), file=file)


if __name__ == "__main__":
    record_new_names()
