"""Running a study: failed runs, added runs, stale runs and tuning."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import seqlab
from seqlab.harness.study.records import StudyRecord

from helpers import (
    PROBE,
    generate_toy_pairs,
    get_parallel_overrides,
    get_toy_overrides,
    list_run_directories,
    read_file_tree,
    read_run_json,
    read_wandb_records,
    write_study,
    write_tsv,
)

pytestmark = pytest.mark.slow

DATA_FILES = ["data.train=a.tsv", "data.test=t.tsv"]


@pytest.fixture(scope="module")
def repaired_study(enter_project):
    """A study on two ranks, whose seed 1 fails in the first attempt and succeeds in the second."""
    with enter_project() as run_seqlab:
        base = get_toy_overrides(*PROBE, "trainer.devices=2", "wandb.mode=offline")
        write_study(base, axes={"optim.lr": [0.02]}, seeds=[0, 1])
        study = SimpleNamespace(directory=Path("runs/s").absolute())
        Path(".crash-0.02").write_text("1")
        study.first_output = run_seqlab("study", "s.yaml", expected_status=1).stdout
        study.first_statuses = list(seqlab.results("runs/s").status)
        study.runs = list(map(Path.absolute, list_run_directories()))
        study.first_files = read_file_tree(study.runs[0])
        Path(".crash-0.02").unlink()
        run_seqlab("study", "s.yaml")
        return study


def test_a_failed_run_is_counted_in_the_report(repaired_study):
    assert "1 of 2 (1 failed)" in repaired_study.first_output
    assert repaired_study.first_statuses == ["finished", "failed"]


def test_the_error_is_in_the_log_of_the_failed_run_only(repaired_study):
    finished_log, failed_log = sorted(repaired_study.directory.glob("logs/*.log"))
    assert "ZeroDivisionError" in failed_log.read_text()
    assert "ZeroDivisionError" not in finished_log.read_text()


def test_only_the_failed_run_is_repeated(repaired_study):
    assert list(seqlab.results(repaired_study.directory).status) == ["finished", "finished"]
    assert read_file_tree(repaired_study.runs[0]) == repaired_study.first_files


def test_each_run_is_a_wandb_run_in_the_group_of_the_study(repaired_study):
    run_ids = set()
    for directory in repaired_study.runs:
        wandb_run = next(record["run"] for record in read_wandb_records(directory) if record["type"] == "run")
        run_ids.add(wandb_run["run_id"])
        assert wandb_run["run_group"] == "s"
        assert wandb_run["config"]["update"]["axes"]["optim_lr"] == 0.02
    assert len(run_ids) == 2


def test_the_summary_is_logged_to_wandb(repaired_study):
    records = json.dumps(read_wandb_records(repaired_study.directory))
    assert '"run_group": "s"' in records
    assert "figures/seeds" in records
    assert "summary.table.json" in records


@pytest.fixture(scope="module")
def finished_project(enter_project):
    """A directory with data files and a finished study of one run. It has been moved since the run."""
    with enter_project() as run_seqlab:
        write_tsv("a.tsv", generate_toy_pairs(60))
        write_tsv("t.tsv", generate_toy_pairs(9, seed=1))
        write_study(get_parallel_overrides(*DATA_FILES), axes={"model.norm": ["pre"]})
        run_seqlab("study", "s.yaml")
        directory = Path.cwd()
    return directory.rename(directory.with_name(f"{directory.name}-moved"))


@pytest.fixture
def finished_run(finished_project):
    """Copy `finished_project` to the working directory, and return the directory of its run."""
    shutil.copytree(finished_project, ".", dirs_exist_ok=True)
    (run_directory,) = list_run_directories()
    return run_directory


def test_a_run_of_a_study_has_the_result_of_a_standalone_run(finished_run):
    run = seqlab.train(get_parallel_overrides(*DATA_FILES))
    assert run.result["metrics"] == read_run_json(finished_run)["metrics"]


def test_a_moved_project_keeps_its_runs(finished_run, command):
    _, output, _ = command("study", "s.yaml", "--dry-run")
    assert "1 done, 0 to do" in output


def test_a_dry_run_lists_the_missing_runs_and_starts_none(finished_run, command):
    _, output, _ = command("study", "s.yaml", "axes.model.norm=[post,pre]", "seeds=[0,1]", "--dry-run")
    for expected in ("model.norm=post", "seed 0: finished", "seed 1: pending", "1 done, 3 to do"):
        assert expected in output
    assert f"{read_run_json(finished_run)['parameters']:,}" in output
    assert list_run_directories() == [finished_run]


def test_adding_an_axis_value_trains_only_the_new_run(finished_run, command):
    original_files = read_file_tree(finished_run)
    status, _, error = command("study", "s.yaml", "axes.model.norm=[post,pre]")
    assert status == 0, error
    assert len(list_run_directories()) == 2
    assert read_file_tree(finished_run) == original_files


@pytest.mark.parametrize("override", ["metric=train_seconds", "table=[test/bleu,train_seconds]"])
def test_a_speed_setting_makes_a_run_stale_if_the_study_reports_its_time(finished_run, command, override):
    status, _, error = command("study", "s.yaml", override, "trainer.activation_checkpointing=true")
    assert status == 2
    assert "activation_checkpointing: False -> True" in error


def test_a_study_record_reads_the_thread_count_of_a_run(finished_run):
    (run,) = StudyRecord.read(Path("runs/s")).variants[0].runs
    (thread_count,) = run.thread_counts
    assert thread_count >= 1


@pytest.fixture
def stale_run(finished_run):
    write_tsv("a.tsv", generate_toy_pairs(70))
    return finished_run


def test_a_stale_run_stops_the_study_by_default(stale_run, command):
    status, _, error = command("study", "s.yaml", "seeds=[0,1]")
    assert status == 2
    for expected in ("train.tsv", "--stale rerun", "--stale keep"):
        assert expected in error
    assert list_run_directories() == [stale_run]


def test_stale_keep_marks_the_run_and_trains_only_the_added_seed(stale_run, command):
    original_files = read_file_tree(stale_run)
    status, _, error = command("study", "s.yaml", "seeds=[0,1]", "--stale", "keep")
    assert status == 0, error
    assert read_file_tree(stale_run) == original_files
    assert list(seqlab.results("runs/s").stale.notna()) == [True, False]
    for file_name, mark in [("report.md", "†"), ("report.html", "†"), ("table.tex", r"\dagger")]:
        assert mark in Path("runs/s", file_name).read_text()


def test_stale_rerun_archives_the_run_and_trains_it_again(stale_run, command):
    old_result = read_run_json(stale_run)
    status, _, error = command("study", "s.yaml", "--stale", "rerun")
    assert status == 0, error
    assert read_run_json(f"{stale_run}.stale1") == old_result
    assert read_run_json(stale_run)["metrics"] != old_result["metrics"]
    assert "†" not in Path("runs/s/report.md").read_text()


@pytest.fixture(scope="module")
def tuned_study(enter_project):
    """A study with a grid of three rates, whose last diverges. It is then run again without the last."""
    with enter_project() as run_seqlab:
        grid = {"optim.lr": ["1e-5", "3e-2", "1e30"], "optim.weight_decay": [0.0]}
        write_study(get_toy_overrides("optim=adamw"), tune=grid, tune_steps=4, metric="test/loss")
        run_seqlab("study", "s.yaml", "--jobs", 2)
        study = SimpleNamespace(directory=Path("runs/s").absolute(), report=Path("runs/s/report.md").read_text())
        study.tuning_results = list(map(read_run_json, Path("runs/s/runs").glob("*-tune")))
        study.narrowed_output = run_seqlab("study", "s.yaml", "tune.optim.lr=[1e-5,3e-2]").stdout
        return study


def test_tuning_runs_do_not_score_the_test_set(tuned_study):
    assert len(tuned_study.tuning_results) == 3
    for result in tuned_study.tuning_results:
        assert not any(name.startswith("test") for name in result["metrics"])


def test_the_seeds_use_the_best_candidate(tuned_study):
    assert list(seqlab.results(tuned_study.directory)["optim.lr"]) == [0.03]


def test_tune_steps_shortens_only_the_tuning_runs(tuned_study):
    assert [result["steps"] for result in tuned_study.tuning_results if result["status"] == "finished"] == [4, 4]
    assert list(seqlab.results(tuned_study.directory)["steps"]) == [6]


@pytest.mark.parametrize("expected", ["optim.lr=3e-2", "diverged", "4 updates"])
def test_the_report_describes_the_tuning(tuned_study, expected):
    assert expected in tuned_study.report


def test_the_report_warns_only_of_a_best_candidate_at_the_edge_of_the_grid(tuned_study):
    assert "edge" not in tuned_study.report
    assert "optim.lr=3e-2 lies at the edge of its grid" in tuned_study.narrowed_output


def test_a_narrowed_grid_reuses_the_runs(tuned_study):
    assert len(list(tuned_study.directory.glob("runs/*"))) == 4
