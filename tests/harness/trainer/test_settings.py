"""The `trainer` settings: precision, compilation, Lightning's arguments and debugging runs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import seqlab
from seqlab import SeqlabError
from seqlab.harness.trainer.checkpoints import load_checkpoint
from seqlab.training.lightning_internals import is_detecting_anomalies

from helpers import (
    PROBE,
    get_toy_overrides,
    have_same_weights,
    load_experiment,
    load_weights,
    read_file_tree,
    read_history,
    read_run_json,
    write_study,
    write_user_code,
)

pytestmark = pytest.mark.slow

MAX_GRADIENT_NORM = 0.01


def train_for_first_gradient(directory, *overrides):
    """Train in `directory`/run, and return the first update's clipped gradient as one vector."""
    gradient_path = directory / "gradient.pt"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROBE_GRADIENT", str(gradient_path))
        clipping = f"trainer.gradient_clip_val={MAX_GRADIENT_NORM}"
        seqlab.train(get_toy_overrides(*PROBE, clipping, "trainer.max_steps=2", *overrides, out=directory / "run"))
    return torch.cat([gradient.flatten() for gradient in torch.load(gradient_path).values()])


@pytest.fixture(scope="module")
def float32_gradient(isolated, tmp_path_factory):
    return train_for_first_gradient(tmp_path_factory.mktemp("float32"))


@pytest.mark.parametrize("optim", ["muon", "adamw"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_approximates_the_clipped_float32_gradient(precision, optim, float32_gradient, tmp_path):
    gradient = train_for_first_gradient(tmp_path, f"optim={optim}", f"trainer.precision={precision}")
    assert read_run_json("run")["precision"] == precision
    assert gradient.norm() == pytest.approx(MAX_GRADIENT_NORM, rel=1e-3)
    assert 1e-5 < (gradient - float32_gradient).norm() / MAX_GRADIENT_NORM < 0.1
    has_loss_scale = "scale" in load_checkpoint(Path("run/checkpoints/last.ckpt")).get("MixedPrecision", {})
    assert has_loss_scale == (precision == "16-mixed")


def test_recurrent_models_train_on_a_processor_with_only_avx2():
    script = (
        "import seqlab, sys\n"
        "for precision in ('auto', 'bf16-mixed'):\n"
        "  for model in ('seq2seq', 'bahdanau'):\n"
        "    overrides = [f'trainer.precision={precision}', f'model={model}', f'out={model}{precision}']\n"
        "    print(seqlab.train(sys.argv[1:] + overrides).result['precision'])"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, *get_toy_overrides("model.cell=lstm", "trainer.max_steps=2", model="seq2seq")],
        env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"},
        capture_output=True,
        text=True,
    )
    assert process.stdout.split() == ["32-true", "32-true", "bf16-mixed", "bf16-mixed"], process.stderr


def test_tf32_is_off_during_scoring_and_on_again_in_training():
    code = write_user_code("""
        class Task(Translation):
            def output_loss(self, states, targets):
                for backend in ("conv", "rnn"):
                    assert torch._C._get_fp32_precision_getter("cuda", backend) == ("tf32" if self.training else "ieee")
                return super().output_loss(states, targets)
    """)
    run = seqlab.train(get_toy_overrides(code, "task._target_=mine.Task", "trainer.val_check_interval=3"))
    assert run.result["steps"] == 6


def test_compilation_traces_the_blocks_and_gives_the_same_weights(monkeypatch):
    graphs = []
    torch_compile = torch.compile

    def record_graph(graph, inputs):  # The default backend would take a minute.
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: torch_compile(function, backend=record_graph, **options)
    )
    seqlab.train(get_toy_overrides("model.dropout=0.0", "trainer.compile=true", out="compiled"))
    seqlab.train(get_toy_overrides("model.dropout=0.0", out="eager"))
    assert 2 <= len(graphs) <= 8
    assert_close(load_weights("compiled"), load_weights("eager"))


def test_running_out_of_memory_names_the_batch_setting(monkeypatch):
    monkeypatch.setenv("PROBE_MEMORY", "2 now")
    with pytest.raises(SeqlabError, match=r"Lower data\.batch_tokens \(now 200\)"):
        seqlab.train(get_toy_overrides(*PROBE))
    monkeypatch.delenv("PROBE_MEMORY")
    assert seqlab.train(get_toy_overrides(*PROBE, "data.batch_tokens=100")).result["status"] == "finished"


# Lightning's arguments


def test_detect_anomaly_reaches_the_trainer():
    overrides = get_toy_overrides("trainer.detect_anomaly=true", "trainer.max_steps=1")
    assert is_detecting_anomalies(load_experiment(overrides).trainer_settings.build_trainer([]))
    assert seqlab.train(overrides).result["status"] == "finished"


def test_gradient_clip_algorithm_changes_the_weights_and_is_recorded():
    overrides = ["trainer.gradient_clip_val=0.001", "trainer.max_steps=2"]
    seqlab.train(get_toy_overrides(*overrides, out="norm"))
    seqlab.train(get_toy_overrides(*overrides, "+trainer.gradient_clip_algorithm=value", out="value"))
    assert not have_same_weights("norm", "value")
    assert "trainer.gradient_clip_algorithm" in read_run_json("value", "provenance.json")["settings"]


def test_limit_val_batches_marks_the_validation_score_and_does_not_limit_the_test():
    overrides = ["data.scored_pairs=700", "search.max_length=2", "trainer.max_steps=1", "trainer.limit_val_batches=1"]
    run = seqlab.train(get_toy_overrides(*overrides))
    assert run.result["counts"]["val"] < 700
    assert run.result["counts"]["test"] == 700
    assert "limit_val_batches left" in " ".join(run.result["notes"])
    full_evaluation = run.evaluate(split="val")
    assert full_evaluation["counts"]["val"] == 700
    assert full_evaluation["data_digests"]["val"] != run.result["data_digests"]["val"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer.gradient_clip_val=0", "+trainer.gradient_clip_algorithm=value"], "no effect"),
        (["+trainer.logger=false"], "+loggers.NAME._target_"),
        (["+trainer.gradient_clip_algorithm=nothing"], "Lightning rejects"),
        (["trainer.num_sanity_val_steps=1"], "write +trainer.num_sanity_val_steps"),
        (["trainer.max_time=soon"], "trainer.max_time='soon' is not valid"),
    ],
)
def test_an_invalid_trainer_argument_is_explained_and_leaves_no_directory(command, overrides, message):
    status, _, error = command("train", *get_toy_overrides(*overrides))
    assert status == 2
    assert message in error
    assert not Path("run").exists()


# Debugging runs


@pytest.mark.parametrize(
    "override", ["trainer.fast_dev_run=true", "+trainer.overfit_batches=1", "+trainer.limit_test_batches=1"]
)
def test_a_debugging_run_is_never_used_as_a_result(command, trained, override):
    shutil.copytree(trained.path, "run")
    expected_files = read_file_tree("run")
    for _ in range(2):  # The second run starts from the beginning again.
        overrides = get_toy_overrides(override, "trainer.accumulate_grad_batches=2", "trainer.max_steps=2")
        status, output, progress = command("train", *overrides)
        result = json.loads(output)
        assert status == 0
        assert result["run"] == "run.debug"
        assert result["status"] == "debug"
        assert result["metrics"] == {}
        assert "val/loss" in progress
    assert read_file_tree("run") == expected_files
    assert not list(Path("run.debug").rglob("*.ckpt"))
    for arguments in (
        ["evaluate", "run.debug"],
        ["extend", "run.debug", "--steps", 9],
        ["study", write_study(get_toy_overrides(override))],
    ):
        status, _, error = command(*arguments)
        assert status == 2
        assert "debugging run" in error


def test_overfit_batches_repeats_one_batch():
    overrides = ["trainer.max_steps=60", "optim.lr=0.03", "model.width=32", "model.dropout=0.0"]
    seqlab.train(get_toy_overrides("trainer.overfit_batches=1", *overrides))
    last_row = read_history("run.debug")[-1]
    assert last_row["train/loss"] < 1
    assert last_row["val/loss"] > 1
