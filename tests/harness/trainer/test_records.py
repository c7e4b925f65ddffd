"""The notes and optimiser shares in a run's result."""

import torch
from torch import nn

import seqlab
from seqlab.harness.trainer.records import compute_optimizer_shares, find_modules_training_in_eval_mode

from helpers import (
    generate_toy_pairs,
    get_labelled_overrides,
    get_parallel_overrides,
    get_toy_overrides,
    write_labelled,
    write_tsv,
    write_user_code,
)

USER_TASK = "task._target_=mine.Task"


def test_only_modules_that_learn_are_reported_in_eval_mode():
    network = nn.ModuleDict(
        {
            "pretrained": nn.Sequential(nn.Linear(2, 2), nn.Dropout()).eval(),
            "head": nn.Sequential(nn.Linear(2, 2), nn.Dropout().eval(), nn.ReLU().eval()),
            "frozen": nn.Sequential(nn.Linear(2, 2), nn.Dropout()).eval().requires_grad_(False),
            "teacher": nn.Sequential(nn.Linear(2, 2), nn.Dropout()).eval(),
        }
    )
    with torch.no_grad():
        targets = network["teacher"](torch.ones(2))
    (network["head"](network["frozen"](network["pretrained"](torch.ones(2)))) - targets).sum().backward()
    assert find_modules_training_in_eval_mode(network, "task") == ["task.pretrained", "task.head.1"]


def test_parameters_outside_the_optimizer_and_a_decoder_without_a_cache_are_noted():
    code = write_user_code("""
        class Uncached(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.mix = nn.Linear(width, width)
            def forward(self, y, layout, memory, cache):
                return self.mix(layout.unpad(layout.pad(y).cumsum(dim=1)))

        class Task(Translation):
            def __init__(self, **settings):
                super().__init__(**settings)
                self.decoder = Uncached(16)
            def configure_optimizers(self):
                return torch.optim.SGD(self.embeddings.parameters(), self.optimization.lr)
    """)
    run = seqlab.train(get_toy_overrides(code, USER_TASK))
    notes = " ".join(run.result["notes"])
    assert "in no optimiser group: decoder.mix.weight, decoder.mix.bias." in notes
    assert "search runs without a cache" in notes
    assert any("without a cache" in note for note in run.evaluate()["notes"])
    assert run.result["optimizer_shares"] == {"SGD": run.task.output_weight.numel() / run.result["parameters"]}


def test_frozen_parameters_are_excluded_from_the_optimizer_shares():
    network = nn.Sequential(nn.Linear(3, 1), nn.Linear(1, 6), nn.Linear(6, 9).requires_grad_(False))
    optimizer = torch.optim.SGD([*network[0].parameters(), *network[2].parameters()])
    assert compute_optimizer_shares(network, optimizer) == {"SGD": 4 / 16}


def test_a_teacher_that_was_trained_on_the_test_items_is_noted():
    pairs = list(dict(generate_toy_pairs(100)).items())
    write_tsv("teacher.tsv", pairs[:72])
    write_tsv("train.tsv", pairs[:60])
    write_tsv("val.tsv", pairs[60:65])
    write_tsv("test.tsv", pairs[65:75])
    overrides = ["data.val=val.tsv", "data.test=test.tsv", "trainer.max_steps=1"]
    seqlab.train(get_parallel_overrides(*overrides, "data.train=teacher.tsv", out="teacher"))
    code = write_user_code("""
        class Task(Translation):
            def __init__(self, teacher_run: str, **settings):
                super().__init__(**settings)
    """)
    overrides += ["data.train=train.tsv", code, USER_TASK, "+task.teacher_run=teacher"]
    result = seqlab.train(get_parallel_overrides(*overrides)).result
    assert result["overlap"]["test"] == {}
    assert "7 of 10 test items are training data of task.teacher_run." in result["notes"]


def test_initial_weights_from_other_model_settings_are_noted(trained):
    overrides = get_toy_overrides(f"init={trained.path}", "model.width=32", "model.heads=4", "model.dropout=0.3")
    notes = seqlab.train([override for override in overrides if "vocab_size" not in override]).result["notes"]
    (note,) = (note for note in notes if "other model settings" in note)
    assert "heads" in note
    assert "dropout" not in note


def test_data_notes_accompany_the_scores_of_their_split():
    write_labelled()
    notes = seqlab.train(get_labelled_overrides("data.max_length=3")).result["notes"]
    assert sorted(note.partition(":")[0] for note in notes if "reach data.max_length=3" in note) == ["test", "val"]
