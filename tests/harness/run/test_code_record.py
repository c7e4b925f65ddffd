"""A run stores the code and the input files that it used, and no secret."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import seqlab
from seqlab import SeqlabError

from helpers import get_toy_overrides, read_file_tree, read_run_json, write_user_code

MODEL_THAT_READS_A_FILE = """
    from pathlib import Path
    from seqlab.bounds import NotInput

    @dataclass(frozen=True, kw_only=True)
    class Model(Transformer):
        vectors: Path
        log: NotInput
        sizes: tuple[int, int] = (1, 2)

        def encoder(self):
            Path(self.log).write_text(self.vectors.read_text())
            return super().encoder()
"""
BASE_CONFIG = {"defaults": ["transformer", "_self_"], "_target_": "mine.Model"}
MODEL_CONFIG = BASE_CONFIG | {"vectors": "vectors.txt", "log": "log.txt"}
SECRET = "hunter2"


def list_copied_file_names():
    return sorted(path.name for path in read_file_tree("run/code"))


@pytest.mark.slow
def test_a_file_that_a_setting_names_counts_as_data():
    overrides = get_toy_overrides(write_user_code(MODEL_THAT_READS_A_FILE, mine=MODEL_CONFIG), model="mine")
    Path("vectors.txt").write_text("1")
    seqlab.train(overrides)
    Path("log.txt").write_text("other")
    run = seqlab.train(overrides)
    Path("vectors.txt").write_text("2")
    with pytest.raises(SeqlabError, match=r"other data \(model\.vectors\)"):
        seqlab.train(overrides)
    assert "model.vectors" in " ".join(run.evaluate()["notes"])


@pytest.mark.slow
def test_a_run_can_be_trained_again_from_its_copy_of_modules_and_configs():
    code = write_user_code(MODEL_THAT_READS_A_FILE, mine={"defaults": ["parent"]}, parent=MODEL_CONFIG, unused={})
    overrides = get_toy_overrides(code, model="mine")
    Path("vectors.txt").write_text("1")
    for name in ("unused.py", "array.py"):  # The standard library has a module `array` too.
        Path("code", name).touch()
    expected = seqlab.train(overrides).result["metrics"]
    shutil.rmtree("code")
    assert list_copied_file_names() == ["mine.py", "mine.yaml", "parent.yaml"]
    assert seqlab.train([*overrides, "code=run/code", "out=again"]).result["metrics"] == expected


def test_modules_that_are_imported_by_name_are_copied():
    code = write_user_code("""
        from importlib import import_module

        @dataclass(frozen=True, kw_only=True)
        class Model(Transformer):
            module: str = "by_setting"

            def encoder(self):
                for name in (self.module, "by_name", f"parts.{self.norm}"):
                    import_module(name)
                return super().encoder()
    """)
    Path("code/parts").mkdir()
    for name in ("by_name.py", "by_setting.py", "parts/pre.py", "unused.py"):
        Path("code", name).touch()
    seqlab.train(get_toy_overrides(code, "model._target_=mine.Model"))
    assert list_copied_file_names() == ["by_name.py", "by_setting.py", "mine.py", "pre.py"]


@pytest.mark.slow
def test_the_diff_has_the_changes_to_the_used_files_and_no_secret(monkeypatch):
    code = write_user_code("Model = Transformer\nimport untracked")
    private_names = [".env", "secrets.yaml", "configs/secrets.yaml", "private.py"]
    for name in private_names:
        Path("code", name).write_text("KEY = 'old'")
    git = ["git", "-C", "code", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "-f", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *arguments], check=True)
    for name in [*private_names, "new_and_private.py"]:
        Path("code", name).write_text(f"KEY = '{SECRET}'")
    write_user_code("Model = Transformer\nimport untracked\nCHANGED = 1", mine=BASE_CONFIG)
    Path("code/untracked.py").write_text("UNTRACKED = 1\n")
    monkeypatch.setenv("SOME_TOKEN", SECRET)
    seqlab.train(get_toy_overrides(code, "wandb.mode=offline", model="mine"))

    git_state = read_run_json("run", "provenance.json")["own_code"]
    assert git_state["commit"] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    for expected in ("+UNTRACKED = 1", "+CHANGED = 1", "mine.yaml"):
        assert expected in git_state["diff"]
    for path, content in read_file_tree("run").items():
        assert SECRET.encode() not in content, path


def test_the_provenance_has_the_library_versions(trained):
    version = read_run_json(trained.path, "provenance.json")["versions"]["torch"]
    assert version.partition("+")[0] == torch.__version__.partition("+")[0]


def test_a_warning_names_an_environment_variable_before_its_value_is_stored(command, monkeypatch):
    monkeypatch.setenv("A_TOKEN", SECRET)
    monkeypatch.setenv("WANDB_PROJECT", "mine")
    status, _, error = command("train", *get_toy_overrides("wandb.group=${oc.env:A_TOKEN}", "model.width=0"))
    assert status == 2
    assert not Path("run").exists()
    assert "wandb.group takes its value from the environment variable A_TOKEN" in error
    assert SECRET not in error
    assert "WANDB_PROJECT" not in error
