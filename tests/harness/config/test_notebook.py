"""Classes that a notebook or a script defines."""

import subprocess
import sys
from types import ModuleType

import pytest

import seqlab
from seqlab import SeqlabError
from seqlab.utils.provenance.notebook import get_source

from helpers import get_model_overrides, get_toy_overrides, read_run_json

CELLS = """
from argparse import Namespace
from dataclasses import dataclass
from torch import nn
from seqlab.models.transformer import Transformer

EPSILON, UNUSED = 1e-3, 1
OPTIONS = Namespace(shift=0, key="secret")

def epsilon():
    return EPSILON * 2 + OPTIONS.shift

class Norm(nn.LayerNorm):
    power = 1

    def forward(self, x):
        return super().forward(x) ** self.power

@dataclass(frozen=True, kw_only=True)
class Mine(Transformer):
    gain: float = 1.0

    def norm_layer(self, width):
        return Norm(width, epsilon() * self.gain)
"""
MODEL_OVERRIDE = "model._target_=__main__.Mine"


def execute_cells(monkeypatch, cells):
    """Replace the module `__main__` by a new one, in which the source `cells` has been executed."""
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    exec(cells, vars(notebook))


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A finished run of the model in CELLS. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("notebook") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory.parent)
        execute_cells(patch, CELLS)
        seqlab.train(get_toy_overrides(MODEL_OVERRIDE, out=directory))
    return directory


@pytest.mark.slow
def test_a_notebook_class_passes_the_checks(monkeypatch):
    execute_cells(monkeypatch, CELLS)
    results = seqlab.check([*get_model_overrides(), MODEL_OVERRIDE])
    assert {result.fault for result in results} == {None}


def test_a_stored_run_builds_the_notebook_class(run_directory, monkeypatch):
    execute_cells(monkeypatch, CELLS)
    assert seqlab.load(run_directory).task.decoder.norm.eps == 2e-3


def test_a_run_records_the_module_of_a_notebook_class_parent(run_directory):
    assert "seqlab/models/transformer.py" in read_run_json(run_directory, "provenance.json")["source"]["files"]


def test_a_run_stores_only_the_values_that_a_notebook_class_uses(run_directory):
    stored_source = (run_directory / "notebook.txt").read_text()
    assert "EPSILON = 0.001" in stored_source
    assert "secret" not in stored_source


def test_an_unused_value_and_line_numbers_do_not_make_a_run_stale(run_directory, monkeypatch):
    stored_result = read_run_json(run_directory)
    execute_cells(monkeypatch, "\n\n" + CELLS.replace("1e-3, 1", "1e-3, 2"))
    assert seqlab.train(get_toy_overrides(MODEL_OVERRIDE, out=run_directory)).result == stored_result


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1e-3", "1e-4"),
        ("* 2", "* 3"),
        ("shift=0", "shift=1"),
        ("power = 1", "power = 3"),
        ("** self", "* self"),
        ("nn.LayerNorm", "nn.RMSNorm"),
    ],
)
def test_an_edit_to_a_notebook_class_makes_a_run_stale(run_directory, monkeypatch, old, new):
    execute_cells(monkeypatch, CELLS.replace(old, new))
    with pytest.raises(SeqlabError, match=r"other code \(__main__\)"):
        seqlab.train(get_toy_overrides(MODEL_OVERRIDE, out=run_directory))


def test_several_ranks_cannot_use_a_notebook_class(monkeypatch):
    execute_cells(monkeypatch, CELLS)
    with pytest.raises(SeqlabError, match="need your classes in a file"):
        seqlab.train(get_toy_overrides(MODEL_OVERRIDE, "trainer.devices=2"))


def test_loading_a_run_requires_its_notebook_class(run_directory, monkeypatch):
    execute_cells(monkeypatch, "")
    with pytest.raises(SeqlabError, match="Define it in this notebook"):
        seqlab.load(run_directory).evaluate()


@pytest.fixture(scope="module")
def script_process(run_directory):
    """A finished script with no `__main__` guard, which requests the stored run and then trains on two ranks."""
    statements = [
        "import seqlab",
        "print('once')",
        f"seqlab.train({get_toy_overrides(MODEL_OVERRIDE, out=run_directory)})",
        f"seqlab.train({get_toy_overrides('trainer.devices=2', out='two_ranks')})",
    ]
    script = CELLS + "\n".join(statements)
    return subprocess.run([sys.executable], input=script, capture_output=True, text=True, cwd=run_directory.parent)


@pytest.mark.slow
def test_a_class_has_the_same_record_in_another_process(script_process):
    assert "already finished" in script_process.stderr


@pytest.mark.slow
def test_a_script_without_a_main_guard_starts_ranks_and_runs_once(script_process, run_directory):
    assert script_process.stdout == "once\n", script_process.stderr
    assert read_run_json(run_directory.parent / "two_ranks")["status"] == "finished"


def test_a_lazy_import_is_recorded_like_an_eager_one(monkeypatch):
    def describe_class(import_statement):
        execute_cells(monkeypatch, f"{import_statement}\nclass Mine:\n    def root(self, x):\n        return sqrt(x)")
        return get_source([sys.modules["__main__"].Mine])

    lazy_source = describe_class("lazy from math import sqrt")
    assert lazy_source == describe_class("from math import sqrt")
    assert "sqrt: math sqrt" in lazy_source


@pytest.mark.parametrize(
    "definition",
    [
        "import pandas as pd\nVALUE = pd.DataFrame({{'a': range(500)}})\nVALUE.loc[250, 'a'] = {}",
        "import torch\nVALUE = torch.nn.Embedding.from_pretrained(torch.full((2, 2), {}.0))",
    ],
)
def test_contents_that_a_repr_omits_are_part_of_a_notebook_class(monkeypatch, definition):
    def describe_class(number):
        execute_cells(
            monkeypatch, f"{definition.format(number)}\nclass Mine:\n    def get_value(self):\n        return VALUE"
        )
        return get_source([sys.modules["__main__"].Mine])

    assert describe_class(1) == describe_class(1)
    assert describe_class(1) != describe_class(2)
