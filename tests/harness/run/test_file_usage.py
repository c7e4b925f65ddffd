"""A run records the files that it really imported and opened, and no others."""

import builtins
import importlib
import io
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import seqlab
from seqlab import SeqlabError
from seqlab.harness.config.compose import compose
from seqlab.harness.run import provenance
from seqlab.harness.run.code_record import collect_used_files
from seqlab.harness.run.directory import RunDirectory
from seqlab.harness.run.experiment import Experiment
from seqlab.utils.provenance import file_usage, source
from seqlab.utils.provenance.code_directory import user_code
from seqlab.utils.provenance.file_usage import Recording
from seqlab.utils.provenance.locations import PACKAGE

from helpers import (
    get_toy_overrides,
    list_run_directories,
    load_experiment,
    read_file_tree,
    read_run_json,
    start_command,
    wait_for_exit_status,
    write_study,
    write_user_code,
)

# Each helper has another layout. `training_step` runs in training alone, never while a run is checked or planned.
TASK = """
    import importlib, pkgutil, sys, tomllib
    from pathlib import Path

    sys.path.append(str(Path(__file__).parents[1]))
    sys.path.append(str(Path("libraries").absolute()))
    sys.path.append("")
    import beside_code, in_working_directory, on_sys_path, registry
    from starred import *

    for module in pkgutil.iter_modules(registry.__path__):
        importlib.import_module(f"registry.{module.name}")

    class Task(Translation):
        def training_step(self, *arguments):
            from in_method import SCALE

            with (Path(__file__).parent / "options.toml").open("rb") as file:
                tomllib.load(file)
            return super().training_step(*arguments)
"""
HELPER_PATHS = {
    "in_method.py": "project/code/in_method.py",
    "indirect.py": "project/code/indirect.py",
    "beside_code.py": "project/beside_code.py",
    "in_working_directory.py": "in_working_directory.py",
    "on_sys_path.py": "libraries/on_sys_path.py",
    "starred/member.py": "project/code/starred/member.py",
    "registry/plugin.py": "project/code/registry/plugin.py",
    "options.toml": "project/code/options.toml",
}
OTHER_COPIED_NAMES = {"mine.py", "starred/__init__.py", "registry/__init__.py"}


@pytest.fixture(autouse=True)
def unload_modules_after_test(tmp_path):
    yield
    unload_modules(tmp_path)


def unload_modules(directory):
    """Remove the modules below `directory` from `sys.modules`, so that they are imported as in a new process."""
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(Path(directory).absolute())):
            del sys.modules[name]
    for cache_directory in Path(directory).rglob("__pycache__"):
        shutil.rmtree(cache_directory)
    importlib.invalidate_caches()


def write_files(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(content))


def write_project():
    write_files(dict.fromkeys(HELPER_PATHS.values(), "SCALE = 1\n"))
    write_files(
        {
            "project/code/in_method.py": "import indirect\nSCALE = 1\n",
            "project/code/starred/__init__.py": "__all__ = ['member']",
            "project/code/registry/__init__.py": "",
            "project/code/unrelated.py": "SCALE = 1\n",
        }
    )
    return get_toy_overrides(write_user_code(TASK, "project/code"), "task._target_=mine.Task")


def list_copied_names(run_directory):
    directory = Path(run_directory, "code")
    return {
        path.relative_to(directory).as_posix() for path in read_file_tree(directory) if "__pycache__" not in path.parts
    }


def find_changed_code(overrides, run_directory):
    unload_modules(".")
    experiment = Experiment(compose(overrides))
    record = RunDirectory(run_directory).read_provenance()
    return provenance.Staleness.from_provenance(
        record, provenance.collect_run_inputs(experiment), experiment.settings_migration
    ).code


def edit_helper(path, text="SCALE = 22"):
    Path(path).write_text(Path(path).read_text().replace("SCALE = 1", text))


def record_call(module_name="entry"):
    """Call `run` of a module in `code`, and return the recorded files by name."""
    code = Path("code").resolve()
    user_code.activate(code)
    recording = Recording()
    with recording.activate():
        importlib.import_module(module_name).run()
    return {file.name: file for file in source.collect_recorded_files(recording, [], code, [])}


@pytest.fixture(scope="module")
def project_template(isolated, tmp_path_factory):
    """A working directory with `write_project` and its finished run."""
    directory = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(sys, "path", list(sys.path))
        overrides = write_project()
        seqlab.train(overrides)
        unload_modules(directory)
    return directory, overrides


@pytest.fixture
def project_overrides(project_template):
    """Copy `project_template` into the working directory, and return the overrides of its run."""
    directory, overrides = project_template
    shutil.copytree(directory, ".", dirs_exist_ok=True)
    return overrides


def test_a_run_copies_the_helpers_that_it_used(project_overrides):
    assert list_copied_names("run") == {*HELPER_PATHS, *OTHER_COPIED_NAMES}


@pytest.mark.parametrize("name", HELPER_PATHS)
def test_an_edit_to_a_helper_in_any_layout_makes_the_run_stale(project_overrides, name):
    edit_helper(HELPER_PATHS[name])
    assert find_changed_code(project_overrides, "run") == [name]


def test_an_edit_to_an_unused_file_leaves_the_run_current(project_overrides):
    edit_helper("project/code/unrelated.py")
    assert find_changed_code(project_overrides, "run") == []


def test_reformatting_a_helper_leaves_the_run_current(project_overrides):
    edit_helper("project/code/indirect.py", '"""A docstring."""\nSCALE=( 1 )  # A comment.')
    assert find_changed_code(project_overrides, "run") == []


def test_deleting_a_helper_makes_the_run_stale(project_overrides):
    Path("project/code/indirect.py").unlink()
    with pytest.raises(SeqlabError, match=r"other code \(indirect\.py\)"):
        seqlab.train(project_overrides)


@pytest.mark.slow
def test_the_record_does_not_depend_on_what_the_process_has_already_imported(project_overrides):
    Experiment(compose(project_overrides))
    for module_name in ("in_method", "unrelated"):
        importlib.import_module(module_name)
    seqlab.train([*project_overrides, "out=second"])
    assert read_run_json("second", "provenance.json")["source"] == read_run_json("run", "provenance.json")["source"]


@pytest.mark.slow
def test_the_copy_of_the_code_replaces_the_original_files(project_overrides):
    for directory in ("project", "libraries"):
        shutil.rmtree(directory)
    Path("in_working_directory.py").unlink()
    assert find_changed_code([*project_overrides, "code=run/code"], "run") == []
    restored = seqlab.train([*project_overrides, "code=run/code", "out=restored"])
    assert restored.result["metrics"] == read_run_json("run")["metrics"]


@pytest.mark.slow
def test_an_edit_to_a_helper_in_any_layout_makes_a_study_stale(command):
    study = write_study(write_project())
    assert command("study", study)[0] == 0
    (run_directory,) = list_run_directories()
    assert list_copied_names(run_directory) == {*HELPER_PATHS, *OTHER_COPIED_NAMES}
    assert "stale" not in command("study", study, "--dry-run")[1]
    names = sorted(HELPER_PATHS)
    for edited_names in (names[:4], names[4:]):  # The error lists at most six names.
        write_project()
        for name in edited_names:
            edit_helper(HELPER_PATHS[name])
        unload_modules(".")
        status, _, error = command("study", study)
        assert status == 2
        assert f"other code ({', '.join(edited_names)})" in error


@pytest.mark.slow
def test_a_killed_run_has_recorded_what_its_last_rank_imported_before_the_save():
    code = write_user_code("""
        import os, signal

        class Task(Translation):
            def training_step(self, *arguments):
                if self.global_rank == 1 and self.global_step == 0:
                    import last_rank
                if self.global_step == 3 and os.environ.get("KILL_TRAINING"):
                    os.kill(os.getpid(), signal.SIGKILL)
                return super().training_step(*arguments)
    """)
    write_files({"code/last_rank.py": "SCALE = 1\n"})
    overrides = get_toy_overrides(code, "task._target_=mine.Task", "trainer.val_check_interval=2")
    assert wait_for_exit_status(start_command("train", *overrides, "trainer.devices=2", KILL_TRAINING="1")) != 0
    assert list_copied_names("run") == {"mine.py", "last_rank.py"}
    overrides.append("trainer.accumulate_grad_batches=2")
    seqlab.train(overrides)  # This start does not import it.
    extension = seqlab.load("run", "code").extend(7, ["wandb.mode=disabled"])
    assert list_copied_names("run") == {"mine.py", "last_rank.py"}
    assert list_copied_names(extension.path) == {"mine.py", "last_rank.py"}
    edit_helper("code/last_rank.py")
    assert find_changed_code(overrides, "run") == ["last_rank.py"]


def test_cached_tokens_follow_a_helper_that_only_the_build_imports():
    code = write_user_code("""
        from seqlab.tasks.translation.toy import Toy

        class Data(Toy):
            def read(self, split):
                if split != "train":
                    return super().read(split)
                from cleaning import SCALE

                return ((source, " ".join([target] * SCALE)) for source, target in super().read(split))
    """)
    write_files({"code/cleaning.py": "SCALE = 1\n"})
    overrides = get_toy_overrides(code, "data._target_=mine.Data")
    first = load_experiment(overrides).data.corpus
    unload_modules(".")
    experiment = Experiment(compose(overrides))
    with experiment.recording.activate():
        experiment.data.setup()
    assert experiment.data.corpus.directory == first.directory
    assert "cleaning" not in sys.modules
    assert Path("code/cleaning.py").absolute() in {version.path for version in experiment.recording.files}
    edit_helper("code/cleaning.py", "SCALE = 2")
    second = load_experiment(overrides).data.corpus
    assert second.sides[1].lengths.sum() > 1.5 * first.sides[1].lengths.sum()
    assert first.directory.exists()  # A running job may still read it.


def test_credentials_outputs_and_large_files_are_never_copied():
    inputs = {"code/small.json": "{}", "code/large.json": "1" * 200_000, "code/words.txt": "a", "secrets.yaml": "a: 1"}
    private = {".netrc": "a", "code/.env": "a", ".config/tool.toml": "a", "wandb/settings": "a"}
    entry = f"""
        import time, torch
        from pathlib import Path

        def run():
            time.sleep(0.02)  # File times have a coarser clock.
            torch.save(torch.ones(1), "output.pt")
            torch.load("output.pt")
            for name in {[*inputs, *private]}:
                Path(name).read_text()
            Path("output.json").write_text("1")
            Path("output.json").read_text()
    """
    write_files(inputs | private | {"code/entry.py": entry})
    files = record_call()
    assert files.keys() == {"entry.py", "small.json", "large.json", "words.txt", "secrets.yaml"}
    assert {name for name, file in files.items() if file.content} == {"entry.py", "small.json"}
    record = source.make_source_record(files.values())
    write_files({"code/large.json": "1" * 200_001, "output.json": "2", ".netrc": "b"})
    assert source.find_changed_files(record, Path("code").resolve()) == ["large.json"]


def test_files_that_settings_name_are_left_to_the_checksums_of_inputs():
    code = write_user_code("""
        from pathlib import Path
        from seqlab.bounds import NotInput

        @dataclass(frozen=True, kw_only=True)
        class Model(Transformer):
            vectors: str = "vectors.txt"
            log: NotInput = "logs"

            def __post_init__(self):
                for name in (self.vectors, f"{self.log}/log.txt", "unnamed.txt"):
                    Path(name).read_text()
    """)
    write_files(dict.fromkeys(["vectors.txt", "logs/log.txt", "unnamed.txt"], "1"))
    files = collect_used_files(Experiment(compose(get_toy_overrides(code, "model._target_=mine.Model"))), Path("run"))
    assert {file.name for file in files if not file.name.startswith("seqlab/")} == {"mine.py", "unnamed.txt"}


@pytest.mark.parametrize(
    "entry",
    [
        "def run():\n    from helper import SCALE",
        "from importlib import import_module\ndef run():\n    import_module('helper')",
        "import runpy\ndef run():\n    runpy.run_path('code/helper.py')",
        "import functools\n@functools.cache\ndef load():\n    import helper\ndef run():\n    load()",
        "VALUE = None\ndef run():\n    global VALUE\n    if not VALUE:\n        from helper import SCALE as VALUE",
        "TABLE = {}\ndef run():\n    if not TABLE:\n        TABLE[1] = open('code/helper.py').close()",
        pytest.param(
            "lazy import helper\ndef run():\n    helper.SCALE",
            marks=pytest.mark.skipif(sys.version_info < (3, 15), reason="no lazy imports"),
        ),
    ],
)
def test_a_file_that_an_earlier_run_loaded_is_recorded_again(entry):
    write_files({"code/entry.py": entry, "code/helper.py": "SCALE = 1\n"})
    assert record_call().keys() == {"entry.py", "helper.py"}
    assert record_call().keys() == {"entry.py", "helper.py"}


@pytest.mark.parametrize("is_already_loaded", [False, True])
@pytest.mark.parametrize("statement", ["import helper as VALUE", "from helper import SCALE as VALUE"])
def test_a_used_module_in_lazy_modules_is_recorded(statement, is_already_loaded):
    entry = f"__lazy_modules__ = ['helper']\n{statement}\ndef run():\n    return VALUE"
    write_files({"code/entry.py": entry, "code/helper.py": "SCALE = 1\n"})
    if is_already_loaded:
        user_code.activate(Path("code").resolve())
        importlib.import_module("helper")
    assert record_call().keys() == {"entry.py", "helper.py"}
    assert record_call().keys() == {"entry.py", "helper.py"}


@pytest.mark.skipif(sys.version_info < (3, 15), reason="no lazy imports")
def test_an_unused_module_in_lazy_modules_is_not_recorded():
    entry = "__lazy_modules__ = ['helper']\nfrom helper import SCALE\ndef run():\n    pass"
    write_files({"code/entry.py": entry, "code/helper.py": "SCALE = 1\n"})
    assert record_call().keys() == {"entry.py"}


def test_a_lazily_imported_module_of_the_template_is_recorded():
    entry = """
        __lazy_modules__ = ["seqlab.layers.convolution"]
        from seqlab.layers.convolution import Convolution

        def run():
            return Convolution
    """
    write_files({"code/entry.py": entry})
    importlib.import_module("seqlab.layers.convolution")
    assert "seqlab/layers/convolution.py" in record_call()


def test_a_module_that_a_library_unpickles_from_is_recorded():
    entry = "import io, torch\ndef run():\n    torch.load(io.BytesIO(PICKLE), weights_only=False)"
    write_files({"code/entry.py": entry, "code/helper.py": "class Value: pass\n"})
    user_code.activate(Path("code").resolve())
    buffer = io.BytesIO()
    torch.save(importlib.import_module("helper").Value(), buffer)
    importlib.import_module("entry").PICKLE = buffer.getvalue()
    assert record_call().keys() == {"entry.py", "helper.py"}


def test_installing_the_hooks_again_does_not_wrap_imports_twice():
    installed_hook = builtins.__import__
    file_usage.install_hooks()
    assert builtins.__import__ is installed_hook


def test_a_module_that_only_an_earlier_run_selected_is_not_recorded(monkeypatch):
    entry = "import importlib, os\ndef run():\n    importlib.import_module(os.environ['SELECTED_MODULE'])"
    write_files({"code/entry.py": entry, "code/first.py": "", "code/second.py": ""})
    for name in ("first", "second"):
        monkeypatch.setenv("SELECTED_MODULE", name)
        assert record_call().keys() == {"entry.py", f"{name}.py"}


def test_a_loaded_helper_that_was_edited_before_the_run_is_an_error():
    write_files({"code/entry.py": "def run():\n    import helper", "code/helper.py": "SCALE = 1\n"})
    record_call()
    edit_helper("code/helper.py")
    with pytest.raises(SeqlabError, match=r"helper\.py was edited after this program loaded it"):
        record_call()


def test_an_edit_during_the_run_records_the_version_that_was_loaded():
    write_files({"code/helper.py": "SCALE = 1\n"})
    code = Path("code").resolve()
    user_code.activate(code)
    recording = Recording()
    with recording.activate():
        importlib.import_module("helper")
    edit_helper("code/helper.py")
    os.utime("code/helper.py", ns=(recording.started_ns + 1,) * 2)  # File times have a coarser clock.
    (file,) = source.collect_recorded_files(recording, [], code, [])
    assert file.content == b"SCALE = 1\n"
    assert source.find_changed_files(source.make_source_record([file]), code) == ["helper.py"]


def test_helpers_that_a_script_imported_before_seqlab_are_recorded():
    write_files({"model.py": "from helper import SCALE as GAIN", "helper.py": "SCALE = 1.5", "plots.py": "DPI = 2.5"})
    script = """
        import model, plots
        from seqlab.utils.provenance import file_usage

        roots = file_usage.get_module_versions("model")
        print(sorted(version.path.name for version in file_usage.collect_dependencies(roots, include_memoized=False)))
    """
    command_line = [sys.executable, "-c", textwrap.dedent(script)]
    assert subprocess.check_output(command_line, text=True) == "['helper.py', 'model.py']\n"


def test_a_library_that_pip_installed_on_pythonpath_is_not_recorded():
    write_files({"site/library/__init__.py": "", "site/helper.py": "", "model.py": "import helper, library"})
    write_files({"site/library-1.0.dist-info/RECORD": "library/__init__.py,,\n../../bin/library,,\n"})
    script = """
        from seqlab.utils.provenance import file_usage
        import model

        roots = file_usage.get_module_versions("model")
        print(sorted(version.path.name for version in file_usage.collect_dependencies(roots, include_memoized=False)))
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(PACKAGE.parent), "site"])}
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True, env=environment)
    assert output == "['helper.py', 'model.py']\n"


def test_a_scoring_result_is_not_reused_after_a_helper_that_it_imported_changed():
    write_files({"code/entry.py": "def run(output):\n    import helper", "code/helper.py": "SCALE = 1\n"})
    code = Path("code").resolve()
    user_code.activate(code)
    directory = Path("evaluations")
    name = provenance.find_current_name(directory, "key", code)
    provenance.record_scoring(importlib.import_module("entry").run, code, directory, RunDirectory(directory / name))
    assert provenance.find_current_name(directory, "key", code) == name
    edit_helper("code/helper.py")
    assert provenance.find_current_name(directory, "key", code) != name
