"""A run is stale if and only if an edit could change its result."""

import sys
from importlib import import_module
from types import ModuleType

import pytest

from seqlab.harness.config.compose import compose
from seqlab.harness.run import provenance
from seqlab.harness.run.experiment import Experiment
from seqlab.harness.run.provenance import Staleness
from seqlab.utils.provenance import notebook, source
from seqlab.utils.provenance.file_usage import Recording
from seqlab.utils.provenance.locations import PACKAGE

from helpers import get_toy_overrides, read_run_json, write_user_code

MODEL = """
class Mine(Transformer):
    def scale(self, x, by=2):
        return x * by + len("text")
"""


def compare_user_code(stored_code, current_code):
    """Return the `Staleness` of a run whose mine.py has changed from `stored_code` to `current_code`."""
    run_inputs = {}
    for directory, code in [("stored", stored_code), ("current", current_code)]:
        experiment = Experiment(
            compose(get_toy_overrides(write_user_code(code, directory), "model._target_=mine.Mine"))
        )
        run_inputs[directory] = provenance.collect_run_inputs(experiment)
    return Staleness.from_provenance(
        run_inputs["stored"] | {"restarts": []}, run_inputs["current"], experiment.settings_migration
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("by=2):", "by=2):  # A comment."),
        ("by=2):", 'by=2):\n        """A docstring."""\n'),
        ('x * by + len("text")', "(x*by\n + len('text'))"),
    ],
)
def test_comments_docstrings_and_formatting_leave_a_run_current(old, new):
    assert old in MODEL
    assert not compare_user_code(MODEL, MODEL.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("by=2", "by=3"),
        ("by=2", "by=2.0"),
        ('"text"', '"text # "'),
        ('by + len("text")', '(by + len("text"))'),
        ("    def scale", "    pass\ndef scale"),
    ],
)
def test_an_edit_to_the_syntax_tree_makes_a_run_stale(old, new):
    assert compare_user_code(MODEL, MODEL.replace(old, new)).code == ["mine.py"]


def test_a_docstring_that_the_code_reads_makes_a_run_stale():
    template = 'class Mine(Transformer):\n    "{}"\n    size = len(__doc__)'
    assert compare_user_code(template.format("a"), template.format("bb")).code == ["mine.py"]


@pytest.fixture(scope="module")
def recorded_names(trained):
    return read_run_json(trained.path, "provenance.json")["source"]["files"].keys()


@pytest.mark.parametrize(
    "name",
    [
        "harness/trainer/callbacks.py",
        "harness/trainer/checkpoints.py",
        "fast/blocks.py",
        "layers/kernels.py",
        "layers/linear_attention.py",
        "search.py",
        "tasks/translation/metrics.py",
        "tasks/translation/toy_grammar.py",
        "training/optimizer.py",
    ],
)
def test_a_run_records_the_template_and_the_trainer(recorded_names, name):
    assert f"seqlab/{name}" in recorded_names


def test_a_run_records_no_other_part_of_the_harness(recorded_names):
    harness_names = [name for name in recorded_names if name.startswith("seqlab/harness/")]
    assert {name.split("/")[2] for name in harness_names} == {"trainer"}


@pytest.mark.parametrize(
    "name",
    [
        "harness/cli.py",
        "harness/report/report.py",
        "harness/run/progress.py",
        "inspection/page.py",
        "models/bahdanau.py",
        "tasks/forecasting/task.py",
        "tasks/translation/integration.py",
        "tasks/translation/visualization.py",
        "utils/plotting.py",
    ],
)
def test_a_loaded_file_that_cannot_change_the_result_is_not_recorded(recorded_names, name):
    if not (PACKAGE / name).exists():
        pytest.skip(f"{name} has been deleted")
    import_module(f"seqlab.{name.removesuffix('.py').replace('/', '.')}")
    experiment = Experiment(compose(get_toy_overrides()))
    assert f"seqlab/{name}" not in provenance.collect_run_inputs(experiment)["source"]["files"]
    assert f"seqlab/{name}" not in recorded_names


@pytest.mark.parametrize(
    ("importer", "is_recorded"), [("integration.py", False), ("visualization.py", False), ("task.py", True)]
)
def test_an_import_inside_a_function_of_presentation_code_is_not_recorded(importer, is_recorded):
    namespace = {}
    filename = str(PACKAGE / "tasks" / "example" / importer)
    exec(compile("def draw():\n    import seqlab.utils.plotting", filename, "exec"), namespace)
    recording = Recording()
    with recording.activate():
        namespace["draw"]()
    names = [file.name for file in source.collect_recorded_files(recording, [], None, [])]
    assert ("seqlab/utils/plotting.py" in names) == is_recorded


def test_a_notebook_method_is_compared_by_its_arguments_and_not_its_comments(monkeypatch):
    def get_normalized_source(signature):
        main_module = ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", main_module)
        exec(f"class Mine:\n    def score(self, {signature}\n        return q - k", vars(main_module))
        return notebook.get_source([main_module.Mine], normalized=True)

    assert get_normalized_source("q, k):") == get_normalized_source("q, k):  # A comment.")
    assert get_normalized_source("q, k):") != get_normalized_source("k, q):")
