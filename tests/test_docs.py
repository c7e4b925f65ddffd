"""The commands and code in the README and the guides run as they are printed, only smaller."""

import importlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import pandas as pd
import pytest
import torch

import seqlab
from seqlab.harness import processes

from helpers import (
    generate_toy_pairs,
    load_weights,
    read_history,
    read_run_json,
    skip_if_deleted,
    use_example,
    write_tsv,
)

skip_if_deleted("translation")
pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
TASKS = ("translation", "forecasting", "classification", "language")
TINY = "model.width=16 model.layers=1 "
BRIEF = TINY + "trainer.max_steps=4 trainer.accelerator=cpu wandb.mode=disabled "
TEXT = "search.max_length=6 search.beam=2 data.batch_tokens=200 "
TOY = TEXT + "data=toy data.train_pairs=200 data.scored_pairs=12 "


def iterate_commands(page):
    """Write each block that begins with a file's name, and yield each command."""
    for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page):
        file_comment = re.match(r"(?:# @package.*\n)?[#%] (\S+\.(py|yaml|tex))\n", block)
        if file_comment:
            path = Path(file_comment[1])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block)
        elif language == "bash":
            lines = block.replace("\\\n", "").splitlines()
            yield from filter(None, (shlex.split(line, comments=True) for line in lines))


def run_python(page, overrides, monkeypatch):
    """Run each block of Python that is not a file, as a notebook would, with further `overrides`."""
    for name in ("build", "train"):
        monkeypatch.setattr(
            seqlab, name, partial(lambda call, arguments: call([*arguments, *overrides.split()]), vars(seqlab)[name])
        )
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    for block in re.findall(r"(?ms)^```python\n(?!# \S+\.py\n)(.*?)^```", (ROOT / page).read_text()):
        exec(block, vars(notebook))
    return notebook


def add_size_overrides(words, sizes):
    """Append the overrides in `sizes` of the first prefix with which the command's arguments start."""
    for prefix, overrides in sizes.items():
        if " ".join(words[1:]).startswith(prefix):
            return words + overrides.split()
    return words


def is_setup_command(words):
    """Set-up commands need the network, so they are skipped. A `make` target is checked with a dry run."""
    if words[0] == "make":
        subprocess.run([*words, "--dry-run", "-C", ROOT], check=True, capture_output=True)
    return words[0] in ("make", "source")


@pytest.fixture
def run_page(command, monkeypatch):
    def run(page, sizes):
        outputs = []
        for words in iterate_commands((ROOT / page).read_text()):
            if words[0] == "echo":
                monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{words[1]}\n".encode())))
                words = words[3:]
            if not is_setup_command(words):
                assert words[0] == "seqlab"
                status, output, errors = command(*add_size_overrides(words, sizes)[1:])
                assert status == 0, (words, output, errors)
                outputs.append(output)
        return outputs

    return run


def test_the_commands_and_code_of_the_readme_run(run_page, monkeypatch):
    skip_if_deleted("forecasting")
    write_tsv("pairs.tsv", generate_toy_pairs(60))
    days = pd.date_range("2024-01-01", periods=400)
    pd.DataFrame({"day": days, "sales": days.day_of_week + days.day / 9}).to_csv("sales.csv", index=False)
    sizes = {"train data=parallel": BRIEF + TEXT, "train code": BRIEF + TOY, "train": BRIEF, "check": TINY}
    assert all(run_page("README.md", sizes | {"study": BRIEF + TOY + "seeds=[0]"}))
    assert Path("future.png").exists()
    assert "train/z" in read_history("runs/idea")[-1]
    assert list(seqlab.results("runs/ideas").status) == ["finished"] * 2
    assert "test/bleu" in run_python("README.md", TOY, monkeypatch).trainer.callback_metrics


def test_the_commands_and_code_of_the_lightning_page_run(run_page, monkeypatch):
    run_page("docs/lightning.md", {"train": BRIEF + TOY})
    assert "val/bleu" in next(Path("runs/watched/loggers/csv").rglob("metrics.csv")).read_text()
    assert read_run_json("runs/mine.debug")["status"] == "debug"
    assert sum(map(len, run_python("docs/lightning.md", TOY, monkeypatch).batches)) == 12


def test_every_recipe_takes_effect(run_page, monkeypatch):
    small = "model.width=16 model.ff_width=16 model.layers=2 trainer.max_steps=4 trainer.accelerator=cpu wandb.mode=disabled "
    small += TOY + "data.vocab_size=400 trainer.precision=32-true"
    run_directories = [Path(json.loads(output)["run"]) for output in run_page("docs/recipes.md", {"train": small})]
    baseline = Path("runs/teacher")
    run_directories.remove(baseline)
    names = re.findall(r"# ideas/(\w+)\.py", (ROOT / "docs/recipes.md").read_text())
    runs = dict(zip(names, run_directories, strict=True))

    # The slow one.
    monkeypatch.setattr(
        "seqlab.harness.checks.encoder_decoder.EncoderDecoderContracts.check_learning", lambda self: None
    )
    for target in re.findall(r"model\._target_=\S+", (ROOT / "docs/recipes.md").read_text()):
        assert [str(result) for result in seqlab.check(["code=ideas", target, *TINY.split()]) if result.fault] == []

    table = "embeddings.0.weight"
    same_as_baseline = [
        name for name, run in runs.items() if torch.equal(load_weights(run)[table], load_weights(baseline)[table])
    ]
    assert same_as_baseline == ["exact", "no_repeats", "watch"]
    for name, logged in {
        "penalty": "train/size",
        "exact": "val/exact",
        "distil": "train/distillation",
        "watch": "train/embedding_norm",
    }.items():
        assert logged in read_history(runs[name])[-1]
    assert len({(run / "predictions/test.txt").read_text() for run in (baseline, runs["no_repeats"])}) == 2
    assert read_history(runs["sgd"])[-1]["train/lr"] == pytest.approx(0.05)
    assert load_weights(runs["distil"]).keys() == load_weights(baseline).keys()
    assert "task.teacher_run" in read_run_json(runs["distil"], "provenance.json")["inputs"]
    assert len(seqlab.load(runs["letters"], code="ideas").task.tokenizer.encode(["Hund"])[0]) == 6


def test_the_public_names_exist():
    rows = re.findall(r"(?m)^\| `(seqlab[\w.]*)` \| (.*) \|$", (ROOT / "docs/extending.md").read_text())
    assert len(rows) > 10
    for module, names in rows:
        assert set(re.findall(r"\w+", names)) <= set(vars(importlib.import_module(module)))


def test_an_architecture_a_data_set_and_a_task_are_each_one_file_and_one_yaml(run_page, monkeypatch):
    sizes = {"check": TINY, "train": BRIEF + TEXT, "study": "seeds=[0,1] trainer.max_steps=40 wandb.mode=disabled"}
    checked, _, translated, reported = run_page("docs/extending.md", sizes)
    assert checked.count("ok ") == 22
    assert translated.count("\n") == 1
    assert "test/error" in reported
    assert "Lower is better" in Path("runs/ideas/report.md").read_text()
    row = seqlab.results("runs/ideas").iloc[-1]
    assert row["test/error"] < 2  # The sums are near 4.
    run = seqlab.load(f"runs/ideas/{row.run}", code="ideas")
    assert run.evaluate()["metrics"]["test/error"] == pytest.approx(row["test/error"])
    assert run.evaluate(["data.length=30"])["metrics"]["test/error"] > 4

    Path("ideas/mixer.py").rename("ideas/undecorated.py")
    Path("ideas/undecorated.py").write_text(re.sub("@dataclass.*\n", "", Path("ideas/undecorated.py").read_text()))
    with pytest.raises(seqlab.SeqlabError, match="once Mixer has a @dataclass line"):
        seqlab.check(["code=ideas", "model=mixer", "model._target_=undecorated.Mixer"])
    monkeypatch.setattr("adding.Regression.metrics", {"error": "min", "loss": "lower"})
    with pytest.raises(seqlab.SeqlabError, match='to "higher" or "lower"'):
        seqlab.train(["code=ideas", "data=adding"])

    assert run_python("docs/extending.md", BRIEF + TOY, monkeypatch).run.result["status"] == "finished"


def test_the_guide_from_a_renamed_fork_to_a_table(monkeypatch):
    use_example("speech")
    for task in TASKS:
        skip_if_deleted(task)
    for part in ("src", "configs", "examples", "experiments", "scripts", "tests"):
        shutil.copytree(ROOT / part, part, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", ".")
    for setting in ("NAME", "EMAIL"):
        monkeypatch.setenv(f"GIT_AUTHOR_{setting}", "test")
        monkeypatch.setenv(f"GIT_COMMITTER_{setting}", "test")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    subprocess.run("git init -q && git add . && git commit -qm Start", shell=True, check=True)
    assert subprocess.run([sys.executable, "scripts/rename.py", "forecast"]).returncode == 1
    processes.start_fork_server()  # Or the fork would start the process that later tests' runs come from.
    monkeypatch.syspath_prepend(Path("src").resolve())
    sizes = {"check": TINY, "study": BRIEF + TOY + "seeds=[0]"}
    for words in iterate_commands((ROOT / "docs/new_paper.md").read_text().replace("mypaper", "myfork")):
        if words[0] == "myfork":
            monkeypatch.setattr(sys, "argv", add_size_overrides(words, sizes))
            with pytest.raises(SystemExit, match=r"^0$"):
                importlib.import_module("myfork.harness.cli").main()
        elif not is_setup_command(words):
            quoted = (word if "{" in word else shlex.quote(word) for word in words[1:])  # The shell expands braces.
            subprocess.run(
                ["bash", "-c", " ".join([sys.executable if words[0] == "python3" else words[0], *quoted])], check=True
            )
    del sys.modules["distance_penalty"]  # The fork imported it, and a later test may import the original.
    assert not [path for path in Path("src").rglob("*.py") if "seqlab" in path.read_text().lower()]
    assert [path.parent.name for path in Path("src").rglob("task.py")] == ["translation"]
    assert r"distance\_penalty &" in Path("paper/results/table.tex").read_text()
    assert not list(Path("paper").rglob("*.ckpt"))
    if shutil.which("pdflatex"):
        subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper"], cwd="paper", check=True)


def test_the_examples_import_only_public_names():
    use_example("speech")
    rows = re.findall(r"(?m)^\| `(seqlab[\w.]*)` \| (.*) \|$", (ROOT / "docs/extending.md").read_text())
    public = {f"{module}.{name}" for module, names in rows for name in re.findall(r"\w+", names)}
    configs = "".join(path.read_text() for path in ROOT.glob("configs/*/*.yaml"))
    lines = re.findall(r"(?m)^from (seqlab\S*) import (.*)", "".join(map(Path.read_text, ROOT.glob("examples/*/*.py"))))
    used = {f"{module}.{name}" for module, names in lines for name in names.split(", ")}
    assert len(used) > 20
    assert used - public - set(re.findall(r"_target_: (\S+)", configs)) == set()


def test_links_between_pages_resolve():
    use_example("speech")
    for task in TASKS:
        skip_if_deleted(task)
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("ex*/**/README.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], page
