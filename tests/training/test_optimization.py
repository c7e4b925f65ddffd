"""The optimisers and the learning rate schedules, compared with torch's."""

import copy
import dataclasses
from functools import partial

import pytest
import torch
from lightning import Trainer
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, OneCycleLR
from torch.testing import assert_close

from seqlab.training.optimization import Muon, Optimization
from seqlab.training.optimizer import orthogonalize

from helpers import get_toy_overrides, load_experiment

ADAMW = Optimization(
    extended_at=[],
    lr=0.01,
    schedule="linear",
    warmup=10,
    warmup_share=0.0,
    decay_share=1.0,
    weight_decay=0.1,
    betas=[0.9, 0.98],
    eps=1e-8,
)
MUON = Muon(**vars(ADAMW), momentum=0.95)


def compute_learning_rates(**changes):
    """Return the learning rate at each update of a run of 100."""
    optimization = dataclasses.replace(ADAMW, **changes)
    return [optimization.rate(update, 100) for update in range(1, 101)]


def build_optimizer(optimization, weights):
    return optimization.build(optimization.build_groups(weights, weights))


def take_random_steps(weights, optimizer):
    torch.manual_seed(1)
    for _ in range(5):
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        optimizer.step()


def test_adamw_equals_torch_adamw_without_decay_on_vectors():
    actual = [nn.Parameter(torch.randn(4, 5)), nn.Parameter(torch.randn(5))]
    expected = copy.deepcopy(actual)
    take_random_steps(actual, build_optimizer(ADAMW, actual))
    groups = [{"params": expected[:1], "weight_decay": 0.1}, {"params": expected[1:], "weight_decay": 0.0}]
    take_random_steps(expected, torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.98)))
    assert_close(actual, expected)


@pytest.mark.parametrize("uses_bf16", [False, True])
def test_muon_equals_torch_muon(uses_bf16):
    initial_weights = [nn.Parameter(torch.randn(shape)) for shape in [(8, 24), (24, 8), (8, 24), (16, 16)]]
    actual_weights = copy.deepcopy(initial_weights)
    expected_weights = copy.deepcopy(initial_weights)
    optimizer = build_optimizer(MUON, actual_weights)
    optimizer.orthogonalizes_in_bf16 = uses_bf16
    take_random_steps(actual_weights, optimizer)
    reference = torch.optim.Muon(expected_weights, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    take_random_steps(expected_weights, reference)
    for initial, actual, expected in zip(initial_weights, actual_weights, expected_weights, strict=True):
        assert (actual - expected).norm() < 0.04 * (expected - initial).norm()  # torch always uses bf16.


def test_muon_trains_the_hidden_matrices_and_no_embedding():
    task = load_experiment(get_toy_overrides("model.positions=learned")).build_task()
    task.trainer = Trainer(accelerator="cpu", max_steps=5)
    names = {weight: name for name, weight in task.named_parameters()}
    muon_names = []
    adamw_names = []
    for group in task.configure_optimizers()["optimizer"].param_groups:
        group_names = muon_names if "momentum" in group else adamw_names
        group_names.extend(names[weight] for weight in group["params"])
    assert sorted(muon_names) == sorted(name for name in names.values() if ".branch." in name)
    assert sorted(muon_names + adamw_names) == sorted(names.values())


@pytest.mark.parametrize(
    ("schedule", "warmup", "build_scheduler"),
    [
        ("one_cycle", 30, partial(OneCycleLR, max_lr=0.01, total_steps=100, cycle_momentum=False)),
        ("cosine", 0, partial(CosineAnnealingLR, T_max=101)),
        ("linear", 0, partial(LinearLR, start_factor=1, end_factor=0, total_iters=101)),
    ],
)
def test_the_schedule_equals_the_torch_scheduler(schedule, warmup, build_scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    scheduler = build_scheduler(optimizer)
    torch_rates = [*scheduler.get_last_lr()]
    for _ in range(100):
        optimizer.step()
        scheduler.step()
        torch_rates += scheduler.get_last_lr()
    expected = torch_rates[:100] if warmup else torch_rates[1:]  # Without a warm-up, update 1 is already decayed.
    assert compute_learning_rates(schedule=schedule, warmup=warmup) == pytest.approx(expected)


def test_the_warmup_is_linear():
    assert compute_learning_rates()[:10] == pytest.approx([0.001 * update for update in range(1, 11)])


def test_the_learning_rate_is_constant_until_the_decay_share_begins():
    learning_rates = compute_learning_rates(decay_share=0.5)
    assert set(learning_rates[9:50]) == {0.01}
    assert 0 < learning_rates[-1] < learning_rates[-2] < learning_rates[50] < 0.01


def test_inverse_sqrt_halves_the_learning_rate_at_four_times_the_warmup():
    assert compute_learning_rates(schedule="inverse_sqrt")[39] == pytest.approx(0.005)


@pytest.mark.parametrize(("max_steps", "expected_warmup"), [(50, 4), (1000, 80)])
def test_the_default_warmup_scales_with_the_run(max_steps, expected_warmup):
    config = load_experiment(get_toy_overrides(f"trainer.max_steps={max_steps}")).config
    assert config["optim"]["warmup"] == expected_warmup


def test_orthogonalizing_brings_singular_values_near_one():
    torch.manual_seed(0)
    singular_values = torch.linalg.svdvals(orthogonalize(torch.randn(3, 16, 48), torch.float32))
    assert singular_values.min() > 0.6
    assert singular_values.max() < 1.25


@pytest.mark.parametrize("shape", [(16, 16), (16, 64), (32, 96)])
@pytest.mark.parametrize("rank", [2, 16])
def test_orthogonalizing_equals_the_plain_iteration_on_singular_values(shape, rank):
    torch.manual_seed(0)
    matrix = torch.randn(shape[0], rank) @ torch.randn(rank, shape[1])
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    assert_close(orthogonalize(matrix[None], torch.float32)[0].double(), left * values @ right, atol=2e-3, rtol=0)


@pytest.mark.parametrize("shape", [(3, 8, 24), (3, 24, 8), (2, 16, 16)])
def test_muon_updates_a_stack_like_its_separate_matrices(shape):
    torch.manual_seed(0)
    stack = nn.Parameter(torch.randn(shape))
    matrices = [nn.Parameter(matrix.clone()) for matrix in stack.detach()]
    optimizers = [build_optimizer(MUON, [stack]), build_optimizer(MUON, matrices)]
    for _ in range(3):
        stack.grad = torch.randn(shape) * torch.logspace(-2, 2, shape[0])[:, None, None]
        for matrix, gradient in zip(matrices, stack.grad, strict=True):
            matrix.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(stack, torch.stack(matrices))


def test_muon_leaves_convolution_kernels_and_broadcast_parameters_to_adamw():
    network = nn.Sequential(
        nn.Conv1d(4, 4, 3),
        nn.ConvTranspose1d(4, 4, 3),
        nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3)),
        nn.Conv2d(4, 4, 3),
    )
    network.experts = nn.Parameter(torch.zeros(4, 4, 3))
    network.position_table = nn.Parameter(torch.zeros(1, 9, 4))
    muon_group, *_ = MUON.build_scaled_groups(network, list(network.parameters()))
    assert list(map(id, muon_group["params"])) == [id(network.experts)]


def test_lr_scale_multiplies_the_learning_rate_of_a_custom_group(monkeypatch):
    optimization = load_experiment(get_toy_overrides()).build_optimization()
    monkeypatch.setattr(type(optimization), "lr_scale", lambda self, name: 0.5)
    monkeypatch.setattr(type(optimization), "build_groups", lambda self, weights, _: [{"params": weights, "lr": 3.0}])
    _, scaled_group = optimization.build_scaled_groups(nn.Linear(2, 2), [])
    assert scaled_group["lr"] == 1.5
