"""CUDA graphs, as far as a simulation on a CPU can show them. test_graphs_on_gpu.py has the rest."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning import Callback
from torch.testing import assert_close

import seqlab
from seqlab import SeqlabError
from seqlab.fast import training_step
from seqlab.fast.graphs import NotCapturable, check_no_host_sync
from seqlab.harness import processes
from seqlab.harness.checks.check import generate_contracts
from seqlab.harness.checks.results import run_check
from seqlab.harness.config.compose import compose
from seqlab.harness.run.experiment import Experiment
from seqlab.search import BeamSearch
from seqlab.training.cuda_graphs import CudaGraphs

from graph_simulator import WORKLOADS, PaddingOnly, fit_on_two_ranks, fit_weights, train_until_validation, write_inputs
from helpers import (
    ARCHITECTURES,
    generate_english,
    get_model_overrides,
    get_text_overrides,
    get_toy_overrides,
    have_same_weights,
    load_weights,
    read_history,
    remove_trainer_overrides,
    wait_for_exit_status,
    write_text,
    write_user_code,
)

GRAPHS_ON = "trainer.cuda_graphs=true"
TASK = "task._target_=mine.Task"
DETERMINISTIC = ["model.dropout=0.0", "optim=adamw", "optim.eps=1e-3"]  # A tiny epsilon would magnify rounding errors.


@pytest.mark.parametrize(
    "host_work",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: 1 if x[0] > 0 else 2,
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.nonzero(),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: x * torch.tensor([1.0, 2.0, 3.0]),
        lambda x: x.to("meta"),
        lambda x: torch.ones(3, device="meta") * torch.rand(()),
        lambda x: F.one_hot(x.long()),
        lambda x: torch.nn.utils.rnn.pack_padded_sequence(x[:, None], x[2:].long()),
        lambda x: x * random.random(),
        lambda x: x * np.random.rand(),
    ],
)
def test_work_on_the_host_is_not_capturable(host_work):
    with pytest.raises(NotCapturable, match=r"test_graphs\.py, line|NumPy"):
        check_no_host_sync(partial(host_work, torch.arange(3.0)))


def test_work_on_the_device_is_capturable():
    x = torch.arange(3.0)
    outputs = []

    def compute():
        outputs.extend([x[x.long()], F.one_hot(x.long(), 4), F.dropout(x), x.where(x > 0, 0), len(x)])

    check_no_host_sync(compute)
    assert len(outputs) == 5


# One workload for each kind of batch and of layer. test_graphs_on_gpu.py runs them all.
SIMULATED_WORKLOADS = ["seq2seq", "convs2s", "hard", "window", "linear", "bert", "labelled", "images", "series"]


@pytest.mark.slow
@pytest.mark.parametrize("workload", SIMULATED_WORKLOADS)
def test_replays_equal_eager_steps_with_dropout_and_running_statistics(workload, simulated_graphs, capfd):
    write_inputs(workload)
    replayed = fit_weights(WORKLOADS[workload](), CudaGraphs())
    assert "CUDA graphs" not in capfd.readouterr().err
    assert simulated_graphs.replays >= 5
    assert_close(replayed, fit_weights(WORKLOADS[workload](), PaddingOnly()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.slow
def test_a_run_with_graphs_has_the_history_and_weights_of_an_eager_one(precision, simulated_graphs):
    code = write_user_code("""
        class Task(Translation):
            def output_loss(self, states, targets):
                return super().output_loss(states, targets).plus("size", states.square().mean(dim=1), weight=0.1)
    """)
    overrides = [code, TASK, *DETERMINISTIC, "trainer.accumulate_grad_batches=3", f"trainer.precision={precision}"]
    seqlab.train(get_toy_overrides(*overrides, out="eager"))
    seqlab.train(get_toy_overrides(*overrides, GRAPHS_ON))
    assert simulated_graphs.captures < 18 < simulated_graphs.replays
    tolerance = 1e-5 if precision == "32-true" else 2e-3
    assert_close(load_weights("run"), load_weights("eager"), atol=tolerance, rtol=0)
    actual_row = read_history("run")[-1]
    for name, expected in read_history("eager")[-1].items():
        if name.startswith("train/"):
            assert actual_row[name] == pytest.approx(expected, rel=10 * tolerance), name


@pytest.mark.slow
def test_a_run_with_graphs_resumes_exactly(simulated_graphs):
    overrides = [
        GRAPHS_ON,
        "trainer.accumulate_grad_batches=2",
        "trainer.val_check_interval=2",
        "trainer.average_decay=0.5",
    ]
    seqlab.train(get_toy_overrides(*overrides, out="uninterrupted"))
    with pytest.raises(SystemExit):
        train_until_validation(get_toy_overrides(*overrides))
    seqlab.train(get_toy_overrides(*overrides))
    assert have_same_weights("run", "uninterrupted")
    assert read_history("run") == read_history("uninterrupted")


@pytest.mark.slow
def test_two_ranks_average_their_replayed_gradients():
    overrides = remove_trainer_overrides(get_toy_overrides(*DETERMINISTIC))
    assert wait_for_exit_status(processes.start_process(partial(fit_on_two_ranks, overrides, 4), 1, {}, 9)) == 0
    rank0_weights, replay_count = torch.load("rank0.pt")
    rank1_weights, _ = torch.load("rank1.pt")
    assert replay_count >= 8
    assert_close(rank0_weights, rank1_weights, atol=0, rtol=0)
    assert_close(rank0_weights, fit_weights(overrides, steps=4, accumulate_grad_batches=4), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("states = states * (1 + self.global_step)", "the loss uses `self.global_step`"),
        ("self.log('x', states.mean())", "the loss uses `self.log`"),
        ("states = states / states.abs().max().item()", "with `item` in mine.py, line"),
        ("self.calls += 1; states = states / self.calls", "`calls` changes"),
        ("states = states + self.closure(states)", "references a weight"),
        ("states = states - states.mean(dim=0)", "padding sequences would change the loss"),
    ],
)
@pytest.mark.slow
def test_a_loss_that_cannot_be_replayed_trains_as_without_graphs(statement, reason, simulated_graphs, capfd):
    code = write_user_code(f"""
        class Task(Translation):
            def __init__(self, **settings):
                super().__init__(**settings)
                self.calls, self.closure = 0, lambda x: self.decoder.norm(x)
            def output_loss(self, states, targets):
                {statement}
                return super().output_loss(states, targets)
    """)
    assert_close(
        fit_weights(get_toy_overrides(code, TASK), CudaGraphs(), steps=3),
        fit_weights(get_toy_overrides(code, TASK), steps=3),
        atol=0,
        rtol=0,
    )
    (note,) = (line for line in capfd.readouterr().err.splitlines() if "CUDA graphs" in line)
    assert reason in note
    assert simulated_graphs.replays == 0


class ChangeAtThirdBatch(Callback):
    def __init__(self, change):
        self.change = change

    def on_train_batch_start(self, trainer, task, batch, index):
        if index == 2:
            self.change(task)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda task: setattr(task, "label_smoothing", 0.5), "`label_smoothing` changes"),
        (lambda task: setattr(task, "check_sequence_length", lambda layout: None), "`check_sequence_length` changes"),
        (lambda task: setattr(task.decoder, "extra", (1, 2)), "`extra` changes"),
        (lambda task: task.encoder.eval(), "`training` changes"),
        (lambda task: task.encoder.requires_grad_(False), "frozen"),
        (lambda task: task.decoder.register_forward_hook(lambda module, inputs, output: 2 * output), "has a hook"),
    ],
)
@pytest.mark.slow
def test_a_change_during_training_takes_effect_at_once(change, reason, simulated_graphs, capfd):
    replayed = fit_weights(get_toy_overrides(), CudaGraphs(), ChangeAtThirdBatch(change))
    assert reason in capfd.readouterr().err
    assert_close(
        replayed, fit_weights(get_toy_overrides(), PaddingOnly(), ChangeAtThirdBatch(change)), atol=1e-5, rtol=0
    )


def test_a_change_that_no_attribute_shows_stops_the_run(simulated_graphs):
    code = write_user_code("""
        WEIGHT = [1.0]
        class Task(Translation):
            def output_loss(self, states, targets):
                return super().output_loss(states * WEIGHT[0], targets)
            def on_train_batch_end(self, *_):
                WEIGHT[0] *= 1.5
    """)
    with pytest.raises(SeqlabError, match="depends on Python state"):
        fit_weights(get_toy_overrides(code, TASK, "data.batch_tokens=9000"), CudaGraphs())


def test_shapes_beyond_the_limit_run_eagerly(simulated_graphs, monkeypatch, capfd):
    monkeypatch.setattr(training_step, "MAX_SHAPES", 1)
    assert_close(
        fit_weights(get_toy_overrides(), CudaGraphs()),
        fit_weights(get_toy_overrides(), PaddingOnly()),
        atol=1e-5,
        rtol=0,
    )
    assert simulated_graphs.captures == 1
    assert capfd.readouterr().err.count("the further ones run without") == 1


def test_checkpointed_layers_run_eagerly_with_a_note_in_the_result(simulated_graphs):
    run = seqlab.train(get_toy_overrides(GRAPHS_ON, "trainer.activation_checkpointing=true"))
    assert "checkpointed" in " ".join(run.result["notes"])


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("trainer.accelerator=cuda", True),
        ("trainer.accelerator=cpu", False),
        ("trainer.cuda_graphs=false", False),
        ("trainer.compile=true", False),
        ("trainer.activation_checkpointing=true", False),
    ],
)
def test_graphs_are_the_default_wherever_they_can_replay(setting, expected):
    assert Experiment(compose(["trainer.accelerator=cuda", setting])).trainer_settings.uses_cuda_graphs == expected


def test_asking_for_graphs_on_a_cpu_is_an_error():
    with pytest.raises(SeqlabError, match=r"cuda_graphs.*no effect"):
        seqlab.train(get_toy_overrides(GRAPHS_ON))


def test_check_says_whether_a_model_can_be_captured():
    code = write_user_code("""
        class Norm(nn.LayerNorm):
            def forward(self, x):
                return super().forward(x) if x.isfinite().all() else x
        class Mine(Transformer):
            def norm_layer(self, width):
                return Norm(width)
    """)

    model = Experiment(compose([code, *get_model_overrides(), "model._target_=mine.Mine"])).model
    verdicts = [run_check(*contract) for contract in generate_contracts(model) if "captured" in contract[0]]
    assert [("mine.py, line" in verdict.performance_warning, verdict.fault) for verdict in verdicts] == [
        (True, None)
    ] * 2


def search_with_and_without_graphs(overrides):
    """Return the hypotheses of the eager search, and those of two replayed ones."""
    task, data = seqlab.build(remove_trainer_overrides(overrides))
    batch = data.gather("val", np.arange(8))
    search = BeamSearch(3, 1.0, 1.0, 0, 30)  # With these limits, the sources finish at different steps.
    memory = task.double().eval().encode(batch.source, batch.source_layout)
    eager = task.find(memory, search)
    assert len({len(hypothesis.tokens) for hypothesis in eager}) > 2
    task.cuda_graphs = CudaGraphs()
    replayed = task.find(memory, search)
    with torch.inference_mode():
        return eager, [replayed, task.find(memory, search)]


def assert_same_hypotheses(actual, expected):
    for actual_hypothesis, expected_hypothesis in zip(actual, expected, strict=True):
        assert actual_hypothesis.tokens == expected_hypothesis.tokens
        assert actual_hypothesis.score == pytest.approx(expected_hypothesis.score)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        *((model, []) for model in ARCHITECTURES),
        *(
            ("transformer", [f"model.positions={name}", "model.kv_heads=1"])
            for name in ("rotary", "alibi", "t5", "learned")
        ),
    ],
)
@pytest.mark.slow
def test_a_replayed_search_equals_the_eager_one(model, settings, simulated_graphs, capfd):
    expected, replayed_searches = search_with_and_without_graphs(get_toy_overrides(*settings, model=model))
    for actual in replayed_searches:
        assert_same_hypotheses(actual, expected)
    assert simulated_graphs.replays > 10
    assert "without CUDA graphs" not in capfd.readouterr().err


@pytest.mark.slow
def test_window_attention_is_searched_eagerly_with_one_note(simulated_graphs, capfd):
    expected, searches = search_with_and_without_graphs(WORKLOADS["window"]())
    for actual in searches:
        assert_same_hypotheses(actual, expected)
    assert simulated_graphs.replays == 0
    assert capfd.readouterr().err.count("without CUDA graphs") == 1


def test_a_loss_that_later_includes_padding_stops_the_run(simulated_graphs):
    code = write_user_code("""
        class Task(Translation):
            def __init__(self, **settings):
                super().__init__(**settings)
                self.register_buffer("share", torch.zeros(()))
            def output_loss(self, states, targets):
                return super().output_loss(states - self.share * states.sum(dim=0), targets)
    """)
    with pytest.raises(SeqlabError, match="padding sequences would change the loss"):
        fit_weights(get_toy_overrides(code, TASK), CudaGraphs(), ChangeAtThirdBatch(lambda task: task.share.fill_(1)))


def test_replayed_generation_equals_the_eager_one(simulated_graphs):
    write_text()
    task, _ = seqlab.build(remove_trainer_overrides(get_text_overrides()))
    expected = task.generate(generate_english(1)[0], 12, temperature=1.0)
    task.cuda_graphs = CudaGraphs()
    assert task.generate(generate_english(1)[0], 12, temperature=1.0) == expected
    assert simulated_graphs.replays > 10
